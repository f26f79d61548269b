#include "planner/cost/workload.h"

#include <cmath>
#include <numeric>

#include "parallel/plan/layout.h"
#include "parallel/plan/length_profile.h"

namespace braid::planner {
namespace {

// The standard deviation of the experts' loads that is assumed until they have been measured.
constexpr double usual_load_deviation = 0.3;

// What it would have saved exists only while it runs.
void drop_backward(BlockDescription& block) {
  block.scratch_bytes += block.saved_bytes;
  block.saved_bytes = block.input_bytes = block.deferred_bytes = 0;
}

}  // namespace

Workload::Workload(const ModelSpec& spec, int64_t batch, int moments)
    : spec_(&spec),
      batch_(batch),
      moments_(moments),
      first_trained_block_(spec.first_trained_block()),
      users_(spec.buckets.size()) {
  divided_bytes_.resize(spec.blocks.size() + 1);
  std::map<std::pair<std::string, bool>, int> numbers;
  for (int block = 0; block < spec.block_count(); ++block) {
    const auto [number, is_new] =
        numbers.try_emplace({spec.blocks[block].kind, block < first_trained_block_}, kind_count());
    if (is_new) {
      examples_.push_back(block);
    }
    kinds_.push_back(number->second);
    for (const int bucket : spec.blocks[block].buckets) {
      users_[bucket].push_back(block);
    }
    live_bytes_.push_back(spec.live_bytes(block));
    if (!spec.divides_across(block)) {
      continue;
    }
    divided_bytes_[block] = spec.value_bytes(spec.blocks[block].outputs.front());
  }
  live_bytes_.push_back(0);
  for (int kind = 0; kind < kind_count(); ++kind) {
    std::vector<int>& counts = before_.emplace_back(1, 0);
    for (const int other : kinds_) {
      counts.push_back(counts.back() + (other == kind ? 1 : 0));
    }
  }
}

int64_t Workload::at_capacity(int64_t sample_bytes, int64_t samples) const {
  if (!spec_->lengths) {
    return sample_bytes * samples;
  }
  return static_cast<int64_t>(static_cast<double>(sample_bytes) *
                              spec_->lengths->capacity_in_samples(samples));
}

double Workload::imbalance(int64_t share) const {
  return spec_->lengths ? spec_->lengths->imbalance(share, batch_) : 1;
}

void Workload::set_expert_loads(std::vector<std::vector<double>> loads) {
  expert_loads_ = std::move(loads);
  expert_imbalances_.clear();
}

double Workload::expert_imbalance(int degree) const {
  const auto [entry, is_new] = expert_imbalances_.try_emplace(degree, 0);
  double& imbalance = entry->second;
  if (!is_new) {
    return imbalance;
  }
  if (expert_loads_.empty()) {
    // The largest of N normal values lies about √(2 ln N) deviations above their mean.
    const auto per_rank = static_cast<double>(ceil_div(std::max<int64_t>(1, spec_->expert_count()), degree));
    imbalance = 1 + usual_load_deviation * std::sqrt(2 * std::log(degree) / per_rank);
  }
  for (const std::vector<double>& loads : expert_loads_) {
    double busiest = 0;
    for (int rank = 0; rank < degree; ++rank) {
      const Range own = split(std::ssize(loads), {rank, degree});
      busiest = std::max(busiest, std::reduce(loads.begin() + own.begin, loads.begin() + own.end));
    }
    imbalance +=
        busiest / static_cast<double>(ceil_div(std::ssize(loads), degree) * std::ssize(expert_loads_));
  }
  return imbalance;
}

const std::vector<BlockDescription>& Workload::describe(const BlockShape& shape) const {
  // The key packs the shape and a bit for each option into one number, as this is the search's hottest
  // look-up.
  const int ways = (shape.activation_memory.sequence_parallel ? 2 : 0) +
                   (shape.activation_memory.selective_recompute ? 1 : 0);
  std::vector<BlockDescription>& blocks =
      descriptions_[{shape.context.parts, shape.expert.parts, shape.spare_replicas}]
                   [4 * (shape.samples * (parallel::rank_limit + 1) + shape.tensor.parts) + ways];
  for (int kind = static_cast<int>(blocks.size()); kind < kind_count(); ++kind) {
    blocks.push_back(shape.samples == 0 ? BlockDescription() : spec_->describe(examples_[kind], shape));
    if (!has_backward(kind)) {
      drop_backward(blocks.back());
    }
  }
  return blocks;
}

RankWeights Workload::elements(Range blocks, int tensor, int expert) const {
  Elements& counts = elements_[int64_t{expert} * (parallel::rank_limit + 1) + tensor];
  if (counts.before.empty()) {
    counts.before.emplace_back();
    for (const BlockSpec& block : spec_->blocks) {
      counts.before.push_back(counts.before.back());
      for (const int bucket : block.buckets) {
        RankWeights size;
        size.add(spec_->buckets[bucket], parallel::bucket_elements(*spec_, bucket, {0, tensor}, {0, expert}));
        if (users_[bucket].size() > 1) {
          counts.tied[bucket] = size;
        }
        if (users_[bucket].size() == 1) {
          counts.before.back() = counts.before.back() + size;
        }
      }
    }
  }
  RankWeights total = counts.before[blocks.end] - counts.before[blocks.begin];
  for (const auto& [bucket, size] : counts.tied) {
    if (std::ranges::any_of(users_[bucket], [&](int block) { return blocks.contains(block); })) {
      total = total + size;
    }
  }
  return total;
}

}  // namespace braid::planner
