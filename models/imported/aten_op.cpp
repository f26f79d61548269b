// Calls LibTorch's operators through the dispatcher, with arguments that are checked against their schemas.
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "models/imported/allow_list.h"
#include "models/imported/argument_checks.h"
#include "models/imported/ops.h"

namespace braid::models {
namespace {

using c10::IValue;
using c10::TypeKind;

// An argument's value in one run.
using ArgumentSource = std::function<IValue(const Frame&)>;

ArgumentSource fixed_argument(IValue value) {
  return [value = std::move(value)](const Frame& /*frame*/) { return value; };
}

ArgumentSource rank_device() {
  return [](const Frame& frame) { return IValue(frame.device); };
}

// A number that takes part in type promotion as Python's do, and not as a tensor.
at::Tensor wrapped_number(const at::Scalar& number) {
  at::Tensor tensor = c10::scalar_to_tensor(number);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

std::optional<at::Scalar> literal_number(const NodeArgument& argument) {
  if (const auto* flag = argument.get_if<bool>()) {
    return *flag;
  }
  if (const auto* integer = argument.get_if<int64_t>()) {
    return *integer;
  }
  const auto* real = argument.get_if<double>();
  return real != nullptr ? std::optional<at::Scalar>(*real) : std::nullopt;
}

// A literal or a size, as `convert` boxes it. Empty for any other argument.
ArgumentSource number_argument(const NodeArgument& argument, IValue (*convert)(const at::Scalar&)) {
  if (const auto* size = argument.get_if<SizeExpression>()) {
    return [size = *size, convert](const Frame& frame) { return convert(frame.evaluate(size)); };
  }
  const std::optional<at::Scalar> number = literal_number(argument);
  return number ? fixed_argument(convert(*number)) : nullptr;
}

// Kernels check a list's element type, so a list of boxed values will not do.
template <class Element>
ArgumentSource typed_list(std::vector<ArgumentSource> items) {
  return [items = std::move(items)](const Frame& frame) {
    c10::List<Element> list;
    list.reserve(items.size());
    for (const ArgumentSource& item : items) {
      list.push_back(item(frame).to<Element>());
    }
    return IValue(std::move(list));
  };
}

ArgumentSource bind_argument(const NodeArgument& argument, const c10::TypePtr& type, int32_t length,
                             NodeReader& node);

// As in Python, one number may stand for a list whose `length` the schema gives.
ArgumentSource bind_list(const NodeArgument& argument, const c10::TypePtr& element, int32_t length,
                         NodeReader& node) {
  const auto* given = argument.get_if<NodeArgument::List>();
  if (given == nullptr && length == 0) {
    return nullptr;
  }
  std::vector<ArgumentSource> items;
  for (const NodeArgument& item : given != nullptr ? *given : NodeArgument::List(length, argument)) {
    if (!items.emplace_back(bind_argument(item, element, 0, node))) {
      return nullptr;
    }
  }
  switch (element->kind()) {
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      return typed_list<int64_t>(std::move(items));
    case TypeKind::FloatType:
      return typed_list<double>(std::move(items));
    case TypeKind::BoolType:
      return typed_list<bool>(std::move(items));
    case TypeKind::TensorType:
      return typed_list<at::Tensor>(std::move(items));
    default:
      return *element == *c10::OptionalType::ofTensor()
                 ? typed_list<std::optional<at::Tensor>>(std::move(items))
                 : nullptr;
  }
}

ArgumentSource bind_tensor(const NodeArgument& argument, NodeReader& node) {
  if (const auto* value = argument.get_if<ValueNumber>()) {
    return [slot = node.slot_of(*value)](const Frame& frame) { return IValue(frame.slots[slot]); };
  }
  return number_argument(argument, [](const at::Scalar& number) { return IValue(wrapped_number(number)); });
}

ArgumentSource bind_element_type(const NodeArgument& argument) {
  const auto* element = argument.get_if<ElementType>();
  if (element == nullptr) {
    return nullptr;
  }
  return [element = *element](const Frame& frame) { return IValue(frame.type(element)); };
}

// Empty if the argument is not of that type. LibTorch trusts the numbers that stand for its enumerations, so
// a layout or a memory format can only be left out.
ArgumentSource bind_argument(const NodeArgument& argument, const c10::TypePtr& type, int32_t length,
                             NodeReader& node) {
  switch (type->kind()) {
    case TypeKind::OptionalType:
      return argument.is_null() ? fixed_argument({})
                                : bind_argument(argument, type->containedType(0), length, node);
    case TypeKind::ListType:
      return bind_list(argument, type->containedType(0), length, node);
    case TypeKind::TensorType:
      return bind_tensor(argument, node);
    case TypeKind::NumberType:
      return number_argument(argument, [](const at::Scalar& number) { return IValue(number); });
    case TypeKind::FloatType:
      return number_argument(argument, [](const at::Scalar& number) { return IValue(number.toDouble()); });
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      return argument.get_if<double>() == nullptr
                 ? number_argument(argument, [](const at::Scalar& number) { return IValue(number.toLong()); })
                 : nullptr;
    case TypeKind::BoolType:
      return number_argument(argument, [](const at::Scalar& number) { return IValue(number.toBool()); });
    case TypeKind::StringType:
      return argument.get_if<std::string>() != nullptr ? fixed_argument(*argument.get_if<std::string>())
                                                       : nullptr;
    case TypeKind::ScalarTypeType:
      return bind_element_type(argument);
    case TypeKind::DeviceObjType:
      return argument.get_if<RankDevice>() != nullptr ? rank_device() : nullptr;
    default:
      return nullptr;
  }
}

// Whether it is left out, null, false or zero.
bool is_switched_off(const NodeArgument* argument) {
  if (argument == nullptr || argument->is_null()) {
    return true;
  }
  const std::optional<at::Scalar> number = literal_number(*argument);
  return number && number->toDouble() == 0;
}

ArgumentSource bind_formal(const c10::Argument& formal, NodeReader& node) {
  static const std::map<std::string, const char*> forbidden = {
      {"dropout", "draw random numbers that depend on the plan"},
      {"dropout_p", "draw random numbers that depend on the plan"},
      {"running_mean", "change it"},
      {"running_var", "change it"},
      {"scale_grad_by_freq", "make a gradient depend on the micro-batch"},
      {"sparse", "give a sparse gradient"},
      {"sparse_grad", "give a sparse gradient"},
      {"batch_sizes", "read memory by it, unchecked"}};
  const NodeArgument* given = node.find(formal.name());
  // A zero would stand for a tensor where the schema has one.
  const bool is_tensor = formal.type()->isSubtypeOf(*c10::OptionalType::ofTensor());
  const bool is_used = is_tensor ? given != nullptr && !given->is_null() : !is_switched_off(given);
  if (const auto harm = forbidden.find(formal.name()); harm != forbidden.end() && is_used) {
    throw bad_input("it may not have the argument {}, as it would {}", formal.name(), harm->second);
  }
  if (formal.name() == "device" && is_switched_off(given)) {
    return rank_device();
  }
  if (given == nullptr && formal.default_value()) {
    return fixed_argument(*formal.default_value());
  }
  const NodeArgument null;
  ArgumentSource source =
      bind_argument(given != nullptr ? *given : null, formal.real_type(), formal.N().value_or(0), node);
  if (!source) {
    throw node.must_be(formal.name(), "of the type " + formal.real_type()->str());
  }
  return source;
}

c10::OperatorHandle find_operator(const std::string& op) {
  std::optional<c10::OperatorHandle> found;
  if (const std::optional<AtenName> name = allowed_operator(op)) {
    found = c10::Dispatcher::singleton().findSchema({"aten::" + name->name, name->overload});
  }
  if (!found) {
    throw bad_input("this LibTorch has no such operator");
  }
  const c10::FunctionSchema& schema = found->schema();
  if (schema.is_mutable()) {
    throw bad_input("it changes an argument");
  }
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == TypeKind::TensorType;
  };
  if (schema.returns().empty() || !std::ranges::all_of(schema.returns(), is_tensor)) {
    throw bad_input("it does not give a fixed number of tensors");
  }
  return *found;
}

}  // namespace

CompiledNode compile_aten(NodeReader& node) {
  const c10::OperatorHandle handle = find_operator(node.op());
  std::vector<ArgumentSource> arguments;
  for (const c10::Argument& formal : handle.schema().arguments()) {
    arguments.push_back(bind_formal(formal, node));
  }
  const auto run = [handle, arguments = std::move(arguments),
                    check = argument_check(handle.operator_name())](Frame& frame) {
    torch::jit::Stack stack;
    stack.reserve(arguments.size());
    for (const ArgumentSource& argument : arguments) {
      stack.push_back(argument(frame));
    }
    if (check != nullptr) {
      check(stack);
    }
    handle.callBoxed(stack);
    NodeResults results;
    for (IValue& result : stack) {
      results.push_back(std::move(result).toTensor());
    }
    return results;
  };
  return {.run = run, .result_count = static_cast<int>(handle.schema().returns().size())};
}

}  // namespace braid::models
