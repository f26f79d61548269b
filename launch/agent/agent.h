#pragma once

#include <list>

#include "launch/agent/agent_config.h"
#include "launch/agent/worker_group.h"
#include "launch/rendezvous/rendezvous.h"

namespace braid {

/// Runs one node's workers as its coordinator says, and reports on them.
class Agent {
 public:
  /// `announce` is told what a user or a console may want to know, and last of all the `Ending`.
  Agent(Loop& loop, Output& output, Assignment assignment, std::function<void(const Bulletin&)> announce);

  /// SIGTERM makes this node leave, and the other stop signals stop the job.
  void take_signal(int signal);
  void leave();
  void stop_job(int signal);
  void set_hosts(Roster hosts) { rendezvous_.set_hosts(std::move(hosts)); }

  const History& history() const { return report_.history; }
  bool has_started_work() const { return !report_.generation.empty(); }

 private:
  void obey(const Order& order);
  void adopt(const View& view);
  void start(const Start& order);
  void update_soon();
  void update();
  void tend_working_crew(WorkerGroup& worker_group);
  void tend_standby();
  bool wants_standby() const;
  void retire(std::unique_ptr<WorkerGroup>& worker_group);

  Loop& loop_;
  Assignment assignment_;
  std::function<void(const Bulletin&)> announce_;
  Interface interface_;
  Worker::Surroundings surroundings_;
  Rendezvous rendezvous_;
  Report report_;
  std::optional<History> announced_history_;
  std::vector<std::string> job_texts_;

  std::unique_ptr<WorkerGroup> standby_;
  std::unique_ptr<WorkerGroup> working_;
  std::list<std::unique_ptr<WorkerGroup>> dying_;
  int standby_failures_ = 0;
  double standby_due_ = 0;
  std::optional<Ending> ending_;
  Subscription ticks_;
  Subscription prompt_update_;
};

}  // namespace braid
