#pragma once

#include "launch/rendezvous/rendezvous.h"
#include "support/machine.h"

namespace braid::launch {

/// A real rendezvous, with one simulated worker that obeys every order immediately.
class SimulatedAgent {
 public:
  SimulatedAgent(EventLoop& loop, const Rendezvous::Setup& setup, JobTraits traits)
      : rendezvous_(loop, setup, [this](const CoordinatorOrder& order) { on_order(order); }),
        report_{rendezvous_.node(), setup.history},
        traits_(std::move(traits)) {
    stand_by();
    rendezvous_.report(report_);
  }

  bool is_training() const { return report_.is_working; }
  const StartOrder& start() const { return start_; }
  const std::string& notices() const { return notices_; }
  const std::optional<Shutdown>& shutdown() const { return shutdown_; }

  void end_work(const WorkerOutcome& outcome) {
    report_.outcomes = {outcome};
    rendezvous_.report(report_);
  }

  void fail_every_start(const WorkerOutcome& outcome) { start_failure_ = outcome; }

  void never_finish_starting() { is_slow_ = true; }

  void lose_standby_workers() { report_.standby.reset(); }

  void leave() {
    report_.is_leaving = true;
    rendezvous_.report(report_);
  }

 private:
  void stand_by() { report_.standby = StandbyWorkers{random_id(), traits_, {report_.node.name}}; }

  void on_order(const CoordinatorOrder& order) {
    if (const auto* notice = std::get_if<Notice>(&order)) {
      notices_ += notice->text + "\n";
    }
    if (const auto* shutdown = std::get_if<Shutdown>(&order)) {
      shutdown_ = *shutdown;
    }
    if (const auto* view = std::get_if<CoordinatorView>(&order)) {
      if (view->history.last.number >= report_.history.last.number || !view->running.empty()) {
        report_.history = view->history;
      }
      report_.is_working &= view->running == report_.generation;
      if (report_.is_working && view->halt_signal != 0) {
        report_.outcomes = {{.kind = WorkerOutcome::Kind::stopped, .status = 128 + view->halt_signal}};
      }
    }
    if (const auto* start = std::get_if<StartOrder>(&order)) {
      start_ = *start;
      report_.generation = start->generation.id;
      report_.outcomes.clear();
      if (start_failure_) {
        report_.outcomes = {*start_failure_};
      }
      report_.is_working = report_.history.last.job_has_begun = true;
      report_.has_begun = !start_failure_ && !is_slow_;
      stand_by();
    }
    rendezvous_.report(report_);
  }

  Rendezvous rendezvous_;
  AgentReport report_;
  JobTraits traits_;
  StartOrder start_;
  std::string notices_;
  std::optional<Shutdown> shutdown_;
  std::optional<WorkerOutcome> start_failure_;
  bool is_slow_ = false;
};

}  // namespace braid::launch
