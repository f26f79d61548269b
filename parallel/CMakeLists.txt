# Plans, layouts and programs, which need no LibTorch.
braid_library(plans
  SOURCES layout.cpp plan.cpp program.cpp schedule.cpp spec.cpp verify_dataflow.cpp verify_transfers.cpp
  PUBLIC braid_support)

braid_library(parallel
  SOURCES autograd.cpp block.cpp meter.cpp model.cpp parameters.cpp state.cpp trace.cpp
          comm/agreement.cpp comm/collectives.cpp comm/in_process.cpp comm/sockets.cpp comm/staged.cpp
          comm/transfer_queue.cpp
          layers/attention.cpp layers/image.cpp layers/linear.cpp layers/loss.cpp layers/pointwise.cpp
          layers/positions.cpp layers/projection.cpp layers/transformer.cpp layers/vocabulary.cpp
  PUBLIC braid_plans braid_kernels)

if(MPI_CXX_FOUND)
  braid_separate_sources(braid_parallel comm/mpi.cpp)
  target_link_libraries(braid_parallel PRIVATE MPI::MPI_CXX)
else()
  braid_separate_sources(braid_parallel comm/mpi_absent.cpp)
endif()

if(ucx_FOUND)
  braid_separate_sources(braid_parallel comm/ucx.cpp)
  target_link_libraries(braid_parallel PRIVATE ucx::ucp ucx::ucs)
else()
  braid_separate_sources(braid_parallel comm/ucx_absent.cpp)
endif()

if(BRAID_CUDA)
  braid_gpu_sources(parallel nccl SOURCES ${braid_nccl_sources} LINKS NCCL::nccl CUDA::cudart CUDA::cublas)
else()
  braid_separate_sources(braid_parallel comm/nccl_absent.cpp)
endif()

# at::RecordFunction has more fields without this, and LibTorch is built with it.
set_source_files_properties(meter.cpp PROPERTIES COMPILE_DEFINITIONS NDEBUG)
