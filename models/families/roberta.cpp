// RoBERTa: BERT with positions that count from the padding token's id + 1, and always GELU in the head.
#include "models/common/bert_like.h"

namespace braid::models {
namespace {

constexpr int64_t roberta_vocab = 50265;

void build_roberta(Model& model, const ModelConfig& config) {
  build_bert_like(model, config, {.position_padding = config.pad_token, .head_activation = Activation::gelu});
}

void map_roberta_config(ConfigMapper& keys, ModelConfig& model) {
  keys.size("vocab_size", model.vocab, roberta_vocab);
  keys.token("pad_token_id", model.pad_token, 1);
  if (model.pad_token < 0) {
    throw keys.unsupported("pad_token_id", "an id there");
  }
  // transformers also counts the rows before the first position.
  const int64_t unused = model.pad_token + 1;
  int64_t rows = model.positions + unused;
  keys.size("max_position_embeddings", rows, 512);
  if (rows <= unused) {
    throw keys.unsupported("max_position_embeddings", "more than pad_token_id + 1");
  }
  model.positions = rows - unused;
  map_bert_like_config(keys, model);
}

TensorNames roberta_tensor_names(const ModelConfig& config) {
  TensorNames names = bert_like_tensor_names(config, "roberta", "lm_head");
  names.modules["head.dense"] = "lm_head.dense";
  names.modules["head.norm"] = "lm_head.layer_norm";
  return names;
}

}  // namespace

Family roberta_family() {
  return {.name = "roberta",
          .task = Task::masked_tokens,
          .keys = bert_like_keys(/*token_types=*/1, {common_key("pad_token", 1)}),
          .validate = validate_bert_like,
          .build = build_roberta,
          .has_position_table = true,
          .presets = {{"roberta-base", bert_like_preset(roberta_vocab, 12, 768, 12, 3072)},
                      {"roberta-xlarge", bert_like_preset(roberta_vocab, 24, 2048, 16, 8192)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"RobertaForMaskedLM"},
                                             .map_config = map_roberta_config,
                                             .tensor_names = roberta_tensor_names}};
}

}  // namespace braid::models
