#include "runtime/profiler.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>
#include <set>

#include "parallel/autograd.h"
#include "parallel/comm/agreement.h"
#include "support/units.h"

namespace braid {
namespace {

// A block that takes this long is past its overheads, so larger micro-batches are scaled from it.
constexpr double long_enough = 0.1;

// Each time is the best of so many on the slowest rank. The first run also pays for generating code.
constexpr int repeats = 4;

int64_t bytes_to_time(const ModelSpec& spec, int block, BlockShape shape) {
  const BlockDescription description = spec.describe(block, shape);
  int64_t bytes = description.saved_bytes + description.scratch_bytes;
  for (const int bucket : spec.blocks[block].buckets) {
    bytes += bucket_elements(spec, bucket, shape.tensor) *
             (element_bytes(spec.precision) + element_bytes(master_of(spec.precision)));
  }
  return bytes;
}

PassSeconds time_block(const Model& model, int block, BlockShape shape, Communicator& world) {
  const ModelSpec& spec = model.spec();
  const Device& device = model.device();
  const auto type = at::device(device.id()).dtype(scalar_type(spec.precision));
  Parameters parameters(spec, shape.tensor);
  for (const int bucket : spec.blocks[block].buckets) {
    const int64_t elements = bucket_elements(spec, bucket, shape.tensor);
    parameters.buffers(bucket) = {at::full({elements}, 0.01, type),
                                  at::zeros({elements}, type.dtype(scalar_type(master_of(spec.precision))))};
  }
  const Values fields = model.blank_fields(shape.samples, device.id());
  const Context context{.kernels = &model.kernels(),
                        .parameters = &parameters,
                        .fields = &fields,
                        .tensor = shape.tensor,
                        .training = true};

  Values values;
  for (const auto& [name, sample_shape] : spec.live_values(block)) {
    values[name] = at::full(batched(shape.samples, sample_shape), 1, type);
  }

  barrier(world);
  const auto forward = device.start_timer();
  BlockGraph graph = BlockGraph::record(model.block(block), values, context);
  forward->stop();
  const auto backward = device.start_timer();
  std::move(graph).backward(values);  // The outputs serve as their own gradients.
  backward->stop();
  return {forward->seconds(), backward->seconds()};
}

// One block at one shape, and this rank's best time for it so far.
struct Probe {
  int block;
  BlockShape shape;
  PassSeconds best;

  void time_again(const Model& model, Communicator& world) {
    const PassSeconds seconds = time_block(model, block, shape, world);
    best = {std::min(best.forward, seconds.forward), std::min(best.backward, seconds.backward)};
  }
};

bool takes_long(const PassSeconds& seconds, Communicator& world) {
  return largest_of(world, {seconds.forward + seconds.backward})[0] > long_enough;
}

// Times each shape, from small to large, until one is too large or takes long enough.
std::vector<Probe> first_sweep(const Model& model, const std::map<int, std::set<int64_t>>& sizes_by_degree,
                               int64_t spare_bytes, Communicator& world) {
  const ModelSpec& spec = model.spec();
  std::vector<Probe> probes;
  std::set<std::string> kinds;
  for (int block = 0; block < spec.block_count(); ++block) {
    if (!kinds.insert(spec.blocks[block].kind).second) continue;
    for (const auto& [degree, sizes] : sizes_by_degree) {
      for (const int64_t samples : sizes) {
        const BlockShape shape{samples, {0, degree}};
        if (bytes_to_time(spec, block, shape) > spare_bytes) break;
        Probe& probe = probes.emplace_back(Probe{block, shape, time_block(model, block, shape, world)});
        if (!takes_long(probe.best, world)) continue;
        // A shape's first run may have gone on preparing its kernels, which takes cuDNN half a second.
        probe.time_again(model, world);
        if (takes_long(probe.best, world)) break;
      }
    }
  }
  return probes;
}

Pending start(Communicator& group, CollectiveKind kind, const at::Tensor& data, const at::Tensor& inbox) {
  if (kind == CollectiveKind::all_reduce) return group.all_reduce(data);
  if (kind == CollectiveKind::reduce_scatter) return group.reduce_scatter(data);
  if (kind == CollectiveKind::all_gather) return group.all_gather(data);
  return group.exchange({{(group.rank() + 1) % group.size(), data}},
                        {{(group.rank() + group.size() - 1) % group.size(), inbox}});
}

Link time_route(const Route& route, const Device& device, const Resources& resources, Communicator& world) {
  const int first = world.rank() - world.rank() / route.stride % route.size * route.stride;
  std::vector<int> members(route.size);
  for (int index = 0; index < route.size; ++index) members[index] = first + index * route.stride;
  const auto group = world.subgroup(members);

  const auto seconds_for = [&](int64_t bytes) {
    const at::Tensor data =
        at::zeros({round_up(bytes / 4, route.size)}, at::device(device.id()).dtype(at::kFloat));
    const at::Tensor inbox = data.clone();
    double best = std::numeric_limits<double>::infinity();
    for (int repeat = 0; repeat < repeats; ++repeat) {
      barrier(world);
      const auto timer = device.start_timer();
      start(*group, route.kind, data, inbox).wait();
      timer->stop();
      best = std::min(best, timer->seconds());
    }
    return largest_of(world, {best})[0];
  };
  const int64_t large = (device.is_gpu() ? 32 : 4) * mebibyte;
  const double latency = seconds_for(kibibyte);
  const double seconds = seconds_for(large);
  const bool leaves_node =
      std::ranges::any_of(members, [&](int rank) { return resources.nodes[rank] != resources.nodes[first]; });
  return {latency, std::max(seconds - latency, seconds / 2) / static_cast<double>(large),
          !device.is_gpu() && largest_of(world, {leaves_node ? 1.0 : 0.0})[0] == 0};
}

}  // namespace

void measure_blocks(Profile& profile, const Model& model, const std::vector<Candidate>& candidates,
                    int64_t batch, int64_t spare_bytes, Communicator& world) {
  std::map<int, std::set<int64_t>> sizes_by_degree;
  for (const Candidate& candidate : candidates) {
    sizes_by_degree[candidate.plan.tensor].insert(candidate.plan.largest_micro_batch(batch));
  }
  std::vector<Probe> probes = first_sweep(model, sizes_by_degree, spare_bytes, world);
  // Whole sweeps are repeated, so that a slow moment on the machine does not count against one shape.
  for (int sweep = 1; sweep < repeats; ++sweep) {
    for (Probe& probe : probes) probe.time_again(model, world);
  }
  for (const auto& [block, shape, best] : probes) {
    const std::vector<double> slowest = largest_of(world, {best.forward, best.backward});
    profile.blocks.emplace(model.spec().blocks[block].kind,
                           Profile::Measurement{shape, {slowest[0], slowest[1]}});
  }
}

void measure_links(Profile& profile, const std::vector<Candidate>& candidates, const Device& device,
                   const Resources& resources, Communicator& world) {
  std::set<Route> routes;
  for (const Candidate& candidate : candidates) {
    const Plan& plan = candidate.plan;
    routes.insert({tensor_route(plan, CollectiveKind::all_reduce),
                   tensor_route(plan, CollectiveKind::all_gather), pipeline_route(plan)});
    if (plan.zero == 0) routes.insert(data_route(plan, CollectiveKind::all_reduce));
    if (plan.zero > 0) {
      routes.insert(
          {data_route(plan, CollectiveKind::reduce_scatter), data_route(plan, CollectiveKind::all_gather)});
    }
  }
  for (const Route& route : routes) {
    if (route.size > 1) profile.links[route] = time_route(route, device, resources, world);
  }
}

}  // namespace braid
