braid_library(support
  FOLDERS .
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json simdutf::simdutf xxhash_header)
target_compile_definitions(braid_support PRIVATE BRAID_VERSION="${PROJECT_VERSION}")
