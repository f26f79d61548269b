#include "parallel/nn/layers/linear.h"

#include "parallel/nn/layers/projection.h"

namespace braid {

using at::Tensor;

Linear::Linear(const Scope& scope, int64_t inputs, int64_t outputs, LinearOptions options)
    : weight_(scope.parameter("weight", {outputs, inputs}, {.deviation = options.deviation})),
      bias_(options.bias ? scope.parameter("bias", {outputs}, {}) : ParameterRef()) {}

Tensor Linear::operator()(const Tensor& x, const Context& context) const {
  return project(x, {weight_, bias_, ProjectionSplit::none}, context);
}

ColumnLinear::ColumnLinear(const Scope& scope, int64_t inputs, const std::vector<Output>& outputs,
                           LinearOptions options) {
  const auto declare = [&](const std::string& name, const Shape& rest, float deviation) {
    ParameterRef stacked{.count = static_cast<int>(outputs.size())};
    for (const auto& [output, features, gain] : outputs) {
      const ParameterRef part = (scope / output)
                                    .parameter(name, batched(features.size(), rest),
                                               {.deviation = gain * deviation}, features.split_along(0));
      if (!stacked) {
        stacked.first = part.first;
      }
    }
    return stacked;
  };
  weight_ = declare("weight", {inputs}, options.deviation);
  if (options.bias) {
    bias_ = declare("bias", {}, 0);
  }
}

Tensor ColumnLinear::operator()(const Tensor& x, const Context& context) const {
  return project(x, {weight_, bias_, ProjectionSplit::column}, context);
}

RowLinear::RowLinear(const Scope& scope, const Features& inputs, int64_t outputs, LinearOptions options)
    : weight_(scope.parameter("weight", {outputs, inputs.size()}, {.deviation = options.deviation},
                              inputs.split_along(1))),
      bias_(options.bias ? scope.parameter("bias", {outputs}, {}) : ParameterRef()) {}

Tensor RowLinear::operator()(const Tensor& x, const Context& context) const {
  return project(x, {weight_, bias_, ProjectionSplit::row}, context);
}

}  // namespace braid
