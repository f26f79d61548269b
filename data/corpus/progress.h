// A progress bar for tokenizing, checksumming and downloading.
#pragma once

#include <cstdint>
#include <string>

#include "support/stopwatch.h"

namespace braid::data {

/// Shows on standard error how far some work has come: as a bar on a terminal, and otherwise as a line now
/// and then. Work that ends within a second shows nothing.
class ProgressBar {
 public:
  ProgressBar(std::string title, int64_t total_bytes, bool is_shown);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  /// Also marks progress for the agent.
  void advance(int64_t bytes);
  void finish();

 private:
  void erase_bar();

  std::string title_;
  int64_t total_;
  bool is_shown_;
  bool is_terminal_;
  Stopwatch stopwatch_;
  int64_t done_ = 0;
  double next_seconds_ = 1;
  bool has_printed_ = false;
};

}  // namespace braid::data
