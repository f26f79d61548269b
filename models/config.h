#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/options.h"

namespace braid {

/// A job's [model] table, which docs/models.md explains. A field that is zero, empty or -1 by default takes
/// the family's own value in `completed`.
struct ModelConfig {
  std::string family;
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t vocab = 0;
  int64_t sequence = 0;
  int64_t mlp = 0;
  std::optional<bool> tie_embeddings;
  double dropout = 0;
  double norm_eps = 0;
  double rope_theta = 10000;
  int64_t positions = 0;  ///< The longest sequence that the model is made for.

  int64_t head_size = 0;
  std::string activation;
  double attention_dropout = -1;
  double embedding_dropout = -1;
  int64_t pad_token = -1;
  int64_t window = 0;
  double rope_factor = 1;
  int64_t rope_original_positions = 0;
  double rope_low_turns = 1;
  double rope_high_turns = 4;

  // OPT
  std::optional<bool> post_norm;
  int64_t embedding_size = 0;
  // BERT and RoBERTa
  int64_t token_types = 0;
  // T5
  int64_t decoder_layers = 0;
  int64_t target_sequence = 0;
  int64_t position_buckets = 32;
  int64_t max_distance = 128;
  std::optional<bool> scale_output;

  // WideResNet
  int64_t depth = 0;
  std::vector<int64_t> stages;
  int64_t width = 0;
  int64_t classes = 0;
  int64_t image_size = 0;
  int64_t norm_group = 16;

  Options options;  ///< Of a family that a user's program has added.
};

}  // namespace braid
