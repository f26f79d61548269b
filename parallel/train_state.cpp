#include "parallel/train_state.h"

#include <ATen/ops/empty.h>

#include "kernels/cpu/threads.h"
#include "kernels/kernels.h"
#include "parallel/comm/agreement.h"
#include "support/random.h"

namespace braid::parallel {
namespace {

using at::Tensor;

// How many elements are drawn at a time, so that a large frozen parameter never exists in fp32.
constexpr int64_t draw_run = 1 << 22;

bool has_slot(const ModelSpec& spec, int bucket, size_t slot) {
  return slot == 0 || !spec.buckets[bucket].is_frozen;
}

Tensor unwritten_for(const BucketLayout& bucket, Precision precision, at::Device device) {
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

at::Device device_of_slot(size_t slot, const Plan& plan, at::Device device) {
  return slot > 0 && plan.offload ? at::kCPU : device;
}

Tensor moved_to(const Tensor& shard, at::Device device) { return shard.defined() ? shard.to(device) : shard; }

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

enum class Side { owner, holder };

// The areas that an owner's pieces share with a holder's, in an order that both can compute, as views of
// one side's buffer.
std::vector<Tensor> shared_views(const Tensor& buffer, Side side, const BucketLayout& owner,
                                 const BucketLayout& holder) {
  std::vector<Tensor> views;
  for (const Piece& source : owner.owned_pieces) {
    for (const Piece& target : holder.held_pieces) {
      const Rectangle area = intersect(source.area, target.area);
      if (source.parameter != target.parameter || area.size() == 0) {
        continue;
      }
      views.push_back(view_of(buffer, side == Side::owner ? source : target, area));
    }
  }
  return views;
}

// One bucket's part in a reshard. In round k each rank sends to the rank k places after it, so that it
// never packs more than one peer's data at a time.
class BucketMove {
 public:
  BucketMove(const Layout& from, const Layout& to, int bucket, Communicator& world, at::Device device)
      : precision_(from.spec().state_precision(bucket)), world_(world), device_(device) {
    for (int rank = 0; rank < world.size(); ++rank) {
      before_.push_back(from.bucket(rank, bucket));
      after_.push_back(to.bucket(rank, bucket));
    }
  }

  Tensor operator()(const Tensor& source) const {
    const int me = world_.rank();
    Tensor target = unwritten_for(after_[me], precision_, device_);
    for (int shift = 0; shift < world_.size(); ++shift) {
      const int receiver = (me + shift) % world_.size();
      const int sender = (me - shift + world_.size()) % world_.size();
      const std::vector<Tensor> outgoing = shared_views(source, Side::owner, before_[me], after_[receiver]);
      const std::vector<Tensor> incoming = shared_views(target, Side::holder, before_[sender], after_[me]);
      const std::vector<Tensor> arrived = shift == 0 ? outgoing : swap(receiver, outgoing, sender, incoming);
      for (size_t i = 0; i < incoming.size(); ++i) {
        incoming[i].copy_(arrived[i]);
      }
    }
    return target;
  }

 private:
  // Contiguous views are sent and filled where they lie; the others go through packed copies.
  std::vector<Tensor> swap(int receiver, const std::vector<Tensor>& outgoing, int sender,
                           std::vector<Tensor> incoming) const {
    std::vector<Message> sends;
    std::vector<Message> receives;
    sends.reserve(outgoing.size());
    for (const Tensor& view : outgoing) {
      sends.push_back({receiver, view.contiguous()});
    }
    for (Tensor& view : incoming) {
      if (!view.is_contiguous()) {
        view = at::empty(view.sizes(), view.options());
      }
      receives.push_back({sender, view});
    }
    world_.exchange(sends, receives).wait();
    return incoming;
  }

  Precision precision_;
  Communicator& world_;
  at::Device device_;
  std::vector<BucketLayout> before_;
  std::vector<BucketLayout> after_;
};

}  // namespace

Tensor view_of(const Tensor& buffer, const Piece& piece, const Rectangle& area) {
  return buffer.narrow(0, piece.offset, piece.area.size())
      .view({piece.area.rows.size(), piece.area.columns.size()})
      .narrow(0, area.rows.begin - piece.area.rows.begin, area.rows.size())
      .narrow(1, area.columns.begin - piece.area.columns.begin, area.columns.size());
}

TrainState unwritten_state(const Layout& layout, int rank, int moments, at::Device device) {
  TrainState state{.slots = std::vector<Shards>(1 + moments)};
  for (int index = 0; index < layout.spec().bucket_count(); ++index) {
    const BucketLayout bucket = layout.bucket(rank, index);
    for (size_t slot = 0; slot < state.slots.size(); ++slot) {
      Tensor& shard = state.slots[slot].emplace_back();
      if (has_slot(layout.spec(), index, slot)) {
        shard = unwritten_for(bucket, layout.spec().state_precision(index),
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

void reshard(std::vector<Shards>& slots, const Layout& from, const Layout& to, Communicator& world,
             at::Device device) {
  const bool stays = same_layout(from.spec(), from.plan(), to.plan());
  if (stays && from.plan().offload == to.plan().offload) {
    return;
  }
  // NCCL keeps buffers for every peer that a group has exchanged with, until that group ends.
  const std::unique_ptr<Communicator> temporary =
      stays || device.is_cpu() ? nullptr : first_ranks(world, world.size());
  for (int bucket = 0; bucket < from.spec().bucket_count(); ++bucket) {
    const BucketMove move(from, to, bucket, temporary ? *temporary : world, device);
    for (size_t slot = 0; slot < slots.size() && has_slot(from.spec(), bucket, slot); ++slot) {
      Tensor& shard = slots[slot][bucket];
      shard =
          moved_to(stays ? shard : move(moved_to(shard, device)), device_of_slot(slot, to.plan(), device));
    }
  }
}

}  // namespace braid::parallel
