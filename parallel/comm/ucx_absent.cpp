#include "parallel/comm/transports.h"

namespace braid {

std::shared_ptr<ProcessWire> connect_locally(int rank, const AddressExchange& exchange) {
  return connect_sockets(rank, exchange);
}

}  // namespace braid
