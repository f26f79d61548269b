// BERT: a post-norm encoder that predicts masked tokens.
#include "models/common/bert_like.h"

namespace braid::models {
namespace {

constexpr int64_t bert_vocab = 30522;

void build_bert(Model& model, const ModelConfig& config) { build_bert_like(model, config); }

void map_bert_config(ConfigMapper& keys, ModelConfig& model) {
  keys.size("vocab_size", model.vocab, bert_vocab);
  keys.token("pad_token_id", model.pad_token, 0);
  keys.size("max_position_embeddings", model.positions, 512);
  map_bert_like_config(keys, model);
}

TensorNames bert_tensor_names(const ModelConfig& config) {
  TensorNames names = bert_like_tensor_names(config, "bert", "cls.predictions");
  names.modules["head.dense"] = "cls.predictions.transform.dense";
  names.modules["head.norm"] = "cls.predictions.transform.LayerNorm";
  return names;
}

}  // namespace

Family bert_family() {
  return {.name = "bert",
          .task = Task::masked_tokens,
          .keys = bert_like_keys(/*token_types=*/2, {common_key("norm_eps", 1e-12)}),
          .validate = validate_bert_like,
          .build = build_bert,
          .has_position_table = true,
          .presets = {{"bert-base", bert_like_preset(bert_vocab, 12, 768, 12, 3072)},
                      {"bert-xlarge", bert_like_preset(bert_vocab, 24, 2048, 16, 4096)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"BertForMaskedLM", "BertForPreTraining"},
                                             .map_config = map_bert_config,
                                             .tensor_names = bert_tensor_names}};
}

}  // namespace braid::models
