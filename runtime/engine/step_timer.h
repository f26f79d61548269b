#pragma once

#include "kernels/device.h"
#include "parallel/comm/communicator.h"
#include "parallel/plan/program.h"
#include "planner/cost/timeline.h"

namespace braid::runtime {

/// Where a step's time has gone, in seconds.
struct Breakdown {
  double forward = 0;
  double backward = 0;  ///< With what it recomputes.
  double waiting = 0;   ///< For other stages and replicas.
  double update = 0;
};

/// Times a rank's way through one step, on its device's own clock: an interval for each action of its
/// program, one for the gradient's norm, and one for the update.
class StepTimer {
 public:
  explicit StepTimer(const kernels::Device& device) : device_(device) {}

  void start_next();
  void stop();

  /// Collective. Gives rank 0 every working rank's intervals, with their names. A transfer is taken to last
  /// from when it was started until the rank knew that it had ended.
  std::vector<planner::Timeline> gather(const parallel::Layout& layout, const parallel::Program& program,
                                        parallel::Communicator& world) const;

  /// Collective. The mean of the working ranks.
  Breakdown breakdown(const parallel::Layout& layout, const parallel::Program& program,
                      parallel::Communicator& world) const;

 private:
  const kernels::Device& device_;
  std::vector<std::unique_ptr<kernels::Timer>> timers_;
};

}  // namespace braid::runtime
