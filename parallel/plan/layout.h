// Which parts of each parameter a rank has under a plan.
//
// A parameter is viewed as a matrix: the dimensions before its split axis are the rows, and the rest are
// the columns. A tensor-parallel shard is then one rectangle, and a ZeRO range of it is at most three.
// Expert parallelism divides the rows.
#pragma once

#include <vector>

#include "parallel/plan/mesh.h"

namespace braid::parallel {

struct Rectangle {
  Range rows;
  Range columns;

  int64_t size() const { return rows.size() * columns.size(); }
  bool operator==(const Rectangle&) const = default;
};

inline Rectangle intersect(const Rectangle& a, const Rectangle& b) {
  return {intersect(a.rows, b.rows), intersect(a.columns, b.columns)};
}

/// A rectangle of one parameter, stored row by row from `offset` in some flat buffer.
struct Piece {
  int parameter = 0;
  Rectangle area;
  int64_t offset = 0;
};

/// An area that lies in two pieces of one parameter.
struct PieceOverlap {
  Piece source;
  Piece target;
  Rectangle area;
};

/// What to copy from one list of pieces to another, in an order that both sides can compute.
std::vector<PieceOverlap> overlaps(const std::vector<Piece>& sources, const std::vector<Piece>& targets);

/// The whole of a parameter, as a matrix.
Rectangle matrix_of(const ParameterSpec& parameter);

/// The shape of one rank's shard of a parameter.
Shape shard_shape(const ParameterSpec& parameter, Share tensor, Share expert = {});

/// A tensor rank's shards of a bucket's parameters, back to back as they lie in its flat buffer.
///
/// Parameters that are not split come first, and the buffer is equally long on every tensor rank. The order
/// in which replicas sum an element depends on where it lies, and this keeps all copies of it bit for bit
/// alike.
std::vector<Piece> bucket_pieces(const ModelSpec& spec, int bucket, Share tensor, Share expert = {});

/// How many elements those shards have together.
int64_t bucket_elements(const ModelSpec& spec, int bucket, Share tensor, Share expert = {});

/// The length of a flat buffer for this many elements, padded to divide among `replicas`.
int64_t padded_size(int64_t elements, int replicas);

/// One rank's part of a bucket. All of it is empty if the rank's stage does not use the bucket, or the
/// bucket has experts and the rank's replica is left over.
struct BucketLayout {
  /// Of the flat buffers of working weights and gradients, padded to divide among replicas.
  int64_t size = 0;
  Range held;                      ///< The part of those that is in this rank's training state.
  std::vector<Piece> held_pieces;  ///< What lies there, with offsets from `held.begin`.
  /// The part of that which no other rank owns. Every element has one owner.
  std::vector<Piece> owned_pieces;
};

/// A pure function of a spec and a plan. The spec must outlive it.
class Layout {
 public:
  Layout(const ModelSpec& spec, Plan plan);

  const ModelSpec& spec() const { return *spec_; }
  const Plan& plan() const { return plan_; }
  const Mesh& mesh() const { return mesh_; }

  /// The stages with a block that uses the bucket. There are several if it holds a tied weight.
  const std::vector<int>& stages_of(int bucket) const { return stages_[bucket]; }

  /// Whether `stage` trains the bucket, and another stage does too.
  bool is_tied_on(int stage, int bucket) const;

  /// The length of a bucket's flat buffers on a stage, and of the part that each of its ranks holds. Both are
  /// 0 if the stage does not use the bucket.
  int64_t size_of(int stage, int bucket) const;
  int64_t held_size_of(int stage, int bucket) const { return size_of(stage, bucket) / shards_of(bucket); }
  /// Into how many parts a bucket's state is divided. Only ZeRO-3 divides frozen weights.
  int shards_of(int bucket) const {
    if (spec_->buckets[bucket].is_frozen && plan_.zero < 3) {
      return 1;
    }
    return divides_experts(bucket) ? plan_.expert_shards() : plan_.shards();
  }
  /// Whether replicas hold different experts of the bucket, and how many hold the same.
  bool divides_experts(int bucket) const { return plan_.expert > 1 && spec_->buckets[bucket].has_experts; }
  int replicas_of(int bucket) const {
    return divides_experts(bucket) ? plan_.expert_replicas() : plan_.replicas();
  }

  /// Idle ranks have nothing.
  BucketLayout bucket(MeshCoordinate place, int bucket) const;
  BucketLayout bucket(int rank, int bucket) const { return this->bucket(mesh_.place_of(rank), bucket); }

  /// The length of one slot of the state on each rank of a stage, over all buckets but the frozen ones.
  int64_t held_elements(int stage) const;

  /// The same buffers, with the pieces of only some parameters. Loading through it leaves the others as they
  /// are.
  Layout restricted_to(const std::function<bool(const ParameterSpec&)>& is_included) const;

 private:
  const ModelSpec* spec_;
  Plan plan_;
  Mesh mesh_;
  std::vector<std::vector<int>> stages_;     // By bucket.
  std::vector<std::vector<int64_t>> sizes_;  // By bucket, for each of those stages.
  std::vector<bool> is_left_out_;            // By parameter. Empty if none is.
};

/// Whether two plans put every element of the state in the same place.
bool same_layout(const ModelSpec& spec, const Plan& a, const Plan& b);

}  // namespace braid::parallel
