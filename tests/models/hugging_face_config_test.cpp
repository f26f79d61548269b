// The configs of the newer families, as they are published, and what Braid refuses in them.
#include "models/hugging_face/config.h"

#include "config/schema/model_table.h"
#include "helpers.h"
#include "parallel/nn/model.h"

namespace braid::models {
namespace {

ModelConfig model_of_config(const std::string& keys) {
  return parse_hugging_face_config("{" + keys + "}", "config.json");
}

// Each differs from its preset only in `sequence`, which is the whole context, and in the padding token.
TEST(HuggingFaceConfig, AsPublishedIsItsPreset) {
  const std::map<std::string, std::string> published = {
      {"qwen3-4b", R"("model_type": "qwen3", "head_dim": 128, "hidden_size": 2560, "intermediate_size": 9728,
          "max_position_embeddings": 40960, "max_window_layers": 36, "num_hidden_layers": 36, "num_key_value_heads": 8,
          "rope_scaling": null, "rope_theta": 1000000, "sliding_window": null, "tie_word_embeddings": true)"},
      {"gemma-2-9b", R"("model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh", "hidden_size": 3584,
          "intermediate_size": 14336, "num_attention_heads": 16, "num_hidden_layers": 42, "num_key_value_heads": 8,
          "cache_implementation": "hybrid", "sliding_window_size": 4096)"},
      {"gemma-3-1b",
       R"("model_type": "gemma3_text", "attn_logit_softcapping": null, "final_logit_softcapping": null,
          "hidden_size": 1152, "intermediate_size": 6912, "max_position_embeddings": 32768, "num_attention_heads": 4,
          "num_key_value_heads": 1, "rope_local_base_freq": 10000, "rope_scaling": null, "sliding_window": 512,
          "sliding_window_pattern": 6, "vocab_size": 262144)"},
      {"gemma-3-27b", R"("model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"],
          "text_config": {"head_dim": 128, "hidden_size": 5376, "intermediate_size": 21504, "model_type": "gemma3_text",
          "num_attention_heads": 32, "num_hidden_layers": 62, "num_key_value_heads": 16, "query_pre_attn_scalar": 168,
          "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}, "vision_config": {})"},
      {"phi-3-mini", R"("model_type": "phi3", "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
          "original_max_position_embeddings": 4096, "rope_scaling": null, "sliding_window": 2047)"},
      {"granite-3.3-8b",
       R"("model_type": "granite", "attention_multiplier": 0.0078125, "embedding_multiplier": 12.0,
          "intermediate_size": 12800, "logits_scaling": 16.0, "max_position_embeddings": 131072, "num_hidden_layers": 40,
          "num_key_value_heads": 8, "residual_multiplier": 0.22, "rms_norm_eps": 1e-05, "rope_theta": 10000000.0,
          "tie_word_embeddings": true, "vocab_size": 49159)"}};
  size_t compared = 0;
  for (const auto& [name, preset] : presets()) {
    if (!published.contains(name)) {
      continue;
    }
    ModelConfig model = model_of_config(published.at(name));
    model.sequence = preset.sequence;
    model.pad_token = preset.pad_token;
    EXPECT_EQ(config::model_settings(model), config::model_settings(preset)) << name;
    ++compared;
  }
  EXPECT_EQ(compared, published.size());
}

TEST(HuggingFaceConfig, ThatWouldNotBeFollowedIsRefused) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"qwen3", R"("attention_bias": true)", "attention_bias"},
      {"qwen3", R"("use_sliding_window": true)", "use_sliding_window"},
      {"qwen3", R"("auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"})", "auto_map"},
      {"qwen3", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"qwen3", R"("rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 0.1})", "llama_4_scaling_beta"},
      {"qwen3", R"("rope_scaling": {"type": "longrope", "short_factor": [1, "2"]})",
       "a list of numbers above 0"},
      {"gemma2", R"("attn_logit_softcapping": -1)", "a number above 0"},
      {"gemma2", R"("num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"])",
       "every Nth"},
      {"gemma2", R"("layer_types": "full_attention")", "every Nth"},
      {"gemma3_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("rope_parameters": {"rope_type": "linear", "factor": 8})",
       "rope_parameters: factor"},
      {"gemma3_text", R"("rope_parameters": {"sliding_attention": {"rope_type": "yarn"}})",
       "sliding_attention: rope_type"},
      {"gemma3", R"("vision_config": {})", "text_config"},
      {"gemma3", R"("text_config": {"model_type": "gemma2"})", "text_config: model_type"},
      {"gemma3", R"("text_config": {}, "quantization_config": {"bits": 4})", "quantization_config"},
      {"phi3", R"("auto_map": {"AutoModelForCausalLM": "own.Phi3ForCausalLM"})", "own.Phi3ForCausalLM"},
      {"phi3", R"("rope_scaling": {"type": "linear", "factor": 2})", R"("linear")"},
      {"phi3", R"("rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1], "long_mscale": 2})",
       "long_mscale"},
      {"phi3", R"("num_hidden_layers": 1, "partial_rotary_factor": 0.1)", "9 of a head's 96 features"},
      {"phi3", R"("lm_head_bias": true)", "lm_head_bias"},
      {"granite", R"("mlp_bias": true)", "mlp_bias"}};
  for (const auto& entry : cases) {
    const std::string keys = fmt::format(R"("model_type": "{}", {})", entry[0], entry[1]);
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {entry[2]}, [&] {
      build_model(model_of_config(keys), Precision::fp32);
    })) << keys;
  }
}

}  // namespace
}  // namespace braid::models
