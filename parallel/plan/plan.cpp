#include "parallel/plan/plan.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "support/text.h"

namespace braid::parallel {
namespace {

int block_total(const Plan& plan) {
  return std::accumulate(plan.stage_blocks.begin(), plan.stage_blocks.end(), 0);
}

struct SplitUnits {
  int64_t count = INT64_MAX;
  std::string unit;
};

// The parameter with the fewest units, such as heads, limits the tensor-parallel degree.
SplitUnits fewest_split_units(const ModelSpec& spec) {
  SplitUnits fewest;
  for (const ParameterSpec& parameter : spec.parameters) {
    if (const auto& rule = parameter.split) {
      const int64_t count = parameter.shape[rule->axis] / rule->granule;
      if (count < fewest.count) {
        fewest = {count, rule->unit};
      }
    }
  }
  return fewest;
}

}  // namespace

void Plan::set_stage_tensor(std::vector<int> degrees) {
  pipeline = static_cast<int>(degrees.size());
  tensor = std::ranges::max(degrees);
  stage_tensor = std::ranges::min(degrees) < tensor ? std::move(degrees) : std::vector<int>();
}

int Plan::ranks_per_replica() const {
  return stage_tensor.empty() ? tensor * pipeline
                              : std::accumulate(stage_tensor.begin(), stage_tensor.end(), 0);
}

int Plan::expert_shard_degree() const {
  return replicate_degree() > 1 ? std::gcd(expert_replicas(), std::max(1, shard_degree() / expert))
                                : expert_replicas();
}

bool Plan::uses(int rank) const {
  return rank_order.empty() ? rank < ranks()
                            : std::ranges::any_of(rank_order, [&](Range run) { return run.contains(rank); });
}

std::vector<int> Plan::working_ranks() const {
  std::vector<int> working;
  for (const Range run : rank_order.empty() ? std::vector<Range>{{0, ranks()}} : rank_order) {
    for (auto rank = static_cast<int>(run.begin); rank < run.end; ++rank) {
      working.push_back(rank);
    }
  }
  if (!std::ranges::is_sorted(working)) {
    std::ranges::sort(working);
  }
  return working;
}

// A stage's larger chunks come first, and the last stage's last. So if the stages have equal layers, and the
// model's ends on top of those, the chunks have too.
std::vector<Range> Plan::chunks() const {
  std::vector<Range> runs;
  Range run;
  for (int round = 0; round < rounds(); ++round) {
    for (int stage = 0; stage < pipeline; ++stage) {
      const int part = stage + 1 < pipeline ? round : rounds() - 1 - round;
      run = {run.end, run.end + split(stage_blocks[stage], {part, rounds()}).size()};
      runs.push_back(run);
    }
  }
  return runs;
}

Range Plan::blocks_of(int stage) const {
  const int first = std::accumulate(stage_blocks.begin(), stage_blocks.begin() + stage, 0);
  return {first, first + stage_blocks[stage]};
}

int64_t Plan::recomputed_layers(int stage) const {
  if (!stage_recompute.empty()) {
    return stage_recompute[stage];
  }
  return recomputed_count(layers_among(blocks_of(stage), block_total(*this)), recompute);
}

void Plan::recompute_by_stage(const std::vector<int>& counts) {
  const double layers = std::max(1, block_total(*this) - 2);
  recompute = std::round(std::accumulate(counts.begin(), counts.end(), 0) / layers * 1e4) / 1e4;
  stage_recompute.clear();
  for (int stage = 0; stage < pipeline && stage_recompute.empty(); ++stage) {
    if (recomputed_layers(stage) != counts[stage]) {
      stage_recompute = counts;
    }
  }
}

Range Plan::samples_of(int replica, int64_t samples) const {
  if (replica_batches.empty()) {
    return split(samples, {replica, data}, sample_group);
  }
  const auto middle = replica_batches.begin() + replica;
  const int64_t before = std::accumulate(replica_batches.begin(), middle, int64_t{0});
  const int64_t batch = std::accumulate(middle, replica_batches.end(), before);
  const auto border = [&](int64_t count) {
    return std::min(samples, round_up(count * samples / batch, sample_group));
  };
  return {border(before), border(before + *middle)};
}

void Plan::align_to_sample_groups() {
  const int64_t batch = std::accumulate(replica_batches.begin(), replica_batches.end(), int64_t{0});
  int64_t end = 0;
  int64_t aligned_end = 0;
  for (int64_t& share : replica_batches) {
    end += share;
    share = std::min(batch, round_up(end, sample_group)) - aligned_end;
    aligned_end += share;
  }
}

int Plan::busiest_replica() const {
  return static_cast<int>(std::ranges::max_element(replica_batches) - replica_batches.begin());
}

int64_t Plan::largest_share(int64_t batch) const {
  return replica_batches.empty() ? samples_of(0, batch).size() : std::ranges::max(replica_batches);
}

std::vector<Range> Plan::micro_batches(int replica, int64_t samples, int count) const {
  const Range share = samples_of(replica, samples);
  std::vector<Range> parts;
  for (int index = 0; index < count; ++index) {
    const Range part = split(share.size(), {index, count}, sample_group);
    parts.push_back({share.begin + part.begin, share.begin + part.end});
  }
  return parts;
}

int64_t recomputed_count(Range layers, double fraction) {
  const auto before = [&](int64_t block) { return std::llround(static_cast<double>(block - 1) * fraction); };
  return before(layers.end) - before(layers.begin);
}

std::vector<int> even_stage_blocks(const ModelSpec& spec, int pipeline) {
  const int ends = pipeline <= spec.block_count() - 2 ? 1 : 0;
  std::vector<int> counts(pipeline);
  for (int stage = 0; stage < pipeline; ++stage) {
    counts[stage] = static_cast<int>(split(spec.block_count() - 2 * ends, {stage, pipeline}).size());
  }
  counts.front() += ends;
  counts.back() += ends;
  return counts;
}

int largest_tensor_degree(const ModelSpec& spec, int most) {
  return static_cast<int>(std::min<int64_t>(most, fewest_split_units(spec).count));
}

std::optional<std::string> tensor_obstacle(const ModelSpec& spec, int tensor) {
  const auto [count, unit] = fewest_split_units(spec);
  if (tensor <= count) {
    return std::nullopt;
  }
  return fmt::format("the model has {}; use {} or fewer", counted(count, unit), count);
}

std::vector<Range> runs_of(const std::vector<int>& ranks) {
  std::vector<Range> runs;
  for (const int rank : ranks) {
    if (runs.empty() || runs.back().end != rank) {
      runs.push_back({rank, rank});
    }
    ++runs.back().end;
  }
  if (runs.size() == 1 && runs.front().begin == 0) {
    runs.clear();
  }
  return runs;
}

std::string format_ranks(const std::vector<Range>& runs) {
  std::string text;
  for (const Range run : runs) {
    text += fmt::format("{}{}", text.empty() ? "" : ",", run.begin);
    if (run.size() > 1) {
      text += fmt::format("-{}", run.end - 1);
    }
  }
  return text;
}

std::optional<std::vector<Range>> parse_ranks(std::string_view text) {
  std::vector<Range> runs;
  for (const std::string& part : split_at(text, ",")) {
    const std::vector<std::string> ends = split_at(part, "-");
    const auto first = parse_integer(ends.front());
    const auto last = parse_integer(ends.back());
    if (ends.size() > 2 || !first || !last || *last < *first || *last >= rank_limit) {
      return std::nullopt;
    }
    const Range run{*first, *last + 1};
    if (std::ranges::any_of(runs, [&](Range other) { return !intersect(run, other).empty(); })) {
      return std::nullopt;
    }
    runs.push_back(run);
  }
  return runs;
}

}  // namespace braid::parallel
