// The arithmetic of the CPU and CUDA kernels, one element at a time. It has no branches and no library
// calls, so that loops over it vectorise, and GPU code can call it too. `Real` is a float, or a register of
// them (kernels/cpu/floats.h).
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/norm_options.h"

namespace braid::kernels {

#ifdef __CUDACC__
// A GPU has instructions for both, which are exact to a few units in the last place.
__device__ inline float fast_exp(float x) { return __expf(x); }
__device__ inline float reciprocal(float x) { return __fdividef(1, x); }
#define BRAID_ELEMENTWISE __device__ inline
#else
#define BRAID_ELEMENTWISE constexpr

/// e^x to about one part in ten million. It gives 0 below -87, so that no subnormal slows the caller.
constexpr float fast_exp(float x) {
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

constexpr float reciprocal(float x) { return 1 / x; }
#endif

constexpr float where(bool condition, float chosen, float otherwise) {
  return condition ? chosen : otherwise;
}
constexpr float magnitude(float x) { return x < 0 ? -x : x; }
/// It gives `b` if either is NaN.
constexpr float larger(float a, float b) { return a > b ? a : b; }

template <class Real>
BRAID_ELEMENTWISE Real sigmoid(const Real& x) {
  return reciprocal(1 + fast_exp(-x));
}

/// GELU is x times the normal distribution function. That is exact with `erf`, and approximate with `tanh`.
enum class GeluForm { tanh, erf };

template <class Real>
BRAID_ELEMENTWISE Real normal_density(const Real& x) {
  return 0.398942280F * fast_exp(-0.5F * x * x);
}

/// The normal distribution function, to within 1e-7 before rounding (Abramowitz and Stegun, 26.2.17).
template <class Real>
BRAID_ELEMENTWISE Real normal_cdf(const Real& x) {
  const Real t = reciprocal(1 + 0.2316419F * magnitude(x));
  const Real series =
      t * (0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
  const Real tail = normal_density(x) * series;
  return where(x < 0, tail, 1 - tail);
}

/// The tanh form's approximation of it, written with (1 + tanh u) / 2 = sigmoid(2u).
template <class Real>
BRAID_ELEMENTWISE Real gelu_gate(const Real& x) {
  return sigmoid(x * (1.59576912F + 1.59576912F * 0.044715F * (x * x)));
}

template <GeluForm Form, class Real>
BRAID_ELEMENTWISE Real gelu_value(const Real& x) {
  return x * (Form == GeluForm::erf ? normal_cdf(x) : gelu_gate(x));
}

template <GeluForm Form, class Real>
BRAID_ELEMENTWISE Real gelu_slope(const Real& x) {
  if constexpr (Form == GeluForm::erf) {
    return normal_cdf(x) + x * normal_density(x);
  } else {
    const Real gate = gelu_gate(x);
    return gate + x * gate * (1 - gate) * (1.59576912F + 3 * 1.59576912F * 0.044715F * (x * x));
  }
}

template <class Real>
BRAID_ELEMENTWISE Real silu_value(const Real& x) {
  return x * sigmoid(x);
}

template <class Real>
BRAID_ELEMENTWISE Real silu_slope(const Real& x) {
  const Real gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

/// The activation of a gated linear unit's gate: SwiGLU's or GeGLU's.
enum class Gate { silu, gelu };

template <Gate Kind, class Real>
BRAID_ELEMENTWISE Real gate_value(const Real& x) {
  return Kind == Gate::silu ? silu_value(x) : gelu_value<GeluForm::tanh>(x);
}

template <Gate Kind, class Real>
BRAID_ELEMENTWISE Real gate_slope(const Real& x) {
  return Kind == Gate::silu ? silu_slope(x) : gelu_slope<GeluForm::tanh>(x);
}

/// Near zero it takes Taylor's series, as the difference would lose its leading digits there.
template <class Real>
BRAID_ELEMENTWISE Real fast_tanh(const Real& x) {
  const Real s = x * x;
  const Real series = x * (1 - s * (1.0F / 3 - s * (2.0F / 15 - s * (17.0F / 315 - s * (62.0F / 2835)))));
  const Real difference = 2 * sigmoid(2 * x) - 1;
  return where(s < 0.09F, series, difference);
}

/// A soft cap, which takes x to limit × tanh(x / limit).
struct SoftCap {
  /// Zero is for no cap, whose `slope_at` is 1, and which must not be applied.
  constexpr explicit SoftCap(double cap)
      : limit(static_cast<float>(cap)), inverse(cap > 0 ? static_cast<float>(1 / cap) : 0) {}

  template <class Real>
  BRAID_ELEMENTWISE Real applied_to(const Real& x) const {
    return limit * fast_tanh(x * inverse);
  }
  /// The derivative where the cap has given `capped`.
  template <class Real>
  constexpr Real slope_at(const Real& capped) const {
    return 1 - (capped * inverse) * (capped * inverse);
  }

  float limit;
  float inverse;
};

/// The statistics that normalising a row needs.
struct RowStatistics {
  float mean = 0;
  float inverse = 1;  ///< The inverse of the standard deviation.

  template <class Real>
  constexpr Real normalised(const Real& value) const {
    return (value - mean) * inverse;
  }

  /// An input's gradient, from that of its normalised value. `common` is the row's mean of those gradients
  /// (0 for RMSNorm), and `along` the mean of their products with the normalised values.
  template <class Real>
  constexpr Real input_gradient(const Real& value, const Real& gradient, float common, float along) const {
    return (gradient - common - normalised(value) * along) * inverse;
  }
};

/// An overflowed variance gives NaN. Zero would silence the row, and hide that training has diverged.
template <class Real>
constexpr Real inverse_deviation(Real variance, Real epsilon) {
  return variance > std::numeric_limits<Real>::max() ? std::numeric_limits<Real>::quiet_NaN()
                                                     : 1 / std::sqrt(variance + epsilon);
}

/// The cross-entropy's gradient for one logit, given its row's log-sum-exp.
BRAID_ELEMENTWISE float logit_gradient(float logit, float log_sum, bool is_target) {
  return fast_exp(logit - log_sum) - (is_target ? 1.0F : 0.0F);
}

/// One optimizer update, with everything that does not vary by element precomputed.
template <class Real>
struct UpdateRule {
  Real gradient_scale = 1;  ///< From clipping and the loss scale.
  Real penalty = 0;         ///< Weight decay that is added to the gradient (Adam, SGD).
  Real shrink = 1;          ///< Weight decay that is applied to the weight (AdamW).
  Real step_size = 0;       ///< The learning rate, over Adam's first bias correction.
  Real keep_first = 0;      ///< The first moment becomes keep_first * itself + add_first * gradient.
  Real add_first = 1;
  Real keep_second = 0;  ///< Likewise the second moment, with the squared gradient.
  Real add_second = 1;
  Real second_scale = 1;  ///< One over the root of Adam's second bias correction.
  Real epsilon = 0;
  bool looks_ahead = false;  ///< Nesterov's momentum: it moves as the first moment would next become.
};

constexpr UpdateRule<float> narrowed(const UpdateRule<double>& rule) {
  const auto f = [](double value) { return static_cast<float>(value); };
  return {f(rule.gradient_scale), f(rule.penalty),   f(rule.shrink),      f(rule.step_size),
          f(rule.keep_first),     f(rule.add_first), f(rule.keep_second), f(rule.add_second),
          f(rule.second_scale),   f(rule.epsilon),   rule.looks_ahead};
}

/// Updates one weight and its first `Moments` moments: plain SGD, SGD with momentum, or Adam.
template <int Moments>
constexpr float updated_weight(const UpdateRule<float>& rule, float weight, float gradient, float* first,
                               float* second) {
  const float g = gradient * rule.gradient_scale + rule.penalty * weight;
  float direction = g;
  if constexpr (Moments >= 1) {
    direction = *first = rule.keep_first * *first + rule.add_first * g;
  }
  if constexpr (Moments == 1) {
    direction = rule.looks_ahead ? g + rule.keep_first * direction : direction;
  }
  if constexpr (Moments == 2) {
    *second = rule.keep_second * *second + rule.add_second * g * g;
    direction /= std::sqrt(*second) * rule.second_scale + rule.epsilon;
  }
  return weight * rule.shrink - rule.step_size * direction;
}

}  // namespace braid::kernels
