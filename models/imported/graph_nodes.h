// Reads the nodes of graph.json, for `parse_graph`.
#pragma once

#include <fmt/ranges.h>

#include "models/imported/graph.h"
#include "support/json.h"

namespace braid::models {

/// A string that is neither empty nor too long.
std::string read_graph_name(const JsonValue& name);

/// The items of a list that has at most `most`.
std::vector<JsonValue> bounded_items(const JsonValue& list, size_t most);

/// An index into `count` things, which `plural` names.
int read_index(const JsonValue& index, size_t count, std::string_view plural);

/// What a string stands for.
template <class Meaning>
Meaning read_keyword(const JsonValue& word, const std::map<std::string, Meaning>& meanings) {
  const auto found = meanings.find(word.string());
  if (found == meanings.end()) {
    std::vector<std::string> words;
    words.reserve(meanings.size());
    for (const auto& [known, meaning] : meanings) {
      words.push_back(known);
    }
    throw word.error(fmt::format("it must be one of {}", fmt::join(words, ", ")));
  }
  return found->second;
}

/// It may refer to the first `values` of its block, and to the graph's `splits`.
GraphNode read_graph_node(const JsonValue& node, size_t values, size_t splits);

}  // namespace braid::models
