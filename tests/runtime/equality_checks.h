// How the equality suite compares a trial with one rank's run.
#pragma once

#include <ranges>

#include "cli/verify/comparison.h"
#include "helpers.h"
#include "parallel/comm/agreement.h"
#include "parallel/nn/model.h"
#include "ranks/ranks.h"
#include "support/sanitizers.h"

namespace braid::runtime {

// Runs a trial, and hands `check` its differences from one CPU's run, on rank 0.
template <class Check>
void compare_with_one_rank(const config::Job& job, const cli::Trial& trial, const Check& check) {
  int ranks = 1;
  for (const cli::Leg& leg : trial) {
    ranks = std::max(ranks, leg.plan.working_ranks().back() + 1);
  }
  on_ranks(ranks, [&](parallel::Communicator& world) {
    SCOPED_TRACE(job.model.family + "\n" + to_string(trial));
    const Scratch scratch;
    const std::string shared_folder = gather_text(world, scratch / "checkpoints").front();
    config::Job on_cpu = job;
    on_cpu.train.device = config::DeviceChoice::cpu;
    const cli::Record expected = cli::run_on_one_rank(on_cpu, trial.back().last_step, world);
    const cli::Record actual = cli::run_trial(job, trial, shared_folder, world);
    if (world.rank() != 0) {
      return;
    }
    EXPECT_GT(expected.grad_norms.at(0), job.train.clip) << "clipping must bite";
    EXPECT_FALSE(expected.validation_losses.empty());
    EXPECT_EQ(actual.exact_handovers, std::ssize(trial) - 1);
    check(cli::compare(models::build_model(job.model, Precision::fp64)->spec(), expected, actual));
  });
}

inline void expect_equal(const config::Job& job, const cli::Trial& trial) {
  compare_with_one_rank(job, trial, [](const cli::Differences& found) {
    EXPECT_LE(found.largest(), 1e-9) << to_string(found);
  });
}

inline cli::Trial trial_for(const config::Job& job, int ranks, int seed) {
  return cli::random_trial(models::build_model(job.model, Precision::fp64)->spec(), ranks,
                           setting().most_ranks, job.train.batch, 5, RandomKey(seed).with(ranks));
}

inline auto seeds(int most) {
  // A sanitizer makes each trial several times as slow.
  const int count = is_sanitized ? (setting().plans_to_try + 3) / 4 : setting().plans_to_try;
  return std::views::iota(setting().first_seed, setting().first_seed + std::min(most, count));
}

}  // namespace braid::runtime
