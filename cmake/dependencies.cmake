find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Without a list, a LibTorch with CUDA looks for a GPU to make one from. cuda.cmake sets what Braid builds for.
set(TORCH_CUDA_ARCH_LIST 8.0)
find_package(Torch 2.10 REQUIRED)

# PyTorch's wheel exports its own copy of std::filesystem, whose remove_all crashes. The real one must come first.
set(standard_library_first LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
add_link_options(${standard_library_first})

if(BRAID_CARRIED)
  include(${CMAKE_CURRENT_LIST_DIR}/carried.cmake)
else()
  find_package(fmt REQUIRED)
  find_package(nlohmann_json REQUIRED)
  find_package(tomlplusplus REQUIRED)
  find_package(CLI11 REQUIRED)
  find_package(OpenSSL REQUIRED COMPONENTS Crypto SSL)
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h HINTS ${BRAID_CARRIED}/include REQUIRED)
add_library(xxhash_header INTERFACE IMPORTED)
target_include_directories(xxhash_header INTERFACE ${XXHASH_INCLUDE_DIR})

find_path(ASIO_INCLUDE_DIR asio.hpp HINTS ${BRAID_CARRIED}/include REQUIRED)
add_library(asio_header INTERFACE IMPORTED)
target_include_directories(asio_header INTERFACE ${ASIO_INCLUDE_DIR})
target_compile_definitions(asio_header INTERFACE ASIO_NO_DEPRECATED)

# Each of these is optional: a build without one says so when it is asked for that feature.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
find_package(ucx CONFIG QUIET)
find_package(dnnl CONFIG QUIET)
find_package(CURL QUIET)
if(NOT BRAID_CARRIED)
  find_package(Arrow CONFIG QUIET)
  find_package(Parquet CONFIG QUIET)
endif()
message(STATUS "Braid data: Arrow and Parquet ${Parquet_FOUND}, downloads ${CURL_FOUND}")
message(STATUS "Braid back ends: MPI ${MPI_CXX_FOUND}, UCX ${ucx_FOUND}, oneDNN ${dnnl_FOUND}, etcd ${CURL_FOUND}")

# braid_find_plain makes the target NAME::NAME if both the header and the library exist.
function(braid_find_plain name header library)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY ${library})
  set(${name}_FOUND FALSE PARENT_SCOPE)
  if(${name}_INCLUDE_DIR AND ${name}_LIBRARY AND NOT CMAKE_DISABLE_FIND_PACKAGE_${name})
    add_library(${name}::${name} UNKNOWN IMPORTED)
    set_target_properties(${name}::${name} PROPERTIES
      IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
    set(${name}_FOUND TRUE PARENT_SCOPE)
  endif()
endfunction()
braid_find_plain(simdutf simdutf.h simdutf)
if(NOT simdutf_FOUND)
  message(FATAL_ERROR "Braid needs simdutf; install it, or add its prefix to CMAKE_PREFIX_PATH")
endif()

# Each of these is optional too.
braid_find_plain(pcre2 pcre2.h pcre2-8)
braid_find_plain(utf8proc utf8proc.h utf8proc)
braid_find_plain(sentencepiece sentencepiece_processor.h sentencepiece)
message(STATUS "Braid tokenizers: PCRE2 ${pcre2_FOUND}, utf8proc ${utf8proc_FOUND}, SentencePiece ${sentencepiece_FOUND}")

# The AWS SDK's own CMake package would need those of its dozen dependencies.
braid_find_plain(aws_s3 aws/s3/S3Client.h aws-cpp-sdk-s3)
braid_find_plain(aws_core aws/core/config/EndpointResolver.h aws-cpp-sdk-core)
braid_find_plain(aws_crt aws/crt/Api.h aws-crt-cpp)
set(S3_FOUND FALSE)
if(aws_s3_FOUND AND aws_core_FOUND AND aws_crt_FOUND AND CURL_FOUND)
  set(S3_FOUND TRUE)
endif()
message(STATUS "Braid object storage: S3 ${S3_FOUND}")
