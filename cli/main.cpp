#include <cstdio>
#include <cstdlib>

#include "cli/custom_main.h"
#include "support/machine.h"
#include "support/sanitizers.h"

int main(int argc, char** argv) {
  // LibTorch takes a tenth of a second to unregister its operators at exit. This handler runs after all that
  // are registered later, and ends the process before LibTorch's. LeakSanitizer's comes after those too.
  if (!braid::is_sanitized) {
    ::on_exit(
        [](int status, void* /*argument*/) {
          std::fflush(stdout);
          braid::remove_openmp_marker();
          std::_Exit(status);
        },
        nullptr);
  }
  return braid::run(argc, argv);
}
