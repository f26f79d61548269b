find_package(GTest REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)

function(braid_test_program name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE braid_launch GTest::gtest)
  # The work is in the libraries, and optimising the tests' macros would double the build's time.
  target_compile_options(${name} PRIVATE -O0)
endfunction()

braid_test_program(unit_tests
  main.cpp
  checkpoints/folder_test.cpp
  kernels/kernels_test.cpp kernels/memory_pool_test.cpp
  parallel/description_test.cpp parallel/in_process_test.cpp parallel/layout_test.cpp
  parallel/verifier_test.cpp
  planner/planner_test.cpp
  runtime/dataset_test.cpp runtime/job_test.cpp runtime/trainer_test.cpp
  support/support_test.cpp)
target_compile_definitions(unit_tests PRIVATE BRAID_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_test(NAME unit COMMAND unit_tests)
# The tuned kernels again, as compiled for the narrower instruction sets.
foreach(capability default avx2)
  add_test(NAME kernels_${capability} COMMAND unit_tests --gtest_filter=*TunedKernels*)
  set_tests_properties(kernels_${capability} PROPERTIES
    ENVIRONMENT "ATEN_CPU_CAPABILITY=${capability};ONEDNN_MAX_CPU_ISA=AVX2")
endforeach()

# One suite, on each transport. Its traffic stays in shared memory and on loopback.
braid_test_program(rank_tests ranks/main.cpp ranks/equality_test.cpp ranks/transport_test.cpp)
add_test(NAME ranks_in_process COMMAND rank_tests)
if(ucx_FOUND)
  add_test(NAME ranks_ucx COMMAND rank_tests launch 8)
  set_tests_properties(ranks_ucx PROPERTIES ENVIRONMENT "UCX_TLS=sm,self")
endif()
if(MPI_CXX_FOUND)
  add_test(NAME ranks_mpi COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launch/local-mpirun -n 8 $<TARGET_FILE:rank_tests>)
endif()

# The sources that stand in for a missing back end must compile too.
add_library(stand_ins OBJECT ../kernels/cpu/product_libtorch.cpp ../parallel/comm/mpi_absent.cpp
            ../parallel/comm/ucx_absent.cpp)
target_link_libraries(stand_ins PRIVATE braid_parallel)
braid_warnings(stand_ins)

add_test(NAME end_to_end COMMAND Python::Interpreter -m pytest -q -ra -p no:cacheprovider
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(end_to_end PROPERTIES ENVIRONMENT "BRAID=$<TARGET_FILE:braid>")

get_property(all_tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${all_tests} PROPERTIES TIMEOUT 1200)
