// The 16-bit formats, with conversions that the vectoriser sees through. Neither has a constructor from
// float, as a temporary of class type would keep a loop scalar. Both round to the nearest, and ties to even.
#pragma once

#include <bit>
#include <cstdint>

namespace braid::kernels::cpu {

class Bf16 {
 public:
  Bf16& operator=(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t nearest_even = bits + 0x7FFFU + ((bits >> 16U) & 1U);
    const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    bits_ = static_cast<uint16_t>((is_nan ? 0x7FC00000U : nearest_even) >> 16U);
    return *this;
  }

  operator float() const { return std::bit_cast<float>(static_cast<uint32_t>(bits_) << 16U); }

 private:
  uint16_t bits_;
};

class Fp16 {
 public:
  Fp16& operator=(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7FFFFFFFU;
    const auto size = std::bit_cast<float>(magnitude);
    const uint32_t normal = (magnitude - bias_gap + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    // The last place of one half is the smallest subnormal, so adding a half does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    const uint32_t beyond = magnitude > 0x7F800000U ? 0x7E00U : infinity;
    const uint32_t rounded = size < 0x1p-14F ? subnormal : size < 0x1p16F ? normal : beyond;
    bits_ = static_cast<uint16_t>(((bits >> 16U) & 0x8000U) | rounded);
    return *this;
  }

  operator float() const {
    const uint32_t bits = bits_;
    const uint32_t magnitude = bits & 0x7FFFU;
    const uint32_t normal = (magnitude << 13U) + (magnitude < infinity ? bias_gap : 2 * bias_gap);
    const auto subnormal =
        std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
    return std::bit_cast<float>(((bits & 0x8000U) << 16U) | (magnitude < 0x400U ? subnormal : normal));
  }

 private:
  static constexpr uint32_t bias_gap = (127U - 15U) << 23U;  // Between the two formats' exponents.
  static constexpr uint32_t infinity = 0x7C00U;

  uint16_t bits_;
};

}  // namespace braid::kernels::cpu
