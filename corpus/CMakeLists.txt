braid_library(corpus
  SOURCES cache.cpp cifar.cpp claim.cpp content.cpp corpus.cpp cuts.cpp entry.cpp examples.cpp input_files.cpp
          jsonl.cpp lines.cpp megatron.cpp mistyped.cpp paths.cpp plain_text.cpp progress.cpp records.cpp shards.cpp
          token_file.cpp utf8.cpp workers.cpp
  PUBLIC braid_text braid_support
  PRIVATE nlohmann_json::nlohmann_json)
