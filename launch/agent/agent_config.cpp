#include "launch/agent/agent_config.h"

#include "launch/net/token.h"

namespace braid::launch {
namespace {

constexpr char mark = '\x1e';

}  // namespace

NodeList nodes_of(const std::vector<Host>& hosts, int port) {
  NodeList nodes;
  nodes.reserve(hosts.size());
  for (const Host& host : hosts) {
    nodes.push_back(
        {.name = host.name, .endpoint = {host.name, port}, .node_rank = static_cast<int>(nodes.size())});
  }
  return nodes;
}

std::string to_message_line(const std::string& message) { return mark + to_hex(message) + "\n"; }

void MessageLineSplitter::add(std::string_view piece) {
  unfinished += piece.empty() && !unfinished.empty() ? "\n" : piece;
  for (size_t end = 0; (end = unfinished.find('\n')) != std::string::npos;) {
    const std::string line = unfinished.substr(0, end);
    unfinished.erase(0, end + 1);
    const size_t start = line.rfind(mark);
    if (start != 0) {
      on_text(line.substr(0, start));
    }
    if (start != std::string::npos) {
      on_message(from_hex(line.substr(start + 1)));
    }
  }
}

}  // namespace braid::launch
