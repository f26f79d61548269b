braid_library(runtime
  FOLDERS . autotune checkpointing data engine metrics optimizer
  PUBLIC braid_config)
# It only calls kernels and waits, and builds a quarter faster at this level.
target_compile_options(braid_runtime PRIVATE -O1)
