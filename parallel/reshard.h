// Moves a training state from one plan's layout to another's.
#pragma once

#include "parallel/train_state.h"

namespace braid::parallel {

/// A message to or from `peer` for each shared area, as a view of the `side` that lies in `buffer`.
std::vector<Message> overlap_messages(int peer, const at::Tensor& buffer,
                                      const std::vector<PieceOverlap>& shared, Piece PieceOverlap::* side);

/// Moves `slots` bit for bit. Collective over `world`, which may have more ranks than either plan. It goes a
/// bucket at a time and frees each as it goes, so no rank ever holds much more than the larger of its two
/// shares.
///
/// If a rank runs out of memory, all move back what they have moved, and throw `RankOutOfMemory`. After any
/// other error, the state is unusable.
void reshard(std::vector<Shards>& slots, const Layout& from, const Layout& to, Communicator& world,
             at::Device device = at::kCPU);

}  // namespace braid::parallel
