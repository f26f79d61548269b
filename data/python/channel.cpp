#include "data/python/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "support/files.h"
#include "support/units.h"

namespace braid::data::python {
namespace {

constexpr size_t max_message_bytes = 64 * kibibyte;

}  // namespace

void Channel::send(const nlohmann::json& message, std::span<const int> descriptors) const {
  std::string text = message.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  iovec content{.iov_base = text.data(), .iov_len = text.size()};
  msghdr packet{.msg_iov = &content, .msg_iovlen = 1};
  std::vector<std::byte> control(CMSG_SPACE(descriptors.size_bytes()));
  if (!descriptors.empty()) {
    packet.msg_control = control.data();
    packet.msg_controllen = control.size();
    cmsghdr* header = CMSG_FIRSTHDR(&packet);
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  }
  if (TEMP_FAILURE_RETRY(::sendmsg(descriptor(), &packet, MSG_NOSIGNAL)) < 0 && errno != EPIPE &&
      errno != ECONNRESET) {
    throw failure("cannot write to a Python data worker: {}", system_reason());
  }
}

JsonValue Channel::receive() const {
  thread_local std::string text(max_message_bytes, '\0');
  const ssize_t count = TEMP_FAILURE_RETRY(::recv(descriptor(), text.data(), text.size(), 0));
  if (count <= 0) {
    return {};
  }
  return JsonValue::parse(std::string_view(text).substr(0, count),
                          {.subject = "a Python data worker's reply",
                           .advice = "the dataset must not write to descriptors that it has not opened"});
}

bool Channel::is_readable_within(int milliseconds) const {
  pollfd watched{.fd = descriptor(), .events = POLLIN};
  return TEMP_FAILURE_RETRY(::poll(&watched, 1, milliseconds)) != 0;
}

ChannelEnds make_channel() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw failure("cannot make a socket for a Python data worker: {}", system_reason());
  }
  return {.own = Channel(OwnedDescriptor(ends[0])), .other = OwnedDescriptor(ends[1])};
}

std::optional<std::string> reported_end(const JsonValue& reply) {
  if (!reply) {
    return "has ended";
  }
  return reply.has("ended") ? std::optional(reply["ended"].string()) : std::nullopt;
}

}  // namespace braid::data::python
