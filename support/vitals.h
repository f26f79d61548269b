// The signs of life that a rank shows its agent, so that a long piece of work is not taken for a hang.
#pragma once

#include <cstdint>
#include <tuple>

namespace braid {

struct Vitals {
  int64_t marks = 0;        ///< Counts the pieces of work that have ended.
  bool is_waiting = false;  ///< For another rank.
  bool has_begun = false;   ///< It has its first state, so `--restart` and `--resume-from` have acted.
  int64_t saved_step = 0;   ///< Of the last checkpoint that it has written, or resumed from.

  auto fields() { return std::tie(marks, is_waiting, has_begun, saved_step); }
};

/// Any thread may call any of these, and they cost next to nothing.
Vitals vitals();
void mark_progress();
void mark_begun();
void mark_saved(int64_t step);

/// While one exists, a lack of progress is another rank's doing.
class WaitingForPeers {
 public:
  WaitingForPeers();
  WaitingForPeers(const WaitingForPeers&) = delete;
  WaitingForPeers& operator=(const WaitingForPeers&) = delete;
  ~WaitingForPeers();
};

}  // namespace braid
