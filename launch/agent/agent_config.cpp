#include "launch/agent/agent_config.h"

#include "launch/net/token.h"

namespace braid {
namespace {

constexpr char mark = '\x1e';

}  // namespace

Roster roster_of(const std::vector<Host>& hosts, int port) {
  Roster roster;
  roster.reserve(hosts.size());
  for (const Host& host : hosts) {
    roster.push_back({host.name, "", {host.name, port}, static_cast<int>(roster.size())});
  }
  return roster;
}

std::string as_marked_line(const std::string& message) { return mark + to_hex(message) + "\n"; }

void LineSorter::add(std::string_view piece) {
  unfinished += piece.empty() && !unfinished.empty() ? "\n" : piece;
  for (size_t end = 0; (end = unfinished.find('\n')) != std::string::npos;) {
    const std::string line = unfinished.substr(0, end);
    unfinished.erase(0, end + 1);
    const size_t start = line.rfind(mark);
    if (start != 0) {
      take_text(line.substr(0, start));
    }
    if (start != std::string::npos) {
      take_message(from_hex(line.substr(start + 1)));
    }
  }
}

}  // namespace braid
