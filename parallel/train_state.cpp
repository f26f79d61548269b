#include "parallel/train_state.h"

#include <ATen/ops/empty.h>

#include "kernels/cpu/threads.h"
#include "kernels/kernels.h"
#include "support/random.h"

namespace braid::parallel {
namespace {

using at::Tensor;

// How many elements are drawn at a time, so that a large frozen parameter never exists in fp32.
constexpr int64_t draw_run = 1 << 22;

float draw(const Initializer& rule, RandomKey key) {
  if (rule.bound == 0) {
    return rule.mean + rule.deviation * key.normal();
  }
  constexpr int64_t steps = 1 << 23;  // On each side of the mean. A float holds that many exactly.
  return rule.mean + rule.bound * (static_cast<float>(key.below(2 * steps) - steps) / steps);
}

// A run of the area's elements. Always on the host, as a GPU's logarithm and cosine round differently.
Tensor draw_weights(const ParameterSpec& parameter, const Rectangle& area, Range run, RandomKey key) {
  Tensor weights = at::empty({run.size()}, at::kFloat);
  auto* values = weights.data_ptr<float>();
  const int64_t row_length = matrix_of(parameter).columns.size();
  const int64_t width = area.columns.size();
  kernels::cpu::on_threads(kernels::cpu::threads_for(run.size(), 1), [&](Share share) {
    const Range mine = split(run.size(), share);
    for (int64_t i = run.begin + mine.begin; i < run.begin + mine.end; ++i) {
      const int64_t index = (area.rows.begin + i / width) * row_length + area.columns.begin + i % width;
      values[i - run.begin] = draw(parameter.initializer, key.with(index));
    }
  });
  return weights;
}

}  // namespace

Tensor view_of(const Tensor& buffer, const Piece& piece, const Rectangle& area) {
  return buffer.narrow(0, piece.offset, piece.area.size())
      .view({piece.area.rows.size(), piece.area.columns.size()})
      .narrow(0, area.rows.begin - piece.area.rows.begin, area.rows.size())
      .narrow(1, area.columns.begin - piece.area.columns.begin, area.columns.size());
}

Tensor unwritten_shard(const BucketLayout& bucket, Precision precision, at::Device device) {
  if (bucket.size == 0) {
    return {};
  }
  Tensor flat = at::empty({bucket.held.size()}, at::device(device).dtype(kernels::scalar_type(precision)));
  int64_t used = 0;
  for (const Piece& piece : bucket.held_pieces) {
    used += piece.area.size();
  }
  flat.slice(0, used).zero_();
  return flat;
}

TrainState unwritten_state(const Layout& layout, int rank, int moments, at::Device device) {
  TrainState state{.slots = std::vector<Shards>(1 + moments)};
  for (int index = 0; index < layout.spec().bucket_count(); ++index) {
    const BucketLayout bucket = layout.bucket(rank, index);
    for (size_t slot = 0; slot < state.slots.size(); ++slot) {
      Tensor& shard = state.slots[slot].emplace_back();
      if (has_slot(layout.spec(), index, slot)) {
        shard = unwritten_shard(bucket, layout.spec().state_precision(index),
                                device_of_slot(slot, layout.plan(), device));
      }
    }
  }
  return state;
}

TrainState blank_state(const Layout& layout, int rank, int moments, at::Device device) {
  TrainState state = unwritten_state(layout, rank, moments, device);
  for (const Shards& slot : state.slots) {
    for (const Tensor& shard : slot) {
      if (shard.defined()) {
        shard.zero_();
      }
    }
  }
  return state;
}

void initialize_weights(Shards& weights, const Layout& layout, int rank, uint64_t seed) {
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    for (const Piece& piece : layout.bucket(rank, bucket).held_pieces) {
      const ParameterSpec& parameter = layout.spec().parameters[piece.parameter];
      const RandomKey key = RandomKey(seed).with("weights").with(parameter.name);
      for (int64_t first = 0; first < piece.area.size(); first += draw_run) {
        const Range run{first, std::min(first + draw_run, piece.area.size())};
        weights[bucket]
            .narrow(0, piece.offset + first, run.size())
            .copy_(draw_weights(parameter, piece.area, run, key));
      }
    }
  }
}

TrainState initial_state(const Layout& layout, int rank, int moments, uint64_t seed, at::Device device) {
  TrainState state = blank_state(layout, rank, moments, device);
  state.progress.seed = seed;
  initialize_weights(state.weights(), layout, rank, seed);
  return state;
}

}  // namespace braid::parallel
