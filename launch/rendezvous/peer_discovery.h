#pragma once

#include <map>

#include "launch/net/connection.h"
#include "launch/rendezvous/messages.h"

namespace braid {

/// Calls on other nodes, a few at a time and ever less often, to find a coordinator of higher standing.
class PeerDiscovery {
 public:
  struct Callbacks {
    std::function<Credentials()> credentials;
    std::function<ElectionPriority()> priority;
    /// It may take the link.
    std::function<void(const ElectionPriority&, std::unique_ptr<Connection>&)> meet;
  };

  /// What has come of every call since some time.
  struct Setback {
    Break why;
    double since = 0;
  };

  PeerDiscovery(Loop& loop, std::string source_address, Callbacks callbacks);

  void visit(const std::vector<Endpoint>& leads);
  /// This one is called first and soon, whether or not it is a lead.
  void hint(const Endpoint& place);
  /// Hangs up, and starts afresh.
  void forget() { calls_.clear(); }

  std::map<Endpoint, Setback> setbacks() const;

 private:
  struct Call {
    std::unique_ptr<Connection> link;
    double due = 0;
    double pause = 0;
    bool is_hinted = false;
    std::optional<Setback> setback;
  };

  void dial(const Endpoint& place, Call& call);
  void hang_up(const Endpoint& place, const std::optional<Break>& why);

  Loop& loop_;
  std::string source_address_;
  Callbacks callbacks_;
  std::map<Endpoint, Call> calls_;
};

}  // namespace braid
