#pragma once

#include "kernels/device.h"
#include "runtime/engine/buffers.h"
#include "runtime/optimizer/optimizer.h"

namespace braid::runtime {

/// Applies a step's gradient to the weights and moments that a rank holds. Moments that the plan keeps on the
/// host pass through the device a run at a time, so the arithmetic is the same wherever they are kept.
class Updater {
 public:
  /// All the arguments must outlive it.
  Updater(const config::OptimizerConfig& optimizer, int64_t batch, const parallel::Layout& layout,
          const parallel::TrainState& state, const Buffers& buffers, const kernels::Device& device);

  /// For Lamb: this rank's part of the sums of squares of each parameter's weights, and of the direction that
  /// `update` would move them in. They are in pairs, in fp64 on the device. It changes nothing.
  at::Tensor owned_trust_squares(const Update& update) const;

  void apply(const Update& update);

  /// How long the last `apply` took. Nothing if there has been none.
  std::optional<double> seconds() const { return timer_ ? std::optional(timer_->seconds()) : std::nullopt; }

 private:
  kernels::UpdateTarget target_of(int bucket, Range run) const;
  kernels::UpdateTarget on_device(kernels::UpdateTarget target) const;
  void update_statistic(const kernels::UpdateTarget& target, double momentum) const;

  const config::OptimizerConfig& optimizer_;
  int64_t batch_;
  const parallel::Layout& layout_;
  const parallel::TrainState& state_;
  const Buffers& buffers_;
  const kernels::Device& device_;
  const kernels::Kernels& kernels_;
  bool is_offloaded_;
  std::unique_ptr<kernels::Timer> timer_;
};

}  // namespace braid::runtime
