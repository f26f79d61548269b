// What a job's samples of unequal lengths mean for time and memory.
#pragma once

#include "parallel/plan/lengths.h"
#include "parallel/plan/spec.h"

namespace braid {

/// The distribution of a job's lengths. A plan counts samples, and this turns them into tokens and time.
class LengthProfile {
 public:
  /// What the parts of a model cost, as fractions of an average sample's arithmetic.
  struct CostShares {
    double attention = 0;
    double head = 0;
  };

  /// `drawn` are some samples, taken at random.
  LengthProfile(std::vector<Lengths> drawn, LengthLimits limits);
  void set_cost_shares(CostShares shares);

  double mean_tokens(Stream stream) const { return moments_of(stream).mean; }
  TokenCounts longest() const { return limits_.sample; }

  /// The most tokens that a micro-batch may hold, if the plan gives it `samples`. That is room for the
  /// longest sample, for nearly all random sets of `samples`, and for no more than `samples` of the longest.
  TokenCounts capacity(int64_t samples) const;
  /// How many samples always fit in that.
  int64_t guaranteed_samples(int64_t samples) const;
  /// That capacity, in average samples.
  double capacity_in_samples(int64_t samples) const;

  /// Micro-batches that take the time of `samples` average samples, and the most memory that they may.
  Lengths typical(int64_t samples) const;
  Lengths largest(int64_t samples) const;

  /// A sample's arithmetic. The average is 1.
  double cost(const Lengths& sample) const;
  /// The factor by which a replica with `share` samples of each `batch` is slower than a balanced one. It is
  /// over 1 where a batch's longest sample alone costs more than that share.
  double imbalance(int64_t share, int64_t batch) const;

 private:
  struct Moments {
    double mean = 0;
    double deviation = 0;
  };

  const Moments& moments_of(Stream stream) const { return stream == Stream::decoder ? decoder_ : input_; }
  int64_t sequence_count(TokenCounts tokens, int64_t at_least) const;

  std::vector<Lengths> drawn_;  // From the cheapest to the costliest.
  LengthLimits limits_;
  Moments input_;
  Moments decoder_;
  double mean_scores_ = 0;
  double mean_targets_ = 0;
  CostShares shares_;
};

}  // namespace braid
