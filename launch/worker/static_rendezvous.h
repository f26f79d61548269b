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
  struct Arrangement {
    Interface interface;  ///< This rank's own.
    bool is_on_one_machine = false;
    bool is_host = false;
    Invitation door;  ///< For the host to open. Port 0 takes a free one.
    std::function<void(const Invitation&)> publish = [](const Invitation& /*known already*/) {};
    std::function<Invitation()> look_up;  ///< Asked again after each failure.
  };

  StaticRendezvous(Launch launch, Arrangement arrangement);

  Bootstrap bootstrap();
  /// From now on, a rank that leaves is not a failure.
  void adjourn() { is_adjourned_ = true; }

 private:
  RankAddresses exchange(const std::string& address);
  void admit(std::unique_ptr<Connection> link);
  void enter(int rank, const std::string& address);
  std::optional<Break> call(const Invitation& door, const std::string& address);
  std::string missing_ranks();
  void abandon(int rank) const;

  Launch launch_;
  Arrangement arrangement_;
  std::atomic<bool> is_adjourned_ = false;
  Loop loop_;
  std::optional<Listener> listener_;
  std::list<std::unique_ptr<Connection>> links_;
  std::mutex addresses_mutex_;
  std::map<int, std::string> addresses_;
  int host_rank_ = 0;
  std::promise<std::vector<std::string>> roll_;
  std::optional<LoopThread> thread_;
};

/// These throw bad input if the launcher's variables do not say where to meet.
StaticRendezvous::Arrangement arrangement_under_srun(const Launch& launch);
StaticRendezvous::Arrangement arrangement_under_torchrun(const Launch& launch);

}  // namespace braid
