// The families of imported models. A graph fixes all but the length of a sample and BatchNorm's groups.
#include "models/common/imported_family.h"

#include <algorithm>

#include "models/common/shared_keys.h"
#include "models/families.h"

namespace braid::models {
namespace {

void validate_imported(const GivenModelKeys& given, ModelConfig& config) {
  const Graph& graph = config.imported->graph;
  if (given.has("norm_group") && !has_batch_norm(graph)) {
    throw given.reject("norm_group", fmt::format("{} has no BatchNorm; remove it", graph.name));
  }
  if (!given.has("sequence")) {
    return;
  }
  if (graph.max_positions == 0) {
    throw given.reject("sequence",
                       fmt::format("the samples of {} have a fixed shape; remove it", graph.name));
  }
  if (graph.min_positions == graph.max_positions && config.sequence != graph.max_positions) {
    throw given.reject("sequence", fmt::format("{} was exported for exactly {} positions; remove it",
                                               graph.name, graph.max_positions));
  }
  if (config.sequence < graph.min_positions || config.sequence > graph.max_positions) {
    throw given.reject("sequence",
                       fmt::format("{} was exported for {} to {} positions; use a length in that range",
                                   graph.name, graph.min_positions, graph.max_positions));
  }
}

std::map<Task, Family> imported_families() {
  ModelKey sequence = common_key("sequence");
  sequence.is_required = false;
  std::map<Task, Family> families;
  for (const Task task :
       {Task::next_token, Task::masked_tokens, Task::text_classes, Task::images, Task::custom}) {
    families[task] = {.name = imported_family_name,
                      .task = task,
                      .keys = {sequence, common_key("norm_group")},
                      .validate = validate_imported,
                      .build = build_imported,
                      .is_imported = true};
  }
  return families;
}

}  // namespace

const Family& imported_family(Task task) {
  static const std::map<Task, Family> families = imported_families();
  return families.at(task);
}

ModelConfig imported_config(std::shared_ptr<const ImportedModel> imported) {
  const Graph& graph = imported->graph;
  return {.family = imported_family_name,
          .vocab = graph.vocab,
          .sequence = graph.max_positions,
          .positions = graph.max_positions,
          .pad_token = graph.pad_token,
          .classes = graph.classes,
          .imported = std::move(imported)};
}

const Family& family_of(const ModelConfig& config) {
  return config.imported ? imported_family(config.imported->graph.task) : family_named(config.family);
}

std::string model_name(const ModelConfig& config) {
  return config.imported ? config.imported->graph.name : config.family;
}

bool needs_fp32(const ModelConfig& config) { return config.imported && config.imported->graph.needs_fp32; }

bool can_pack(const ModelConfig& config) {
  return config.imported ? config.imported->graph.packs : family_of(config).is_transformer();
}

bool has_batch_norm(const Graph& graph) {
  return std::ranges::any_of(graph.blocks, [](const GraphBlock& block) {
    return std::ranges::count(block.nodes, "braid.batch_norm", &GraphNode::op) > 0;
  });
}

std::shared_ptr<const ImportedModel> without_dropout(const ImportedModel& imported) {
  const auto copy = std::make_shared<ImportedModel>(imported);
  for (GraphBlock& block : copy->graph.blocks) {
    for (GraphNode& node : block.nodes) {
      if (node.op.starts_with("braid.") && node.arguments.contains("rate")) {
        node.arguments["rate"] = {0.0};
      }
    }
  }
  return copy;
}

}  // namespace braid::models
