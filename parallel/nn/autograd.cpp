#include "parallel/nn/autograd.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>

namespace braid {
namespace {

using at::Tensor;
using torch::autograd::variable_list;

class BackwardNode final : public torch::autograd::Node {
 public:
  BackwardNode(GeneralBackward backward, TensorSource recompute)
      : backward_(std::move(backward)), recompute_(std::move(recompute)) {}

  const TensorSource& recompute() const { return recompute_; }

 private:
  // The function is moved out, so that what it saved is freed as soon as it has run.
  variable_list apply(variable_list&& gradients) override {
    recompute_ = nullptr;
    if (std::ranges::none_of(gradients, &Tensor::defined)) {
      return variable_list(num_outputs());
    }
    return std::exchange(backward_, nullptr)(gradients);
  }

  GeneralBackward backward_;
  TensorSource recompute_;
};

// Older releases of LibTorch hold nodes by shared_ptr, and newer ones by intrusive_ptr.
template <class Node>
auto make_node(GeneralBackward backward, TensorSource recompute) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::move(backward), std::move(recompute));
  } else {
    return std::make_shared<Node>(std::move(backward), std::move(recompute));
  }
}

// Stands in the graph for `output` without holding its data, which the next block may not need for long.
Tensor graph_handle(const Tensor& output) {
  Tensor handle = output.new_empty({}).expand(output.sizes()).variable_data();
  torch::autograd::impl::set_gradient_edge(handle, torch::autograd::impl::gradient_edge(output));
  return handle;
}

}  // namespace

Tensor with_backward(const std::vector<Tensor>& inputs, const Tensor& output, Backward backward,
                     TensorSource recompute) {
  GeneralBackward general = [backward = std::move(backward)](const variable_list& gradients) {
    return backward(gradients.front().contiguous());
  };
  return with_general_backward(inputs, {output}, std::move(general), std::move(recompute)).front();
}

std::vector<Tensor> with_general_backward(const std::vector<Tensor>& inputs, std::vector<Tensor> outputs,
                                          GeneralBackward backward, TensorSource recompute) {
  if (!at::GradMode::is_enabled()) {
    return outputs;
  }
  const auto node = make_node<BackwardNode>(std::move(backward), std::move(recompute));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (Tensor& output : outputs) {
    output = untracked(output);
    torch::autograd::set_history(output, node);
  }
  return outputs;
}

TensorSource save_for_backward(const Tensor& x) {
  const auto* producer = dynamic_cast<const BackwardNode*>(x.grad_fn().get());
  if (producer != nullptr && producer->recompute() && x.output_nr() == 0) {
    return producer->recompute();
  }
  return [held = untracked(x).contiguous()] { return held; };
}

void DeferredWeightGradients::run_or_defer(std::function<void()> task) {
  if (work_ != nullptr) {
    work_->push_back(std::move(task));
  } else {
    task();
  }
}

DeferredWeightGradients::Tasks DeferredWeightGradients::collect(const std::function<void()>& pass) {
  Tasks work;
  work_ = &work;
  const auto stop = c10::make_scope_exit([&] { work_ = nullptr; });
  pass();
  return work;
}

BlockGraph BlockGraph::record(const Block& block, Values& values, const Context& context) {
  const at::AutoGradMode recording(true);
  BlockGraph graph;
  for (const std::string& name : block.inputs()) {
    graph.inputs_[name] = untracked(values.at(name)).requires_grad_();
  }
  for (const auto& [name, output] : block.forward(graph.inputs_, context)) {
    values[name] = untracked(output);
    graph.outputs_[name] = output.requires_grad() ? graph_handle(output) : Tensor();
  }
  return graph;
}

void BlockGraph::run(const Block& block, Values& values, const Context& context) {
  const at::NoGradGuard not_recording;
  for (const auto& [name, output] : block.forward(values, context)) {
    values[name] = output;
  }
}

void BlockGraph::backward(Values& gradients) && {
  variable_list outputs;
  variable_list output_gradients;
  for (const auto& [name, output] : std::exchange(outputs_, {})) {
    auto gradient = gradients.extract(name);
    if (gradient.empty() || !output.defined()) {
      continue;
    }
    outputs.push_back(output);
    output_gradients.push_back(std::move(gradient.mapped()));
  }
  // Left to itself, autograd would run a GPU's nodes on one thread that it shares among all the ranks of a
  // process, and the first to wait for a collective would keep the others from joining it.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  if (!outputs.empty()) {
    torch::autograd::backward(outputs, output_gradients);
  }
  for (const auto& [name, input] : std::exchange(inputs_, {})) {
    const Tensor gradient = input.grad().defined() ? input.grad() : input.new_zeros(input.sizes());
    const auto [entry, is_new] = gradients.emplace(name, gradient);
    if (!is_new) {
      entry->second = entry->second.add(gradient);
    }
  }
}

}  // namespace braid
