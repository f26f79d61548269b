#include "models/presets.h"

namespace braid {
namespace {

ModelConfig gpt(int64_t layers, int64_t hidden, int64_t heads, int64_t sequence) {
  return {.family = "gpt2",
          .layers = layers,
          .hidden = hidden,
          .heads = heads,
          .vocab = 50257,
          .sequence = sequence,
          .positions = sequence};
}

ModelConfig llama_2(int64_t layers, int64_t hidden, int64_t kv_heads, int64_t mlp) {
  return {.family = "llama",
          .layers = layers,
          .hidden = hidden,
          .heads = hidden / 128,
          .kv_heads = kv_heads,
          .vocab = 32000,
          .sequence = 4096,
          .mlp = mlp};
}

ModelConfig llama_3(int64_t layers, int64_t hidden, int64_t mlp) {
  ModelConfig model = llama_2(layers, hidden, 8, mlp);
  model.vocab = 128256;
  model.sequence = 8192;
  model.rope_theta = 500000;
  return model;
}

ModelConfig encoder(const char* family, int64_t layers, int64_t hidden, int64_t heads, int64_t mlp) {
  return {.family = family,
          .layers = layers,
          .hidden = hidden,
          .heads = heads,
          .vocab = family == std::string("bert") ? 30522 : 50265,
          .sequence = 512,
          .mlp = mlp,
          .positions = 512};
}

ModelConfig like_gpt(const char* family, int64_t vocab, int64_t layers, int64_t hidden, int64_t heads) {
  ModelConfig model = gpt(layers, hidden, heads, 2048);
  model.family = family;
  model.vocab = vocab;
  model.sequence = 1024;
  return model;
}

ModelConfig t5_shape(int64_t layers, int64_t hidden, int64_t heads, int64_t head_size, int64_t mlp) {
  return {.family = "t5",
          .layers = layers,
          .hidden = hidden,
          .heads = heads,
          .vocab = 32128,
          .sequence = 512,
          .mlp = mlp,
          .head_size = head_size};
}

}  // namespace

// Two of the GPT-3 paper's rows have heads that do not divide their widths. These have heads of 128, as it
// says.
const std::vector<std::pair<std::string, ModelConfig>>& presets() {
  static const std::vector<std::pair<std::string, ModelConfig>> all = {
      {"gpt2", gpt(12, 768, 12, 1024)},
      {"gpt2-124m", gpt(12, 768, 12, 1024)},
      {"gpt2-medium", gpt(24, 1024, 16, 1024)},
      {"gpt2-large", gpt(36, 1280, 20, 1024)},
      {"gpt2-xl", gpt(48, 1600, 25, 1024)},
      {"gpt3-125m", gpt(12, 768, 12, 2048)},
      {"gpt3-350m", gpt(24, 1024, 16, 2048)},
      {"gpt3-760m", gpt(24, 1536, 16, 2048)},
      {"gpt3-1.3b", gpt(24, 2048, 16, 2048)},
      {"gpt3-2.7b", gpt(32, 2560, 32, 2048)},
      {"gpt3-6.7b", gpt(32, 4096, 32, 2048)},
      {"gpt3-13b", gpt(40, 5120, 40, 2048)},
      {"gpt3-175b", gpt(96, 12288, 96, 2048)},
      {"llama-2-7b", llama_2(32, 4096, 0, 11008)},
      {"llama-2-13b", llama_2(40, 5120, 0, 13824)},
      {"llama-2-70b", llama_2(80, 8192, 8, 28672)},
      {"llama-3-8b", llama_3(32, 4096, 14336)},
      {"llama-3-70b", llama_3(80, 8192, 28672)},
      {"gpt-neo-125m", like_gpt("gpt_neo", 50257, 12, 768, 12)},
      {"gpt-neo-2.7b", like_gpt("gpt_neo", 50257, 32, 2560, 20)},
      {"opt-125m", like_gpt("opt", 50272, 12, 768, 12)},
      {"opt-2.7b", like_gpt("opt", 50272, 32, 2560, 32)},
      {"bert-base", encoder("bert", 12, 768, 12, 3072)},
      {"bert-xlarge", encoder("bert", 24, 2048, 16, 4096)},
      {"roberta-base", encoder("roberta", 12, 768, 12, 3072)},
      {"roberta-xlarge", encoder("roberta", 24, 2048, 16, 8192)},
      {"t5-small", t5_shape(6, 512, 8, 64, 2048)},
      {"t5-3b", t5_shape(24, 1024, 32, 128, 16384)},
      {"wideresnet-28-10", {.family = "wideresnet", .depth = 28, .width = 10, .classes = 100}},
      {"wideresnet-2.4b",
       {.family = "wideresnet", .stages = {6, 8, 46, 6}, .width = 448, .classes = 1000, .norm_group = 8}}};
  return all;
}

}  // namespace braid
