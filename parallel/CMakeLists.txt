# Plans, layouts and programs, which need no LibTorch.
braid_library(plans
  FOLDERS plan
  PUBLIC braid_support)

braid_library(parallel
  FOLDERS . comm nn nn/layers
  EXCEPT comm/mpi comm/ucx
  PUBLIC braid_plans braid_kernels)
braid_back_end(braid_parallel comm/mpi MPI_CXX_FOUND MPI::MPI_CXX)
braid_back_end(braid_parallel comm/ucx ucx_FOUND ucx::ucp ucx::ucs)
if(BRAID_CUDA)
  braid_gpu_sources(parallel nccl SOURCES ${braid_nccl_sources} LINKS NCCL::nccl CUDA::cudart CUDA::cublas)
else()
  braid_separate_sources(braid_parallel comm/nccl/absent.cpp)
endif()

# at::RecordFunction has more fields without this, and LibTorch is built with it.
set_source_files_properties(nn/operator_profiler.cpp PROPERTIES COMPILE_DEFINITIONS NDEBUG)
