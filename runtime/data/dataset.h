#pragma once

#include <memory>
#include <span>

#include "parallel/block.h"
#include "runtime/config/job.h"

namespace braid {

/// Samples that any rank can load by number.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  /// The model's fields for these samples, on the host. Two threads may call it at once.
  virtual Values load(std::span<const int64_t> samples) const = 0;
  /// How many losses the model sums over these samples.
  virtual int64_t target_count(std::span<const int64_t> samples) const = 0;
  /// Tells this data from other data. It covers all of a small set, and parts from end to end of a large one.
  virtual std::string fingerprint() const = 0;
};

struct Datasets {
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> validation;  ///< Null if the job has none.
};

/// Opens a job's data. Each rank also reads its `share` of the files' first gibi-token, so that a stray token
/// is found before training starts; one beyond that is found when its sample is loaded.
Datasets open_datasets(const Job& job, Share share);

/// The samples at `positions` of the endless sequence of epochs, each of which is shuffled by its own key.
std::vector<int64_t> samples_at(Range positions, int64_t dataset_size, bool shuffle, uint64_t seed);

}  // namespace braid
