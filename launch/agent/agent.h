// The agent: the one process on each node that starts, monitors and restarts the node's workers.
#pragma once

#include <list>

#include "launch/agent/agent_config.h"
#include "launch/agent/worker_group.h"
#include "launch/rendezvous/rendezvous.h"

namespace braid::launch {

/// Runs one node's workers on the coordinator's orders, and reports their state to it.
class Agent {
 public:
  /// `emit` receives the events for the user or the console. The `Shutdown` is the last.
  Agent(EventLoop& loop, AgentOutput& output, AgentConfig config,
        std::function<void(const AgentEvent&)> emit);

  /// SIGTERM, as on preemption, makes this node leave. The other stop signals stop the job.
  void on_signal(int signal);
  void leave();
  void stop_job(int signal);
  void set_hosts(NodeList hosts) { rendezvous_.set_hosts(std::move(hosts)); }

  const JobHistory& history() const { return report_.history; }
  bool has_started_work() const { return !report_.generation.empty(); }

 private:
  void on_order(const CoordinatorOrder& order);
  void apply_view(const CoordinatorView& view);
  void start(const StartOrder& order);
  void update_soon();
  void update();
  void update_working_group(WorkerGroup& worker_group);
  void update_standby();
  bool wants_standby() const;
  void kill_group(std::unique_ptr<WorkerGroup>& worker_group);

  EventLoop& loop_;
  AgentConfig config_;
  std::function<void(const AgentEvent&)> emit_;
  Interface interface_;
  Worker::SharedContext context_;
  Rendezvous rendezvous_;
  AgentReport report_;
  std::optional<JobHistory> announced_history_;
  std::vector<std::string> job_texts_;

  std::unique_ptr<WorkerGroup> standby_;
  std::unique_ptr<WorkerGroup> working_;
  std::list<std::unique_ptr<WorkerGroup>> dying_;
  int standby_failures_ = 0;
  double standby_due_ = 0;
  std::optional<Shutdown> shutdown_;
  Subscription ticks_;
  Subscription pending_update_;
};

}  // namespace braid::launch
