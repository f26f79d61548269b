#include "launch/hosts/slurm.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "launch/net/token.h"
#include "support/error.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::launch {
namespace {

constexpr int64_t max_slurm_nodes = 100000;

// A name may have any number of bracketed ranges.
void expand_name(const std::string& name, std::vector<std::string>& names) {
  const size_t open = name.find('[');
  const size_t close = name.find(']', open);
  if (name.empty() || (open != std::string::npos && close == std::string::npos) ||
      std::ssize(names) > max_slurm_nodes) {
    throw bad_input("cannot read {:?} in Slurm's list of nodes", name);
  }
  if (open == std::string::npos) {
    return names.push_back(name);
  }
  for (const std::string& range : split_at(name.substr(open + 1, close - open - 1), ",")) {
    const std::vector<std::string> ends = split_at(range, "-");
    const int64_t first = parse_integer(ends.front()).value_or(-1);
    const int64_t last = parse_integer(ends.back()).value_or(-1);
    if (ends.size() > 2 || first < 0 || last < first) {
      throw bad_input("cannot read {:?} in Slurm's list of nodes", name);
    }
    for (int64_t number = first; number <= last; ++number) {
      expand_name(fmt::format("{}{:0{}}{}", name.substr(0, open), number, ends.front().size(),
                              name.substr(close + 1)),
                  names);
    }
  }
}

// "2(x3),1" is 2, 2, 2 and 1.
std::vector<int> expand_counts(const std::string& text) {
  std::vector<int> counts;
  for (const std::string& part : split_at(text, ",")) {
    const std::vector<std::string> pieces = split_at(part, "(x)");
    const int64_t count = parse_integer(pieces[0]).value_or(0);
    const int64_t times = pieces.size() == 4 ? parse_integer(pieces[2]).value_or(0) : 1;
    if (count < 1 || count > max_slots || times < 1 || times > max_slurm_nodes) {
      throw bad_input("cannot read {:?} in SLURM_TASKS_PER_NODE", part);
    }
    counts.insert(counts.end(), times, static_cast<int>(count));
  }
  return counts;
}

int64_t number_in(const std::string& variable) {
  return parse_integer(environment_variable(variable).value_or("")).value_or(0);
}

// A request is "4", "a100:4" or "volta:3,kepler:1".
int64_t gpus_in(const std::string& variable) {
  int64_t gpus = 0;
  for (const std::string& request : split_at(environment_variable(variable).value_or(""), ",")) {
    gpus += std::clamp<int64_t>(parse_integer(split_at(request, ":").back()).value_or(0), 0, max_slots);
  }
  return gpus;
}

// Each component of a heterogeneous job has its own variables, whose names end in `suffix`.
void add_hosts(std::vector<Host>& hosts, const char* list, const std::string& suffix,
               std::optional<int> component) {
  const std::vector<int> tasks =
      expand_counts(environment_variable("SLURM_TASKS_PER_NODE" + suffix).value_or("1"));
  const auto gpus = static_cast<int>(
      std::max(gpus_in("SLURM_GPUS_PER_NODE" + suffix), gpus_in("SLURM_GPUS_ON_NODE" + suffix)));
  size_t index = 0;
  for (const std::string& name : expand_node_list(environment_variable(list + suffix).value_or(""))) {
    const int slots = gpus > 0 ? gpus : tasks[std::min(index++, tasks.size() - 1)];
    // A node can have only one agent.
    if (component && std::ranges::count(hosts, name, &Host::name) > 0) {
      continue;
    }
    hosts.push_back({.name = name, .slots = slots, .component = component});
  }
}

// The distance to Slurm's step daemon among this process's ancestors: 1 for the parent, or 0 if it is absent.
int distance_to_step_daemon() {
  int64_t process = ::getppid();
  for (int distance = 1; process > 0; ++distance) {
    std::ifstream status(fmt::format("/proc/{}/status", process));
    process = 0;
    for (std::string line; std::getline(status, line);) {
      if (line == "Name:\tslurmstepd") {
        return distance;
      }
      if (line.starts_with("PPid:")) {
        process = parse_integer(split_at(line, ":").back()).value_or(0);
      }
    }
  }
  return 0;
}

bool has_controlling_terminal() {
  const int terminal = ::open("/dev/tty", O_RDONLY | O_NOCTTY | O_CLOEXEC);
  if (terminal >= 0) {
    ::close(terminal);
  }
  return terminal >= 0;
}

}  // namespace

std::vector<std::string> expand_node_list(const std::string& list) {
  std::vector<std::string> names;
  std::string name;
  int depth = 0;
  for (const char letter : list) {
    depth += letter == '[' ? 1 : letter == ']' ? -1 : 0;
    if (letter == ',' && depth == 0) {
      expand_name(std::exchange(name, {}), names);
    } else {
      name += letter;
    }
  }
  expand_name(name, names);
  return names;
}

bool is_in_slurm_allocation() {
  return environment_variable("SLURM_JOB_NODELIST") || environment_variable("SLURM_JOB_NODELIST_HET_GROUP_0");
}

// The shell that salloc opens on a node is a step too, with one of the numbers that Slurm reserves.
bool is_slurm_task() {
  return environment_variable("SLURM_STEP_NODELIST") && environment_variable("SLURM_NODEID") &&
         number_in("SLURM_STEP_ID") < 0xfffffff0 && number_in("SLURM_STEP_ID") >= 0 && !is_in_slurm_shell();
}

// The tasks of an srun that is typed in such a shell inherit the variable, but not the terminal.
bool is_in_slurm_shell() {
  if (!environment_variable("SLURM_PTY_PORT")) {
    return false;
  }
  const int distance = distance_to_step_daemon();
  return distance == 0 || (distance > 1 && has_controlling_terminal());
}

bool is_started_by_slurm() { return distance_to_step_daemon() == 1; }

std::vector<Host> slurm_hosts() {
  std::vector<Host> hosts;
  for (int component = 0; !is_slurm_task(); ++component) {
    const std::string suffix = fmt::format("_HET_GROUP_{}", component);
    if (!environment_variable("SLURM_JOB_NODELIST" + suffix)) {
      break;
    }
    add_hosts(hosts, "SLURM_JOB_NODELIST", suffix, component);
  }
  if (hosts.empty()) {
    add_hosts(hosts, is_slurm_task() ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST", "", {});
  }
  return hosts;
}

// A heterogeneous step numbers its nodes by component, but lists them by name.
std::optional<int64_t> own_slurm_node(const std::vector<std::string>& names) {
  const auto own = std::ranges::find(names, environment_variable("SLURMD_NODENAME").value_or(""));
  if (own != names.end()) {
    return own - names.begin();
  }
  return parse_integer(environment_variable("SLURM_NODEID").value_or(""));
}

// Below the range that the system hands out to outgoing connections.
int slurm_port() {
  const int64_t step = is_slurm_task() ? number_in("SLURM_STEP_ID") + 1 : 0;
  return 20000 + static_cast<int>((number_in("SLURM_JOB_ID") * 37 + step) % 9000);
}

std::string slurm_token() {
  return to_hex(hmac_sha256(user_secret().text, environment_variable("SLURM_JOB_ID").value_or("")));
}

}  // namespace braid::launch
