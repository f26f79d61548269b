#include "parallel/comm/transports.h"

namespace braid {

std::shared_ptr<ProcessWire> connect_ucx(int /*rank*/, const AddressExchange& /*exchange*/) {
  throw bad_input("this braid was built without UCX; start it with mpirun, or build it with UCX");
}

}  // namespace braid
