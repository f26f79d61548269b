#include "runtime/pilot.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "runtime/profiler.h"
#include "support/error.h"
#include "support/units.h"

namespace braid {
namespace {

constexpr int64_t profiled_steps = 3;
constexpr size_t shortlist_length = 5;

// A process grows as it first runs each kernel, generates code for each shape and talks to each peer. Once it
// has run, most of that has happened. But NCCL takes its buffers anew for each plan's groups.
int64_t growth_allowance(const Device& device, const Resources& resources, bool has_run) {
  const int64_t ranks = std::ssize(resources.nodes);
  const int64_t part = has_run ? 4 : 1;
  if (!device.is_gpu()) return ((64 + 2 * resources.threads) * mebibyte + ranks * 256 * kibibyte) / part;
  return 512 * mebibyte / part + (ranks > 1 ? std::min(3 * gibibyte, resources.memory_bytes / 20) : 0);
}

// These depend on nothing that differs between ranks.
Profile rough_profile(const Device& device, const Resources& resources, Precision precision) {
  if (device.is_gpu()) {
    return {.flops_per_second = element_bytes(precision) == 2 ? 150e12 : 15e12,
            .memory_bytes_per_second = 1e12,
            .update_seconds_per_element = 3e-11,
            .link_bytes_per_second = 20e9,
            .links_use_cores = false};
  }
  Profile profile;
  profile.flops_per_second *= resources.threads;
  if (precision == Precision::fp64) profile.flops_per_second /= 2;
  if (precision == Precision::bf16 && resources.fastest_precision == precision) profile.flops_per_second *= 4;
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
      profile_(rough_profile(model.device(), resources, model.spec().precision)) {
  measure_process(/*has_run=*/false);
  together(world, [&] { plan_ahead(); });
}

Planner Pilot::planner_for(Pins pins) const {
  if (pins.memory_limit > resources_.memory_bytes) pins.memory_limit.reset();
  return {model_.spec(), workload_, std::move(pins), world_.size(), resources_.memory_bytes};
}

void Pilot::measure_process(bool has_run) {
  const int64_t bytes =
      model_.device().overhead_bytes() + growth_allowance(model_.device(), resources_, has_run);
  workload_.process_bytes = static_cast<int64_t>(largest_of(world_, {static_cast<double>(bytes)})[0]);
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
  first_.pins = pins;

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
    replay_[next->after_step] = {*choice, "as [[switch]] says", later.memory_limit(), {}, pins};
    current = choice->plan;
  }
}

Decision Pilot::decide(int64_t step, const Layout& current) {
  if (const auto replayed = replay_.extract(step)) return replayed.mapped();
  profile_after_.reset();
  measure_alternatives(current);
  return choose_from_profile(step, current);
}

bool Pilot::doubts(const Decision& decision) const {
  if (proven_ && proven_->plan == decision.choice.plan) return false;
  return has_retreated_ || planner_for(decision.pins).is_near_limit(decision.choice);
}

Decision Pilot::retreat(const Decision& failed, int rank, bool state_has_moved) {
  has_retreated_ = true;
  const Plan& plan = failed.choice.plan;
  const Planner planner = planner_for(failed.pins);
  const std::vector<Candidate> leaner = planner.leaner_than(failed.choice, profile_);
  std::optional<Candidate> choice = leaner.empty() ? std::nullopt : std::optional(leaner.front());
  if (state_has_moved) choice = planner.fastest_reachable(plan, leaner);
  if (proven_ && (!choice || choice->seconds > proven_->seconds)) choice = proven_;
  if (!choice) {
    throw AgreedError(
        ExitStatus::no_plan_fits,
        fmt::format("no plan fits in memory: rank {} ran out while rehearsing {}, which was predicted to "
                    "take {} of {}, and nothing leaner is open to the planner.\n  Add ranks or memory, leave "
                    "more of [parallel] to the planner, or shrink the model or model.sequence.",
                    rank, to_string(plan), format_bytes(failed.choice.memory.total()),
                    format_bytes(failed.memory_limit)));
  }
  return {*choice,
          fmt::format("a retreat, as rank {} ran out of memory rehearsing {}", rank, to_string(plan)),
          failed.memory_limit, failed.shortlist, failed.pins};
}

void Pilot::measure_alternatives(const Layout& current) {
  const Planner planner = planner_for(job_.parallel);
  const std::vector<Candidate> rough = planner.candidates(profile_);
  const int64_t taken = workload_.process_bytes + state_bytes(current, workload_);
  const int64_t spare = planner.memory_limit() - allocator_slack(planner.memory_limit()) - taken;
  // A GPU's allocator refuses to pass the limit, and a measurement is not worth that risk.
  measure_blocks(profile_, model_, rough, workload_.batch, model_.device().is_gpu() ? spare / 4 * 3 : spare,
                 world_);
  measure_links(profile_, rough, model_.device(), resources_, world_);
  model_.device().trim_memory();
  measure_process(/*has_run=*/true);
}

Decision Pilot::choose_from_profile(int64_t step, const Layout& current) {
  const Planner planner = planner_for(job_.parallel);
  const int64_t limit = planner.memory_limit();
  // The real steps price the update, and all that the simulator leaves out.
  const StepResult real = std::ranges::min(observed_, {}, &StepResult::seconds);
  if (const double rate = observed_.back().update_seconds_per_element; rate > 0) {
    profile_.update_seconds_per_element = rate;
  }
  profile_.correction = real.seconds / planner.price(current.plan(), profile_).seconds;

  std::vector<Candidate> candidates = planner.candidates(profile_, current.plan());
  const Candidate running = planner.price(current.plan(), profile_);
  proven_ = running;
  const Candidate best = planner.fastest_reachable(running.plan, candidates).value_or(running);
  candidates.resize(std::min(candidates.size(), shortlist_length));
  if (planner.repays_switch(running, best, steps_.end - step, profile_)) {
    return {best, fmt::format("predicted to be {:.0f}% faster", 100 * (running.seconds / best.seconds - 1)),
            limit, candidates, job_.parallel};
  }
  return {running,
          best.seconds < running.seconds ? "staying, as a switch would gain too little"
                                         : "staying on the fastest plan",
          limit, candidates, job_.parallel};
}

}  // namespace braid
