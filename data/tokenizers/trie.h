// A trie, for prefix matching of tokens.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace braid::data::text {

/// Finds the keys that a text starts with. It keeps no reference to them.
class Trie {
 public:
  struct Entry {
    std::string_view key;
    int32_t value;  ///< Not negative.
  };

  Trie() = default;
  /// Of equal keys the last counts. An empty one is never found.
  explicit Trie(std::vector<Entry> entries);

  /// Calls `visit(size, value)` for each key that `text` starts with, the shortest first.
  template <class Visit>
  void each_prefix(std::string_view text, Visit visit) const {
    uint32_t node = text.empty() ? 0 : roots_[static_cast<uint8_t>(text[0])];
    for (size_t size = 1; node != 0; ++size) {
      if (nodes_[node].value >= 0) {
        visit(size, nodes_[node].value);
      }
      node = size < text.size() ? child(nodes_[node], text[size]) : 0;
    }
  }

 private:
  struct Node {
    uint32_t first_child = 0;
    uint32_t children = 0;
    int32_t value = -1;
  };

  uint32_t child(const Node& node, char byte) const {
    const size_t found = std::string_view(labels_.data() + node.first_child, node.children).find(byte);
    return found == std::string_view::npos ? 0 : node.first_child + found;
  }

  /// Breadth first, so that siblings lie side by side. The root is 0, which also stands for none.
  std::vector<Node> nodes_;
  std::vector<char> labels_;
  std::array<uint32_t, 256> roots_{};
};

}  // namespace braid::data::text
