// TLS 1.3 with a pre-shared key and an ephemeral key exchange. There are no certificates or session tickets.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "launch/net/event_loop.h"

namespace braid::launch {

/// One end of a TLS connection. It does no I/O and never waits: its owner carries the ciphertext. OpenSSL is
/// initialised when a process creates its first session.
class TlsSession {
 public:
  enum class Role { client, server };

  struct Failure {
    bool is_wrong_key = false;
    std::string reason;  ///< In OpenSSL's words.
  };

  /// `key` has 32 bytes. `transmit` must accept all the ciphertext that it is given.
  TlsSession(EventLoop& loop, Role role, std::string key, std::function<void(std::string_view)> transmit);
  ~TlsSession();

  /// Advances the handshake, and appends whatever it can decrypt to `plaintext`. A client starts the
  /// handshake by passing no bytes. After a failure the session is unusable.
  std::optional<Failure> receive(std::string_view ciphertext, std::string& plaintext);
  /// Whether the handshake is complete, which proves that the peer has the key.
  bool is_authenticated() const;
  /// The session must be authenticated.
  void send(std::string_view plaintext);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace braid::launch
