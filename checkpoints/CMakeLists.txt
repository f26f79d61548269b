braid_library(checkpoints
  SOURCES folder.cpp manifest.cpp safetensors.cpp shards.cpp
  PUBLIC braid_parallel
  PRIVATE nlohmann_json::nlohmann_json)
