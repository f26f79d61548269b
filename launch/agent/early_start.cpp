// When UCX's library loads, it hooks the system's memory calls, and spins for a third of a second to be sure
// that no thread is inside them. Commands that transfer no tensors do not need that. Only an environment
// variable that is set at process start turns it off, so those commands re-execute themselves with it before
// any library is initialised.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace {

// The C library is not ready yet, so this allocates nothing.
void skip_memory_hooks(int argc, char** argv, char** environment) {
  const std::string_view command = argc > 1 ? argv[1] : "";
  constexpr std::array<std::string_view, 5> quiet = {"plan", "calibrate", "launch", "agent", "report"};
  if (std::ranges::find(quiet, command) == quiet.end()) {
    return;
  }
  static std::array setting = std::to_array("UCX_MEM_EVENTS=no");
  static std::array marker = std::to_array("BRAID_EARLY_START=1");
  std::array<char*, 4096> longer{setting.data(), marker.data()};
  for (size_t index = 0; environment[index] != nullptr; ++index) {
    if (index + 3 == longer.size() || std::string_view(environment[index]).starts_with("UCX_MEM_EVENTS=")) {
      return;
    }
    longer[index + 2] = environment[index];
  }
  ::execve("/proc/self/exe", argv, longer.data());  // If that fails, the command is only slower.
}

[[gnu::used, gnu::section(".preinit_array")]] const auto before_any_library = &skip_memory_hooks;

}  // namespace
