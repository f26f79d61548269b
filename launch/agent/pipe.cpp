#include "launch/agent/pipe.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "support/files.h"

namespace braid {

Descriptor& Descriptor::operator=(Descriptor other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) {
    ::close(number_);
  }
}

Ends make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw failure("cannot make a pipe: {}", system_reason());
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Ends make_socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw failure("cannot make a socket: {}", system_reason());
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Tap::Tap(Loop& loop, Descriptor source, std::function<void(std::string_view)> take)
    : source_(std::move(source)),
      take_(std::move(take)),
      reading_(loop.when_readable(source_.number(), [this] { drain(); })) {
  ::fcntl(source_.number(), F_SETFL, O_NONBLOCK);
}

// One pipeful at a time, so that a torrent cannot starve the loop.
void Tap::drain() {
  if (!reading_) {
    return;
  }
  std::string piece(65536, '\0');
  const ssize_t count = ::read(source_.number(), piece.data(), piece.size());
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
    return;
  }
  if (count <= 0) {
    reading_.reset();
  }
  take_(std::string_view(piece).substr(0, std::max<ssize_t>(0, count)));
}

}  // namespace braid
