// Sampling and shuffling: which samples a step takes. That depends only on the seed and the cursors.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "data/datasets/dataset.h"

namespace braid::data {

/// One use of a sample.
struct Draw {
  const Dataset* data = nullptr;
  int64_t index = 0;
  RandomKey key;

  bool operator==(const Draw& other) const {
    return data == other.data && index == other.index && key.bits() == other.key.bits();
  }
};

/// The samples and the lengths of these draws. Each dataset is asked once, for all of its own.
std::vector<Values> load_all(std::span<const Draw> draws);
std::vector<Lengths> lengths_of_all(std::span<const Draw> draws);

/// Corpora that are trained on together. Each is an endless sequence of epochs, with a cursor of its own.
struct Mix {
  struct Source {
    std::unique_ptr<Dataset> data;
    std::optional<double> weight;  ///< Set for all sources or none. With none, an epoch has each sample once.
  };

  std::vector<Source> sources;

  /// The total number of samples, which is one epoch.
  int64_t size() const;
  /// The share of the samples that are drawn from a source.
  double share_of(size_t source) const;
  /// The next `count` samples. It moves the cursors past them.
  std::vector<Draw> draw(std::vector<int64_t>& cursors, int64_t count, bool shuffle, uint64_t seed) const;
};

/// The samples at `positions` of the concatenated sets. Each sample has the same key whenever it is drawn.
std::vector<Draw> draw_in_order(const std::vector<std::unique_ptr<Dataset>>& sets, Range positions,
                                uint64_t seed);

}  // namespace braid::data
