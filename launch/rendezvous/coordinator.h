#pragma once

#include <set>

#include "launch/rendezvous/generation_monitor.h"

namespace braid {

/// Decides which nodes train, and when they start and stop. It knows no network and no clock, and all its
/// state is rebuilt from the agents' reports, so that any node can take over.
class Coordinator {
 public:
  struct Post {
    std::function<void(const std::string& id, const Order&)> to_one;
    std::function<void(const Order&)> to_all;
  };

  struct Beginning {
    std::string own_id;
    History history;
    std::set<std::string> awaited;  ///< Nodes that are likely to come, by name,
    double patience_seconds = 0;    ///< and how long not to start without them.
    std::string reason;             ///< Why the last coordinator has gone.
  };

  Coordinator(Beginning beginning, Post post, double now);

  void hear(const Report& report, double now);
  /// `how` is a clause: "its connection closed".
  void lose(const std::string& id, const std::string& how);
  void stop_awaiting(const std::string& name) { awaited_.erase(name); }
  /// Why no generation may start, if there is a reason.
  void set_obstacle(const std::string& obstacle) { obstacle_ = obstacle; }
  /// While it is set, none starts.
  void set_holding_back(bool value) { is_holding_back_ = value; }
  /// While it is set, the workers also save and stop.
  void set_standing_down(bool value) { is_standing_down_ = value; }

  /// Acts on all that it has been told.
  void decide(double now);

  const History& history() const { return history_; }
  bool is_training() const { return round_.has_value(); }
  bool has_ended() const { return ending_.has_value(); }
  int size() const { return static_cast<int>(members_.size()); }

 private:
  // Nodes that lack memory or state, and the generation that found so.
  struct Impasse {
    Outcome outcome;
    std::set<std::string> tried;  // Node ids.
  };

  Members all();
  Members available();
  Members choose(Members candidates) const;
  bool is_holder(const Member& member) const;
  bool is_awaiting() const { return !awaited_.empty() && now_ < await_until_; }
  bool is_slow(const Members& members) const;
  void absorb(const History& theirs);
  void vet();

  // In coordinator_supervision.cpp.
  Members last_started();
  bool is_set_aside(const Member& member) const;
  void supervise(GenerationMonitor& round);
  void halt(int signal, const std::string& reason);
  void conclude(const GenerationMonitor::Verdict& verdict, bool had_begun);
  void conclude_handover(const GenerationMonitor::Verdict& verdict);
  bool blames_newcomers(const GenerationMonitor::Verdict& verdict);
  bool count_failure(const std::string& node);
  void restart_after(const GenerationMonitor::Verdict& verdict);
  void meet_impasse(const Outcome& outcome);

  void prepare();
  bool see_leavers_off();
  void wait(const std::string& why, int status = 1);
  void report_delay(const std::string& subject);
  void start(Members members, const std::vector<std::string>& leavers);
  void tell(const std::string& text) const { post_.to_all(Notice{text}); }
  void tell_others(const Member& member, const std::string& text) const;
  void dismiss(const Member& member, const Ending& ending);
  void dismiss_with_state(const Members& leavers, const std::string& cause);
  void refuse(const Member& member, Ending ending);
  void end(const Ending& ending);
  void publish();

  std::string own_id_;
  Post post_;
  History history_;
  std::map<std::string, Member> members_;  // By node id.
  std::set<std::string> dismissed_;
  std::set<std::string> awaited_;
  size_t host_count_;
  double now_;
  double await_until_;
  double idle_since_;
  double rest_until_ = 0;
  std::optional<double> waiting_since_;
  std::optional<double> newcomer_since_;
  std::string told_wait_;
  std::string obstacle_;
  std::string reason_;  // For the next generation.
  std::optional<GenerationMonitor> round_;
  std::vector<std::string> old_holders_;  // Those of the round before.
  std::optional<Impasse> impasse_;
  int halt_ = 0;
  bool is_holding_back_ = false;
  bool is_standing_down_ = false;
  bool has_retired_ = false;
  bool has_pooled_ = false;  // The spares have handed over what they have, since the job last trained.
  std::optional<Ending> ending_;
  std::optional<View> published_;
};

}  // namespace braid
