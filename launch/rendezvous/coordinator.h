// The decisions of elastic training: membership, spares, restarts and handovers.
#pragma once

#include <set>

#include "launch/rendezvous/generation_monitor.h"

namespace braid::launch {

/// Decides which nodes train, and when they start and stop. It uses neither the network nor a clock, and all
/// its state is rebuilt from the agents' reports, so that any node can take over.
class Coordinator {
 public:
  struct Outbox {
    std::function<void(const std::string& id, const CoordinatorOrder&)> to_one;
    std::function<void(const CoordinatorOrder&)> to_all;
  };

  struct InitialState {
    std::string own_id;
    JobHistory history;
    std::set<std::string> awaited;  ///< The names of the nodes that are expected.
    double wait_seconds = 0;        ///< How long to wait for them before starting.
    std::string reason;             ///< Why the previous coordinator is gone.
  };

  Coordinator(InitialState initial, Outbox outbox, double now);

  void on_report(const AgentReport& report, double now);
  /// `how` is a clause: "its connection closed".
  void on_node_lost(const std::string& id, const std::string& how);
  void stop_awaiting(const std::string& name) { awaited_.erase(name); }
  /// Unless it is empty, no generation starts, and the user is shown this reason.
  void set_blocker(const std::string& blocker) { blocker_ = blocker; }
  /// While it is set, no generation starts.
  void set_start_paused(bool value) { is_start_paused_ = value; }
  /// While it is set, no generation starts, and running workers save a checkpoint and stop.
  void set_stepping_down(bool value) { is_stepping_down_ = value; }

  /// Acts on the reports and losses so far.
  void decide(double now);

  const JobHistory& history() const { return history_; }
  bool is_training() const { return monitor_.has_value(); }
  bool has_ended() const { return shutdown_.has_value(); }
  int size() const { return static_cast<int>(members_.size()); }

 private:
  // A generation has found that its nodes lack memory or checkpoint shards.
  struct Shortage {
    WorkerOutcome outcome;
    std::set<std::string> tried;  // The ids of the nodes that did not suffice.
  };

  Members all();
  Members available();
  Members choose(Members candidates) const;
  bool holds_state(const Member& member) const;
  bool is_awaiting() const { return !awaited_.empty() && now_ < await_until_; }
  bool is_slow(const Members& members) const;
  void merge_history(const JobHistory& theirs);
  void check_members();

  // In coordinator_supervision.cpp.
  Members last_started();
  bool is_excluded(const Member& member) const;
  void supervise(GenerationMonitor& monitor);
  void halt(int signal, const std::string& reason);
  void handle_generation_end(const GenerationMonitor::EndCause& cause, bool had_begun);
  void handle_handover_end(const GenerationMonitor::EndCause& cause);
  bool blames_newcomers(const GenerationMonitor::EndCause& cause);
  bool count_failure(const std::string& node);
  void restart_after(const GenerationMonitor::EndCause& cause);
  void handle_shortage(const WorkerOutcome& outcome);

  void try_to_start();
  bool dismiss_leavers();
  bool uploads_on_handover() const;
  void wait(const std::string& why, int status = 1);
  void report_delay(const std::string& subject);
  void start(Members members, const std::vector<std::string>& leaving_nodes);
  void notify(const std::string& text) const { outbox_.to_all(Notice{text}); }
  void notify_others(const Member& member, const std::string& text) const;
  void dismiss(const Member& member, const Shutdown& shutdown);
  void dismiss_with_state(const Members& leaving_nodes, const std::string& cause);
  void refuse(const Member& member, Shutdown shutdown);
  void end(const Shutdown& shutdown);
  void publish();

  std::string own_id_;
  Outbox outbox_;
  JobHistory history_;
  std::map<std::string, Member> members_;  // By node id.
  std::set<std::string> dismissed_;
  std::set<std::string> awaited_;
  size_t host_count_;
  double now_;
  double await_until_;
  double idle_since_;
  double backoff_until_ = 0;
  std::optional<double> waiting_since_;
  std::optional<double> newcomer_since_;
  std::string last_wait_notice_;
  std::string blocker_;
  std::string reason_;  // Why the next generation starts.
  std::optional<GenerationMonitor> monitor_;
  std::vector<std::string> previous_state_holders_;  // Those of the previous generation.
  std::optional<Shortage> shortage_;
  int halt_signal_ = 0;
  bool is_start_paused_ = false;
  bool is_stepping_down_ = false;
  bool has_left_ = false;
  // They have handed over their checkpoints since the job last trained.
  bool has_collected_from_spares_ = false;
  std::optional<Shutdown> shutdown_;
  std::optional<CoordinatorView> published_;
};

}  // namespace braid::launch
