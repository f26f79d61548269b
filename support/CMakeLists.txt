braid_library(support
  FOLDERS .
  EXCEPT s3
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json simdutf::simdutf xxhash_header)
target_compile_definitions(braid_support PRIVATE BRAID_VERSION="${PROJECT_VERSION}")
braid_back_end(braid_support s3 S3_FOUND aws_s3::aws_s3 aws_core::aws_core aws_crt::aws_crt CURL::libcurl)
if(S3_FOUND)
  braid_separate_sources(braid_support s3_client.cpp)
  set_source_files_properties(s3.cpp s3_client.cpp PROPERTIES COMPILE_OPTIONS -O1)
endif()
