// Each ordered pair of ranks has a socket for each lane. The receiver writes the size of each message that it
// is ready for, and only then does the sender write the message, so that nothing is sent unasked.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <deque>

#include "parallel/comm/transports.h"
#include "support/files.h"
#include "support/range.h"

namespace braid {
namespace {

int checked(int result, const char* action) {
  if (result < 0) throw failure("cannot {} to the other ranks: {}", action, system_reason());
  return result;
}

int new_socket() { return checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"); }

// One direction between two ranks.
class Line {
 public:
  Line() = default;
  Line(int descriptor, int peer) : descriptor_(descriptor), peer_(peer) {}

  void close() const { ::close(descriptor_); }
  bool idle() const { return posted_.empty(); }
  void post(std::span<std::byte> bytes) { posted_.push_back({bytes, bytes.size()}); }

  void receive() {
    while (!idle() && move(size_field(), size_moved_, /*outgoing=*/true) &&
           move(posted_.front().bytes, moved_, /*outgoing=*/false)) {
      next();
    }
  }

  // Gives the size that the receiver asked for, if that is wrong.
  std::optional<size_t> send() {
    for (; !idle() && move(size_field(), size_moved_, /*outgoing=*/false); next()) {
      if (posted_.front().asked != posted_.front().bytes.size()) return posted_.front().asked;
      if (!move(posted_.front().bytes, moved_, /*outgoing=*/true)) break;
    }
    return std::nullopt;
  }

 private:
  struct Posted {
    std::span<std::byte> bytes;
    size_t asked;
  };

  std::span<std::byte> size_field() { return std::as_writable_bytes(std::span(&posted_.front().asked, 1)); }

  void next() {
    posted_.pop_front();
    size_moved_ = moved_ = 0;
  }

  // Moves as much as the socket takes at once, and says whether that was all.
  bool move(std::span<std::byte> bytes, size_t& done, bool outgoing) const {
    while (done < bytes.size()) {
      const auto rest = bytes.subspan(done);
      const ssize_t count = outgoing
                                ? ::send(descriptor_, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                                : ::recv(descriptor_, rest.data(), rest.size(), MSG_DONTWAIT);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
      if (count <= 0) throw PeerFailure(fmt::format("lost contact with rank {}", peer_));
      done += count;
    }
    return true;
  }

  int descriptor_ = -1;
  int peer_ = 0;
  std::deque<Posted> posted_;
  size_t size_moved_ = 0;
  size_t moved_ = 0;
};

class Sockets final : public ProcessWire {
 public:
  Sockets(int rank, const AddressExchange& exchange) : rank_(rank) {
    // Bound to an empty name, a socket is given a free one that is in no file system.
    const int listener = new_socket();
    sockaddr_un address{.sun_family = AF_UNIX};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    checked(::bind(listener, generic, sizeof(address.sun_family)), "bind a socket");
    checked(::listen(listener, SOMAXCONN), "listen");
    socklen_t length = sizeof(address);
    checked(::getsockname(listener, generic, &length), "name a socket");

    const std::vector<std::string> addresses = exchange({reinterpret_cast<const char*>(&address), length});
    outgoing_.resize(addresses.size());
    incoming_.resize(addresses.size());
    for (int peer = 0; peer < std::ssize(addresses); ++peer) {
      for (int lane = 0; lane < lane_count && peer != rank; ++lane) {
        connect({rank, lane}, peer, addresses[peer]);
      }
    }
    for (size_t accepted = 0; accepted < lane_count * (addresses.size() - 1);) {
      accepted += accept(listener) ? 1 : 0;
    }
    ::close(listener);
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(outgoing_.size()); }

  void send(Lane lane, int peer, std::span<const std::byte> bytes) override {
    outgoing_[peer][lane].post({const_cast<std::byte*>(bytes.data()), bytes.size()});
  }

  void receive(Lane lane, int peer, std::span<std::byte> bytes) override {
    incoming_[peer][lane].post(bytes);
  }

  bool progress(Lane lane) override {
    bool idle = true;
    for (int peer = 0; peer < size(); ++peer) {
      incoming_[peer][lane].receive();
      if (const auto asked = outgoing_[peer][lane].send()) {
        size_mismatch(rank_, peer, *asked);
      }
      idle = idle && incoming_[peer][lane].idle() && outgoing_[peer][lane].idle();
    }
    return idle;
  }

  void close() override {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_) continue;
      for (const Line& line : incoming_[peer]) line.close();
      for (const Line& line : outgoing_[peer]) line.close();
    }
  }

 private:
  struct Greeting {
    int rank = -1;
    int lane = -1;
  };

  void connect(Greeting greeting, int peer, const std::string& name) {
    sockaddr_un address{};
    std::memcpy(&address, name.data(), std::min(name.size(), sizeof(address)));
    const int descriptor = new_socket();
    if (::connect(descriptor, reinterpret_cast<sockaddr*>(&address), name.size()) != 0 ||
        ::send(descriptor, &greeting, sizeof(greeting), MSG_NOSIGNAL) != sizeof(greeting)) {
      throw PeerFailure(fmt::format("cannot reach rank {}: {}", peer, system_reason()));
    }
    outgoing_[peer][static_cast<Lane>(greeting.lane)] = {descriptor, peer};
  }

  // Any user of the machine can connect to such a name, so only this user's processes are heard.
  bool accept(int listener) {
    const int descriptor =
        checked(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), "accept a connection");
    ucred caller{};
    socklen_t length = sizeof(caller);
    Greeting peer;
    const bool is_peer = ::getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &caller, &length) == 0 &&
                         caller.uid == ::geteuid() &&
                         ::recv(descriptor, &peer, sizeof(peer), MSG_WAITALL) == sizeof(peer) &&
                         Range{0, size()}.contains(peer.rank) && Range{0, lane_count}.contains(peer.lane);
    if (is_peer) incoming_[peer.rank][static_cast<Lane>(peer.lane)] = {descriptor, peer.rank};
    if (!is_peer) ::close(descriptor);
    return is_peer;
  }

  int rank_;
  std::vector<ByLane<Line>> outgoing_;  // By peer.
  std::vector<ByLane<Line>> incoming_;
};

}  // namespace

std::shared_ptr<ProcessWire> connect_sockets(int rank, const AddressExchange& exchange) {
  return std::make_shared<Sockets>(rank, exchange);
}

}  // namespace braid
