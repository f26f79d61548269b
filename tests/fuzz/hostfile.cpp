#include "launch/hosts/hostfile.h"

#include <cstdlib>

#include "support/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    for (const braid::launch::Host& host :
         braid::launch::parse_hostfile({reinterpret_cast<const char*>(data), size}, "hosts")) {
      const bool is_safe_for_ssh = !host.name.empty() && host.name.front() != '-' &&
                                   host.name.find_first_of(" ;$`\n") == std::string::npos;
      if (!is_safe_for_ssh || host.slots < 0 || host.slots > braid::launch::max_slots) {
        std::abort();
      }
    }
  } catch (const braid::Error& error) {
    if (error.status() != braid::ExitStatus::bad_input) {
      std::abort();
    }
  }
  return 0;
}
