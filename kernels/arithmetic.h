// The arithmetic of the tuned kernels, one element at a time. It has no branches and no library
// calls, so that loops over it vectorise.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace braid {

/// e^x to about one part in ten million. It gives 0 below -87, so that no subnormal slows the caller.
inline float fast_exp(float x) {
  const float bounded = x < -87.0F ? -87.0F : x > 87.0F ? 87.0F : x;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  const float shifted = bounded * 1.44269504F + 12582912.0F;
  const float n = shifted - 12582912.0F;
  const float r = (bounded - n * 0.693359375F) + n * 2.12194440e-4F;
  const float series =
      1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  const auto power_of_two = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127U) << 23U);
  return x < -87.0F ? 0.0F : series * power_of_two;
}

inline float sigmoid(float x) { return 1 / (1 + fast_exp(-x)); }

/// GELU in its tanh form, written with (1 + tanh u) / 2 = sigmoid(2u).
inline float gelu_gate(float x) { return sigmoid(1.59576912F * x * (1 + 0.044715F * x * x)); }

inline float gelu_value(float x) { return x * gelu_gate(x); }

inline float gelu_slope(float x) {
  const float gate = gelu_gate(x);
  return gate + x * gate * (1 - gate) * 1.59576912F * (1 + 3 * 0.044715F * x * x);
}

inline float silu_value(float x) { return x * sigmoid(x); }

inline float silu_slope(float x) {
  const float gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

/// One optimizer update, with all that does not vary by element worked out.
template <class Real>
struct UpdateRule {
  Real gradient_scale = 1;  ///< From clipping.
  Real penalty = 0;         ///< Weight decay that is added to the gradient (Adam, SGD).
  Real shrink = 1;          ///< Weight decay that is applied to the weight (AdamW).
  Real step_size = 0;       ///< The learning rate, over Adam's first bias correction.
  Real keep_first = 0;      ///< The first moment becomes keep_first * itself + add_first * gradient.
  Real add_first = 1;
  Real keep_second = 0;  ///< Likewise the second moment, with the squared gradient.
  Real add_second = 1;
  Real second_scale = 1;  ///< One over the root of Adam's second bias correction.
  Real epsilon = 0;
};

/// Updates one weight and its first `Moments` moments: plain SGD, SGD with momentum, or Adam.
template <int Moments>
inline float updated_weight(const UpdateRule<float>& rule, float weight, float gradient, float* first,
                            float* second) {
  const float g = gradient * rule.gradient_scale + rule.penalty * weight;
  float direction = g;
  if constexpr (Moments >= 1) direction = *first = rule.keep_first * *first + rule.add_first * g;
  if constexpr (Moments == 2) {
    *second = rule.keep_second * *second + rule.add_second * g * g;
    direction /= std::sqrt(*second) * rule.second_scale + rule.epsilon;
  }
  return weight * rule.shrink - rule.step_size * direction;
}

}  // namespace braid
