cmake_minimum_required(VERSION 3.22)
project(Braid VERSION 0.1.0 LANGUAGES CXX)

option(BRAID_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(BRAID_CUDA "Build the GPU path, which needs nvcc, NCCL and a LibTorch with CUDA" OFF)
set(BRAID_CUDA_ARCHITECTURES "" CACHE STRING "As CMAKE_CUDA_ARCHITECTURES; by default, from V100 or Turing on")
set(BRAID_CARRIED "" CACHE PATH "A folder from scripts/carry, to take the small dependencies from")
set(BRAID_SANITIZE "" CACHE STRING "The sanitizers to build with, as -fsanitize lists them")
option(BRAID_UNITY_BUILD "Compile the sources in batches, which is faster from scratch" ON)
option(BRAID_WARNINGS_AS_ERRORS "Treat compiler warnings in Braid's source as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The libraries also make up the shared one that is installed.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
# So that __FILE__ is the same in every clone, and the compiler cache serves them all.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>)
# Braid is of no use unoptimised, which is what a project with no build type would get.
add_compile_options($<$<CONFIG:>:-O3> $<$<CONFIG:>:-DNDEBUG>)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/sanitizers.cmake)
include(cmake/library.cmake)

foreach(folder support kernels parallel planner checkpoints data models config runtime launch cli)
  add_subdirectory(${folder})
endforeach()

# Every build checks that includes point one way between the folders.
add_custom_target(check_layers ALL COMMAND ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/layers.cmake)
add_dependencies(braid check_layers)

include(cmake/install.cmake)

if(BRAID_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
