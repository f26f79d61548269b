braid_library(models
  SOURCES decoder.cpp families.cpp gpt2.cpp llama.cpp presets.cpp transformer.cpp
  PUBLIC braid_parallel)
