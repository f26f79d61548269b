braid_library(runtime
  FOLDERS . autotune engine metrics optimizer resume
  PUBLIC braid_config)
# It only calls kernels and waits, and builds a quarter faster at this level.
target_compile_options(braid_runtime PRIVATE -O1)
