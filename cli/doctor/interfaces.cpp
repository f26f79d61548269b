#include "cli/doctor/interfaces.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>

#include "launch/net/address.h"
#include "support/machine.h"
#include "support/nccl_settings.h"
#include "support/text.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

std::string describe(const std::string& name, const std::string& address) {
  const auto number = [&](const char* file) {
    int64_t value = 0;
    std::ifstream(fs::path("/sys/class/net") / name / file) >> value;
    return value;
  };
  std::string text = name + " " + address;
  if (const int64_t bytes = number("mtu"); bytes > 0) {
    text += fmt::format(", MTU {}", bytes);
  }
  if (const int64_t megabits = number("speed"); megabits > 0) {
    text += fmt::format(", {:g} Gbit/s", static_cast<double>(megabits) / 1000);
  }
  return text;
}

}  // namespace

std::vector<Diagnosis> check_interfaces() {
  std::vector<std::string> names;
  std::vector<std::string> descriptions;
  for (const auto& [address, name, is_up] : own_interfaces()) {
    if (!is_up || std::ranges::count(names, name) > 0) {
      continue;
    }
    names.push_back(name);
    if (name != "lo") {
      descriptions.push_back(describe(name, address));
    }
  }
  std::error_code absent;
  for (const fs::directory_entry& device : fs::directory_iterator("/sys/class/infiniband", absent)) {
    names.push_back(device.path().filename());
    descriptions.push_back(names.back() + " (RDMA)");
  }
  std::vector<Diagnosis> found{
      {"interfaces", descriptions.empty() ? "only loopback" : fmt::to_string(fmt::join(descriptions, "; "))}};

  // Both take a list. NCCL's has prefixes, or after = whole names; UCX's may add a port after a colon.
  for (const char* variable : {"NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"}) {
    const bool is_nccls = std::string_view(variable).starts_with("NCCL");
    const std::string value =
        (is_nccls ? nccl_setting(variable) : environment_variable(variable)).value_or("all");
    if (value == "all" || value.starts_with('^')) {
      continue;
    }
    const bool has_prefixes = is_nccls && !value.starts_with('=');
    const auto is_here = [&](const std::string& wanted) {
      return !wanted.empty() && std::ranges::any_of(names, [&](const std::string& name) {
        return has_prefixes ? name.starts_with(wanted) : name == wanted;
      });
    };
    if (std::ranges::any_of(split_at(value, ",=:"), is_here)) {
      continue;
    }
    found.push_back({variable, value + " names no interface that is up here", Diagnosis::Level::warning,
                     fmt::format("Unset it, or choose from {}", fmt::join(names, ", "))});
  }
  return found;
}

}  // namespace braid
