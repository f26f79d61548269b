// The rendezvous under srun and torchrun, which start the ranks but do not connect them.
#pragma once

#include <atomic>
#include <future>
#include <list>

#include "launch/net/connection.h"
#include "launch/worker/rank.h"
#include "parallel/comm/transports.h"

namespace braid::launch {

/// Every rank registers its address with one of them, the host. They stay connected, so that all exit when
/// one dies, which srun does not ensure.
class StaticRendezvous {
 public:
  /// Each launcher has its own way to distribute the host's contact.
  struct Setup {
    Interface interface;  ///< This rank's interface.
    bool is_on_one_machine = false;
    bool is_host = false;
    HostContact contact;  ///< Where the host listens. Port 0 takes a free one.
    std::function<void(const HostContact&)> publish = [](const HostContact& /*known already*/) {};
    std::function<HostContact()> look_up;  ///< Called again after each failed attempt.
  };

  StaticRendezvous(Launch launch, Setup setup);

  parallel::Bootstrap bootstrap();
  /// From now on, a rank that leaves is not a failure.
  void finish() { is_finished_ = true; }

 private:
  parallel::RankAddresses exchange(const std::string& address);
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

}  // namespace braid::launch
