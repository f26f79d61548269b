# The real GPU sources, built against simulated CUDA, cuBLAS and NCCL. A program that links these objects never
# pulls the "absent" stand-ins out of the libraries.
add_library(simulated_gpu OBJECT blas.cpp fused_attention.cpp grid.cpp machine.cpp nccl.cpp processes.cpp runtime.cpp
            torch_device.cpp transfers.cpp ${braid_cuda_sources} ${braid_cuda_kernel_sources} ${braid_nccl_sources})
target_include_directories(simulated_gpu PUBLIC ..)
target_include_directories(simulated_gpu SYSTEM PUBLIC include)
target_link_libraries(simulated_gpu PUBLIC braid_parallel)
target_compile_options(simulated_gpu PRIVATE -O1)
braid_warnings(simulated_gpu)
braid_join_sources(simulated_gpu)

# A wide load from an unaligned address works on a CPU, and would stop a GPU.
set_source_files_properties(${braid_cuda_kernel_sources} PROPERTIES LANGUAGE CXX
                            COMPILE_OPTIONS "-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
if(BRAID_SANITIZE STREQUAL thread)
  # ThreadSanitizer would lose count of the calls on fibers, which all run on one thread anyway.
  set_property(SOURCE grid.cpp ${braid_cuda_kernel_sources} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=thread)
endif()

add_executable(braid_simulated ../../cli/main.cpp)
target_link_libraries(braid_simulated PRIVATE braid_main simulated_gpu)

braid_test_program(simulated_tests main.cpp nccl_test.cpp traffic_test.cpp training_test.cpp)
target_link_libraries(simulated_tests PRIVATE simulated_gpu kernel_suite rank_suite)
add_test(NAME simulated_nccl COMMAND simulated_tests)
add_test(NAME simulated_one_gpu COMMAND simulated_tests --one-gpu
         --gtest_filter=Transport.*:Equality.EveryZero*:Equality.HoldsInSizes*)
set_tests_properties(simulated_nccl PROPERTIES COST 1000)
set_tests_properties(simulated_nccl simulated_one_gpu PROPERTIES ENVIRONMENT BRAID_TEST_DEVICE=cuda TIMEOUT ${test_seconds})
