# Agents know nothing of tensors, so they and their tests compile without LibTorch.
set(etcd_source $<IF:$<BOOL:${CURL_FOUND}>,rendezvous/etcd.cpp,rendezvous/etcd_absent.cpp>)
braid_library(agent
  SOURCES agent/agent.cpp agent/assignment.cpp agent/crew.cpp agent/output.cpp agent/pipe.cpp agent/process.cpp
          agent/service.cpp agent/signal_watch.cpp agent/variables.cpp agent/watchdog.cpp agent/worker.cpp
          console/console.cpp console/outpost.cpp
          hosts/hostfile.cpp hosts/slurm.cpp
          net/address.cpp net/link.cpp net/loop.cpp net/seal.cpp net/token.cpp
          rendezvous/coordinator.cpp rendezvous/directory.cpp rendezvous/hang.cpp
          rendezvous/members.cpp rendezvous/office.cpp
          rendezvous/rendezvous.cpp rendezvous/round.cpp rendezvous/scout.cpp rendezvous/supervision.cpp ${etcd_source}
          launcher.cpp version.cpp
  PUBLIC braid_support
  PRIVATE asio_header OpenSSL::Crypto nlohmann_json::nlohmann_json $<TARGET_NAME_IF_EXISTS:CURL::libcurl>)
# It only waits and talks, and builds in half the time so.
target_compile_options(braid_agent PRIVATE -O1)
set_source_files_properties(version.cpp PROPERTIES COMPILE_DEFINITIONS BRAID_VERSION="${PROJECT_VERSION}")

braid_library(launch
  SOURCES doctor/doctor.cpp doctor/interfaces.cpp netbench/drill.cpp netbench/netbench.cpp netbench/pairs.cpp
          worker/arrangements.cpp worker/liaison.cpp worker/meeting.cpp worker/rank.cpp
  PUBLIC braid_agent braid_runtime)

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
                 SentencePiece sentencepiece_FOUND Arrow Parquet_FOUND libcurl CURL_FOUND)
configure_file(build_options.h.in generated/build_options.h @ONLY)

add_library(braid_main OBJECT command_line.cpp)
target_include_directories(braid_main PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(braid_main PUBLIC braid_launch CLI11::CLI11)
target_compile_options(braid_main PRIVATE -O1)
braid_warnings(braid_main)

add_executable(braid main.cpp)
target_link_libraries(braid PRIVATE braid_main)
braid_warnings(braid)
if(ucx_FOUND)
  target_sources(braid PRIVATE early_start.cpp)
endif()

# For users' own programs. It hides every dependency but LibTorch.
add_library(braid_library SHARED)
target_link_libraries(braid_library PRIVATE braid_main PUBLIC torch)
target_compile_features(braid_library PUBLIC cxx_std_20)
set_target_properties(braid_library PROPERTIES OUTPUT_NAME braid EXPORT_NAME Braid)
