braid_library(config
  FOLDERS . deepspeed schema toml
  PUBLIC braid_data braid_models braid_planner
  PRIVATE tomlplusplus::tomlplusplus)
# It runs once, and builds faster at this level.
target_compile_options(braid_config PRIVATE -O1)
