#pragma once

#include "launch/rendezvous/rendezvous.h"
#include "support/machine.h"

namespace braid {

/// A real rendezvous, with one imaginary worker that does at once whatever it is told.
class SimulatedAgent {
 public:
  SimulatedAgent(Loop& loop, const Rendezvous::Setup& setup)
      : rendezvous_(loop, setup, [this](const Order& order) { obey(order); }),
        report_{rendezvous_.node(), setup.history} {
    stand_by();
    rendezvous_.report(report_);
  }

  bool is_training() const { return report_.is_working; }
  const Start& start() const { return start_; }
  const std::string& notices() const { return notices_; }
  const std::optional<Ending>& ending() const { return ending_; }

  void end_work(const Outcome& outcome) {
    report_.outcomes = {outcome};
    rendezvous_.report(report_);
  }

  void fail_every_start(const Outcome& outcome) { start_failure_ = outcome; }

  void never_finish_starting() { is_slow_ = true; }

  void leave() {
    report_.is_leaving = true;
    rendezvous_.report(report_);
  }

 private:
  void stand_by() { report_.standby = Standby{random_id(), {.can_resume = true}, {report_.node.name}}; }

  void obey(const Order& order) {
    if (const auto* notice = std::get_if<Notice>(&order)) {
      notices_ += notice->text + "\n";
    }
    if (const auto* ending = std::get_if<Ending>(&order)) {
      ending_ = *ending;
    }
    if (const auto* view = std::get_if<View>(&order)) {
      if (view->history.last.number >= report_.history.last.number || !view->running.empty()) {
        report_.history = view->history;
      }
      report_.is_working &= view->running == report_.generation;
      if (report_.is_working && view->halt != 0) {
        report_.outcomes = {{Outcome::Kind::stopped, 128 + view->halt}};
      }
    }
    if (const auto* start = std::get_if<Start>(&order)) {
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
  Report report_;
  Start start_;
  std::string notices_;
  std::optional<Ending> ending_;
  std::optional<Outcome> start_failure_;
  bool is_slow_ = false;
};

}  // namespace braid
