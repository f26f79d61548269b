#include "launch/channel.h"

#include <sys/socket.h>

#include <cerrno>

namespace braid {
namespace {

// The socket keeps notes apart, so each is one packet.
constexpr size_t longest_note = 65536;

}  // namespace

bool Channel::send(const Note& note) const {
  const std::string packet = static_cast<char>(note.kind) + note.text.substr(0, longest_note - 1);
  while (::send(descriptor_, packet.data(), packet.size(), MSG_NOSIGNAL) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

std::optional<Channel::Note> Channel::receive() const {
  std::string packet(longest_note, '\0');
  ssize_t length = 0;
  // A reset only says that the other end left notes unread. Its own may still be waiting here.
  do {
    length = ::recv(descriptor_, packet.data(), packet.size(), 0);
  } while (length < 0 && (errno == EINTR || errno == ECONNRESET));
  if (length <= 0) return std::nullopt;
  return Note{static_cast<Kind>(packet.front()), packet.substr(1, length - 1)};
}

}  // namespace braid
