// A small model and ideal devices, on which step times can be computed by hand.
#pragma once

#include "cli/plan/models.h"
#include "helpers.h"
#include "planner/planner.h"
#include "support/units.h"

namespace braid::planner {

class Planning : public testing::Test {
 protected:
  const ModelSpec& spec() const { return *spec_; }
  void set_batch(int64_t batch) { workload_ = {spec(), batch, 2}; }

  void freeze(std::vector<std::string> patterns) {
    model_.freeze = std::move(patterns);
    spec_ = cli::spec_for(model_, Precision::fp32, cli::Hardware::cpu);
    set_batch(workload_.batch());
  }

  parallel::Plan even(parallel::Plan plan) const {
    plan.stage_blocks = parallel::even_stage_blocks(spec(), plan.pipeline);
    return plan;
  }

  MemoryUse memory(const parallel::Plan& plan) const {
    return price(workload_, ideal(plan.ranks()), even(plan)).memory;
  }
  double seconds(const parallel::Plan& plan, const Profile& profile) const {
    return price(workload_, profile, even(plan)).seconds();
  }

  // Layers take 1 s forward and 2 s backward for each sample, links are as given, and nothing else costs.
  static Profile ideal(int nodes, LinkSpeed network = {0, 1e30}, int ranks_on_each = 1) {
    DeviceProfile device{.rates = {.memory_bytes = 1e30, .update_bytes = 1e30, .kernel_seconds = 0},
                         .memory_bytes = 1000 * gibibyte,
                         .process_bytes = 100 * mebibyte,
                         .blocks = {{"embedding", {{}}}, {"layer", {{{}, {1, 2}}}}, {"head", {{}}}}};
    Profile profile{.devices = {device}, .nodes = std::vector(nodes, NodeProfile{{0, 1e30}, network})};
    for (int rank = 0; rank < nodes * ranks_on_each; ++rank) {
      profile.ranks.push_back({0, rank / ranks_on_each});
    }
    return profile;
  }

  // The same ranks as CPUs of one machine.
  static Profile on_cores(Profile profile, double cores) {
    profile.cores = {cores};
    profile.devices.front().threads = 1;
    return profile;
  }

  models::ModelConfig model_{.family = "llama",
                             .layers = 8,
                             .hidden = 1024,
                             .heads = 8,
                             .kv_heads = 4,
                             .vocab = 1000,
                             .sequence = 512};
  std::shared_ptr<const ModelSpec> spec_ = cli::spec_for(model_, Precision::fp32, cli::Hardware::cpu);
  Workload workload_{*spec_, 32, 2};
};

}  // namespace braid::planner
