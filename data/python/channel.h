// Messages between a rank and the Python processes that load its samples. python/braid/data/__init__.py
// describes the protocol.
#pragma once

#include <optional>
#include <span>

#include "support/descriptor.h"
#include "support/json.h"

namespace braid::data::python {

/// One end of a Unix socket, on which each packet is a JSON object.
class Channel {
 public:
  explicit Channel(OwnedDescriptor socket) : socket_(std::move(socket)) {}

  /// The other end gets copies of the `descriptors`. If it has gone, that shows in `receive`.
  void send(const nlohmann::json& message, std::span<const int> descriptors = {}) const;
  /// Waits for the next message. It is null once the other end has gone.
  JsonValue receive() const;
  /// Whether `receive` would return within that time.
  bool is_readable_within(int milliseconds) const;

  int descriptor() const { return socket_.number(); }

 private:
  OwnedDescriptor socket_;
};

struct ChannelEnds {
  Channel own;
  OwnedDescriptor other;
};

ChannelEnds make_channel();

/// If `reply` says that the process has ended, how: "was killed by signal 9 (Killed)".
std::optional<std::string> reported_end(const JsonValue& reply);

}  // namespace braid::data::python
