#include "parallel/comm/transports.h"

namespace braid::parallel {

std::shared_ptr<ProcessWire> connect_processes(const Bootstrap& bootstrap) {
  return connect_sockets(bootstrap);
}

}  // namespace braid::parallel
