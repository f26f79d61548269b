braid_library(kernels
  SOURCES plain.cpp cpu/activation.cpp cpu/attention.cpp cpu/dispatch.cpp cpu/loss.cpp cpu/matmul.cpp
          cpu/memory_pool.cpp cpu/norm.cpp cpu/update.cpp
  PUBLIC braid_support torch
  PRIVATE OpenMP::OpenMP_CXX)
# These let loops with square roots and comparisons vectorise. None of them reorders arithmetic.
target_compile_options(braid_kernels PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=fast)

# LibTorch embeds a oneDNN that shares symbols with this one, so `torch` must be linked first.
if(dnnl_FOUND)
  target_sources(braid_kernels PRIVATE cpu/product_onednn.cpp)
  target_link_libraries(braid_kernels PRIVATE DNNL::dnnl)
else()
  target_sources(braid_kernels PRIVATE cpu/product_libtorch.cpp)
endif()
