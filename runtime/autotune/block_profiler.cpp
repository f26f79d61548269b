#include "runtime/autotune/block_profiler.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "kernels/device.h"
#include "parallel/comm/agreement.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/micro_batch.h"
#include "parallel/nn/parameters.h"
#include "parallel/plan/length_profile.h"
#include "planner/profiling.h"
#include "support/statistics.h"
#include "support/stopwatch.h"

namespace braid::runtime {
namespace {

// A block that takes this long is past its overheads, so larger micro-batches are scaled from it.
constexpr double long_enough = 0.1;

constexpr size_t most_sweeps = 9;

// Any small value will do, as long as no result overflows or becomes subnormal, which would change the time.
constexpr double dummy_weight = 0.01;

// Healthy ranks differ by less than this.
constexpr double least_slowdown = 1.25;

planner::PassSeconds time_block(const Model& model, int block, BlockShape shape, Values& constants) {
  const ModelSpec& spec = model.spec();
  const kernels::Device& device = model.device();
  const auto type = at::device(device.id()).dtype(kernels::scalar_type(spec.precision));
  Parameters parameters(spec, shape.tensor);
  for (const int bucket : spec.blocks[block].buckets) {
    const int64_t elements = parallel::bucket_elements(spec, bucket, shape.tensor);
    FlatBuffers& buffers = parameters.buffers(bucket);
    buffers.weights = at::full({elements}, dummy_weight, type);
    if (!spec.buckets[bucket].is_frozen) {
      buffers.gradients = at::zeros({elements}, type.dtype(kernels::scalar_type(master_of(spec.precision))));
    }
  }
  const MicroBatch data = blank_micro_batch(
      spec, shape.samples, spec.lengths ? std::optional(spec.lengths->typical(shape.samples)) : std::nullopt,
      device.id());
  const Context context{.kernels = &model.kernels(),
                        .parameters = &parameters,
                        .fields = &data.fields,
                        .packing = data.packed(),
                        .stream = spec.blocks[block].stream,
                        .tensor = shape.tensor,
                        .training = true,
                        .has_blank_data = true,
                        .constants = &constants};

  Values values;
  for (const ValueSpec& value : spec.live_values(block)) {
    values[value.name] = at::full(data.shape_of(value), 1, type);
  }

  const auto forward = device.start_timer();
  BlockGraph graph = BlockGraph::record(model.block(block), values, context);
  forward->stop();
  const auto backward = device.start_timer();
  std::move(graph).backward(values);  // The outputs serve as their own gradients.
  backward->stop();
  return {forward->seconds(), backward->seconds()};
}

class BlockProfiler {
 public:
  BlockProfiler(planner::Profile& profile, const Model& model, const std::vector<int>& ranks,
                parallel::Communicator& world)
      : profile_(profile), model_(model), world_(world), turns_(planner::profiling_turns(profile, ranks)) {}

  // Runs each shape once, from small to large, until one is too large or takes long enough. That first run
  // also generates code, and does not count.
  void try_shapes(int block, int degree, const std::set<int64_t>& sizes, int64_t spare_bytes) {
    for (const int64_t samples : sizes) {
      const BlockShape shape{samples, {0, degree}};
      if (planner::block_profiling_bytes(model_.spec(), block, shape) > spare_bytes) {
        return;
      }
      if (const auto cached = cached_seconds(block, shape)) {
        if (*cached > long_enough) {
          return;
        }
        continue;
      }
      Probe& probe = probes_.emplace_back(Probe{block, shape});
      if (!takes_long(run(probe))) {
        continue;
      }
      // It may have gone on preparing kernels, which takes cuDNN half a second.
      if (takes_long(time(probe))) {
        return;
      }
    }
  }

  // Whole sweeps are repeated, so that a slow moment on the machine does not count against one shape.
  void sweep(size_t times) {
    for (Probe& probe : probes_) {
      if (probe.forward.size() < times) {
        time(probe);
      }
    }
  }

  void record() {
    for (const Probe& probe : probes_) {
      const auto forward = gather_numbers(world_, probe.forward);
      const auto backward = gather_numbers(world_, probe.backward);
      for (planner::DeviceProfile& device : profile_.devices) {
        std::vector<int> ranks;
        for (int rank = 0; rank < world_.size(); ++rank) {
          if (turns_[rank] == 0 && profile_.device_of(rank).name == device.name) {
            ranks.push_back(rank);
          }
        }
        if (ranks.empty()) {
          continue;
        }
        const int degree = probe.shape.tensor.parts;
        device.blocks[model_.spec().blocks[probe.block].kind].push_back(
            {probe.shape,
             {planner::tensor_group_seconds(forward, ranks, degree),
              planner::tensor_group_seconds(backward, ranks, degree)}});
      }
    }
  }

 private:
  struct Probe {
    int block;
    BlockShape shape;
    std::vector<double> forward;
    std::vector<double> backward;
  };

  std::optional<double> cached_seconds(int block, BlockShape shape) const {
    const auto& blocks = profile_.devices.front().blocks;
    const auto kind = blocks.find(model_.spec().blocks[block].kind);
    if (kind == blocks.end()) {
      return std::nullopt;
    }
    for (const auto& [measured, seconds] : kind->second) {
      if (measured.samples == shape.samples && measured.tensor.parts == shape.tensor.parts) {
        return seconds.forward + seconds.backward;
      }
    }
    return std::nullopt;
  }

  planner::PassSeconds run(const Probe& probe) const {
    planner::PassSeconds seconds;
    with_synced_allocations(world_, [&] {
      if (turns_[world_.rank()] == 0) {
        seconds = time_block(model_, probe.block, probe.shape, constants_);
      }
    });
    return seconds;
  }

  planner::PassSeconds time(Probe& probe) const {
    const planner::PassSeconds seconds = run(probe);
    probe.forward.push_back(seconds.forward);
    probe.backward.push_back(seconds.backward);
    return seconds;
  }

  bool takes_long(const planner::PassSeconds& seconds) const {
    return largest_of(world_, {seconds.forward + seconds.backward})[0] > long_enough;
  }

  planner::Profile& profile_;
  const Model& model_;
  parallel::Communicator& world_;
  std::vector<int> turns_;
  std::vector<Probe> probes_;
  mutable Values constants_;
};

// By rank, its mean time for a block over what its device's measurements say. It is the mean that shows a
// rank that is stopped now and then.
std::vector<double> relative_times(const planner::Profile& profile, const Model& model, int block,
                                   BlockShape shape, const std::vector<int>& turns, double seconds,
                                   parallel::Communicator& world) {
  const int turn_count = std::ranges::max(turns) + 1;
  double relative_time = std::numeric_limits<double>::infinity();
  const auto take_turn = [&] {
    Values constants;
    time_block(model, block, shape, constants);
    const Stopwatch running;
    int runs = 0;
    for (; runs == 0 || running.seconds() < seconds / turn_count; ++runs) {
      time_block(model, block, shape, constants);
    }
    planner::DeviceProfile device = profile.device_of(world.rank());
    device.slowdown = 1;
    const planner::PassSeconds usual =
        device.block_seconds(model.spec(), block, shape, model.spec().describe(block, shape));
    relative_time = running.seconds() / runs / (usual.forward + usual.backward);
  };
  barrier(world);
  for (int turn = 0; turn < turn_count; ++turn) {
    require_memory(world, turns[world.rank()] == turn && parallel::runs_out_of_memory(take_turn));
  }
  std::vector<double> all;
  for (const std::vector<double>& theirs : gather_numbers(world, {relative_time})) {
    all.push_back(theirs[0]);
  }
  const double best = std::ranges::min(all);
  for (double& each : all) {
    each = std::isinf(each) ? 1 : each / best;
  }
  return all;
}

}  // namespace

void measure_blocks(planner::Profile& profile, const Model& model, const planner::Planner& planner,
                    const ProfilingBudget& budget, parallel::Communicator& world) {
  const Stopwatch whole;
  BlockProfiler profiler(profile, model, budget.ranks, world);
  for (const auto& [degree, sizes] : planner::shapes_to_profile(planner)) {
    // The planner has two kinds for blocks that are alike but lie on both sides of the first trained one.
    std::set<std::string> tried;
    for (int kind = 0; kind < planner.workload().kind_count(); ++kind) {
      const int block = planner.workload().example_of(kind);
      if (tried.insert(model.spec().blocks[block].kind).second) {
        profiler.try_shapes(block, degree, sizes, budget.bytes);
      }
    }
  }
  for (size_t times = 1; times <= most_sweeps; ++times) {
    const Stopwatch sweeping;
    profiler.sweep(times);
    if (largest_of(world, {whole.seconds() + sweeping.seconds()})[0] > budget.seconds) {
      break;
    }
  }
  profiler.record();
}

std::vector<double> measure_slowdowns(const planner::Profile& profile, const Model& model,
                                      const planner::Planner& planner, const ProfilingBudget& budget,
                                      parallel::Communicator& world) {
  std::vector<double> slowdowns(world.size(), 1);
  const int block = model.spec().block_count() / 2;
  std::optional<BlockShape> shape;
  for (const auto& [degree, sizes] : planner::shapes_to_profile(planner)) {
    const BlockShape smallest{*sizes.begin(), {0, degree}};
    if (!shape && planner::block_profiling_bytes(model.spec(), block, smallest) <= budget.bytes) {
      shape = smallest;
    }
  }
  if (!shape || world.size() == 1) {
    return slowdowns;
  }
  const std::vector<int> turns = planner::profiling_turns(profile, budget.ranks);
  const std::vector<double> first =
      relative_times(profile, model, block, *shape, turns, budget.seconds, world);
  if (std::ranges::max(first) < least_slowdown) {
    return slowdowns;
  }
  // A second run, twice as long and weighted to match, must confirm each straggler.
  const std::vector<double> second =
      relative_times(profile, model, block, *shape, turns, 2 * budget.seconds, world);
  for (int rank = 0; rank < world.size(); ++rank) {
    if (std::min(first[rank], second[rank]) >= least_slowdown) {
      slowdowns[rank] = (first[rank] + 2 * second[rank]) / 3;
    }
  }
  return slowdowns;
}

}  // namespace braid::runtime
