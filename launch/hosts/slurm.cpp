#include "launch/hosts/slurm.h"

#include <algorithm>

#include "launch/net/token.h"
#include "support/error.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid {
namespace {

constexpr int64_t most_nodes = 100000;

// Of names with any number of brackets.
void expand_name(const std::string& name, std::vector<std::string>& names) {
  const size_t open = name.find('[');
  const size_t close = name.find(']', open);
  if (name.empty() || (open != std::string::npos && close == std::string::npos) ||
      std::ssize(names) > most_nodes) {
    throw bad_input("cannot read {:?} in Slurm's list of nodes", name);
  }
  if (open == std::string::npos) return names.push_back(name);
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
    if (count < 1 || count > most_slots || times < 1 || times > most_nodes) {
      throw bad_input("cannot read {:?} in SLURM_TASKS_PER_NODE", part);
    }
    counts.insert(counts.end(), times, static_cast<int>(count));
  }
  return counts;
}

// The last part, as a request may be "a100:4".
int64_t number_in(const char* variable) {
  return parse_integer(split_at(environment_variable(variable).value_or(""), ":").back()).value_or(0);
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

bool is_in_slurm_allocation() { return environment_variable("SLURM_JOB_NODELIST").has_value(); }

// The shell that salloc opens on a node is a step too, with one of the numbers that Slurm reserves.
bool is_slurm_task() {
  return environment_variable("SLURM_STEP_NODELIST") && environment_variable("SLURM_NODEID") &&
         number_in("SLURM_STEP_ID") < 0xfffffff0 && number_in("SLURM_STEP_ID") >= 0 &&
         !environment_variable("SLURM_PTY_PORT");
}

std::vector<Host> slurm_hosts() {
  const std::vector<std::string> names = expand_node_list(
      environment_variable(is_slurm_task() ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST").value_or(""));
  const std::vector<int> tasks = expand_counts(environment_variable("SLURM_TASKS_PER_NODE").value_or("1"));
  const int64_t gpus = std::max(number_in("SLURM_GPUS_PER_NODE"), number_in("SLURM_GPUS_ON_NODE"));
  std::vector<Host> hosts;
  hosts.reserve(names.size());
  for (const std::string& name : names) {
    hosts.push_back(
        {name, gpus > 0 ? static_cast<int>(gpus) : tasks[std::min(hosts.size(), tasks.size() - 1)]});
  }
  return hosts;
}

// Below the range that the system hands out to outgoing connections.
int slurm_port() {
  const int64_t step = is_slurm_task() ? number_in("SLURM_STEP_ID") + 1 : 0;
  return 20000 + static_cast<int>((number_in("SLURM_JOB_ID") * 37 + step) % 9000);
}

std::string slurm_token() {
  return to_hex(sign(user_secret().text, environment_variable("SLURM_JOB_ID").value_or("")));
}

}  // namespace braid
