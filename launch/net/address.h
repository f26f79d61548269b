// Host names, addresses and network interfaces.
#pragma once

#include <compare>
#include <string>
#include <vector>

namespace braid::launch {

struct Endpoint {
  std::string host;  ///< A name or an address.
  int port = 0;

  std::string text() const;
  std::strong_ordering operator<=>(const Endpoint&) const = default;
};

/// One of this machine's addresses.
struct Interface {
  std::string address;
  std::string name;  ///< "eth0"
  bool is_up = true;
};

std::vector<Interface> own_interfaces();

/// The local interface that has the address of `host`; it is bad input if there is none. Many systems map
/// their own name to a loopback address, which `peer` cannot reach. The interface that routes to `peer` is
/// then returned.
Interface interface_of(const std::string& host, const std::string& peer = "");

/// The interface through which this machine reaches `peer`.
Interface outgoing_interface(const std::string& peer);

/// The host as other machines know it. That is the host itself, unless it is a name that this machine maps to
/// a loopback address, as Debian does its own. Then it is the address on the default route.
std::string externally_visible_address(const std::string& host);

/// Whether the host is one of this machine's addresses.
bool is_own_address(const std::string& host);

bool is_numeric_address(const std::string& host);

/// Whether the name is `localhost` or this machine's host name.
bool names_this_machine(const std::string& host);

}  // namespace braid::launch
