#include "parallel/plan/layout.h"

#include <algorithm>
#include <utility>

namespace braid::parallel {
namespace {

// Each replica's range starts on a cache line.
constexpr int64_t shard_alignment = 32;

Range shard_along_axis(const ParameterSpec& parameter, const TensorSplit& rule, Share tensor) {
  return split(parameter.shape[rule.axis], tensor, rule.granule);
}

// Appends the part of `whole` that lies within `range` of its buffer: the end of a row, whole rows, and
// the start of a row. Offsets count from `origin`.
void append_clipped(std::vector<Piece>& pieces, const Piece& whole, Range range, int64_t origin) {
  const Range part = intersect(range, {whole.offset, whole.offset + whole.area.size()});
  const int64_t width = whole.area.columns.size();
  for (int64_t at = part.begin; at < part.end;) {
    const int64_t row = whole.area.rows.begin + (at - whole.offset) / width;
    const int64_t column = (at - whole.offset) % width;
    const int64_t columns = std::min(width - column, part.end - at);
    const int64_t rows = columns == width ? (part.end - at) / width : 1;
    const int64_t first_column = whole.area.columns.begin + column;
    pieces.push_back(
        {whole.parameter, {{row, row + rows}, {first_column, first_column + columns}}, at - origin});
    at += rows * columns;
  }
}

}  // namespace

std::vector<PieceOverlap> overlaps(const std::vector<Piece>& sources, const std::vector<Piece>& targets) {
  std::vector<PieceOverlap> shared;
  for (const Piece& source : sources) {
    for (const Piece& target : targets) {
      const Rectangle area = intersect(source.area, target.area);
      if (source.parameter == target.parameter && area.size() > 0) {
        shared.push_back({source, target, area});
      }
    }
  }
  return shared;
}

Rectangle matrix_of(const ParameterSpec& parameter) {
  const auto axis = parameter.shape.begin() + (parameter.split ? parameter.split->axis : 0);
  const int64_t rows = element_count({parameter.shape.begin(), axis});
  return {{0, rows}, {0, element_count(parameter.shape) / rows}};
}

Shape shard_shape(const ParameterSpec& parameter, Share tensor, Share expert) {
  Shape shape = parameter.shape;
  if (parameter.has_experts) {
    shape[0] = split(shape[0], expert).size();
  }
  if (parameter.split) {
    shape[parameter.split->axis] = shard_along_axis(parameter, *parameter.split, tensor).size();
  }
  return shape;
}

std::vector<Piece> bucket_pieces(const ModelSpec& spec, int bucket, Share tensor, Share expert) {
  std::vector<Piece> pieces;
  for (const int index : spec.buckets[bucket].parameters) {
    const ParameterSpec& parameter = spec.parameters[index];
    Rectangle area = matrix_of(parameter);
    if (parameter.split) {
      const Range along = shard_along_axis(parameter, *parameter.split, tensor);
      const int64_t inner = area.columns.size() / parameter.shape[parameter.split->axis];
      area.columns = {along.begin * inner, along.end * inner};
    }
    if (parameter.has_experts) {
      area.rows = split(area.rows.size(), expert, area.rows.size() / parameter.shape[0]);
    }
    pieces.push_back({index, area});
  }
  std::ranges::stable_partition(pieces,
                                [&](const Piece& piece) { return !spec.parameters[piece.parameter].split; });
  int64_t offset = 0;
  for (Piece& piece : pieces) {
    piece.offset = std::exchange(offset, offset + piece.area.size());
  }
  return pieces;
}

int64_t bucket_elements(const ModelSpec& spec, int bucket, Share tensor, Share expert) {
  int64_t elements = 0;
  for (const int index : spec.buckets[bucket].parameters) {
    const ParameterSpec& parameter = spec.parameters[index];
    int64_t whole = element_count(parameter.shape);
    if (parameter.has_experts) {
      whole = whole / parameter.shape[0] * split(parameter.shape[0], expert).size();
    }
    const auto& rule = parameter.split;
    elements += rule ? whole / parameter.shape[rule->axis] * shard_along_axis(parameter, *rule, tensor).size()
                     : whole;
  }
  return elements;
}

int64_t padded_size(int64_t elements, int replicas) { return round_up(elements, replicas * shard_alignment); }

Layout::Layout(const ModelSpec& spec, Plan plan)
    : spec_(&spec),
      plan_(std::move(plan)),
      mesh_(plan_),
      stages_(spec.buckets.size()),
      sizes_(spec.buckets.size()) {
  const std::vector<Range> chunks = plan_.chunks();
  for (int stage = 0; stage < plan_.pipeline; ++stage) {
    for (size_t chunk = stage; chunk < chunks.size(); chunk += plan_.pipeline) {
      for (int64_t block = chunks[chunk].begin; block < chunks[chunk].end; ++block) {
        for (const int bucket : spec.blocks[block].buckets) {
          if (stages_[bucket].empty() || stages_[bucket].back() != stage) {
            stages_[bucket].push_back(stage);
            sizes_[bucket].push_back(
                padded_size(bucket_elements(spec, bucket, {0, plan_.tensor_of(stage)}, {0, plan_.expert}),
                            replicas_of(bucket)));
          }
        }
      }
    }
  }
}

bool Layout::is_tied_on(int stage, int bucket) const {
  return !spec_->buckets[bucket].is_frozen && stages_[bucket].size() > 1 &&
         std::ranges::binary_search(stages_[bucket], stage);
}

int64_t Layout::size_of(int stage, int bucket) const {
  const auto found = std::ranges::find(stages_[bucket], stage);
  return found == stages_[bucket].end() ? 0 : sizes_[bucket][found - stages_[bucket].begin()];
}

BucketLayout Layout::bucket(MeshCoordinate place, int bucket) const {
  if (!std::ranges::binary_search(stages_[bucket], place.stage)) {
    return {};
  }
  const Share expert = divides_experts(bucket) ? mesh_.share(Axis::expert, place) : Share();
  if (expert.index >= expert.parts) {
    return {};
  }

  const std::vector<Piece> shards = bucket_pieces(*spec_, bucket, mesh_.share(Axis::tensor, place), expert);
  BucketLayout layout{.size = size_of(place.stage, bucket)};
  // Replicas that hold the same shard each own a part of it.
  const int replica = place.replica / expert.parts;
  const int parts = shards_of(bucket);
  const int held = replica % parts;
  const int owned = held * (replicas_of(bucket) / parts) + replica / parts;
  const Range share = split(layout.size, {owned, replicas_of(bucket)});
  layout.held = split(layout.size, {held, parts});
  for (const Piece& shard : shards) {
    if (!is_left_out_.empty() && is_left_out_[shard.parameter]) {
      continue;
    }
    append_clipped(layout.held_pieces, shard, layout.held, layout.held.begin);
    const bool first_copy = place.stage == stages_[bucket].front() &&
                            (place.tensor == 0 || spec_->parameters[shard.parameter].split);
    if (first_copy) {
      append_clipped(layout.owned_pieces, shard, share, layout.held.begin);
    }
  }
  return layout;
}

int64_t Layout::held_elements(int stage) const {
  int64_t elements = 0;
  for (int index = 0; index < spec_->bucket_count(); ++index) {
    if (!spec_->buckets[index].is_frozen) {
      elements += held_size_of(stage, index);
    }
  }
  return elements;
}

Layout Layout::restricted_to(const std::function<bool(const ParameterSpec&)>& is_included) const {
  Layout part = *this;
  part.is_left_out_.resize(spec_->parameters.size());
  for (size_t index = 0; index < spec_->parameters.size(); ++index) {
    if (!is_included(spec_->parameters[index])) {
      part.is_left_out_[index] = true;
    }
  }
  return part;
}

bool same_layout(const ModelSpec& spec, const Plan& a, const Plan& b) {
  if (a.shards() > 1 && (a.zero == 3) != (b.zero == 3) &&
      std::ranges::any_of(spec.buckets, &BucketSpec::is_frozen)) {
    return false;
  }
  return a.replicas() == b.replicas() && a.expert == b.expert && a.tensor == b.tensor &&
         a.stage_tensor == b.stage_tensor && a.stage_blocks == b.stage_blocks && a.placement == b.placement &&
         a.rank_order == b.rank_order && a.rounds() == b.rounds() && a.shards() == b.shards();
}

}  // namespace braid::parallel
