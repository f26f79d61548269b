#include "parallel/plan/stage_transfers.h"

#include <algorithm>

namespace braid::parallel {

std::vector<PartOverlap> p2p_overlaps(int64_t length, Share tensor, int peer_degree) {
  std::vector<PartOverlap> shared;
  for (int peer = 0; peer < peer_degree; ++peer) {
    const Range range = intersect(p2p_part(length, tensor), p2p_part(length, {peer, peer_degree}));
    if (!range.empty()) {
      shared.push_back({peer, range});
    }
  }
  return shared;
}

bool crosses_by_position(const ModelSpec& spec, const Plan& plan, int cut, const ValueSpec& value) {
  return value.name == hidden_value && plan.activation_memory().sequence_parallel && spec.divides_across(cut);
}

bool has_one_tensor_degree(const Layout& layout, int bucket) {
  const std::vector<int>& stages = layout.stages_of(bucket);
  return std::ranges::all_of(stages, [&](int stage) {
    return layout.plan().tensor_of(stage) == layout.plan().tensor_of(stages.front());
  });
}

std::vector<MeshCoordinate> tied_group(const Layout& layout, int bucket, MeshCoordinate place) {
  std::vector<MeshCoordinate> members;
  // ZeRO cuts buffers of different lengths at different elements, so all the shards of a copy take part.
  const int shards = layout.shards_of(bucket);
  const int first = place.replica - place.replica % shards;
  for (const int stage : layout.stages_of(bucket)) {
    if (has_one_tensor_degree(layout, bucket)) {
      members.push_back({stage, place.replica, place.tensor});
      continue;
    }
    for (int replica = first; replica < first + shards; ++replica) {
      for (int tensor = 0; tensor < layout.plan().tensor_of(stage); ++tensor) {
        members.push_back({stage, replica, tensor});
      }
    }
  }
  return members;
}

std::vector<PieceOverlap> tied_overlaps(const Layout& layout, int bucket, MeshCoordinate sender,
                                        MeshCoordinate receiver) {
  std::vector<Piece> offered = layout.bucket(sender, bucket).held_pieces;
  // Every tensor rank has the whole gradient of a parameter that is not split.
  if (sender.tensor != receiver.tensor % layout.plan().tensor_of(sender.stage)) {
    std::erase_if(offered,
                  [&](const Piece& piece) { return !layout.spec().parameters[piece.parameter].split; });
  }
  return overlaps(offered, layout.bucket(receiver, bucket).held_pieces);
}

}  // namespace braid::parallel
