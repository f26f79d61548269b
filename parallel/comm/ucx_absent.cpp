#include "parallel/comm/transports.h"

namespace braid {

std::shared_ptr<ProcessWire> connect_processes(const Venue& venue) { return connect_sockets(venue); }

}  // namespace braid
