#include "parallel/nn/layers/rotary.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "parallel/nn/layer_support.h"
#include "support/checksum.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

// How much of its unscaled frequency a pair keeps, from 0 to 1. `decay` is the fall in the frequency's
// logarithm from one pair to the next.
double unscaled_share(const Rotary& rotary, double pair, double pairs, double decay) {
  if (rotary.original_positions == 0) {
    return 0;
  }
  const double first_turns = static_cast<double>(rotary.original_positions) / (2 * std::numbers::pi);
  if (rotary.ramp == RotaryRamp::llama3) {
    const double turns = first_turns * std::exp(-decay * pair);
    return std::clamp((turns - rotary.low_turns) / (rotary.high_turns - rotary.low_turns), 0.0, 1.0);
  }
  double start = std::log(first_turns / rotary.high_turns) / decay;
  double end = std::log(first_turns / rotary.low_turns) / decay;
  if (rotary.ramp == RotaryRamp::yarn) {
    start = std::floor(start);
    end = std::ceil(end);
  }
  // As in YaRN's own code, the end is bounded by the features, not the pairs, and an empty ramp is a step.
  start = std::max(start, 0.0);
  end = std::min(end, 2 * pairs - 1);
  return 1 - std::clamp((pair - start) / (end != start ? end - start : 1e-3), 0.0, 1.0);
}

// In radians a position, for each pair.
std::vector<double> rotary_frequencies(const Rotary& rotary, int64_t pairs) {
  if (rotary.frequencies) {
    return rotary.frequencies->values();
  }
  const double decay = std::log(rotary.base) / static_cast<double>(pairs);
  std::vector<double> frequencies(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const auto index = static_cast<double>(pair);
    const double kept = unscaled_share(rotary, index, static_cast<double>(pairs), decay);
    const double divisor = rotary.pair_factors.empty() ? 1 : rotary.pair_factors[pair];
    frequencies[pair] = std::exp(-decay * index) * (kept + (1 - kept) / rotary.factor) / divisor;
  }
  return frequencies;
}

Tensor make_rotary_table(const Rotary& rotary, int64_t pairs, int64_t positions, const Tensor& like) {
  const Tensor frequencies =
      to_device(at::tensor(rotary_frequencies(rotary, pairs), at::kDouble), like.device());
  const Tensor angles = at::arange(positions, frequencies.options()).outer(frequencies);
  const auto finished = [&](const Tensor& x) {
    return x.mul_(rotary.attention_factor).to(kernels::wide_type(like));
  };
  const Tensor sines = finished(angles.sin());
  return at::stack({finished(angles.cos()), sines, sines.neg()});
}

std::string rotary_table_name(const Rotary& rotary, int64_t head_size, int64_t positions) {
  // The binding stops compiling when a member is added, which the name must then include.
  const auto& [base, factor, original_positions, low_turns, high_turns, ramp, pair_factors, attention_factor,
               fraction, frequencies] = rotary;
  if (frequencies) {
    return fmt::format("rotary {} {} {}", positions, frequencies->checksum(), attention_factor);
  }
  return fmt::format("rotary {} {} {} {} {} {} {} {} {} {} {}", positions, head_size, base, factor,
                     original_positions, low_turns, high_turns, static_cast<int>(ramp), pair_factors,
                     attention_factor, fraction);
}

}  // namespace

RotaryFrequencies::RotaryFrequencies(std::vector<double> values)
    : values_(std::move(values)), checksum_(checksum_of(fmt::format("{}", values_))) {}

void check_rotary(const Rotary& rotary, int64_t head_size) {
  if (rotary.fraction == 1 && head_size % 2 != 0) {
    throw bad_input(
        "model.hidden / model.heads is {}, but rotary positions turn pairs of features; make it even",
        head_size);
  }
  const int64_t features = rotary.features(head_size);
  if (features < 2 || features > head_size || features % 2 != 0) {
    throw bad_input(
        "model.rope_fraction is {}, which is {} of a head's {} features, but rotary positions turn pairs; "
        "choose one that gives an even number from 2 to {}",
        rotary.fraction, features, head_size, head_size);
  }
  if (!rotary.pair_factors.empty() && std::ssize(rotary.pair_factors) != features / 2) {
    throw bad_input("LongRoPE has {} factors, but {} pairs of each head's features turn; give one for each",
                    rotary.pair_factors.size(), features / 2);
  }
}

Tensor rotary_table(const Rotary& rotary, int64_t head_size, const Tensor& x, const Context& context) {
  const PackedRow* row = context.packed_row();
  // Packed rows of many lengths share a few tables.
  const auto positions =
      row != nullptr ? static_cast<int64_t>(std::bit_ceil<uint64_t>(row->sequences.longest)) : x.size(1);
  const std::string name = rotary_table_name(rotary, head_size, positions);
  const auto compute = [&] {
    return make_rotary_table(rotary, rotary.features(head_size) / 2, positions, x);
  };
  if (row == nullptr) {
    return constant(name, compute, context.constants);
  }
  return constant(
      name, [&] { return constant(name, compute, context.constants).index_select(1, row->positions); },
      &row->constants);
}

}  // namespace braid
