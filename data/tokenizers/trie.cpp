#include "data/tokenizers/trie.h"

#include <queue>

namespace braid::data::text {

Trie::Trie(std::vector<Entry> entries) : nodes_(1), labels_(1) {
  std::ranges::stable_sort(entries, {}, &Entry::key);
  // The entries that share a node's first `depth` bytes.
  struct Group {
    size_t begin;
    size_t end;
    size_t depth;
  };
  std::queue<Group> groups;
  groups.push({0, entries.size(), 0});
  for (size_t node = 0; node < nodes_.size(); ++node, groups.pop()) {
    auto [at, end, depth] = groups.front();
    for (; at < end && entries[at].key.size() == depth; ++at) {
      nodes_[node].value = entries[at].value;
    }
    nodes_[node].first_child = nodes_.size();
    while (at < end) {
      const size_t begin = at;
      const char label = entries[at].key[depth];
      while (at < end && entries[at].key[depth] == label) {
        ++at;
      }
      if (node == 0) {
        roots_[static_cast<uint8_t>(label)] = nodes_.size();
      }
      groups.push({begin, at, depth + 1});
      labels_.push_back(label);
      nodes_.emplace_back();
      ++nodes_[node].children;
    }
  }
}

}  // namespace braid::data::text
