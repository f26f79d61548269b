// The heartbeat that a rank sends to its agent, so that long work is not mistaken for a hang.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

struct Heartbeat {
  int64_t marks = 0;        ///< Counts the pieces of work that have ended.
  bool is_waiting = false;  ///< It is waiting for another rank.
  bool has_begun = false;   ///< It has its first state, so `--restart` and `--resume-from` have acted.
  int64_t saved_step = 0;   ///< Of the last checkpoint that it has written, or resumed from.
  std::string run;          ///< Serialized, once it has begun.
  std::string activity = "starting";  ///< "step 5: forward layer2 micro-batch 0"
  /// The ranks at the other ends of the transfers that it has been waiting on for a long time.
  std::vector<int> awaited;
};

/// Any thread may call any of these, and they cost next to nothing.
Heartbeat current_heartbeat();
void mark_progress();
/// For a thread that would keep working while the rank hangs.
void ignore_progress_of_this_thread();
void mark_begun(const std::string& run);
void mark_saved(int64_t step);
/// Set the rank's current phase, and the action within it.
void mark_phase(std::string_view phase);
void mark_action(std::string_view action);

/// The two as a C string, for a signal handler. It may be in the middle of a change.
const char* unguarded_activity();

/// While one exists, a lack of progress is blamed on another rank.
class WaitingForPeers {
 public:
  WaitingForPeers();
  WaitingForPeers(const WaitingForPeers&) = delete;
  WaitingForPeers& operator=(const WaitingForPeers&) = delete;
  ~WaitingForPeers();

  /// Records which ranks it is waiting for.
  static void name(std::vector<int> ranks);
};

}  // namespace braid
