# The GPU path's sources, which the tests also compile against a simulated GPU, and how nvcc builds them.
set(braid_cuda_sources attention.cpp cuda_kernels.cpp device.cpp matmul.cpp streams.cpp)
set(braid_cuda_kernel_sources activation.cu columns.cu loss.cu norm.cu update.cu)
set(braid_nccl_sources group.cpp session.cpp watchdog.cpp)
list(TRANSFORM braid_cuda_sources PREPEND ${PROJECT_SOURCE_DIR}/kernels/cuda/)
list(TRANSFORM braid_cuda_kernel_sources PREPEND ${PROJECT_SOURCE_DIR}/kernels/cuda/)
list(TRANSFORM braid_nccl_sources PREPEND ${PROJECT_SOURCE_DIR}/parallel/comm/nccl/)
if(NOT BRAID_CUDA)
  return()
endif()

if(NOT TARGET torch_cuda)
  message(FATAL_ERROR "BRAID_CUDA is on, but the LibTorch in ${Torch_DIR} has no CUDA support")
endif()

# LibTorch has just enabled the language, and added its own architectures to these flags.
set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS}")

set(CMAKE_CUDA_STANDARD 20)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# Code for one architecture also runs on its later minor versions, and the driver compiles the PTX of the last
# for all that are newer, if it is as new as nvcc. CUDA 13 has dropped sm_70, and 12.8 brought Blackwell.
if(NOT BRAID_CUDA_ARCHITECTURES)
  set(oldest 70-real)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    set(oldest 75-real)
  endif()
  set(newest 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    set(newest 90-real 100-real 120)
  endif()
  set(BRAID_CUDA_ARCHITECTURES ${oldest} 80-real ${newest})
endif()
message(STATUS "Braid's kernels: CUDA ${CMAKE_CUDA_COMPILER_VERSION}, for ${BRAID_CUDA_ARCHITECTURES}")

# Where warnings are errors, as in CI, a kernel that spills registers does not build.
function(braid_cuda_options target)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${BRAID_CUDA_ARCHITECTURES}"
                                             POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Wno-deprecated-gpu-targets -Xfatbin=-compress-all
                         -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
                         "$<$<BOOL:${BRAID_WARNINGS_AS_ERRORS}>:-Werror=all-warnings;-Xptxas=--warning-as-error>")
endfunction()

# braid_gpu_sources(LIBRARY NAME SOURCES file... LINKS target...)
#
# Adds host code for GPUs to braid_LIBRARY, as a target braid_NAME that builds without any other.
function(braid_gpu_sources library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  add_library(braid_${name} OBJECT ${ARG_SOURCES})
  target_include_directories(braid_${name} PRIVATE $<TARGET_PROPERTY:braid_${library},INCLUDE_DIRECTORIES>)
  target_link_libraries(braid_${name} PUBLIC ${ARG_LINKS} PRIVATE torch fmt::fmt)
  braid_warnings(braid_${name})
  braid_join_sources(braid_${name})
  target_link_libraries(braid_${library} PRIVATE braid_${name})
endfunction()

# A process can load only one NCCL, so prefer the one that LibTorch brings. Its wheel has no libnccl.so.
set(beside_torch ${TORCH_INSTALL_PREFIX}/../nvidia/nccl ${TORCH_INSTALL_PREFIX})
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${beside_torch} ${CUDAToolkit_TARGET_DIR} PATH_SUFFIXES include
          NO_CMAKE_PATH REQUIRED)
find_library(NCCL_LIBRARY NAMES libnccl.so.2 nccl HINTS ${beside_torch} ${CUDAToolkit_TARGET_DIR}
             PATH_SUFFIXES lib lib64 NO_CMAKE_PATH REQUIRED)
add_library(NCCL::nccl SHARED IMPORTED)
set_target_properties(NCCL::nccl PROPERTIES IMPORTED_LOCATION ${NCCL_LIBRARY}
                                            INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})

# Likewise cuBLAS and the runtime: the wheel's own come first, as LibTorch was built against those.
file(GLOB wheel_libraries LIST_DIRECTORIES true ${TORCH_INSTALL_PREFIX}/../nvidia/*/lib)
list(APPEND CMAKE_BUILD_RPATH ${wheel_libraries})
if(wheel_libraries)
  # NVRTC, which cuDNN's attention needs, opens its parts by bare name. Only the older kind of search path applies
  # to what a library opens.
  add_link_options(LINKER:--disable-new-dtags)
endif()
