braid_library(models
  SOURCES bert.cpp decoder.cpp families.cpp gpt2.cpp gpt_neo.cpp llama.cpp opt.cpp options.cpp presets.cpp t5.cpp text.cpp
          wideresnet.cpp hugging_face/config.cpp hugging_face/names.cpp hugging_face/weights.cpp
  PUBLIC braid_checkpoints
  PRIVATE nlohmann_json::nlohmann_json)
# The work is in the layers.
target_compile_options(braid_models PRIVATE -O1)
