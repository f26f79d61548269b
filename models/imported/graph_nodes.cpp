#include "models/imported/graph_nodes.h"

#include <limits>

#include "models/imported/allow_list.h"

namespace braid::models {
namespace {

constexpr size_t max_name_bytes = 1024;
constexpr size_t max_list_items = 1 << 16;

SizeExpression read_size(const JsonValue& size, size_t splits) {
  using Kind = SizeExpression::Kind;
  if (size.is_string()) {
    return {.kind = read_keyword<Kind>(size, {{"samples", Kind::samples}, {"positions", Kind::positions}})};
  }
  if (!size.is_list()) {
    return {.number = size.integer()};
  }
  if (size.size() == 2 && size.at(0).string() == "units") {
    return {.kind = Kind::units, .number = read_index(size.at(1), splits, "splits")};
  }
  if (size.size() != 3) {
    throw size.error("it must be an operator with two operands, or \"units\" with a split");
  }
  static const std::map<std::string, Kind> operators = {{"add", Kind::add},           {"mul", Kind::mul},
                                                        {"floordiv", Kind::floordiv}, {"mod", Kind::mod},
                                                        {"min", Kind::min},           {"max", Kind::max}};
  return {.kind = read_keyword(size.at(0), operators),
          .operands = {read_size(size.at(1), splits), read_size(size.at(2), splits)}};
}

NodeArgument read_tagged_argument(const JsonValue& argument, size_t values, size_t splits) {
  if (argument.has("value")) {
    return {ValueNumber{read_index(argument["value"], values, "earlier values")}};
  }
  if (argument.has("size")) {
    return {read_size(argument["size"], splits)};
  }
  if (argument.has("real")) {
    using Limits = std::numeric_limits<double>;
    return {read_keyword<double>(
        argument["real"],
        {{"inf", Limits::infinity()}, {"-inf", -Limits::infinity()}, {"nan", Limits::quiet_NaN()}})};
  }
  if (argument.has("dtype")) {
    static const std::map<std::string, ElementType> types = {
        {"model", ElementType::model},     {"wide", ElementType::wide},
        {"float64", ElementType::float64}, {"bfloat16", ElementType::bfloat16},
        {"float16", ElementType::float16}, {"bool", ElementType::boolean},
        {"uint8", ElementType::uint8},     {"int8", ElementType::int8},
        {"int16", ElementType::int16},     {"int32", ElementType::int32},
        {"int64", ElementType::int64}};
    return {read_keyword(argument["dtype"], types)};
  }
  if (!argument["device"].boolean_or(false)) {
    throw argument.error("it must have one of the keys value, size, real, dtype and device");
  }
  return {RankDevice()};
}

NodeArgument read_argument(const JsonValue& argument, size_t values, size_t splits) {
  if (argument.is_object()) {
    return read_tagged_argument(argument, values, splits);
  }
  if (argument.is_list()) {
    NodeArgument::List list;
    for (const JsonValue& item : bounded_items(argument, max_list_items)) {
      list.push_back(read_argument(item, values, splits));
    }
    return {std::move(list)};
  }
  if (argument.is_bool()) {
    return {argument.boolean()};
  }
  if (argument.is_integer()) {
    return {argument.integer()};
  }
  if (argument.is_number()) {
    return {argument.number()};
  }
  if (argument.is_string()) {
    return {argument.string().empty() ? "" : read_graph_name(argument)};
  }
  return {};
}

}  // namespace

std::string read_graph_name(const JsonValue& name) {
  if (name.string().empty() || name.string().size() > max_name_bytes) {
    throw name.error(fmt::format("it must have from 1 to {} bytes", max_name_bytes));
  }
  return name.string();
}

std::vector<JsonValue> bounded_items(const JsonValue& list, size_t most) {
  if (list.size() > most) {
    throw list.error(fmt::format("it may have at most {} items", most));
  }
  return list.items();
}

int read_index(const JsonValue& index, size_t count, std::string_view plural) {
  if (index.integer() < 0 || index.integer() >= static_cast<int64_t>(count)) {
    throw index.error(fmt::format("there are {} {}, which are numbered from 0", count, plural));
  }
  return static_cast<int>(index.integer());
}

GraphNode read_graph_node(const JsonValue& node, size_t values, size_t splits) {
  GraphNode read{.op = read_graph_name(node["op"]),
                 .source = node["source"].string_or("").substr(0, max_name_bytes)};
  if (!read.op.starts_with("braid.") && !allowed_operator(read.op)) {
    throw node["op"].error("it must be one of Braid's ops, or an allowed operator of LibTorch");
  }
  node["args"].each_member([&](const std::string& name, const JsonValue& argument) {
    read.arguments[name] = read_argument(argument, values, splits);
  });
  return read;
}

}  // namespace braid::models
