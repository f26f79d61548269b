// What saving and resuming report. The runtime passes these on to the console and the metrics.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <variant>

#include "support/notices.h"

namespace braid::checkpoints {

struct CheckpointSaved {
  int64_t step = 0;
  int64_t bytes = 0;
  double pause_seconds = 0;
  double seconds = 0;  ///< From the step boundary until it was durable.
  bool is_in_shared_dir = false;
  std::string branch;  ///< Of the run, at that step.
};

/// A checkpoint that was saved earlier is now durable in the bucket too.
struct CheckpointUploaded {
  int64_t step = 0;
  int64_t bytes = 0;
  double seconds = 0;
  std::filesystem::path dir;
};

struct CheckpointFailed {
  int64_t step = 0;
  std::string cause;
};

/// A signal has stopped the run, and `step` is saved.
struct Preempted {
  int64_t step = 0;
  int signal = 0;
  bool abandons_work = false;  ///< It did not wait for the step in progress.
};

using CheckpointEvent = std::variant<Note, Warning, ExitMessage, CheckpointSaved, CheckpointUploaded,
                                     CheckpointFailed, Preempted>;

/// It is called from the training, saving, uploading and preemption threads.
using CheckpointListener = std::function<void(const CheckpointEvent&)>;

/// Makes the metrics so far durable in the job's bucket, or throws. Each rank calls it before a checkpoint or
/// a validation loss is written there, as a resume does not compute those metrics again.
using SaveHistory = std::function<void()>;

}  // namespace braid::checkpoints
