braid_library(kernels
  SOURCES heads.cpp plain.cpp plain_image.cpp cuda/footprint.cpp
          cpu/activation.cpp cpu/batch_norm.cpp cpu/copy.cpp cpu/device.cpp cpu/dispatch.cpp cpu/loss.cpp
          cpu/memory_pool.cpp cpu/norm.cpp cpu/threads.cpp cpu/update.cpp
  PUBLIC braid_support torch
  PRIVATE OpenMP::OpenMP_CXX)
braid_separate_sources(braid_kernels cpu/attention.cpp cpu/convolution.cpp cpu/matmul.cpp)
# These let loops with square roots and comparisons vectorise. None of them reorders arithmetic.
target_compile_options(braid_kernels PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=fast)
if(BRAID_SANITIZE MATCHES undefined)
  set_source_files_properties(cpu/attention.cpp cpu/convolution.cpp cpu/matmul.cpp PROPERTIES
    COMPILE_OPTIONS -fsanitize-ignorelist=${PROJECT_SOURCE_DIR}/tests/sanitizers/products.txt)
endif()

# LibTorch embeds a oneDNN that shares symbols with this one, so `torch` must be linked first.
if(dnnl_FOUND)
  target_sources(braid_kernels PRIVATE cpu/product_onednn.cpp)
  target_link_libraries(braid_kernels PRIVATE DNNL::dnnl)
else()
  target_sources(braid_kernels PRIVATE cpu/product_libtorch.cpp)
endif()

if(BRAID_CUDA)
  target_sources(braid_kernels PRIVATE ${braid_cuda_sources} cuda/libtorch.cpp)
  target_link_libraries(braid_kernels PRIVATE braid_cuda_kernels CUDA::cudart CUDA::cublas)
  add_library(braid_cuda_kernels OBJECT ${braid_cuda_kernel_sources})
  target_include_directories(braid_cuda_kernels PRIVATE ${PROJECT_BINARY_DIR}/include/kernels ${PROJECT_BINARY_DIR}/include/support)
  braid_cuda_options(braid_cuda_kernels)
else()
  braid_separate_sources(braid_kernels cuda_absent.cpp)
endif()
