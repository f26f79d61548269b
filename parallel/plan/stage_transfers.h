// What passes between the ranks of different stages, whose tensor degrees may differ. Each side has a value
// in parts, and a message is the intersection of two parts.
#pragma once

#include <vector>

#include "parallel/plan/layout.h"

namespace braid::parallel {

/// A tensor rank's part of a `length` that crosses a pipeline cut. All but the last are equally long.
inline Range p2p_part(int64_t length, Share tensor) {
  const int64_t each = ceil_div(length, tensor.parts);
  return intersect(Range{tensor.index * each, (tensor.index + 1) * each}, {0, length});
}

/// What one rank's part shares with that of the other stage's tensor rank `peer`.
struct PartOverlap {
  int peer = 0;
  Range range;
};

/// Those that are not empty.
std::vector<PartOverlap> p2p_overlaps(int64_t length, Share tensor, int peer_degree);

/// Whether a value crosses a cut in the parts that sequence parallelism keeps, which are runs of positions.
/// Any other is divided by elements, and joined again on arrival.
bool crosses_by_position(const ModelSpec& spec, const Plan& plan, int cut, const ValueSpec& value);

/// Whether the stages that share a bucket have one tensor degree, so that an all-reduce can sum its gradient.
bool has_one_tensor_degree(const Layout& layout, int bucket);

/// The ranks that sum a tied bucket's gradient with the one at `place`, in the order of their stages.
std::vector<MeshCoordinate> tied_group(const Layout& layout, int bucket, MeshCoordinate place);

/// Where the degrees differ, what `receiver` is sent of the gradient that `sender`, on another stage, holds.
/// A stage's ranks together send each element that the receiver holds once.
std::vector<PieceOverlap> tied_overlaps(const Layout& layout, int bucket, MeshCoordinate sender,
                                        MeshCoordinate receiver);

}  // namespace braid::parallel
