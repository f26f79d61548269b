braid_library(checkpoints
  SOURCES catalog.cpp collect.cpp courier.cpp entries.cpp folder.cpp inspection.cpp lease.cpp load.cpp manifest.cpp
          replicas.cpp safetensors.cpp search.cpp shards.cpp snapshot.cpp storage.cpp store.cpp stored_files.cpp
          untrusted_json.cpp validation.cpp
  PUBLIC braid_parallel
  PRIVATE nlohmann_json::nlohmann_json simdutf::simdutf)
