// Runs a trained text model for its logits, unsharded and on the CPU.
#pragma once

#include <span>

#include "data/tokenizers/tokenizer.h"
#include "models/config.h"
#include "parallel/nn/layers/key_value_cache.h"
#include "parallel/nn/model.h"
#include "parallel/nn/parameters.h"
#include "parallel/train_state.h"

namespace braid::cli {

using Tokens = std::vector<data::Token>;

/// The fewest positions that a model runs on. Shorter sequences are padded.
int64_t min_context(const models::ModelConfig& config);

/// It follows one sequence. A model that can pack its samples keeps a key/value cache. Any other's blocks may
/// mix positions in any way, so each of its tokens costs a pass over all before it.
class Predictor {
 public:
  /// `config` is completed, and `weights` has each bucket in full. The model must outlive it.
  Predictor(const Model& model, const models::ModelConfig& config, const parallel::Shards& weights);

  /// A masked language model's logits, as [positions, vocabulary].
  at::Tensor masked_logits(const Tokens& tokens) const;

  /// Gives an encoder-decoder its source, before any call of `next_logits`.
  void encode(const Tokens& source);

  /// The logits of the token that follows `tokens`, which have one more at each call. A model without an
  /// encoder sees only as many of the last ones as its context holds. Once that drops any, all the positions
  /// shift with each token, and the cache is of no use.
  at::Tensor next_logits(std::span<const data::Token> tokens);

 private:
  Values fields_for(std::span<const data::Token> tokens) const;
  Context context_for(const Values& fields) const;
  at::Tensor unpacked_logits(std::span<const data::Token> tokens) const;
  at::Tensor packed_logits(std::span<const data::Token> tokens, int64_t first, KeyValueCache* cache);
  at::Tensor run_from(int first_block, Values values, Context context) const;

  const Model& model_;
  Parameters parameters_;
  bool can_cache_;
  int64_t min_context_;
  int64_t max_context_;
  data::Token pad_token_;

  Tokens source_;
  int encoder_blocks_ = 0;  // Those that have run on the source, and need not run again.
  Values encoded_;

  KeyValueCache cache_;
  int64_t cached_positions_ = 0;
  Values constants_;
};

}  // namespace braid::cli
