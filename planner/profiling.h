// What to measure in a running job, and how the measurements become a `Profile`. runtime/autotune/ takes
// them.
#pragma once

#include <set>

#include "planner/planner.h"
#include "support/gpu_properties.h"

namespace braid::planner {

/// What the ranks know of their hardware before they measure anything.
struct HardwareSurvey {
  struct Rank {
    std::string node;
    std::string machine;
    std::string device;
    GpuProperties gpu;
    int64_t memory_bytes = 0;
    double cores = 0;
  };

  std::vector<Rank> ranks;
  bool on_gpus = false;
  int threads = 1;
  bool has_fast_bf16 = false;
  int64_t spare_host_bytes = 0;
};

/// The ranks' devices, nodes and machines, with rough rates.
Profile estimated_profile(const HardwareSurvey& hardware, Precision precision);

/// Sets what a process takes outside tensors: the `overhead_bytes` of the largest now, and what it may still
/// grow by, which is less once it `has_run` a step.
void set_process_memory(Profile& profile, int64_t overhead_bytes, bool has_run);

/// The memory that profiling may use: the least that any rank of the `current` plan has beside its state.
int64_t spare_profiling_bytes(const Planner& planner, const parallel::Plan& current);

/// The memory that it takes to time one block.
int64_t block_profiling_bytes(const ModelSpec& spec, int block, BlockShape shape);

/// By rank, the turn in which it has cores to itself. All but the `ranks` get -1, and never run.
std::vector<int> profiling_turns(const Profile& profile, const std::vector<int>& ranks);

/// By tensor-parallel degree, micro-batch sizes that span those that the planner may choose.
std::map<int, std::set<int64_t>> shapes_to_profile(const Planner& planner);

/// The median time of a tensor group of such `ranks`, from each rank's time in each sweep. Its members
/// synchronize within every pass, so it runs at the speed of whichever is the slowest at that moment.
double tensor_group_seconds(const std::vector<std::vector<double>>& sweeps, const std::vector<int>& ranks,
                            int degree);

/// Sets the devices' optimizer rates from each rank's update time for one element, which is 0 if unknown.
void set_update_rates(Profile& profile, const Workload& workload, bool is_offloaded,
                      const std::vector<double>& seconds);

using RankGroups = std::vector<std::vector<int>>;

/// The groups along an axis, on all the stages where it has that degree.
RankGroups groups_along(const parallel::Mesh& mesh, parallel::Axis axis, int degree);

/// `links` is by rank.
LinkSpeed median_link(const std::vector<LinkSpeed>& links, const std::vector<int>& ranks);

/// Gives the median link to all nodes whose own is close to it, which keeps the replica classes few.
void equalize_similar_links(Profile& profile, LinkSpeed NodeProfile::* link);

/// Records how a `measured` collective compares with the model of a ring on the same links.
void set_collective_correction(Profile& profile, const GroupLinks& links, CollectiveKind kind,
                               LinkSpeed measured);

/// Scales the times of devices and links so that `plan`, with these `slowdowns` by rank, is predicted to take
/// the measured `seconds`. Each is scaled as far as the step's time depends on it.
void match_measured_step(Profile& profile, const std::vector<double>& slowdowns, const Workload& workload,
                         const parallel::Plan& plan, double seconds);

}  // namespace braid::planner
