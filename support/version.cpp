#include "support/version.h"

namespace braid {

std::string version() { return BRAID_VERSION; }

std::string protocol_version() { return BRAID_VERSION " (protocol 6)"; }

}  // namespace braid
