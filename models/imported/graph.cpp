#include "models/imported/graph.h"

#include <algorithm>
#include <set>

#include "models/imported/graph_nodes.h"

namespace braid::models {
namespace {

constexpr int64_t graph_version = 1;

// docs/graph-format.md states these.
constexpr size_t max_graph_blocks = 1024;
constexpr size_t max_graph_nodes = 200'000;
constexpr size_t max_block_nodes = 16'384;
constexpr size_t max_graph_parameters = 32'768;
constexpr size_t max_graph_fields = 256;
constexpr size_t max_block_inputs = 256;
constexpr size_t max_graph_labels = 1 << 20;
constexpr size_t max_graph_dimensions = 8;
constexpr int64_t max_graph_positions = 1 << 24;
constexpr int64_t max_graph_count = (int64_t{1} << 31) - 1;
constexpr int64_t max_graph_elements = int64_t{1} << 40;

void require_new(std::set<std::string>& seen, const JsonValue& name) {
  if (!seen.insert(name.string()).second) {
    throw name.error("an earlier item has that name");
  }
}

Shape read_graph_shape(const JsonValue& sizes, bool takes_positions) {
  Shape shape;
  int64_t room = max_graph_elements;
  for (const JsonValue& size : bounded_items(sizes.required(), max_graph_dimensions)) {
    if (takes_positions && size.is_string() && size.string() == "positions") {
      shape.push_back(GraphField::positions);
    } else {
      room /= shape.emplace_back(size.integer(1, std::min(room, max_graph_count)));
    }
  }
  return shape;
}

class GraphReader {
 public:
  explicit GraphReader(JsonValue root) : root_(std::move(root)) {}

  Graph read() && {
    check_version();
    read_task();
    read_fields();
    check_task_fields();
    read_positions();
    read_splits();
    read_parameters();
    read_blocks();
    read_notes();
    return std::move(graph_);
  }

 private:
  void check_version() const {
    if (root_["format"].string() != "braid-graph") {
      throw root_["format"].error("it must be \"braid-graph\"");
    }
    if (root_["version"].integer(1) > graph_version) {
      throw root_["version"].error(
          fmt::format("this Braid reads version {}; upgrade it, or export the model with its own package",
                      graph_version));
    }
  }

  void read_task() {
    graph_.name = read_graph_name(root_["name"]);
    graph_.task = read_keyword<Task>(root_["task"], {{"causal_lm", Task::next_token},
                                                     {"masked_lm", Task::masked_tokens},
                                                     {"sequence_classification", Task::text_classes},
                                                     {"image_classification", Task::images},
                                                     {"custom", Task::custom}});
    graph_.packs = root_["packs"].boolean_or(false);
    if (graph_.packs && !is_text(graph_.task)) {
      throw root_["packs"].error("only the samples of causal_lm and masked_lm can be packed");
    }
    graph_.needs_fp32 = root_["needs_fp32"].boolean_or(false);
    graph_.vocab = root_["vocab"].integer_or(0, 0, max_graph_count);
    graph_.classes = root_["classes"].integer_or(0, 0, max_graph_count);
    graph_.pad_token = root_["pad_token"].integer_or(-1, -1, max_graph_count);
    for (const JsonValue& label : bounded_items(root_["labels"], max_graph_labels)) {
      graph_.labels.push_back(label.string());
    }
  }

  void read_fields() {
    std::set<std::string> names;
    for (const JsonValue& field : bounded_items(root_["fields"], max_graph_fields)) {
      require_new(names, field["name"]);
      graph_.fields.push_back({.name = read_graph_name(field["name"]),
                               .shape = read_graph_shape(field["shape"], /*takes_positions=*/true),
                               .is_real = field["real"].boolean_or(false)});
      if (field["blank"] && !graph_.fields.back().is_real) {
        graph_.fields.back().blank = field["blank"].integer();
      }
    }
    if (graph_.fields.empty()) {
      throw root_["fields"].error("a model needs at least one field");
    }
  }

  // Braid's data formats give these, whatever the graph declares.
  void check_task_fields() const {
    static const std::map<Task, std::vector<std::string>> expected = {
        {Task::next_token, {"tokens", "targets"}},
        {Task::masked_tokens, {"tokens", "length", "targets"}},
        {Task::text_classes, {"tokens", "length", "labels"}},
        {Task::images, {"images", "labels"}}};
    if (graph_.task == Task::custom) {
      return;
    }
    const std::vector<std::string>& names = expected.at(graph_.task);
    if (!std::ranges::equal(graph_.fields, names, {}, &GraphField::name)) {
      throw root_["fields"].error(fmt::format("those of this task are {}", fmt::join(names, ", ")));
    }
    for (size_t index = 0; index < names.size(); ++index) {
      const GraphField& field = graph_.fields[index];
      const bool is_row = field.name == "tokens" || field.name == "targets";
      if (is_row && (field.is_real || field.shape != Shape{GraphField::positions})) {
        throw root_["fields"].at(index).error("it must be an integer for each position");
      }
      if (field.name == "length" && (field.is_real || !field.shape.empty())) {
        throw root_["fields"].at(index).error("it must be one integer");
      }
    }
  }

  void read_positions() {
    const auto has_positions = [](const GraphField& field) {
      return std::ranges::count(field.shape, GraphField::positions) > 0;
    };
    if (std::ranges::none_of(graph_.fields, has_positions)) {
      return;
    }
    const JsonValue positions = root_["positions"];
    if (positions.size() != 2) {
      throw positions.error("it must be the least and the most positions, as a field has them");
    }
    graph_.min_positions = positions.at(0).integer(1, max_graph_positions);
    graph_.max_positions = positions.at(1).integer(graph_.min_positions, max_graph_positions);
  }

  void read_splits() {
    for (const JsonValue& split : bounded_items(root_["splits"], max_graph_parameters)) {
      graph_.splits.push_back({.name = read_graph_name(split["name"]),
                               .count = split["count"].integer(1, max_graph_count),
                               .unit = read_graph_name(split["unit"]),
                               .alignment = split["alignment"].integer_or(1, 1, 1 << 16)});
    }
  }

  GraphParameter read_parameter(const JsonValue& entry) const {
    GraphParameter parameter{.name = read_graph_name(entry["name"]),
                             .shape = read_graph_shape(entry["shape"], /*takes_positions=*/false),
                             .tensor = read_graph_name(entry["tensor"]),
                             .is_transposed = entry["transposed"].boolean_or(false),
                             .momentum = entry["momentum"].number_or(GraphParameter().momentum)};
    if (entry["block"].is_string()) {
      parameter.shared_bucket = read_graph_name(entry["block"]);
    } else {
      parameter.block = read_index(entry["block"], root_["blocks"].size(), "blocks");
    }
    if (entry["role"]) {
      parameter.role = read_keyword<ParameterRole>(entry["role"], {{"trained", ParameterRole::trained},
                                                                   {"frozen", ParameterRole::frozen},
                                                                   {"statistic", ParameterRole::statistic}});
    }
    if (parameter.momentum < 0 || parameter.momentum > 1) {
      throw entry["momentum"].error("it must be from 0 to 1");
    }
    if (parameter.is_transposed && parameter.shape.size() != 2) {
      throw entry["transposed"].error("only a matrix can be stored transposed");
    }
    if (!entry["split"]) {
      return parameter;
    }
    parameter.split = read_index(entry["split"], graph_.splits.size(), "splits");
    parameter.axis = read_index(entry["axis"], parameter.shape.size(), "dimensions");
    if (const int64_t units = graph_.splits[*parameter.split].count;
        parameter.shape[parameter.axis] % units != 0) {
      throw entry["shape"].error(
          fmt::format("dimension {} must be a multiple of its split's {} units", parameter.axis, units));
    }
    return parameter;
  }

  // The parameters of a bucket are consecutive, and so are those of a stored tensor.
  void read_parameters() {
    std::set<std::string> names;
    std::set<std::string> tensors;
    std::set<std::pair<std::optional<int>, std::string>> buckets;
    int64_t elements = 0;
    for (const JsonValue& entry : bounded_items(root_["parameters"], max_graph_parameters)) {
      GraphParameter parameter = read_parameter(entry);
      require_new(names, entry["name"]);
      const GraphParameter* last = graph_.parameters.empty() ? nullptr : &graph_.parameters.back();
      if (!buckets.emplace(parameter.block, parameter.shared_bucket).second &&
          !parameter.shares_bucket_with(*last)) {
        throw entry["block"].error("the parameters of a bucket must be consecutive");
      }
      if (!tensors.insert(parameter.tensor).second && !is_stacked_on(parameter, *last)) {
        throw entry["tensor"].error(
            "parameters that share a tensor must be consecutive, and differ only in their first dimension");
      }
      elements += element_count(parameter.shape);
      if (elements > max_graph_elements) {
        throw entry["shape"].error(fmt::format("a model has at most {} weights", max_graph_elements));
      }
      graph_.parameters.push_back(std::move(parameter));
    }
  }

  static bool is_stacked_on(const GraphParameter& upper, const GraphParameter& lower) {
    const auto inner_split = [](const GraphParameter& parameter) {
      return std::pair(parameter.axis, parameter.axis > 0 ? parameter.split : std::nullopt);
    };
    return upper.tensor == lower.tensor && inner_split(upper) == inner_split(lower) &&
           upper.is_transposed == lower.is_transposed && !upper.shape.empty() &&
           upper.shape.size() == lower.shape.size() &&
           std::equal(upper.shape.begin() + 1, upper.shape.end(), lower.shape.begin() + 1);
  }

  GraphBlock read_block(const JsonValue& entry, const std::set<std::string>& available) const {
    GraphBlock block{.name = read_graph_name(entry["name"]), .kind = read_graph_name(entry["kind"])};
    std::set<std::string> inputs;
    for (const JsonValue& input : bounded_items(entry["inputs"], max_block_inputs)) {
      require_new(inputs, input);
      if (!available.contains(input.string())) {
        throw input.error("no earlier block gives that value");
      }
      block.inputs.push_back(input.string());
    }
    for (const JsonValue& node : bounded_items(entry["nodes"], max_block_nodes)) {
      block.nodes.push_back(read_graph_node(node, block.value_count(), graph_.splits.size()));
    }
    entry["outputs"].each_member([&](const std::string& name, const JsonValue& value) {
      block.outputs[name] = read_index(value, block.value_count(), "values");
    });
    if (block.outputs.empty() || block.outputs.size() > max_block_inputs) {
      throw entry["outputs"].error(fmt::format("a block gives from 1 to {} values", max_block_inputs));
    }
    return block;
  }

  void read_blocks() {
    std::set<std::string> names;
    std::set<std::string> available;
    size_t nodes = 0;
    for (const JsonValue& entry : bounded_items(root_["blocks"], max_graph_blocks)) {
      require_new(names, entry["name"]);
      nodes += entry["nodes"].size();
      if (nodes > max_graph_nodes) {
        throw entry["nodes"].error(fmt::format("a model has at most {} nodes", max_graph_nodes));
      }
      for (const auto& [name, value] : graph_.blocks.emplace_back(read_block(entry, available)).outputs) {
        available.insert(name);
      }
    }
    if (graph_.blocks.empty() || !graph_.blocks.back().outputs.contains(loss_value)) {
      throw root_["blocks"].error("the last one must give \"loss\"");
    }
  }

  void read_notes() {
    root_["aliases"].each_member([&](const std::string& alias, const JsonValue& name) {
      graph_.aliases[alias] = read_graph_name(name);
    });
    for (const JsonValue& layer : bounded_items(root_["replicated"], max_graph_parameters)) {
      graph_.replicated.push_back({.name = layer["name"].string(),
                                   .elements = layer["elements"].integer(0, max_graph_elements),
                                   .reason = layer["reason"].string()});
    }
  }

  JsonValue root_;
  Graph graph_;
};

}  // namespace

Graph parse_graph(std::string_view text, const std::string& subject) {
  const JsonOptions options{
      .subject = subject, .advice = "export the model again", .max_depth = 48, .max_bytes = max_graph_bytes};
  return GraphReader(JsonValue::parse(text, options)).read();
}

}  // namespace braid::models
