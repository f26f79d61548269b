// The floating-point formats of mixed-precision training.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace braid {

/// The number format of working weights and activations.
enum class Precision { fp64, fp32, bf16, fp16 };

inline constexpr std::array all_precisions = {Precision::fp64, Precision::fp32, Precision::bf16,
                                              Precision::fp16};

/// The format of master weights, gradients and moments, which is never narrower than fp32.
inline Precision master_of(Precision precision) {
  return precision == Precision::fp64 ? Precision::fp64 : Precision::fp32;
}

inline int64_t element_bytes(Precision precision) {
  return precision == Precision::fp64 ? 8 : precision == Precision::fp32 ? 4 : 2;
}

inline std::string_view name_of(Precision precision) {
  constexpr std::array names = {"fp64", "fp32", "bf16", "fp16"};
  return names.at(static_cast<size_t>(precision));
}

}  // namespace braid
