// Finds the root cause when a generation ends or hangs.
#pragma once

#include "launch/rendezvous/members.h"

namespace braid::launch {

/// The coordinator's record of a running generation.
class GenerationMonitor {
 public:
  struct EndCause {
    WorkerOutcome outcome;
    std::string node;      ///< The node that is at fault, if any.
    bool is_loss = false;  ///< A node was lost, which explains any other failure.
  };

  GenerationMonitor(const Members& members, double now);

  bool has(const Member& member) const { return nodes_.contains(member.report.node.id); }
  int size() const { return static_cast<int>(nodes_.size()); }
  double start_time() const { return start_time_; }
  /// Whether it has begun on every node.
  bool has_begun() const;
  bool is_ending() const { return first_end_.has_value() || !loss_.empty(); }

  /// The report must be about this generation.
  void on_report(const AgentReport& report, double now);
  void on_node_lost(const std::string& id, const std::string& how);
  /// Empty until the generation has ended and the cause is known.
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
  std::optional<double> first_end_;  // When a worker first ended without being done.
  EndCause best_;
  bool is_any_done_ = false;
  std::string loss_;
};

/// Lines to append to the report of a hang: what each rank is doing, and which ranks the others wait for.
std::string describe_hang(const std::map<std::string, std::vector<StallLocation>>& by_node);

}  // namespace braid::launch
