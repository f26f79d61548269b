#include "models/imported/summary.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "support/text.h"

namespace braid::models {
namespace {

constexpr size_t most_listed_layers = 4;
constexpr size_t most_listed_reasons = 3;

// Some layers, by their generic names, and how many weights they have.
struct LayerGroup {
  std::string label;
  std::vector<std::string> names;
  int64_t elements = 0;
};

// "layers.3.mlp" becomes "layers.*.mlp". Text from the file is also cut short, and kept to one line.
std::string generic_text(std::string text) {
  constexpr size_t most_characters = 200;
  std::ranges::replace(text, '\n', ' ');
  std::vector<std::string> words = split_at(text, " ");
  for (std::string& word : words) {
    std::vector<std::string> parts = split_at(word, ".");
    if (!std::ranges::all_of(parts,
                             [](const std::string& part) { return parse_integer(part).has_value(); })) {
      std::ranges::replace_if(
          parts, [](const std::string& part) { return parse_integer(part).has_value(); }, "*");
    }
    word = fmt::to_string(fmt::join(parts, "."));
  }
  return fmt::format("{:.{}}", fmt::to_string(fmt::join(words, " ")), most_characters);
}

std::vector<LayerGroup> largest_first(const std::map<std::string, LayerGroup>& by_label) {
  std::vector<LayerGroup> groups;
  for (const auto& [label, group] : by_label) {
    LayerGroup& added = groups.emplace_back(group);
    added.label = label;
    std::ranges::sort(added.names);
    added.names.erase(std::ranges::unique(added.names).begin(), added.names.end());
  }
  std::ranges::stable_sort(groups, std::greater(), &LayerGroup::elements);
  return groups;
}

std::string first_few(const std::vector<std::string>& names) {
  const size_t listed = std::min(names.size(), most_listed_layers);
  return fmt::format("{}{}", fmt::join(std::span(names).first(listed), ", "),
                     listed < names.size() ? fmt::format(" and {} more", names.size() - listed) : "");
}

std::string share_of_weights(int64_t elements, const Graph& graph) {
  double total = 0;
  for (const GraphParameter& parameter : graph.parameters) {
    total +=
        parameter.role == ParameterRole::statistic ? 0 : static_cast<double>(element_count(parameter.shape));
  }
  return fmt::format("{:.1f}% of all weights", 100 * static_cast<double>(elements) / std::max(1.0, total));
}

std::string split_sentence(const Graph& graph) {
  std::vector<std::string> labels;
  labels.reserve(graph.splits.size());
  for (const GraphSplit& split : graph.splits) {
    labels.push_back(fmt::format("{} by {}", generic_text(split.name), generic_text(split.unit)));
  }
  std::map<std::string, LayerGroup> groups;
  int64_t elements = 0;
  for (const GraphParameter& parameter : graph.parameters) {
    if (parameter.split && parameter.role != ParameterRole::statistic) {
      groups[labels.at(*parameter.split)].elements += element_count(parameter.shape);
      elements += element_count(parameter.shape);
    }
  }
  if (groups.empty()) {
    return "tensor parallelism splits none of the weights";
  }
  std::vector<std::string> names;
  for (const LayerGroup& group : largest_first(groups)) {
    names.push_back(group.label);
  }
  return fmt::format("tensor parallelism splits {}: {}", share_of_weights(elements, graph), first_few(names));
}

std::vector<std::string> replication_sentences(const Graph& graph) {
  std::map<std::string, LayerGroup> by_reason;
  for (const ReplicatedLayer& layer : graph.replicated) {
    LayerGroup& group = by_reason[generic_text(layer.reason)];
    group.names.push_back(generic_text(layer.name));
    group.elements += layer.elements;
  }
  std::vector<std::string> sentences;
  int64_t unlisted = 0;
  for (const LayerGroup& group : largest_first(by_reason)) {
    if (sentences.size() < most_listed_reasons) {
      sentences.push_back(fmt::format("it replicates {} ({}): {}", first_few(group.names),
                                      share_of_weights(group.elements, graph), group.label));
    } else {
      unlisted += group.elements;
    }
  }
  if (unlisted > 0) {
    sentences.push_back(fmt::format("it replicates another {}, for the reasons that graph.json lists",
                                    share_of_weights(unlisted, graph)));
  }
  return sentences;
}

}  // namespace

std::vector<std::string> parallelism_summary(const Graph& graph) {
  std::vector<std::string> sentences = replication_sentences(graph);
  sentences.insert(sentences.begin(), split_sentence(graph));
  if (graph.max_positions > 0) {
    sentences.emplace_back(graph.packs ? "samples can be packed, so padding costs nothing"
                                       : "samples cannot be packed, so each is padded to model.sequence");
  }
  return sentences;
}

}  // namespace braid::models
