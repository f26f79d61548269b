// The transports between processes. A build that lacks MPI throws an error from its function.
#pragma once

#include <functional>
#include <string>

#include "parallel/comm/wire.h"
#include "support/error.h"

namespace braid {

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

/// Given this rank's address, returns every rank's. The launcher supplies it.
using AddressExchange = std::function<std::vector<std::string>(const std::string&)>;

/// Connects ranks on this machine through UCX's shared memory, unless `UCX_TLS` says otherwise. A build
/// without UCX uses `connect_sockets`.
std::shared_ptr<ProcessWire> connect_locally(int rank, const AddressExchange& exchange);

/// Connects ranks on this machine through Unix sockets, which need no library. That is ample for ranks whose
/// tensors travel by NCCL.
std::shared_ptr<ProcessWire> connect_sockets(int rank, const AddressExchange& exchange);

}  // namespace braid
