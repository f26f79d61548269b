#pragma once

#include <atomic>
#include <future>
#include <list>

#include "launch/net/connection.h"
#include "launch/worker/rank.h"
#include "parallel/comm/transports.h"

namespace braid {

/// How ranks find each other under a launcher that only starts them: all call one of them, the host. They
/// stay connected, so that when one dies the others end too, which srun does not see to.
class StaticRendezvous {
 public:
  /// Each launcher has its own way to tell the others of the door.
  struct Setup {
    Interface interface;  ///< This rank's own.
    bool is_on_one_machine = false;
    bool is_host = false;
    HostContact contact;  ///< For the host to open. Port 0 takes a free one.
    std::function<void(const HostContact&)> publish = [](const HostContact& /*known already*/) {};
    std::function<HostContact()> look_up;  ///< Asked again after each failure.
  };

  StaticRendezvous(Launch launch, Setup setup);

  Bootstrap bootstrap();
  /// From now on, a rank that leaves is not a failure.
  void finish() { is_finished_ = true; }

 private:
  RankAddresses exchange(const std::string& address);
  void accept(std::unique_ptr<Connection> connection);
  void register_rank(int rank, const std::string& address);
  std::optional<Disconnect> register_with_host(const HostContact& contact, const std::string& address);
  std::string missing_ranks();
  void exit_after_loss_of(int rank) const;

  Launch launch_;
  Setup setup_;
  std::atomic<bool> is_finished_ = false;
  EventLoop loop_;
  std::optional<Listener> listener_;
  std::list<std::unique_ptr<Connection>> connections_;
  std::mutex addresses_mutex_;
  std::map<int, std::string> addresses_;
  int host_rank_ = 0;
  std::promise<std::vector<std::string>> all_addresses_;
  std::optional<EventLoopThread> thread_;
};

/// These throw bad input if the launcher's variables do not say where to meet.
StaticRendezvous::Setup setup_under_srun(const Launch& launch);
StaticRendezvous::Setup setup_under_torchrun(const Launch& launch);

}  // namespace braid
