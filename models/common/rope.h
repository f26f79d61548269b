// The keys of rotary position embeddings (RoPE) and their scaling.
#pragma once

#include "models/key.h"
#include "parallel/nn/layers/rotary.h"

namespace braid::models {

/// The keys whose names start with `rope_`.
struct RopeKeys {
  double theta = 0;
  double factor = 0;
  int64_t original_positions = 0;
  std::string type;
  double low_turns = 0;
  double high_turns = 0;
  std::optional<bool> truncate;
  double attention_factor = 0;
  std::vector<double> short_factors;
  std::vector<double> long_factors;
  double fraction = 1;     ///< Only some families take these two.
  double local_theta = 0;  ///< Of the layers with a sliding window, which are then never scaled.
};

/// Those that every rotary family takes. `theta` is the default of `rope_theta`.
std::vector<ModelKey> rope_keys(double theta = 10000);

/// From a completed config. LongRoPE takes its long factors if `model.sequence` exceeds the original
/// positions, whatever the length of a sample.
Rotary rotary_of(const ModelConfig& config);

}  // namespace braid::models
