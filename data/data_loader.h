// Loads each replica's part of a global batch, with prefetching.
#pragma once

#include <future>

#include "data/datasets/mix.h"
#include "parallel/plan/layout.h"

namespace braid::data {

/// A global batch, with one replica's share of it loaded on the host.
struct Batch {
  int64_t samples = 0;
  int64_t targets = 0;
  Range loaded;  ///< The samples that `fields` holds.
  Values fields;
};

/// A sample's fields as the model takes them. It is bad input if one is missing, or has another shape or
/// kind, or an id that the model lacks.
Values load_sample(const Draw& draw, const ModelSpec& spec);

/// Loads a replica's batches. While one is being used, it prefetches the next on another thread.
class DataLoader {
 public:
  /// The layout and the datasets must outlive the loader.
  DataLoader(const parallel::Layout& layout, int rank) : layout_(layout), rank_(rank) {}

  /// An error in prefetching is thrown only if that batch is then asked for.
  Batch take(const std::vector<Draw>& draws);
  void prefetch(const std::vector<Draw>& draws);

 private:
  Batch load(const std::vector<Draw>& draws) const;

  const parallel::Layout& layout_;
  int rank_;
  std::vector<Draw> next_draws_;
  std::future<Batch> next_;
};

}  // namespace braid::data
