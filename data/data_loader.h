// Loads each replica's part of a global batch, with prefetching.
#pragma once

#include <future>

#include "data/datasets/mix.h"
#include "parallel/nn/micro_batch.h"
#include "parallel/plan/layout.h"

namespace braid::data {

/// A global batch, with one replica's share of it loaded on the host. Every rank has the same numbers.
struct Batch {
  int64_t samples = 0;
  int64_t targets = 0;
  int64_t input_tokens = 0;  ///< Without padding. Zero unless the data is text.
  double work = 1;           ///< As in `parallel::Assignment`.
  std::vector<MicroBatch> micro_batches;

  int micro_batch_count() const { return static_cast<int>(micro_batches.size()); }
};

/// A sample's fields as the model takes them. It is bad input if one is missing, or has another shape or
/// kind, or an id that the model lacks.
Values load_sample(const Draw& draw, const ModelSpec& spec);

/// Loads a replica's batches. While one is being used, it prefetches the next on another thread.
class DataLoader {
 public:
  /// The layout and the datasets must outlive the loader. No batch has more than `batch` samples.
  DataLoader(const parallel::Layout& layout, int rank, int64_t batch)
      : layout_(layout), rank_(rank), batch_(batch) {}

  /// An error in prefetching is thrown only if that batch is then asked for.
  Batch take(const std::vector<Draw>& draws);
  void prefetch(const std::vector<Draw>& draws);

 private:
  Batch load(const std::vector<Draw>& draws) const;

  const parallel::Layout& layout_;
  int rank_;
  int64_t batch_;
  std::vector<Draw> next_draws_;
  std::future<Batch> next_;
};

}  // namespace braid::data
