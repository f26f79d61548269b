#include "models/imported/argument_checks.h"

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "parallel/plan/spec.h"
#include "support/error.h"

namespace braid::models {
namespace {

// The shapes of a recurrent network's weights, in PyTorch's order. An LSTM may project its `hidden` features
// to fewer `outputs`.
std::vector<Shape> recurrent_weight_shapes(int64_t inputs, int64_t hidden, int64_t outputs, int64_t gates,
                                           int64_t cells, int64_t directions, bool has_biases) {
  std::vector<Shape> shapes;
  for (int64_t cell = 0; cell < cells; ++cell) {
    shapes.push_back({gates * hidden, cell < directions ? inputs : directions * outputs});
    shapes.push_back({gates * hidden, outputs});
    shapes.insert(shapes.end(), has_biases ? 2 : 0, {gates * hidden});
    shapes.insert(shapes.end(), outputs != hidden ? 1 : 0, {outputs, hidden});
  }
  return shapes;
}

// nn.LSTM and its relatives check their arguments in Python, and the operators trust them. Those are input,
// hx, params, has_biases, num_layers, dropout, train, bidirectional and batch_first.
template <int64_t Gates>
void check_recurrent(const torch::jit::Stack& stack) {
  const at::Tensor& x = stack[0].toTensor();
  const bool is_lstm = stack[1].isTensorList();
  const std::vector<at::Tensor> states =
      is_lstm ? stack[1].toTensorVector() : std::vector{stack[1].toTensor()};
  const std::vector<at::Tensor> weights = stack[2].toTensorVector();
  const int64_t layers = stack[4].toInt();
  const int64_t directions = stack[7].toBool() ? 2 : 1;
  const auto is_state = [&](const at::Tensor& state) {
    return state.dim() == 3 && state.numel() > 0 && state.dtype() == x.dtype() &&
           state.size(0) == layers * directions && state.size(1) == x.size(stack[8].toBool() ? 0 : 1);
  };
  const auto matches = [&](const at::Tensor& weight, const Shape& shape) {
    return weight.sizes() == shape && weight.dtype() == x.dtype();
  };
  if (x.dim() != 3 || x.numel() == 0 || layers < 1 || layers > std::ssize(weights) ||
      states.size() != (is_lstm ? 2 : 1) || !std::ranges::all_of(states, is_state) ||
      !std::ranges::equal(weights,
                          recurrent_weight_shapes(x.size(2), states.back().size(2), states.front().size(2),
                                                  Gates, layers * directions, directions, stack[3].toBool()),
                          matches)) {
    throw bad_input("its input, states and weights must have one type, and the shapes of its layers");
  }
}

// The arguments are v, g and dim.
void check_weight_norm(const torch::jit::Stack& stack) {
  const at::Tensor& direction = stack[0].toTensor();
  const int64_t dim = stack[2].toInt();
  if (direction.numel() == 0 || stack[1].toTensor().numel() != (dim == -1 ? 1 : direction.size(dim))) {
    throw bad_input("it must have one magnitude for each slice of a weight that is not empty");
  }
}

// The first arguments are query, key and value.
void check_attention_operands(const torch::jit::Stack& stack) {
  if (stack[1].toTensor().size(-2) != stack[2].toTensor().size(-2)) {
    throw bad_input("it must have as many values as keys");
  }
}

// A processor traps on the lowest integer over -1. Only a CPU's tensors are read, as a GPU's would be a wait.
void check_integer_division(const torch::jit::Stack& stack) {
  const at::Tensor dividend = stack[0].isTensor() ? stack[0].toTensor() : at::Tensor();
  if (!dividend.defined() || !dividend.is_cpu() || dividend.is_floating_point() || dividend.numel() == 0) {
    return;
  }
  const auto lowest = dividend.min().item<int64_t>();
  if (lowest == INT64_MIN || (lowest == INT32_MIN && dividend.scalar_type() == at::kInt)) {
    throw bad_input("it divides the lowest integer of its type, which may overflow");
  }
}

}  // namespace

ArgumentCheck argument_check(const c10::OperatorName& op) {
  static const std::map<std::string, ArgumentCheck> checks = {
      {"aten::lstm", check_recurrent<4>},
      {"aten::gru", check_recurrent<3>},
      {"aten::rnn_tanh", check_recurrent<1>},
      {"aten::rnn_relu", check_recurrent<1>},
      {"aten::_weight_norm", check_weight_norm},
      {"aten::scaled_dot_product_attention", check_attention_operands},
      {"aten::div", check_integer_division},
      {"aten::divide", check_integer_division},
      {"aten::floor_divide", check_integer_division},
      {"aten::fmod", check_integer_division},
      {"aten::remainder", check_integer_division}};
  const auto found = checks.find(op.name);
  return found != checks.end() ? found->second : nullptr;
}

}  // namespace braid::models
