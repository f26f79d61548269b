if(NOT BRAID_CARRIED)
  find_package(GTest REQUIRED)
endif()

# The limit only turns a hang into a failure.
set(test_seconds 1800)
if(BRAID_SANITIZE)
  set(test_seconds 10800)
endif()

function(braid_test_code name)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE braid_commands GTest::gtest)
  # The work is in the libraries, and optimising the tests' macros would double the build's time.
  target_compile_options(${name} PRIVATE -O0)
  braid_join_sources(${name})
endfunction()

function(braid_test_program name)
  add_executable(${name} ${ARGN})
  braid_test_code(${name})
endfunction()

set(kernel_sources kernels/attention_test.cpp kernels/experts_test.cpp kernels/real_shapes_test.cpp kernels/tuned_test.cpp)
set(rank_sources parallel/transport_test.cpp runtime/equality_test.cpp runtime/expert_and_context_test.cpp
    runtime/loss_scale_test.cpp runtime/memory_dry_run_test.cpp)
set(storage_sources checkpoints/bucket_test.cpp checkpoints/storage_test.cpp)
set(fault_sources checkpoints/fault_test.cpp checkpoints/stalled_disk_test.cpp)

# These two suites run on any device: the CPU, a simulated GPU, and under scripts/gpu-check a real one.
add_library(kernel_suite OBJECT ${kernel_sources})
add_library(rank_suite OBJECT ${rank_sources})
braid_test_code(kernel_suite)
braid_test_code(rank_suite)

braid_test_program(kernel_tests main.cpp)
target_link_libraries(kernel_tests PRIVATE kernel_suite)
braid_test_program(rank_tests ranks/main.cpp)
target_link_libraries(rank_tests PRIVATE rank_suite)

add_executable(kernel_times ../benchmarks/kernel_times.cpp)
target_link_libraries(kernel_times PRIVATE braid_launch)
target_compile_options(kernel_times PRIVATE -O0)
braid_warnings(kernel_times)

# The rest is the same in every build, so one with CUDA leaves it out.
if(BRAID_CUDA)
  return()
endif()

add_executable(core_limits ../benchmarks/core_limits.cpp)
target_link_libraries(core_limits PRIVATE braid_kernels)
target_compile_options(core_limits PRIVATE -ffp-contract=fast -fopenmp-simd)
braid_warnings(core_limits)

# Every other test of these folders runs in one process.
set(unit_folders checkpoints cli config data/datasets kernels launch models parallel planner runtime support)
list(TRANSFORM unit_folders APPEND /*_test.cpp)
file(GLOB_RECURSE unit_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${unit_folders})
list(REMOVE_ITEM unit_sources ${kernel_sources} ${rank_sources} ${fault_sources} ${storage_sources}
     launch/rendezvous_test.cpp)
braid_test_program(unit_tests main.cpp ${unit_sources})
target_compile_definitions(unit_tests PRIVATE BRAID_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(unit_tests PRIVATE kernel_suite)
add_test(NAME unit COMMAND unit_tests)
# The tuned kernels again, as compiled for the narrower instruction sets.
foreach(capability default avx2)
  add_test(NAME kernels_${capability} COMMAND unit_tests --gtest_filter=*TunedKernels*)
  set_tests_properties(kernels_${capability} PROPERTIES
    ENVIRONMENT "ATEN_CPU_CAPABILITY=${capability};ONEDNN_MAX_CPU_ISA=AVX2")
endforeach()

# A program of its own, as it replaces the C library's file operations.
braid_test_program(fault_tests main.cpp checkpoints/faulty_disk.cpp ${fault_sources})
add_test(NAME faults COMMAND fault_tests)

# One suite, on the embedded rendezvous and on etcd.
add_executable(rendezvous_tests launch/rendezvous_test.cpp)
target_include_directories(rendezvous_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(rendezvous_tests PRIVATE braid_agent GTest::gtest_main)
add_test(NAME rendezvous COMMAND rendezvous_tests)

# scripts/fuzz links these with libFuzzer. Here they are only kept compiling.
add_library(fuzz_targets OBJECT fuzz/cluster_file.cpp fuzz/graph.cpp fuzz/hjson.cpp fuzz/hostfile.cpp
            fuzz/hugging_face.cpp fuzz/job_file.cpp fuzz/manifest.cpp fuzz/peft_config.cpp fuzz/safetensors.cpp
            fuzz/stand_ins/outside_files.cpp)
target_link_libraries(fuzz_targets PRIVATE braid_agent braid_runtime)
# So are the settings of the sanitizers' presets.
add_library(sanitizer_settings OBJECT sanitizers/defaults.cpp)

# One suite, on each transport. Its traffic stays in shared memory and on loopback.
add_test(NAME ranks_in_process COMMAND rank_tests)
if(ucx_FOUND)
  add_test(NAME ranks_ucx COMMAND rank_tests launch 8)
  set_tests_properties(ranks_ucx PROPERTIES ENVIRONMENT "UCX_TLS=sm,self")
endif()
if(MPI_CXX_FOUND)
  add_test(NAME ranks_mpi COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launch/local-mpirun -n 8 $<TARGET_FILE:rank_tests>)
endif()

# A build without UCX talks through sockets.
add_executable(socket_tests ../parallel/comm/ucx_absent.cpp ranks/main.cpp)
braid_test_code(socket_tests)
target_link_libraries(socket_tests PRIVATE rank_suite)
add_test(NAME ranks_sockets COMMAND socket_tests launch 8)

add_subdirectory(simulated_gpu)

# The sources that stand in for a missing back end must compile too.
add_library(stand_ins OBJECT ../kernels/cpu/product_libtorch.cpp ../launch/rendezvous/etcd_absent.cpp
            ../parallel/comm/mpi_absent.cpp ../data/readers/records/arrow_absent.cpp ../models/hugging_face/hub/http_absent.cpp
            ../support/s3_absent.cpp)
target_link_libraries(stand_ins PRIVATE braid_agent braid_runtime)
braid_warnings(stand_ins)
set_source_files_properties(../kernels/cpu/product_libtorch.cpp kernels/cpu_test.cpp PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

# The example is a project of its own. Here it is only checked, with the rest of the source.
add_library(custom_model OBJECT ../examples/custom_model/sorter.cpp)
target_include_directories(custom_model PRIVATE ${PROJECT_BINARY_DIR}/api)
braid_test_code(custom_model)
braid_warnings(custom_model)

find_package(Python REQUIRED COMPONENTS Interpreter)

# One suite, on a disk and in a bucket.
if(S3_FOUND)
  braid_test_program(storage_tests main.cpp ${storage_sources})
  add_test(NAME storage COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/s3_server.py $<TARGET_FILE:storage_tests>)
endif()

# Each file is a test of its own, named after its suite, so that those which mostly wait run beside the others.
file(GLOB_RECURSE python_tests CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} test_*.py)
# These share a process with others, as importing transformers takes longer than most of their tests.
set(beside_lora dpo evaluation fine_tuning_examples new_tokens packing)
set(beside_transformers experts families sampling)
foreach(beside beside_lora beside_transformers)
  list(TRANSFORM ${beside} REPLACE "(.+)" "tests/models/test_\\1.py")
endforeach()
set(beside_export fit python_datasets user_modules)
set(beside_import_architectures import_command import_loading imported_jobs imported_lora)
foreach(beside beside_export beside_import_architectures)
  list(TRANSFORM ${beside} REPLACE "(.+)" "tests/python/test_\\1.py")
endforeach()
list(REMOVE_ITEM python_tests ${beside_lora} ${beside_transformers} ${beside_export} ${beside_import_architectures})
foreach(file ${python_tests})
  set(suite end_to_end)
  if(file MATCHES "^tests/launch/nodes/")
    set(suite nodes)
  elseif(file MATCHES "^tests/(models|python|data/chat|data/tokenizers)/")
    set(suite references)
  endif()
  string(REGEX REPLACE ".*/test_(.*)\\.py" "${suite}.\\1" name ${file})
  string(REPLACE "references." beside_ beside ${name})
  add_test(NAME ${name} COMMAND Python::Interpreter -m pytest -q -ra -p no:cacheprovider --durations=5 ${file} ${${beside}}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "BRAID=$<TARGET_FILE:braid>")
  if(BRAID_SANITIZE)
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT BRAID_SANITIZE=${BRAID_SANITIZE})
  endif()
endforeach()
if(BRAID_SANITIZE)
  # A program that is built on the installed library needs the same sanitizers.
  list(JOIN sanitizer_flags " " flags)
  set_property(TEST end_to_end.examples APPEND PROPERTY ENVIRONMENT
               "CXX=${CMAKE_CXX_COMPILER} --target=${CMAKE_CXX_COMPILER_TARGET}" "CXXFLAGS=${flags}")
endif()

# The longest start first, and those that mostly wait are spread among those that compute.
set(longest nodes.membership references.lora ranks_in_process references.import_architectures nodes.ssh
    references.export references.transformers references.hugging_face references.deepspeed nodes.schedulers
    references.readme nodes.stalls nodes.disks end_to_end.train nodes.restarts unit end_to_end.launchers nodes.fault_soak faults
    end_to_end.bucket end_to_end.node_local end_to_end.resume end_to_end.gpu_check end_to_end.examples)
set(cost 1000)
foreach(name ${longest})
  math(EXPR cost "${cost} - 1")
  set_tests_properties(${name} PROPERTIES COST ${cost})
endforeach()

get_property(all_tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${all_tests} PROPERTIES TIMEOUT ${test_seconds})
# Suites run side by side, so a thread that spun between parallel loops would take another's core.
set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT OMP_WAIT_POLICY=passive)

add_subdirectory(data)
add_subdirectory(data/readers)
