#include "parallel/comm/transports.h"

namespace braid::parallel {

std::shared_ptr<MpiWire> connect_mpi() {
  throw bad_input("this braid was built without MPI; start it with `braid launch -n`, or build it with MPI");
}

}  // namespace braid::parallel
