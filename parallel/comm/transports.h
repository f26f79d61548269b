// The transports between processes. A build that lacks MPI throws an error from its function.
#pragma once

#include <functional>
#include <string>

#include "parallel/comm/wire.h"
#include "support/error.h"

namespace braid::parallel {

/// A wire to other processes. Destroying it releases nothing, so a failed rank never waits for its peers.
class ProcessWire : public Wire {
 public:
  /// Leaves in good order. Every rank calls it, after a barrier.
  virtual void close() = 0;
};

class MpiWire : public ProcessWire {
 public:
  /// Stops all ranks with `status`. Of those that fail at about the same time, only one calls `report`.
  [[noreturn]] virtual void abort(ExitStatus status, const std::function<void()>& report) = 0;
};

/// Starts MPI, and joins the world that it finds.
std::shared_ptr<MpiWire> connect_mpi();

struct RankAddresses {
  int rank = 0;
  std::vector<std::string> addresses;  ///< By rank.
};

/// How a process finds the others in the rendezvous. The launcher supplies it.
struct Bootstrap {
  /// The address that other machines reach this one at, and the interface that has it. Without them, all the
  /// ranks are on this machine, and no port is opened.
  std::string host;
  std::string interface;
  /// Given this process's address on the wire, returns its rank and every rank's address. It may wait long.
  std::function<RankAddresses(const std::string&)> exchange;
};

/// Connects through UCX's shared memory and TCP, unless `UCX_TLS` says otherwise. A build without UCX uses
/// `connect_sockets`.
std::shared_ptr<ProcessWire> connect_processes(const Bootstrap& bootstrap);

/// Connects through Unix or TCP sockets, which need no library. That is ample for ranks whose tensors travel
/// by NCCL.
std::shared_ptr<ProcessWire> connect_sockets(const Bootstrap& bootstrap);

}  // namespace braid::parallel
