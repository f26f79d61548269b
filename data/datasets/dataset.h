// The interface of all datasets, built in or custom.
#pragma once

#include "parallel/nn/block.h"
#include "parallel/plan/lengths.h"

namespace braid {

/// A sample, and the key of one use of it.
struct SampleUse {
  int64_t index = 0;
  RandomKey key;
};

/// Samples that any rank can load by index, from two threads at once.
///
/// Whatever is random in a sample, such as a crop, must come from `key`. It depends on the seed and on the
/// sample's position in the run, and never on the rank that loads it.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  /// One sample's fields, on the host, in the shapes that the model declares.
  virtual Values load(int64_t index, RandomKey key) const = 0;
  /// The number of targets that the loss mask keeps in that sample. A step's loss is divided by the total, so
  /// every rank calls this for the whole global batch.
  virtual int64_t target_count(int64_t /*index*/, RandomKey /*key*/) const { return 1; }
  /// For text: how much of a sample's fields is not padding. With both of these, a model that can pack its
  /// samples computes no padding. Every rank asks for the lengths of the whole global batch.
  virtual Lengths lengths(int64_t /*index*/, RandomKey /*key*/) const { return {}; }
  virtual std::optional<LengthLimits> length_limits() const { return std::nullopt; }
  /// Identifies the data. It covers all of a small dataset, and samples from throughout a large one.
  virtual std::string fingerprint() const;

  /// The data loader asks through these, so that a dataset can work on several samples in parallel. By
  /// default they call `load` or `lengths` for each.
  virtual std::vector<Values> load_all(const std::vector<SampleUse>& samples) const;
  virtual std::vector<Lengths> lengths_of_all(const std::vector<SampleUse>& samples) const;
  /// For messages: "sample 17"
  virtual std::string describe_sample(int64_t index) const;
};

/// Whether `Dataset::fingerprint` reads all of it.
bool fingerprint_covers(const Dataset& data);

}  // namespace braid
