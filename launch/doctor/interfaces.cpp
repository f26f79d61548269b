#include "launch/doctor/interfaces.h"

#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>

#include "support/machine.h"
#include "support/text.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

// Each one's first address, by name.
std::map<std::string, std::string> addresses() {
  std::map<std::string, std::string> found;
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) return found;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    std::array<char, NI_MAXHOST> host{};
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_UP) == 0) continue;
    if (::getnameinfo(each->ifa_addr, sizeof(sockaddr_storage), host.data(), host.size(), nullptr, 0,
                      NI_NUMERICHOST) == 0) {
      found.emplace(each->ifa_name, host.data());
    }
  }
  ::freeifaddrs(all);
  return found;
}

std::string describe(const std::string& name, const std::string& address) {
  const auto number = [&](const char* file) {
    int64_t value = 0;
    std::ifstream(fs::path("/sys/class/net") / name / file) >> value;
    return value;
  };
  std::string text = name + " " + address;
  if (const int64_t bytes = number("mtu"); bytes > 0) text += fmt::format(", MTU {}", bytes);
  if (const int64_t megabits = number("speed"); megabits > 0) {
    text += fmt::format(", {:g} Gbit/s", static_cast<double>(megabits) / 1000);
  }
  return text;
}

}  // namespace

std::vector<Diagnosis> check_interfaces() {
  std::vector<std::string> names;
  std::vector<std::string> descriptions;
  for (const auto& [name, address] : addresses()) {
    names.push_back(name);
    if (name != "lo") descriptions.push_back(describe(name, address));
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
    const std::string value = environment_variable(variable).value_or("all");
    if (value == "all" || value.starts_with('^')) continue;
    const auto is_here = [&](const std::string& wanted) {
      return !wanted.empty() &&
             std::ranges::any_of(names, [&](const std::string& name) { return name.starts_with(wanted); });
    };
    if (std::ranges::any_of(split_at(value, ",=:"), is_here)) continue;
    found.push_back({variable, value + " names no interface that is up here", Diagnosis::Level::warning,
                     fmt::format("Unset it, or choose from {}", fmt::join(names, ", "))});
  }
  return found;
}

}  // namespace braid
