#include "parallel/nn/layers/experts.h"

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/expert_costs.h"
#include "parallel/nn/layers/expert_dispatch.h"
#include "parallel/nn/layers/expert_products.h"
#include "parallel/nn/layers/expert_routing.h"
#include "parallel/nn/layers/projection.h"
#include "parallel/nn/sequence_parallel.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

void check_experts(const std::string& name, const ExpertsConfig& config) {
  if (config.active < 1 || config.active > config.experts) {
    throw bad_input("{} sends each token to {} of {} experts; choose from 1 to all of them", name,
                    config.active, config.experts);
  }
  if (!is_gated(config.activation)) {
    throw bad_input("the experts of {} need a gated activation; use swiglu or geglu", name);
  }
}

// Every tensor rank routes all the positions, as it has a part of every expert's features.
Tensor all_positions(const Tensor& x, const Context& context) {
  return context.divided_positions > 0 ? gather_positions(x, context)() : x;
}

// One micro-batch's pass through the layer. Backward sends the tokens to the experts a second time, so what
// is kept until then does not grow with the tokens that other ranks send here.
class ExpertPass {
 public:
  ExpertPass(const MixtureOfExperts::Declaration& layer, const Tensor& x, const Context& context)
      : context_(context),
        routing_(layer, x, context),
        dispatch_(routing_.take_choices(), layer.config.experts, x.device(), context),
        products_(layer, dispatch_.take_arrivals(), dispatch_.send(routing_.weights()), context) {}

  Tensor forward(const Tensor& x) {
    const Tensor sums = dispatch_.combine(products_.forward(dispatch_.send(rows_of(x))), x.scalar_type());
    return sum_tensor_ranks(sums.to(x.scalar_type()).view(x.sizes()), context_)();
  }

  Tensor backward(const Tensor& x, const Tensor& dy) && {
    const Tensor arrived = dispatch_.send(rows_of(x));
    ExpertProducts::Gradients own = std::move(products_).backward(arrived, dispatch_.send(rows_of(dy)));
    const Tensor dx = dispatch_.combine(std::move(own.x), x.scalar_type());
    const Tensor dweights = dispatch_.combine(std::move(own.weights), kernels::wide_type(x));
    sum_over_tensor_group(dweights, context_).wait();
    routing_.backward(rows_of(x), dweights, dx);
    return sum_tensor_ranks(dx.to(x.scalar_type()).view(x.sizes()), context_)();
  }

 private:
  Context context_;
  Routing routing_;
  ExpertDispatch dispatch_;
  ExpertProducts products_;
};

}  // namespace

MixtureOfExperts::MixtureOfExperts(const Scope& scope, const ExpertsConfig& config) {
  check_experts(scope.name(), config);
  const Initializer initializer{.deviation = config.deviation};
  const auto stack = [&](const char* name, Shape shape) {
    return scope.declare({.name = (scope / "experts" / name / "weight").name(),
                          .shape = std::move(shape),
                          .initializer = initializer,
                          .split = aligned_features(config.features, "expert feature").split_along(2),
                          .has_experts = true});
  };
  layer_ = std::make_shared<Declaration>(Declaration{
      .config = config,
      .name = scope.name(),
      .index = scope.expert_layer(config.experts),
      .router = (scope / "router").parameter("weight", {config.experts, config.hidden}, initializer),
      .gate_up = stack("gate_up", {config.experts, 2, config.features, config.hidden}),
      .down = stack("down", {config.experts, config.hidden, config.features})});
}

Tensor MixtureOfExperts::operator()(const Tensor& x, const Context& context) const {
  if (context.trace != nullptr) {
    return record_experts(*layer_, x, context);
  }
  const Tensor input = all_positions(operand(x), context);
  const auto pass = std::make_shared<ExpertPass>(*layer_, input, context);
  return with_backward({x}, pass->forward(input), [=, saved = save_for_backward(x)](const Tensor& dy) {
    const Tensor full = all_positions(saved(), context);
    return std::vector{std::move(*pass).backward(full, all_positions(dy, context))};
  });
}

}  // namespace braid
