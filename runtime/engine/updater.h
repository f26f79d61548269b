#pragma once

#include "kernels/device.h"
#include "runtime/engine/buffers.h"
#include "runtime/optimizer/optimizer.h"

namespace braid {

/// Applies a step's gradient to the weights and moments that a rank holds. Moments that the plan keeps on the
/// host pass through the device a run at a time, so the arithmetic is the same wherever they are kept.
class Updater {
 public:
  /// All the arguments must outlive it.
  Updater(const OptimizerConfig& optimizer, int64_t batch, const Layout& layout, const TrainState& state,
          const Buffers& buffers, const Device& device);

  /// For Lamb: this rank's part of the sums of squares of each parameter's weights, and of the direction that
  /// `update` would move them in. They are in pairs, in fp64 on the device. It changes nothing.
  at::Tensor owned_trust_squares(const Update& update) const;

  void apply(const Update& update);

  /// How long the last `apply` took. Nothing if there has been none.
  std::optional<double> seconds() const { return timer_ ? std::optional(timer_->seconds()) : std::nullopt; }

 private:
  UpdateTarget target_of(int bucket, Range run) const;
  UpdateTarget on_device(UpdateTarget target) const;
  void update_statistic(const UpdateTarget& target) const;

  const OptimizerConfig& optimizer_;
  int64_t batch_;
  const Layout& layout_;
  const TrainState& state_;
  const Buffers& buffers_;
  const Device& device_;
  const Kernels& kernels_;
  bool is_offloaded_;
  std::unique_ptr<Timer> timer_;
};

}  // namespace braid
