#pragma once

#include <optional>
#include <string>

namespace braid {

/// What a node shows to those it talks to.
struct Credentials {
  std::string token;
  bool is_established =
      false;  ///< Its job has begun, so that a newcomer which it refuses is the one at fault.
};

/// Why a link has ended.
struct Break {
  enum class Kind { unreachable, closed, garbage, idle, version, token };

  Kind kind = Kind::closed;
  std::string reason;  ///< A clause about the other end: "it has another token".
  bool peer_is_established = false;
};

/// Signs and checks the frames of one connection. Each end first sends a greeting with a random number. The
/// key comes from both greetings and the token, which itself is never sent, and a signature covers its
/// frame's place in the stream, so that nothing can be replayed. Nothing is hidden.
class Seal {
 public:
  Seal(const Credentials& credentials, bool has_dialled);

  const std::string& greeting() const { return greeting_; }
  /// Takes the other end's.
  std::optional<Break> accept_greeting(const std::string& theirs);
  bool has_key() const { return !key_.empty(); }
  Break wrong_token() const;

  std::string wrap(const std::string& message);
  /// Empty if the signature is wrong.
  std::optional<std::string> unwrap(const std::string& frame);

 private:
  std::string token_;
  bool has_dialled_;
  std::string greeting_;
  std::string key_;
  bool peer_is_established_ = false;
  size_t sent_ = 0;
  size_t received_ = 0;
};

}  // namespace braid
