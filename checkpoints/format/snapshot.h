#pragma once

#include "parallel/train_state.h"

namespace braid {

/// Flat tensors that, end to end, are the data of one rank's shard: each field of each piece that it owns.
using Runs = std::vector<at::Tensor>;

/// As views of the state itself.
Runs owned_runs(const TrainState& state, const Layout& layout, int rank);

/// Host memory for a copy of a rank's runs, which is written while training changes the state.
class Snapshot {
 public:
  /// Makes room for runs like these.
  explicit Snapshot(const Runs& like);

  /// Has the system supply the memory now, which would otherwise lengthen the first pause.
  void touch() const;

  /// Returns once the copy is whole. It lasts until the next is taken.
  const Runs& take(const Runs& runs) const;

 private:
  Runs slabs_;
};

}  // namespace braid
