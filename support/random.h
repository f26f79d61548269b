// Counter-based random numbers. A value depends on its key alone, never on what was drawn before or
// on which rank draws it, which is why weights, data order and dropout do not depend on the plan.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace braid {

/// Sixty-four random bits, from which further keys are derived: `RandomKey(seed).with("order").with(epoch)`.
class RandomKey {
 public:
  RandomKey() = default;
  constexpr explicit RandomKey(uint64_t seed) : bits_(scramble(seed)) {}

  constexpr RandomKey with(int64_t counter) const {
    return RandomKey(bits_ + static_cast<uint64_t>(counter) * stride);
  }

  RandomKey with(std::string_view name) const {
    RandomKey key = with(static_cast<int64_t>(name.size()));
    for (const char letter : name) {
      key = key.with(static_cast<unsigned char>(letter));
    }
    return key;
  }

  uint64_t bits() const { return bits_; }

  /// Uniform over 0 to `bound` - 1.
  int64_t below(int64_t bound) const { return static_cast<int64_t>(bits_ % static_cast<uint64_t>(bound)); }

  /// Standard normal, by the Box-Muller transform. Single precision, so that every precision starts alike.
  float normal() const {
    constexpr float unit = 1.0F / (1U << 24U);
    const float radius = static_cast<float>((bits_ >> 40U) + 1) * unit;
    const float turn = static_cast<float>(bits_ & 0xFFFFFFU) * unit;
    return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
  }

  /// The `index`th of a stream of 32-bit values. It uses 32-bit arithmetic, so loops over it vectorise.
  constexpr uint32_t word(uint32_t index) const {
    return scramble32(scramble32(index + static_cast<uint32_t>(bits_)) ^ static_cast<uint32_t>(bits_ >> 32U));
  }

  /// Where `index` goes in a random permutation of `count` items. It needs no table: a Feistel network
  /// permutes the next power of four, and is applied again while the result is out of range.
  int64_t permute(int64_t index, int64_t count) const {
    const auto half = static_cast<unsigned>(std::bit_width(static_cast<uint64_t>(count)) + 1) / 2;
    const uint64_t mask = (uint64_t{1} << half) - 1;
    auto value = static_cast<uint64_t>(index);
    do {
      for (int round = 0; round < 6; ++round) {
        const uint64_t right = value & mask;
        const uint64_t noise = with(round).with(static_cast<int64_t>(right)).bits();
        value = (right << half) | (((value >> half) ^ noise) & mask);
      }
    } while (value >= static_cast<uint64_t>(count));
    return static_cast<int64_t>(value);
  }

 private:
  // The constants are those of SplitMix64 and of MurmurHash3's finaliser.
  static constexpr uint64_t stride = 0x9E3779B97F4A7C15U;

  static constexpr uint64_t scramble(uint64_t x) {
    x += stride;
    x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31U);
  }

  static constexpr uint32_t scramble32(uint32_t x) {
    x = (x ^ (x >> 16U)) * 0x85EBCA6BU;
    x = (x ^ (x >> 13U)) * 0xC2B2AE35U;
    return x ^ (x >> 16U);
  }

  uint64_t bits_ = 0;
};

}  // namespace braid
