// Events that are only text for the user.
#pragma once

#include <string>

namespace braid {

struct Note {
  std::string sentence;  ///< Without its full stop.
};

struct Warning {
  std::string message;
};

/// Why the process is about to exit, where no exception can carry the reason.
struct ExitMessage {
  std::string message;
};

}  // namespace braid
