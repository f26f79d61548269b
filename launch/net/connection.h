// Connections that carry messages between nodes, and between an agent and its workers.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "launch/net/address.h"
#include "launch/net/event_loop.h"

namespace braid::launch {

/// What a node presents to its peers.
struct Credentials {
  std::string token;
  /// Its job has started. If it then rejects a new node, the new node is the misconfigured one.
  bool is_established = false;
};

/// Why a connection has ended.
struct Disconnect {
  enum class Kind { unreachable, closed, bad_protocol, idle, wrong_version, wrong_token };

  Kind kind = Kind::closed;
  std::string reason;  ///< A clause about the peer: "it has another token".
  bool peer_is_established = false;
};

/// Carries complete messages, and never blocks. Callbacks run on the loop, and may destroy the connection.
///
/// Over a network, each end first sends a greeting in the clear, so that any two versions of Braid can report
/// a mismatch. A TLS handshake follows, with a key derived from the token and both greetings. All of that
/// must finish within five seconds, and every message is then encrypted.
class Connection {
 public:
  struct State;

  /// Connects to `target`, from the local address `source` if that is given and usable.
  static std::unique_ptr<Connection> dial(EventLoop& loop, const Endpoint& target, const std::string& source,
                                          const Credentials& credentials);
  /// Takes ownership of one end of a socket pair, which needs neither authentication nor TLS.
  static std::unique_ptr<Connection> adopt(EventLoop& loop, int descriptor);

  explicit Connection(std::shared_ptr<State> state);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  void on_message(std::function<void(const std::string&)> callback);
  /// It is called once, after the last message.
  void on_disconnect(std::function<void(const Disconnect&)> callback);

  /// What cannot be sent yet is queued. An empty message is a heartbeat, and is not delivered.
  void send(const std::string& message);
  /// Delivers the messages that have arrived, without waiting for the loop.
  void read_now();
  /// Seconds since anything arrived.
  double seconds_since_receive() const;

 private:
  std::shared_ptr<State> state_;
};

/// Accepts connections, and hands over those that have authenticated.
class Listener {
 public:
  struct Callbacks {
    std::function<Credentials()> credentials;
    std::function<void(std::unique_ptr<Connection>)> on_accept;
    std::function<void(const std::string& address, const Disconnect&)> on_reject;
  };

  /// Port 0 takes a free one. It is bad input if the port is in use.
  Listener(EventLoop& loop, const Endpoint& endpoint, Callbacks callbacks);
  ~Listener();

  int port() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace braid::launch
