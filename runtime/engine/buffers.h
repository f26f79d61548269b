#pragma once

#include "parallel/nn/parameters.h"
#include "parallel/train_state.h"

namespace braid::runtime {

/// One rank's working weights and gradients under a plan. The ZeRO stages differ only in which of these
/// exist between uses: from stage 2 on the whole gradients do not, and at stage 3 nor do the weights. A
/// frozen bucket has no gradients, and below stage 3 its working weights are those of the training state.
class Buffers {
 public:
  /// Where working and master weights have one type, `master` is changed to lie inside the working ones.
  /// It must outlive this.
  Buffers(const parallel::Layout& layout, int rank, parallel::Shards& master);

  const Parameters& parameters() const { return parameters_; }
  const parallel::BucketLayout& layout_of(int bucket) const { return layouts_[bucket]; }

  /// The whole working weights, with at least this rank's range up to date.
  const at::Tensor& weights_to_gather(int bucket);
  void release_weights(int bucket);

  void begin_step();
  void allocate_gradient(int bucket);
  const at::Tensor& whole_gradient(int bucket) const;
  void accumulate_gradient(int bucket);
  const at::Tensor& held_gradient(int bucket) const;
  void end_step() const;

  /// The gradient of a step that has ended, laid out like the master weights.
  const parallel::Shards& gradients() const { return gradients_; }
  /// Where an update must copy the new master weights to. Undefined if nowhere.
  at::Tensor working_copy(int bucket) const;

 private:
  at::Tensor held_part(const at::Tensor& whole, int bucket) const;

  int zero_;
  const parallel::Shards& master_;
  Parameters parameters_;
  std::vector<parallel::BucketLayout> layouts_;
  parallel::Shards gradients_;
  std::vector<bool> has_gradient_;
};

/// Call this once the buffers are gone: a master that lies inside the working weights keeps all of them
/// alive. One that there is no memory to copy stays where it is.
void detach_from_working_weights(parallel::Shards& master);

}  // namespace braid::runtime
