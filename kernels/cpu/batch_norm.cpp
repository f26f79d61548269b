// The tuned BatchNorm. It takes one channel of one group at a time, so its later passes read from the cache.
#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// One channel's planes in the samples of one group.
struct Planes {
  int64_t channel;
  int64_t channels;
  int64_t group;
  Range samples;
  int64_t size;

  int64_t start(int64_t sample) const { return (sample * channels + channel) * size; }
  double count() const { return static_cast<double>(samples.size() * size); }
  float& mean(const Tensor& statistics) const {
    return statistics.data_ptr<float>()[2 * group * channels + channel];
  }
  float& inverse_deviation(const Tensor& statistics) const { return (&mean(statistics))[channels]; }

  // `term` and `value` take the index of a plane's start, and a place within it.
  template <class Target, class Term>
  float average(Target target, const Term& term) const {
    double sum = 0;
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      sum += cpu::sum_over(target, size, [=, plane = start(sample)](auto at) { return term(plane, at); });
    }
    return static_cast<float>(sum / count());
  }

  template <class Target, class T, class Value>
  void fill(Target target, T* out, const Value& value) const {
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      cpu::for_each(target, size,
                    [=, plane = start(sample)](auto at) { store(out + plane, at, value(plane, at)); });
    }
  }
};

template <class Body>
void for_planes(const Tensor& x, int64_t group, const Body& body) {
  const int64_t channels = x.size(1);
  const int64_t size = x.size(2) * x.size(3);
  cpu::run(x, cpu::threads_for(channels, x.size(0) * size), [&](auto target, Share share) {
    const Range mine = split(channels, share);
    for (int64_t first = 0; first < x.size(0); first += group) {
      for (int64_t channel = mine.begin; channel < mine.end; ++channel) {
        body(target,
             Planes{channel, channels, first / group, {first, std::min(first + group, x.size(0))}, size});
      }
    }
  });
}

}  // namespace

Normalised CpuKernels::batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                  const BatchNormOptions& options) const {
  Normalised made{x.new_empty(x.sizes()),
                  weight.new_empty({ceil_div(x.size(0), options.group), 2, x.size(1)})};
  const float floor = options.rectifies ? 0 : -INFINITY;
  for_planes(x, options.group, [&](auto target, const Planes& planes) {
    const auto* in = target.data(x);
    const float mean = planes.average(target, [=](int64_t plane, auto at) { return load(in + plane, at); });
    const float variance = planes.average(target, [=](int64_t plane, auto at) {
      const auto difference = load(in + plane, at) - mean;
      return difference * difference;
    });
    planes.mean(made.statistics) = mean;
    planes.inverse_deviation(made.statistics) =
        inverse_deviation(variance, static_cast<float>(options.epsilon));
    const float gain = weight.data_ptr<float>()[planes.channel] * planes.inverse_deviation(made.statistics);
    const float offset = bias.data_ptr<float>()[planes.channel];
    planes.fill(target, target.data(made.output), [=](int64_t plane, auto at) {
      return larger(floor, (load(in + plane, at) - mean) * gain + offset);
    });
  });
  return made;
}

Tensor CpuKernels::batch_norm_backward(const Tensor& dy, const Tensor& x, const Normalised& made,
                                       const Tensor& weight, const Tensor& weight_gradient,
                                       const Tensor& bias_gradient, const BatchNormOptions& options) const {
  Tensor dx = x.new_empty(x.sizes());
  for_planes(x, options.group, [&](auto target, const Planes& planes) {
    const auto* in = target.data(x);
    const auto* above = target.data(dy);
    auto* out = target.data(dx);
    if (options.rectifies) {
      planes.fill(target, out, [above, y = target.data(made.output)](int64_t plane, auto at) {
        return where(load(y + plane, at) <= 0, 0, load(above + plane, at));
      });
      above = out;
    }
    const RowStatistics statistics{planes.mean(made.statistics), planes.inverse_deviation(made.statistics)};
    const float common =
        planes.average(target, [=](int64_t plane, auto at) { return load(above + plane, at); });
    const float along = planes.average(target, [=](int64_t plane, auto at) {
      return load(above + plane, at) * statistics.normalised(load(in + plane, at));
    });
    weight_gradient.data_ptr<float>()[planes.channel] += static_cast<float>(along * planes.count());
    bias_gradient.data_ptr<float>()[planes.channel] += static_cast<float>(common * planes.count());
    const float gain = weight.data_ptr<float>()[planes.channel];
    planes.fill(target, out, [=](int64_t plane, auto at) {
      return gain * statistics.input_gradient(load(in + plane, at), load(above + plane, at), common, along);
    });
  });
  return dx;
}

}  // namespace braid::kernels
