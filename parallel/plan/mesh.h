// Where a plan's ranks lie: each pipeline stage is a mesh of named axes.
#pragma once

#include <array>
#include <vector>

#include "parallel/plan/plan.h"

namespace braid::parallel {

/// Where a rank sits. An idle rank's stage is past the last.
struct MeshCoordinate {
  int stage = 0;
  int replica = 0;  ///< Along `Axis::replicas`.
  int tensor = 0;
};

/// A plan's ranks in a row, as its `rank_order` has them. An axis of a stage is a degree and a stride in that
/// row, so a new axis needs only an entry in the constructor.
class Mesh {
 public:
  explicit Mesh(const Plan& plan);

  int stage_count() const { return static_cast<int>(stages_.size()); }
  int degree(Axis axis, int stage) const { return extent(axis, stage).degree; }

  MeshCoordinate place_of(int rank) const;
  int rank_at(MeshCoordinate place) const { return rank_in_row(position_of(place)); }

  /// The place's index along an axis, and the axis's degree. An idle rank is alone on every axis.
  ///
  /// Replicas that are left over by the expert degree hold no experts. They join the last expert group, with
  /// indices from its degree on, and are alone on the other expert axes.
  Share share(Axis axis, MeshCoordinate place) const;
  /// The ranks that differ from `place` only along an axis.
  std::vector<int> group(Axis axis, MeshCoordinate place) const;
  /// All of a stage's groups along an axis, one after another, without any such replicas.
  std::vector<int> all_groups(Axis axis, int stage) const;

  /// A replica's ranks, stage by stage, which exchange activations.
  std::vector<int> pipeline_group(int replica) const;
  /// A place's index in that group.
  int pipeline_index(int stage, int tensor) const { return stages_[stage].ranks_before + tensor; }

 private:
  struct Extent {
    int degree = 1;
    int stride = 1;
  };

  struct Stage {
    int first = 0;         // Its position in the row.
    int ranks_before = 0;  // In each replica.
    std::array<Extent, all_axes.size()> axes;
  };

  const Extent& extent(Axis axis, int stage) const { return stages_[stage].axes[static_cast<size_t>(axis)]; }
  int position_of(MeshCoordinate place) const {
    return stages_[place.stage].first + place.replica * extent(Axis::replicas, place.stage).stride +
           place.tensor;
  }
  int rank_in_row(int position) const { return order_.empty() ? position : order_[position]; }

  bool is_left_over(Axis axis, int replica) const;

  int expert_holders_;  // The replicas before any that are left over.
  std::vector<Stage> stages_;
  std::vector<Range> runs_;
  std::vector<int> order_;  // The same ranks, one by one. Both are empty for 0, 1, 2…
};

}  // namespace braid::parallel
