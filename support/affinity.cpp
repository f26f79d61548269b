#include "support/affinity.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <tuple>

#include "support/machine.h"
#include "support/text.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

// Its node, the first of its core's threads, and itself. What the system does not say makes no difference.
std::tuple<int64_t, int, int> place_of(int core, const fs::path& topology) {
  const fs::path folder = topology / ("cpu" + std::to_string(core));
  int64_t node = 0;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("node")) {
      node = parse_integer(name.substr(4)).value_or(0);
    }
  }
  int first = 0;
  const bool is_known = static_cast<bool>(std::ifstream(folder / "topology/thread_siblings_list") >> first);
  return {node, is_known ? first : core, core};
}

void pin_process(const std::vector<int>& cores) {
  cpu_set_t set{};
  for (const int core : cores) {
    CPU_SET(core, &set);
  }
  std::error_code absent;
  for (const fs::directory_entry& task : fs::directory_iterator("/proc/self/task", absent)) {
    // A thread may have ended since it was listed.
    if (const auto thread = parse_integer(task.path().filename().string())) {
      ::sched_setaffinity(static_cast<pid_t>(*thread), sizeof(set), &set);
    }
  }
}

}  // namespace

std::vector<int> by_nearness(std::vector<int> cores, const fs::path& topology) {
  std::map<int, std::tuple<int64_t, int, int>> places;
  for (const int core : cores) {
    places[core] = place_of(core, topology);
  }
  std::ranges::sort(cores, {}, [&](int core) { return places.at(core); });
  return cores;
}

Pin::Pin(const std::vector<int>& cores) : before_(allowed_cores()) { pin_process(cores); }

Pin::~Pin() { pin_process(before_); }

}  // namespace braid
