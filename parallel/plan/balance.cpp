#include "parallel/plan/balance.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>

namespace braid::parallel {
namespace {

// Sorting alone balances bins of more samples than this, so exchanges are not tried for them.
constexpr size_t most_samples_to_exchange = 64;
constexpr int most_exchanges = 64;

// Divides samples among bins, in proportion to the bins' weights. A bin of weight 0 stays empty.
class Partition {
 public:
  // The costliest sample goes first, each to the bin with the least load so far.
  Partition(Samples samples, const std::vector<double>& costs, const std::vector<int64_t>& weights)
      : costs_(costs) {
    using Entry = std::pair<double, size_t>;
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lightest;
    for (const int64_t weight : weights) {
      if (weight > 0) {
        lightest.emplace(-static_cast<double>(weight), bins_.size());  // The largest bins start.
      }
      bins_.push_back({.weight = static_cast<double>(weight)});
    }
    std::ranges::stable_sort(samples, std::greater(), [&](int64_t sample) { return costs[sample]; });
    for (const int64_t sample : samples) {
      const size_t index = lightest.top().second;
      lightest.pop();
      bins_[index].samples.push_back(sample);
      bins_[index].cost += costs[sample];
      lightest.emplace(bins_[index].load(), index);
    }
    for (int exchanges = 0; exchanges < most_exchanges && relieve_heaviest();) {
      ++exchanges;
    }
  }

  std::vector<Samples> parts() && {
    std::vector<Samples> parts;
    for (Bin& bin : bins_) {
      std::ranges::sort(parts.emplace_back(std::move(bin.samples)));
    }
    return parts;
  }

 private:
  struct Bin {
    double weight = 0;
    double cost = 0;
    Samples samples;

    double load(double change = 0) const { return weight > 0 ? (cost + change) / weight : 0; }
  };

  // Moves a sample from the heaviest bin to the lightest, or swaps two, whichever evens them out most.
  bool relieve_heaviest() {
    Bin& from = *std::ranges::max_element(bins_, {}, [](const Bin& bin) { return bin.load(); });
    Bin& to = *std::ranges::min_element(
        bins_, {}, [](const Bin& bin) { return std::pair(bin.weight == 0, bin.load()); });
    if (&from == &to || from.samples.size() + to.samples.size() > most_samples_to_exchange) {
      return false;
    }
    const auto moved_cost = [&](size_t out, size_t back) {
      return costs_[from.samples[out]] - (back < to.samples.size() ? costs_[to.samples[back]] : 0);
    };
    double best_load = from.load();
    std::optional<std::pair<size_t, size_t>> best;
    for (size_t out = 0; out < from.samples.size(); ++out) {
      for (size_t back = 0; back <= to.samples.size(); ++back) {
        const double load = std::max(from.load(-moved_cost(out, back)), to.load(moved_cost(out, back)));
        if (load < best_load) {
          best_load = load;
          best = {out, back};
        }
      }
    }
    if (!best) {
      return false;
    }
    const auto [out, back] = *best;
    from.cost -= moved_cost(out, back);
    to.cost += moved_cost(out, back);
    if (back < to.samples.size()) {
      std::swap(from.samples[out], to.samples[back]);
    } else {
      to.samples.push_back(std::exchange(from.samples[out], from.samples.back()));
      from.samples.pop_back();
    }
    return true;
  }

  const std::vector<double>& costs_;
  std::vector<Bin> bins_;
};

std::vector<int64_t> replica_shares(const Plan& plan, int64_t batch) {
  std::vector<int64_t> shares = plan.replica_batches;
  for (int replica = static_cast<int>(shares.size()); replica < plan.data; ++replica) {
    shares.push_back(plan.samples_of(replica, batch).size());
  }
  return shares;
}

// An interleaved schedule's memory depends on the count's remainder by the stages, so that stays the same.
int count_increment(const Plan& plan) { return plan.rounds() > 1 ? plan.pipeline : 1; }

// Enough for a batch of the longest samples, divided by count.
int most_micro_batches(const Plan& plan, int64_t batch, const LengthProfile& profile) {
  const int planned = plan.micro_batch_count(batch);
  std::vector<int64_t> shares = plan.replica_batches;
  if (shares.empty()) {
    shares = {plan.largest_share(batch), plan.samples_of(plan.data - 1, batch).size()};
  }
  int64_t most = planned;
  for (const int64_t share : shares) {
    if (share > 0) {
      const int64_t room = profile.guaranteed_samples(plan.largest_micro_batch(batch, share));
      most = std::max(most, ceil_div(share, room));
    }
  }
  return planned + static_cast<int>(round_up(most - planned, count_increment(plan)));
}

// A batch, with what each sample costs.
class CostedBatch {
 public:
  CostedBatch(const Plan& plan, int64_t batch, const LengthProfile& profile,
              const std::vector<Lengths>& samples)
      : plan_(plan), batch_(batch), profile_(profile), shares_(replica_shares(plan, batch)) {
    for (const Lengths& sample : samples) {
      costs_.push_back(profile.cost(sample));
      tokens_.push_back(sample.tokens());
    }
    Samples all(samples.size());
    std::iota(all.begin(), all.end(), 0);
    replicas_ = Partition(std::move(all), costs_, shares_).parts();
  }

  // Nothing if some micro-batch would exceed its capacity.
  std::optional<Assignment> in_micro_batches(int count) const {
    Assignment assignment;
    for (int replica = 0; replica < plan_.data; ++replica) {
      const TokenCounts room = profile_.capacity(plan_.largest_micro_batch(batch_, shares_[replica]));
      assignment.samples.push_back(Partition(replicas_[replica], costs_, Samples(count, 1)).parts());
      for (const Samples& micro_batch : assignment.samples.back()) {
        if (!sum_over(micro_batch, tokens_).fits_in(room)) {
          return std::nullopt;
        }
      }
    }
    return assignment;
  }

  double work_of(const Assignment& assignment) const {
    double work = 0;
    for (int replica = 0; replica < plan_.data; ++replica) {
      const int64_t share = shares_[replica];
      double cost = 0;
      for (const Samples& micro_batch : assignment.samples[replica]) {
        cost += sum_over(micro_batch, costs_);
      }
      if (share > 0) {
        work = std::max(work, cost / static_cast<double>(share) / profile_.imbalance(share, batch_));
      }
    }
    return work;
  }

 private:
  template <class Value>
  static Value sum_over(const Samples& samples, const std::vector<Value>& values) {
    Value sum{};
    for (const int64_t sample : samples) {
      sum = sum + values[sample];
    }
    return sum;
  }

  const Plan& plan_;
  int64_t batch_;
  const LengthProfile& profile_;
  std::vector<int64_t> shares_;
  std::vector<double> costs_;
  std::vector<TokenCounts> tokens_;
  std::vector<Samples> replicas_;
};

}  // namespace

Assignment assign_by_count(const Plan& plan, int64_t samples, int count) {
  Assignment assignment;
  for (int replica = 0; replica < plan.data; ++replica) {
    std::vector<Samples>& micro_batches = assignment.samples.emplace_back();
    for (const Range range : plan.micro_batches(replica, samples, count)) {
      Samples& places = micro_batches.emplace_back(range.size());
      std::iota(places.begin(), places.end(), range.begin);
    }
  }
  return assignment;
}

Assignment assign_by_cost(const Plan& plan, int64_t batch, const LengthProfile& profile,
                          const std::vector<Lengths>& samples) {
  const CostedBatch costed(plan, batch, profile, samples);
  const int most = most_micro_batches(plan, batch, profile);
  int count = plan.micro_batch_count(batch);
  std::optional<Assignment> assignment = costed.in_micro_batches(count);
  while (!assignment && count < most) {
    // Each count needs a program of its own, so large ones grow in large steps.
    count = std::min(most, count + static_cast<int>(round_up(1 + count / 8, count_increment(plan))));
    assignment = costed.in_micro_batches(count);
  }
  if (!assignment) {
    assignment = assign_by_count(plan, std::ssize(samples), most);
  }
  assignment->work = costed.work_of(*assignment);
  return std::move(*assignment);
}

// Once a pipeline is full, further micro-batches only repeat the peak.
int micro_batches_to_peak(const ModelSpec& spec, const Plan& plan, int64_t batch) {
  const int count =
      spec.lengths ? most_micro_batches(plan, batch, *spec.lengths) : plan.micro_batch_count(batch);
  return std::min(count, plan.rounds() > 1 ? 3 * plan.pipeline + count % plan.pipeline : plan.pipeline + 2);
}

}  // namespace braid::parallel
