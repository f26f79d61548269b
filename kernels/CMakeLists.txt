braid_library(kernels
  FOLDERS . reference cpu
  EXCEPT cpu/product_
  PUBLIC braid_support torch
  PRIVATE OpenMP::OpenMP_CXX)
target_sources(braid_kernels PRIVATE cuda/footprint.cpp)
braid_separate_sources(braid_kernels cpu/attention.cpp cpu/convolution.cpp cpu/matmul.cpp)
# These let loops with square roots and comparisons vectorise. None of them reorders arithmetic.
target_compile_options(braid_kernels PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # It warns of its own AVX-512 intrinsics.
  set_source_files_properties(cpu/matmul.cpp PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
endif()
if(BRAID_SANITIZE MATCHES undefined)
  set_source_files_properties(cpu/attention.cpp cpu/convolution.cpp cpu/matmul.cpp PROPERTIES
    COMPILE_OPTIONS -fsanitize-ignorelist=${PROJECT_SOURCE_DIR}/tests/sanitizers/products.txt)
endif()

# LibTorch embeds a oneDNN that shares symbols with this one, so `torch` must be linked first.
if(dnnl_FOUND)
  braid_separate_sources(braid_kernels cpu/product_onednn.cpp)
  target_link_libraries(braid_kernels PRIVATE DNNL::dnnl)
else()
  braid_separate_sources(braid_kernels cpu/product_libtorch.cpp)
endif()

if(BRAID_CUDA)
  braid_gpu_sources(kernels cuda_host SOURCES ${braid_cuda_sources} cuda/libtorch.cpp LINKS CUDA::cudart CUDA::cublas)
  target_link_libraries(braid_kernels PRIVATE braid_cuda_kernels)
  add_library(braid_cuda_kernels OBJECT ${braid_cuda_kernel_sources})
  target_include_directories(braid_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR})
  braid_cuda_options(braid_cuda_kernels)
else()
  braid_separate_sources(braid_kernels cuda/absent.cpp)
endif()
