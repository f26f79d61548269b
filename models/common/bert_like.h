// The body that BERT and RoBERTa share: a post-norm encoder that predicts masked tokens.
#pragma once

#include "models/common/text.h"

namespace braid::models {

/// `token_types` is that key's default, and `more` is as for `transformer_keys`.
std::vector<ModelKey> bert_like_keys(int token_types, const std::vector<ModelKey>& more);
void validate_bert_like(const GivenModelKeys& given, const ModelConfig& config);

struct BertLikeOptions {
  /// Positions count from this token's id + 1, and skip that token. With -1 they simply count from 0.
  int64_t position_padding = -1;
  std::optional<Activation> head_activation;  ///< By default, the layers'.
};

void build_bert_like(Model& model, const ModelConfig& config, const BertLikeOptions& options = {});

ModelConfig bert_like_preset(int64_t vocab, int64_t layers, int64_t hidden, int64_t heads, int64_t mlp);

/// All the keys of `config.json` but the vocabulary, the padding token and the positions.
void map_bert_like_config(ConfigMapper& keys, ModelConfig& model);
/// All the names but those of "head.dense" and "head.norm". `body` and `head` are transformers' two modules.
TensorNames bert_like_tensor_names(const ModelConfig& config, const std::string& body,
                                   const std::string& head);

}  // namespace braid::models
