#pragma once

#include "launch/rendezvous/members.h"

namespace braid {

/// A generation in progress, as its coordinator follows it. It finds the first cause of its end.
class GenerationMonitor {
 public:
  struct EndCause {
    WorkerOutcome outcome;
    std::string node;      ///< Where it happened, if one is to blame.
    bool is_loss = false;  ///< A node has gone, which explains whatever else has happened.
  };

  GenerationMonitor(const Members& members, double now);

  bool has(const Member& member) const { return nodes_.contains(member.report.node.id); }
  int size() const { return static_cast<int>(nodes_.size()); }
  double start_time() const { return start_time_; }
  /// On every node.
  bool has_begun() const;
  bool is_ending() const { return first_end_.has_value() || !loss_.empty(); }

  /// A report about this generation.
  void on_report(const AgentReport& report, double now);
  void on_node_lost(const std::string& id, const std::string& how);
  /// Empty until it is over, and it is known why.
  std::optional<EndCause> end_cause(const LaunchPolicy& policy, double now) const;

 private:
  struct NodeProgress {
    size_t ranks = 0;
    size_t ended = 0;
    bool has_begun = false;
    bool is_stalled = false;
    bool is_lost = false;
  };

  std::map<std::string, NodeProgress> nodes_;                          // By node id.
  std::map<std::string, std::vector<StallLocation>> stall_locations_;  // By node name.
  double start_time_;
  std::optional<double> first_end_;  // Of any but a worker that was done.
  EndCause best_;
  bool is_any_done_ = false;
  std::string loss_;
};

/// Lines to follow the news of a hang: what each rank is at, and which the others wait for.
std::string describe_hang(const std::map<std::string, std::vector<StallLocation>>& by_node);

}  // namespace braid
