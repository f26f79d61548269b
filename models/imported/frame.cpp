#include "models/imported/frame.h"

#include "kernels/kernels.h"
#include "parallel/nn/parameters.h"
#include "support/error.h"

namespace braid::models {
namespace {

// The quotient and the remainder, as Python has them.
std::pair<int64_t, int64_t> floor_divided(int64_t dividend, int64_t divisor) {
  if (divisor == 0 || (dividend == INT64_MIN && divisor == -1)) {
    throw bad_input("a size divides {} by {}", dividend, divisor);
  }
  const int64_t remainder = dividend % divisor;
  if (remainder != 0 && (remainder < 0) != (divisor < 0)) {
    return {dividend / divisor - 1, remainder + divisor};
  }
  return {dividend / divisor, remainder};
}

int64_t combined_size(SizeExpression::Kind kind, int64_t left, int64_t right) {
  using Kind = SizeExpression::Kind;
  switch (kind) {
    case Kind::floordiv:
      return floor_divided(left, right).first;
    case Kind::mod:
      return floor_divided(left, right).second;
    case Kind::min:
      return std::min(left, right);
    case Kind::max:
      return std::max(left, right);
    default:
      break;
  }
  int64_t result = 0;
  if (kind == Kind::add ? __builtin_add_overflow(left, right, &result)
                        : __builtin_mul_overflow(left, right, &result)) {
    throw bad_input("a size that is computed from {} and {} overflows", left, right);
  }
  return result;
}

}  // namespace

Frame::Frame(const Graph& model, const Context& running, int slot_count)
    : graph(model), context(running), slots(slot_count) {
  const at::Tensor& first = context.field(graph.fields.front().name);
  samples = first.size(0);
  device = first.device();
  for (const GraphField& field : graph.fields) {
    if (const auto axis = std::ranges::find(field.shape, GraphField::positions); axis != field.shape.end()) {
      positions = context.field(field.name).size(1 + (axis - field.shape.begin()));
      break;
    }
  }
}

int64_t Frame::evaluate(const SizeExpression& size) const {
  using Kind = SizeExpression::Kind;
  switch (size.kind) {
    case Kind::number:
      return size.number;
    case Kind::samples:
      return samples;
    case Kind::positions:
      return positions;
    case Kind::units:
      return units(static_cast<int>(size.number)).size();
    default:
      return combined_size(size.kind, evaluate(size.operands[0]), evaluate(size.operands[1]));
  }
}

Range Frame::units(int split) const {
  const GraphSplit& whole = graph.splits[split];
  const Range own = braid::split(whole.count, context.tensor, whole.alignment);
  if (own.empty()) {
    throw bad_input("the split {} has {} units, which leaves none for some of {} tensor ranks", whole.name,
                    whole.count, context.tensor.parts);
  }
  return own;
}

at::ScalarType Frame::type(ElementType element) const {
  const Precision precision = context.parameters->spec().precision;
  switch (element) {
    case ElementType::model:
      return kernels::scalar_type(precision);
    case ElementType::wide:
      return kernels::scalar_type(master_of(precision));
    case ElementType::float64:
      return at::kDouble;
    case ElementType::bfloat16:
      return at::kBFloat16;
    case ElementType::float16:
      return at::kHalf;
    case ElementType::boolean:
      return at::kBool;
    case ElementType::uint8:
      return at::kByte;
    case ElementType::int8:
      return at::kChar;
    case ElementType::int16:
      return at::kShort;
    case ElementType::int32:
      return at::kInt;
    case ElementType::int64:
      break;
  }
  return at::kLong;
}

}  // namespace braid::models
