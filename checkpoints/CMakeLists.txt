braid_library(checkpoints
  FOLDERS . format storage
  PUBLIC braid_parallel
  PRIVATE nlohmann_json::nlohmann_json simdutf::simdutf)
