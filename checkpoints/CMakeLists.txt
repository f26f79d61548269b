braid_library(checkpoints
  FOLDERS . format storage
  PUBLIC braid_parallel
  PRIVATE nlohmann_json::nlohmann_json simdutf::simdutf)
# Only the shards have a loop that is worth optimizing.
target_compile_options(braid_checkpoints PRIVATE -O1)
set_source_files_properties(format/shards.cpp PROPERTIES COMPILE_OPTIONS -O3)
