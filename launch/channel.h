#pragma once

#include <optional>
#include <string>

namespace braid {

/// The variables through which `braid launch` tells a worker who it is.
inline constexpr const char* rank_variable = "BRAID_RANK";
inline constexpr const char* world_variable = "BRAID_WORLD";
inline constexpr const char* channel_variable = "BRAID_CHANNEL";

/// One end of the private line between the launcher and a worker. It is an inherited socket, so a local
/// job opens no port.
class Channel {
 public:
  enum class Kind : char {
    address = 'a',      ///< A worker sends its own, and gets back everyone's.
    cause = 'c',        ///< Why the worker failed.
    consequence = 'q',  ///< The worker stopped because another had failed.
  };

  struct Note {
    Kind kind = Kind::address;
    std::string text;
  };

  explicit Channel(int descriptor) : descriptor_(descriptor) {}
  int descriptor() const { return descriptor_; }

  /// False if the other end has gone.
  bool send(const Note& note) const;
  /// Empty once the other end has gone.
  std::optional<Note> receive() const;

 private:
  int descriptor_;
};

}  // namespace braid
