#include "runtime/pilot.h"

#include <algorithm>

#include "kernels/cpu/memory_pool.h"
#include "parallel/comm/agreement.h"
#include "runtime/profiler.h"
#include "support/error.h"
#include "support/machine.h"
#include "support/units.h"

namespace braid {
namespace {

constexpr int64_t profiled_steps = 3;
constexpr size_t shortlist_length = 5;

// A process grows as it first runs each kernel, generates code for each shape and talks to each peer.
int64_t growth_allowance(const Resources& resources) {
  return (64 + 2 * resources.threads) * mebibyte + std::ssize(resources.nodes) * 256 * kibibyte;
}

Profile rough_profile(const Resources& resources, Precision precision) {
  Profile profile;
  profile.flops_per_second *= resources.threads;
  if (precision == Precision::fp64) profile.flops_per_second /= 2;
  if (precision == Precision::bf16 && resources.fast_bf16) profile.flops_per_second *= 4;
  return profile;
}

}  // namespace

Pilot::Pilot(const Model& model, const Job& job, const Resources& resources, Range steps, Communicator& world)
    : model_(model),
      job_(job),
      resources_(resources),
      steps_(steps),
      world_(world),
      workload_{job.train.batch, moment_count(job.optimizer)},
      profile_(rough_profile(resources, model.spec().precision)) {
  measure_process(growth_allowance(resources));
  together(world, [&] { plan_ahead(); });
}

Planner Pilot::planner_for(Pins pins) const {
  if (pins.memory_limit > resources_.memory_bytes) pins.memory_limit.reset();
  return {model_.spec(), workload_, std::move(pins), world_.size(), resources_.memory_bytes};
}

void Pilot::measure_process(int64_t allowance) {
  const int64_t outside_tensors = resident_bytes() - memory_pool::usage().resident_bytes;
  workload_.process_bytes =
      static_cast<int64_t>(largest_of(world_, {static_cast<double>(outside_tensors + allowance)})[0]);
}

void Pilot::plan_ahead() {
  Pins pins = job_.parallel;
  auto next = job_.switches.begin();
  for (; next != job_.switches.end() && next->after_step <= steps_.begin; ++next) {
    pins = next->pins.over(pins);
  }

  const Planner planner = planner_for(pins);
  const std::vector<Candidate> candidates = planner.candidates(profile_);
  if (job_.switches.empty() && candidates.size() > 1 && steps_.size() > profiled_steps) {
    profile_after_ = steps_.begin + profiled_steps;
    first_ = {planner.safe_start(candidates), "a safe start, while the first steps are profiled"};
  } else {
    first_ = {candidates.front(), candidates.size() == 1 ? "the only plan that keeps [parallel] and fits"
                                                         : "the fastest by estimate"};
  }
  first_.memory_limit = planner.memory_limit();

  for (Plan current = first_.choice.plan; next != job_.switches.end() && next->after_step < steps_.end;
       ++next) {
    pins = next->pins.over(pins);
    const Planner later = planner_for(pins);
    const auto choice = later.fastest_reachable(current, later.candidates(profile_));
    if (!choice) {
      throw Error(
          ExitStatus::no_plan_fits,
          fmt::format("the switch after step {} is short of memory: both plans fit in {}, but moving the "
                      "state between them does not; raise parallel.memory_limit, or switch to a nearer plan",
                      next->after_step, format_bytes(later.memory_limit())));
    }
    replay_[next->after_step] = {*choice, "as [[switch]] says", later.memory_limit()};
    current = choice->plan;
  }
}

Decision Pilot::decide(int64_t step, const Layout& current) {
  if (const auto replayed = replay_.extract(step)) return replayed.mapped();
  profile_after_.reset();
  measure_alternatives(current);
  return choose_from_profile(step, current);
}

void Pilot::measure_alternatives(const Layout& current) {
  const Planner planner = planner_for(job_.parallel);
  const std::vector<Candidate> rough = planner.candidates(profile_);
  const int64_t taken = workload_.process_bytes + state_bytes(current, workload_);
  measure_blocks(profile_, model_, rough, workload_.batch,
                 planner.memory_limit() - allocator_slack(planner.memory_limit()) - taken, world_);
  measure_links(profile_, rough, resources_, world_);
  memory_pool::trim();
  // Most of the growth has now happened, by more or by less than was allowed for.
  measure_process(growth_allowance(resources_) / 4);
}

Decision Pilot::choose_from_profile(int64_t step, const Layout& current) {
  const Planner planner = planner_for(job_.parallel);
  const int64_t limit = planner.memory_limit();
  // The real steps price the update, and all that the simulator leaves out.
  const StepResult real = std::ranges::min(observed_, {}, &StepResult::seconds);
  profile_.update_seconds_per_element = real.update_seconds_per_element;
  profile_.correction = real.seconds / planner.price(current.plan(), profile_).seconds;

  std::vector<Candidate> candidates = planner.candidates(profile_, current.plan());
  const Candidate running = planner.price(current.plan(), profile_);
  const Candidate best = planner.fastest_reachable(running.plan, candidates).value_or(running);
  candidates.resize(std::min(candidates.size(), shortlist_length));
  if (planner.repays_switch(running, best, steps_.end - step, profile_)) {
    return {best, fmt::format("predicted to be {:.0f}% faster", 100 * (running.seconds / best.seconds - 1)),
            limit, candidates};
  }
  return {running,
          best.seconds < running.seconds ? "staying, as a switch would gain too little"
                                         : "staying on the fastest plan",
          limit, candidates};
}

}  // namespace braid
