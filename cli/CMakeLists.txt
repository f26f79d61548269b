braid_library(commands
  FOLDERS . doctor netbench plan report saved_model verify
  EXCEPT main.cpp command_line.cpp
  PUBLIC braid_launch CLI11::CLI11)
target_compile_options(braid_commands PRIVATE -O1)

# For --version.
function(braid_list_found result)
  set(names "")
  while(ARGN)
    list(POP_FRONT ARGN name condition)
    if(${condition})
      list(APPEND names ${name})
    endif()
  endwhile()
  list(JOIN names ", " names)
  set(${result} "${names}" PARENT_SCOPE)
endfunction()
braid_list_found(devices CPU ON CUDA BRAID_CUDA)
braid_list_found(transports NCCL BRAID_CUDA MPI MPI_CXX_FOUND UCX ucx_FOUND)
if(NOT ucx_FOUND)
  braid_list_found(transports NCCL BRAID_CUDA MPI MPI_CXX_FOUND sockets ON)
endif()
braid_list_found(rendezvous embedded ON etcd CURL_FOUND)
braid_list_found(libraries OpenMP ON oneDNN dnnl_FOUND PCRE2 pcre2_FOUND utf8proc utf8proc_FOUND
                 SentencePiece sentencepiece_FOUND Arrow Parquet_FOUND libcurl CURL_FOUND "AWS SDK" S3_FOUND)
configure_file(build_options.h.in generated/build_options.h @ONLY)

add_library(braid_main OBJECT command_line.cpp)
target_include_directories(braid_main PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(braid_main PUBLIC braid_commands)
target_compile_options(braid_main PRIVATE -O1)
braid_warnings(braid_main)

add_executable(braid main.cpp)
target_link_libraries(braid PRIVATE braid_main)
braid_warnings(braid)
if(ucx_FOUND)
  target_sources(braid PRIVATE ../launch/agent/early_start.cpp)
endif()

# For users' own programs. It hides every dependency but LibTorch.
add_library(braid_library SHARED)
target_link_libraries(braid_library PRIVATE braid_main PUBLIC torch)
target_compile_features(braid_library PUBLIC cxx_std_20)
set_target_properties(braid_library PROPERTIES OUTPUT_NAME braid EXPORT_NAME Braid)
