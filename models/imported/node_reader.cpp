#include "models/imported/node_reader.h"

#include <cmath>

namespace braid::models {
namespace {

constexpr int output_user = -1;

void add_user(const NodeArgument& argument, int user, std::vector<std::vector<int>>& users) {
  if (const auto* value = argument.get_if<ValueNumber>()) {
    users[value->index].push_back(user);
  } else if (const auto* list = argument.get_if<NodeArgument::List>()) {
    for (const NodeArgument& item : *list) {
      add_user(item, user, users);
    }
  }
}

std::optional<double> finite_number(const NodeArgument& argument) {
  if (const auto* integer = argument.get_if<int64_t>()) {
    return static_cast<double>(*integer);
  }
  const auto* real = argument.get_if<double>();
  return real != nullptr && std::isfinite(*real) ? std::optional(*real) : std::nullopt;
}

}  // namespace

GraphSymbols::GraphSymbols(const ImportedModel& imported, const ModelSpec& declared)
    : model(imported), spec(declared) {
  for (const GraphParameter& parameter : model.graph.parameters) {
    parameters.emplace(parameter.name, static_cast<int>(parameters.size()));
  }
}

BlockSymbols::BlockSymbols(const GraphBlock& compiled) : block(compiled), users(block.value_count()) {
  for (int64_t input = 0; input < std::ssize(block.inputs); ++input) {
    slots.push_back({input, input + 1});
  }
  auto value = static_cast<int>(block.inputs.size());
  for (const GraphNode& node : block.nodes) {
    for (const auto& [name, argument] : node.arguments) {
      add_user(argument, value, users);
    }
    ++value;
  }
  for (const auto& [name, output] : block.outputs) {
    users[output].push_back(output_user);
  }
}

const GraphNode* BlockSymbols::producer(int value) const {
  return value >= std::ssize(block.inputs) ? &block.nodes[value - block.inputs.size()] : nullptr;
}

NodeReader::NodeReader(GraphSymbols& graph, BlockSymbols& block, int value)
    : graph_(graph), block_(block), value_(value), node_(*block.producer(value)) {}

bool NodeReader::ends_model() const {
  const GraphBlock& block = block_.block;
  return &block == &graph().blocks.back() && &node_ == &block.nodes.back() &&
         block.outputs == std::map<std::string, int>{{loss_value, value_}};
}

const NodeArgument* NodeReader::find(const std::string& name) {
  names_read_.insert(name);
  const auto found = node_.arguments.find(name);
  return found != node_.arguments.end() ? &found->second : nullptr;
}

Error NodeReader::must_be(const std::string& name, std::string_view expected) const {
  return bad_input("its argument {} must be {}", name, expected);
}

template <class Type>
const Type* NodeReader::optional(const std::string& name, std::string_view expected) {
  const NodeArgument* argument = find(name);
  return argument != nullptr && !argument->is_null() ? &required<Type>(name, expected) : nullptr;
}

template <class Type>
const Type& NodeReader::required(const std::string& name, std::string_view expected) {
  const NodeArgument* argument = find(name);
  if (argument == nullptr || argument->get_if<Type>() == nullptr) {
    throw must_be(name, expected);
  }
  return *argument->get_if<Type>();
}

bool NodeReader::flag(const std::string& name, bool fallback) {
  const auto* given = optional<bool>(name, "true or false");
  return given != nullptr ? *given : fallback;
}

int64_t NodeReader::integer(const std::string& name, Range allowed, std::optional<int64_t> fallback) {
  const std::string expected = fmt::format("an integer from {} to {}", allowed.begin, allowed.end - 1);
  const auto* given = optional<int64_t>(name, expected);
  if (given == nullptr && fallback) {
    return *fallback;
  }
  if (given == nullptr || !allowed.contains(*given)) {
    throw must_be(name, expected);
  }
  return *given;
}

std::optional<double> NodeReader::optional_number(const std::string& name) {
  const NodeArgument* argument = find(name);
  if (argument == nullptr || argument->is_null()) {
    return std::nullopt;
  }
  if (const std::optional<double> given = finite_number(*argument)) {
    return given;
  }
  throw must_be(name, "a finite number");
}

double NodeReader::number(const std::string& name, std::optional<double> fallback) {
  if (const std::optional<double> given = optional_number(name)) {
    return *given;
  }
  if (!fallback) {
    throw must_be(name, "a finite number");
  }
  return *fallback;
}

std::vector<double> NodeReader::numbers(const std::string& name) {
  constexpr const char* expected = "a list of finite numbers";
  std::vector<double> all;
  if (const auto* list = optional<NodeArgument::List>(name, expected)) {
    for (const NodeArgument& item : *list) {
      const std::optional<double> given = finite_number(item);
      if (!given) {
        throw must_be(name, expected);
      }
      all.push_back(*given);
    }
  }
  return all;
}

std::string NodeReader::text(const std::string& name, const std::optional<std::string>& fallback) {
  if (fallback && optional<std::string>(name, "a string") == nullptr) {
    return *fallback;
  }
  return required<std::string>(name, "a string");
}

std::optional<int> NodeReader::split(const std::string& name) {
  constexpr const char* expected = "the index of a split";
  const auto* index = optional<int64_t>(name, expected);
  if (index == nullptr) {
    return std::nullopt;
  }
  if (*index < 0 || *index >= std::ssize(graph().splits)) {
    throw must_be(name, expected);
  }
  return static_cast<int>(*index);
}

const GraphField* NodeReader::field_named(const std::string& name) const {
  const auto found = std::ranges::find(graph().fields, name, &GraphField::name);
  return found != graph().fields.end() ? &*found : nullptr;
}

int NodeReader::slot_of(ValueNumber value) {
  const Range slots = block_.slots[value.index];
  if (slots.size() != 1) {
    throw bad_input("it reads the value {}, which is {} tensors; choose one with braid.item", value.index,
                    slots.size());
  }
  return slots_read_.emplace_back(slots.begin);
}

int NodeReader::input(const std::string& name) { return slot_of(required<ValueNumber>(name, "a value")); }

std::optional<int> NodeReader::optional_input(const std::string& name) {
  const auto* value = optional<ValueNumber>(name, "a value");
  return value != nullptr ? std::optional(slot_of(*value)) : std::nullopt;
}

Range NodeReader::results_in(const std::string& name) {
  return block_.slots[required<ValueNumber>(name, "a value").index];
}

std::string NodeReader::producer_of(const std::string& name) {
  const GraphNode* producer = block_.producer(required<ValueNumber>(name, "a value").index);
  return producer != nullptr ? producer->op : "";
}

bool NodeReader::is_only_user_of(const std::string& name) {
  return block_.users[required<ValueNumber>(name, "a value").index].size() == 1;
}

const GraphNode* NodeReader::only_user() const {
  const std::vector<int>& users = block_.users[value_];
  return users.size() == 1 ? block_.producer(users.front()) : nullptr;
}

void NodeReader::fuse_with_user() { block_.fused.insert(block_.users[value_].front()); }

ParameterRef NodeReader::parameter_named(const std::string& name, Role role) {
  const auto found = graph_.parameters.find(name);
  if (found == graph_.parameters.end()) {
    throw bad_input("the model has no parameter {:?}", name);
  }
  const ParameterRef parameter{found->second};
  const bool is_statistic = declaration(parameter).role == ParameterRole::statistic;
  if (role != Role::any && is_statistic != (role == Role::statistic)) {
    throw bad_input("{} must {}be a statistic", name, is_statistic ? "not " : "");
  }
  return block_.parameters.emplace_back(parameter);
}

ParameterRef NodeReader::parameter(const std::string& name, Role role) {
  return parameter_named(required<std::string>(name, "a parameter's name"), role);
}

ParameterRef NodeReader::optional_parameter(const std::string& name) {
  return optional<std::string>(name, "a parameter's name") != nullptr ? parameter(name) : ParameterRef();
}

ParameterRef NodeReader::parameter_stack(const std::string& name) {
  constexpr const char* expected = "the names of consecutive parameters of one bucket";
  const auto* names = optional<NodeArgument::List>(name, expected);
  ParameterRef stack;
  for (size_t part = 0; names != nullptr && part < names->size(); ++part) {
    const auto* given = (*names)[part].get_if<std::string>();
    if (given == nullptr) {
      throw must_be(name, expected);
    }
    const ParameterRef next = parameter_named(*given, Role::weight);
    if (!stack) {
      stack = next;
    } else if (next.first == stack.first + stack.count &&
               declaration(next).shares_bucket_with(declaration(stack))) {
      ++stack.count;
    } else {
      throw must_be(name, expected);
    }
  }
  return stack;
}

void NodeReader::use_once(const std::string& key) {
  if (!graph_.used_once.insert(key).second) {
    throw bad_input("an earlier node has {} too, but each needs its own", key);
  }
}

void NodeReader::check_all_read() const {
  for (const auto& [name, argument] : node_.arguments) {
    if (!names_read_.contains(name)) {
      throw bad_input("it takes no argument {:?}", name);
    }
  }
}

}  // namespace braid::models
