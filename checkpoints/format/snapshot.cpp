#include "checkpoints/format/snapshot.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include "kernels/cpu/copy.h"
#include "support/units.h"

namespace braid::checkpoints {
namespace {

// LibTorch rounds pinned memory up to a power of two, so one large buffer could waste nearly its own size.
constexpr int64_t slab_bytes = 64 * mebibyte;

}  // namespace

ShardBuffers owned_buffers(const parallel::TrainState& state, const parallel::Layout& layout, int rank) {
  ShardBuffers buffers;
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    if (layout.spec().buckets[bucket].is_frozen) {
      continue;
    }
    for (const parallel::Piece& piece : layout.bucket(rank, bucket).owned_pieces) {
      for (const parallel::Shards& field : state.slots) {
        buffers.push_back(field[bucket].narrow(0, piece.offset, piece.area.size()));
      }
    }
  }
  return buffers;
}

Snapshot::Snapshot(const ShardBuffers& like) {
  int64_t elements = 0;
  for (const at::Tensor& run : like) {
    elements += run.numel();
  }
  for (; elements > 0; elements -= slabs_.back().numel()) {
    const at::Tensor& first = like.front();
    slabs_.push_back(at::empty({std::min(elements, slab_bytes / first.element_size())},
                               at::dtype(first.scalar_type()).pinned_memory(!first.is_cpu())));
  }
}

void Snapshot::touch() const {
  std::call_once(first_write_, [&] {
    for (const at::Tensor& slab : slabs_) {
      std::memset(slab.data_ptr(), 0, slab.nbytes());
    }
  });
}

const ShardBuffers& Snapshot::take(const ShardBuffers& buffers) const {
  std::call_once(first_write_, [] {});  // Waits for `touch`, or keeps it from running later.
  auto slab = slabs_.begin();
  int64_t filled = 0;
  // A GPU's copies run in order, so only those of its last run are waited for.
  const auto last_on_gpu =
      std::find_if_not(buffers.rbegin(), buffers.rend(), std::mem_fn(&at::Tensor::is_cpu));
  for (const at::Tensor& run : buffers) {
    for (int64_t done = 0; done < run.numel();) {
      const int64_t count = std::min(run.numel() - done, slab->numel() - filled);
      const at::Tensor from = run.narrow(0, done, count);
      const at::Tensor to = slab->narrow(0, filled, count);
      done += count;
      filled += count;
      if (filled == slab->numel()) {
        ++slab;
        filled = 0;
      }
      if (from.is_cpu()) {
        kernels::cpu::copy_past_cache(to, from);
      } else {
        to.copy_(from, /*non_blocking=*/&run != &*last_on_gpu);
      }
    }
  }
  return slabs_;
}

}  // namespace braid::checkpoints
