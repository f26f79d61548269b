// Each ordered pair of ranks has a socket for each channel. The receiver writes the size of each message that
// it is ready for, and only then does the sender write the message, so that nothing is sent unasked.
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <deque>

#include "parallel/comm/transports.h"
#include "support/files.h"
#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/range.h"

namespace braid::parallel {
namespace {

int checked(int result, const char* action) {
  if (result < 0) {
    throw failure("cannot {} to the other ranks: {}", action, system_reason());
  }
  return result;
}

// Anyone may connect to a socket, so a caller must know the password, which only the job's ranks are told.
struct ListenAddress {
  sockaddr_storage address{};
  socklen_t length = 0;
  std::array<char, 16> password{};

  sockaddr* generic() { return reinterpret_cast<sockaddr*>(&address); }
};

// Bound to an empty name, a Unix socket is given a free one that is in no file system.
ListenAddress listen_address(const std::string& host) {
  ListenAddress endpoint{.address = {.ss_family = AF_UNIX}, .length = sizeof(sa_family_t)};
  random_id().copy(endpoint.password.data(), endpoint.password.size());
  if (host.empty()) {
    return endpoint;
  }
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), "0", &hints, &found) != 0) {
    throw failure("{} is not an address", host);
  }
  endpoint.length = found->ai_addrlen;
  std::memcpy(&endpoint.address, found->ai_addr, endpoint.length);
  ::freeaddrinfo(found);
  return endpoint;
}

// An accepted socket inherits the option.
int new_socket(const ListenAddress& endpoint) {
  const int descriptor =
      checked(::socket(endpoint.address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket");
  const int on = 1;
  ::setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return descriptor;
}

// One direction between two ranks.
class SocketStream {
 public:
  SocketStream() = default;
  SocketStream(int descriptor, int peer) : descriptor_(descriptor), peer_(peer) {}

  void close() const { ::close(descriptor_); }
  bool idle() const { return posted_.empty(); }
  void post(std::span<std::byte> bytes) { posted_.push_back({bytes, bytes.size()}); }

  void receive() {
    while (!idle() && move(size_field(), size_moved_, /*outgoing=*/true) &&
           move(posted_.front().bytes, moved_, /*outgoing=*/false)) {
      next();
    }
  }

  // Returns the size that the receiver asked for, if that is wrong.
  std::optional<size_t> send() {
    for (; !idle() && move(size_field(), size_moved_, /*outgoing=*/false); next()) {
      if (posted_.front().asked != posted_.front().bytes.size()) {
        return posted_.front().asked;
      }
      if (!move(posted_.front().bytes, moved_, /*outgoing=*/true)) {
        break;
      }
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
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
        return false;
      }
      if (count <= 0) {
        throw PeerFailure(fmt::format("lost contact with rank {}", peer_));
      }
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
  explicit Sockets(const Bootstrap& bootstrap) {
    ListenAddress endpoint = listen_address(bootstrap.host);
    const int listener = new_socket(endpoint);
    checked(::bind(listener, endpoint.generic(), endpoint.length), "bind a socket");
    checked(::listen(listener, SOMAXCONN), "listen");
    endpoint.length = sizeof(endpoint.address);
    checked(::getsockname(listener, endpoint.generic(), &endpoint.length), "name a socket");

    const auto [rank, addresses] =
        bootstrap.exchange({reinterpret_cast<const char*>(&endpoint), sizeof(endpoint)});
    rank_ = rank;
    const WaitingForPeers waiting;
    outgoing_.resize(addresses.size());
    incoming_.resize(addresses.size());
    // All call on the ranks in one order, so a rank whose backlog is full never waits for those who wait for
    // it.
    const auto connect_to = [&](int peer) {
      for (int channel = 0; channel < channel_count; ++channel) {
        connect({rank, channel}, peer, addresses[peer]);
      }
    };
    for (int peer = 0; peer < rank; ++peer) {
      connect_to(peer);
    }
    for (size_t accepted = 0; accepted < channel_count * (addresses.size() - 1);) {
      accepted += accept(listener, endpoint) ? 1 : 0;
    }
    for (int peer = rank + 1; peer < size(); ++peer) {
      connect_to(peer);
    }
    ::close(listener);
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(outgoing_.size()); }

  void send(Channel channel, int peer, std::span<const std::byte> bytes) override {
    outgoing_[peer][channel].post({const_cast<std::byte*>(bytes.data()), bytes.size()});
  }

  void receive(Channel channel, int peer, std::span<std::byte> bytes) override {
    incoming_[peer][channel].post(bytes);
  }

  bool progress(Channel channel) override {
    bool idle = true;
    for (int peer = 0; peer < size(); ++peer) {
      incoming_[peer][channel].receive();
      if (const auto asked = outgoing_[peer][channel].send()) {
        size_mismatch(rank_, peer, *asked);
      }
      idle = idle && incoming_[peer][channel].idle() && outgoing_[peer][channel].idle();
    }
    return idle;
  }

  void close() override {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_) {
        continue;
      }
      for (const SocketStream& stream : incoming_[peer]) {
        stream.close();
      }
      for (const SocketStream& stream : outgoing_[peer]) {
        stream.close();
      }
    }
  }

 private:
  struct Handshake {
    int rank = -1;
    int channel = -1;
    decltype(ListenAddress::password) password{};
  };

  void connect(Handshake handshake, int peer, const std::string& address) {
    ListenAddress endpoint;
    address.copy(reinterpret_cast<char*>(&endpoint), sizeof(endpoint));
    handshake.password = endpoint.password;
    const int descriptor = new_socket(endpoint);
    if (::connect(descriptor, endpoint.generic(), endpoint.length) != 0 ||
        ::send(descriptor, &handshake, sizeof(handshake), MSG_NOSIGNAL) != sizeof(handshake)) {
      throw PeerFailure(fmt::format("cannot reach rank {}: {}", peer, system_reason()));
    }
    outgoing_[peer][static_cast<Channel>(handshake.channel)] = {descriptor, peer};
  }

  bool accept(int listener, const ListenAddress& endpoint) {
    const int descriptor =
        checked(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), "accept a connection");
    const timeval timeout{.tv_sec = 5};
    ::setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
    Handshake peer;
    const bool is_peer = ::recv(descriptor, &peer, sizeof(peer), MSG_WAITALL) == sizeof(peer) &&
                         peer.password == endpoint.password && Range{0, size()}.contains(peer.rank) &&
                         Range{0, channel_count}.contains(peer.channel);
    if (is_peer) {
      incoming_[peer.rank][static_cast<Channel>(peer.channel)] = {descriptor, peer.rank};
    } else {
      ::close(descriptor);
    }
    return is_peer;
  }

  int rank_ = 0;
  std::vector<ByChannel<SocketStream>> outgoing_;  // By peer.
  std::vector<ByChannel<SocketStream>> incoming_;
};

}  // namespace

std::shared_ptr<ProcessWire> connect_sockets(const Bootstrap& bootstrap) {
  return std::make_shared<Sockets>(bootstrap);
}

}  // namespace braid::parallel
