// The copy of a rank's state in host memory that lets an asynchronous save run while training continues.
#pragma once

#include <mutex>

#include "parallel/train_state.h"

namespace braid::checkpoints {

/// Flat tensors that, end to end, are the data of one rank's shard: each field of each piece that it owns.
using ShardBuffers = std::vector<at::Tensor>;

/// The data of this rank's shard, as views of the state itself, without any frozen weights.
ShardBuffers owned_buffers(const parallel::TrainState& state, const parallel::Layout& layout, int rank);

/// Host memory for a copy of a rank's runs, which is written while training changes the state.
class Snapshot {
 public:
  /// Allocates memory for runs of the same sizes as these.
  explicit Snapshot(const ShardBuffers& like);

  /// Faults the pages in now, so that the first save pauses training no longer than later ones. It may
  /// run beside `take`, and never overwrites a copy.
  void touch() const;

  /// Returns once the copy is complete. It is valid until the next call.
  const ShardBuffers& take(const ShardBuffers& buffers) const;

 private:
  ShardBuffers slabs_;
  mutable std::once_flag first_write_;
};

}  // namespace braid::checkpoints
