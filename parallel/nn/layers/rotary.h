// Rotary position embeddings (RoPE), which rotate pairs of a head's features by angles that grow with the
// position, and the ways of scaling them to a longer context.
#pragma once

#include "parallel/nn/block.h"

namespace braid {

/// How scaling passes from the pairs that turn quickly, which keep their frequencies, to the slow ones.
enum class RotaryRamp {
  llama3,           ///< Linearly in the number of turns.
  yarn,             ///< Linearly in the pair's index, between ends that are rounded outwards to whole pairs.
  yarn_untruncated  ///< The same without the rounding.
};

/// Each pair's frequency, in radians a position.
class RotaryFrequencies {
 public:
  explicit RotaryFrequencies(std::vector<double> values);

  const std::vector<double>& values() const { return values_; }
  /// It names their tables in a cache.
  const std::string& checksum() const { return checksum_; }

 private:
  std::vector<double> values_;
  std::string checksum_;
};

struct Rotary {
  double base = 10000;
  double factor = 1;  ///< RoPE scaling: it divides the frequencies, for a longer context.
  /// Pairs that turn fewer than `low_turns` times within `original_positions` are scaled, those above
  /// `high_turns` are not, and those between follow the ramp. Without this, all are scaled.
  int64_t original_positions = 0;
  double low_turns = 1;
  double high_turns = 4;
  RotaryRamp ramp = RotaryRamp::llama3;
  std::vector<double> pair_factors;  ///< LongRoPE: if given, a further divisor of each pair's frequency.
  double attention_factor = 1;       ///< Multiplies the cosines and the sines.
  double fraction = 1;               ///< Partial rotary: only this much of each head turns, from its start.
  /// If set, they replace all of the above but `attention_factor`.
  std::optional<RotaryFrequencies> frequencies;

  /// How many of a head's features turn.
  int64_t features(int64_t head_size) const {
    return frequencies ? 2 * std::ssize(frequencies->values())
                       : static_cast<int64_t>(static_cast<double>(head_size) * fraction);
  }
};

/// Throws bad input unless it suits heads of that size.
void check_rotary(const Rotary& rotary, int64_t head_size);

/// [3, positions, pairs] for the positions of `x`, packed or not: the cosines, the sines, and the sines for
/// the backward pass. The table has the device and accumulation type of `x`, and is cached in the context.
at::Tensor rotary_table(const Rotary& rotary, int64_t head_size, const at::Tensor& x, const Context& context);

}  // namespace braid
