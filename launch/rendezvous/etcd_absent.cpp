#include "launch/rendezvous/backend.h"

namespace braid::launch {

std::unique_ptr<RendezvousBackend> etcd_backend(const std::string& /*url*/, const Node& /*own*/) {
  throw bad_input("--rendezvous names an etcd, but this build of Braid has no libcurl to reach it with");
}

}  // namespace braid::launch
