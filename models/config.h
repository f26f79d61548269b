#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace braid {

/// A job's [model] table. What is left empty takes the family's own default.
struct ModelConfig {
  std::string family;
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t vocab = 0;
  int64_t sequence = 0;
  std::optional<int64_t> mlp;
  std::optional<bool> tie_embeddings;
  double dropout = 0;
  double norm_eps = 1e-5;
  double rope_theta = 10000;
  int64_t positions = 0;  ///< The least length of a table of learned positions: that of a preset's.
};

}  // namespace braid
