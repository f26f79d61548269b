#pragma once

#include <map>

#include "planner/search.h"
#include "runtime/engine.h"
#include "runtime/resources.h"

namespace braid {

struct Decision {
  Candidate choice;
  std::string reason;
  int64_t memory_limit = 0;
  std::vector<Candidate> shortlist;  ///< The best few, if the choice came from a profile.
  Pins pins;                         ///< Those in force.
};

/// Decides which plan a running job is on. It starts on one that is sure to fit, watches the first steps,
/// measures the alternatives and chooses once. Given a history of switches, it replays that instead.
/// Every rank comes to the same decisions.
class Pilot {
 public:
  /// Collective. Plans the job's `steps`, counted from 0, and throws now if any pin on the way cannot hold.
  Pilot(const Model& model, const Job& job, const Resources& resources, Range steps, Communicator& world);

  const Decision& first_decision() const { return first_; }

  void observe(const StepResult& result) {
    if (profile_after_) observed_.push_back(result);
  }

  bool has_decision_after(int64_t step) const { return replay_.contains(step) || step == profile_after_; }

  /// Collective. Call it with the engine retired, as measuring needs its memory.
  Decision decide(int64_t step, const Layout& current);

  /// Whether a plan should be rehearsed: it is near the limit, or a prediction has already proved too low.
  bool doubts(const Decision& decision) const;
  /// What to do as `rank` ran out of memory rehearsing a plan, to which the state may have been moved. Throws
  /// if the pins leave nothing leaner.
  Decision retreat(const Decision& failed, int rank, bool state_has_moved);

 private:
  Planner planner_for(Pins pins) const;
  void measure_process(bool has_run);
  void plan_ahead();
  void measure_alternatives(const Layout& current);
  Decision choose_from_profile(int64_t step, const Layout& current);

  const Model& model_;
  const Job& job_;
  const Resources& resources_;
  Range steps_;
  Communicator& world_;
  Workload workload_;
  Profile profile_;
  Decision first_;
  std::map<int64_t, Decision> replay_;  // By the step that they follow.
  std::optional<int64_t> profile_after_;
  std::vector<StepResult> observed_;
  std::optional<Candidate> proven_;  // The plan that the profiled steps ran on.
  bool has_retreated_ = false;
};

}  // namespace braid
