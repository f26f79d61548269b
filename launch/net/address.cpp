#include "launch/net/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "support/files.h"

namespace braid::launch {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

std::string text_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t length = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  ::getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

Addresses look_up(const std::string& host, int flags = 0) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), "9", &hints, &found); error != 0) {
    throw bad_input("cannot find the address of {}: {}", host, ::gai_strerror(error));
  }
  return {found, &::freeaddrinfo};
}

// IPv4 comes first, as every transport can use it.
std::vector<const addrinfo*> ipv4_first(const Addresses& addresses) {
  std::vector<const addrinfo*> all;
  for (const addrinfo* each = addresses.get(); each != nullptr; each = each->ai_next) {
    all.push_back(each);
  }
  std::ranges::stable_sort(all, {}, [](const addrinfo* each) { return each->ai_family != AF_INET; });
  return all;
}

bool is_loopback(const std::string& address) { return address.starts_with("127.") || address == "::1"; }

std::optional<Interface> interface_with(const std::string& address) {
  if (is_loopback(address)) {
    return Interface{address, "lo"};
  }
  for (const Interface& each : own_interfaces()) {
    if (each.address == address) {
      return each;
    }
  }
  return std::nullopt;
}

}  // namespace

std::string Endpoint::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

std::vector<Interface> own_interfaces() {
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) {
    throw failure("cannot list the network interfaces: {}", system_reason());
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, &::freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr) {
      continue;
    }
    std::string address = text_of(each->ifa_addr);
    if (address.empty()) {
      continue;
    }
    found.push_back({std::move(address), each->ifa_name, (each->ifa_flags & IFF_UP) != 0});
  }
  return found;
}

Interface interface_of(const std::string& host, const std::string& peer) {
  const Addresses addresses = look_up(host);
  std::optional<Interface> loopback;
  for (const addrinfo* each : ipv4_first(addresses)) {
    const std::optional<Interface> found = interface_with(text_of(each->ai_addr));
    if (found && !is_loopback(found->address)) {
      return *found;
    }
    if (!loopback) {
      loopback = found;
    }
  }
  if (!loopback) {
    throw bad_input(
        "this node is meant to be {}, but none of its interfaces has the address {}; check --node-rank "
        "and the hostfile",
        host, text_of(ipv4_first(addresses).front()->ai_addr));
  }
  if (peer.empty() || is_numeric_address(host)) {
    return *loopback;
  }
  const Interface outward = outgoing_interface(peer);
  return is_loopback(outward.address) ? *loopback : outward;
}

// Connecting a datagram socket only consults the routing table. It sends nothing.
Interface outgoing_interface(const std::string& peer) {
  const Addresses addresses = look_up(peer);
  const addrinfo* target = ipv4_first(addresses).front();
  const int probe = ::socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  sockaddr_storage own{};
  socklen_t length = sizeof(own);
  const bool has_route = ::connect(probe, target->ai_addr, target->ai_addrlen) == 0 &&
                         ::getsockname(probe, reinterpret_cast<sockaddr*>(&own), &length) == 0;
  const std::string reason = system_reason();
  ::close(probe);
  if (!has_route) {
    throw failure("cannot reach {}: {}", peer, reason);
  }
  return interface_of(text_of(reinterpret_cast<sockaddr*>(&own)));
}

std::string externally_visible_address(const std::string& host) {
  if (host == "localhost" || is_numeric_address(host)) {
    return host;
  }
  const Addresses addresses = look_up(host);
  const auto is_private = [](const addrinfo* each) { return is_loopback(text_of(each->ai_addr)); };
  if (!std::ranges::all_of(ipv4_first(addresses), is_private)) {
    return host;
  }
  try {
    return outgoing_interface("203.0.113.1").address;  // A reserved address, so it takes the default route.
  } catch (const Error&) {
    return host;
  }
}

bool is_own_address(const std::string& host) {
  const Addresses addresses = look_up(host);
  return interface_with(text_of(ipv4_first(addresses).front()->ai_addr)).has_value();
}

bool is_numeric_address(const std::string& host) {
  try {
    return look_up(host, AI_NUMERICHOST) != nullptr;
  } catch (const Error&) {
    return false;
  }
}

bool names_this_machine(const std::string& host) {
  std::array<char, 256> own{};
  ::gethostname(own.data(), own.size() - 1);
  return host == "localhost" || host == own.data();
}

}  // namespace braid::launch
