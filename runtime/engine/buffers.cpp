#include "runtime/engine/buffers.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "kernels/kernels.h"
#include "parallel/comm/agreement.h"

namespace braid::runtime {
namespace {

using at::Tensor;

// Frees or regrows a tensor's memory in place. Dropping the handle would free nothing if autograd held a
// view.
void resize_storage(const Tensor& tensor, size_t bytes) {
  const c10::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

Buffers::Buffers(const parallel::Layout& layout, int rank, parallel::Shards& master)
    : zero_(layout.plan().effective_zero()),
      master_(master),
      parameters_(layout.spec(), layout.mesh().share(parallel::Axis::tensor, layout.mesh().place_of(rank)),
                  layout.mesh().share(parallel::Axis::expert, layout.mesh().place_of(rank))),
      gradients_(master.size()) {
  const at::ScalarType working = kernels::scalar_type(layout.spec().precision);
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    const int64_t size = layouts_.emplace_back(layout.bucket(rank, bucket)).size;
    if (size == 0) {
      continue;
    }
    auto& [weights, gradients] = parameters_.buffers(bucket);
    const bool same_type = working == master[bucket].scalar_type();
    const bool is_frozen = layout.spec().buckets[bucket].is_frozen;
    const bool is_whole = zero_ == 0 || (is_frozen && zero_ < 3);
    weights =
        is_whole && same_type ? master[bucket] : at::empty({size}, master[bucket].options().dtype(working));
    if (zero_ == 3) {
      release_weights(bucket);
    } else if (!weights.is_same(master[bucket])) {
      held_part(weights, bucket).copy_(master[bucket]);
      if (same_type) {
        master[bucket] = held_part(weights, bucket);
      }
    }
    if (is_frozen) {
      continue;
    }
    if (zero_ < 2) {
      gradients = at::empty({size}, master[bucket].options());
    }
    gradients_[bucket] = zero_ < 2 ? held_part(gradients, bucket) : at::empty_like(master[bucket]);
  }
}

Tensor Buffers::held_part(const Tensor& whole, int bucket) const {
  return whole.slice(0, layouts_[bucket].held.begin, layouts_[bucket].held.end);
}

const Tensor& Buffers::weights_to_gather(int bucket) {
  const Tensor& weights = parameters_.buffers(bucket).weights;
  if (zero_ == 3) {
    resize_storage(weights, weights.nbytes());
    held_part(weights, bucket).variable_data().copy_(master_[bucket]);
  }
  return weights;
}

void Buffers::release_weights(int bucket) { resize_storage(parameters_.buffers(bucket).weights, 0); }

void Buffers::begin_step() { has_gradient_.assign(layouts_.size(), false); }

void Buffers::allocate_gradient(int bucket) {
  Tensor& whole = parameters_.buffers(bucket).gradients;
  if (zero_ >= 2) {
    whole = at::empty({layouts_[bucket].size}, master_[bucket].options());
  }
  parameters_.clear_gradients(bucket);
}

const Tensor& Buffers::whole_gradient(int bucket) const {
  parameters_.finish_gradients(bucket);
  return parameters_.buffers(bucket).gradients;
}

const Tensor& Buffers::held_gradient(int bucket) const {
  parameters_.finish_gradients(bucket);
  return gradients_[bucket];
}

void Buffers::end_step() const {
  for (int bucket = 0; bucket < std::ssize(layouts_); ++bucket) {
    parameters_.finish_gradients(bucket);
  }
}

void Buffers::accumulate_gradient(int bucket) {
  const Tensor mine = held_part(std::exchange(parameters_.buffers(bucket).gradients, {}), bucket);
  has_gradient_[bucket] ? gradients_[bucket].add_(mine) : gradients_[bucket].copy_(mine);
  has_gradient_[bucket] = true;
}

Tensor Buffers::working_copy(int bucket) const {
  const Tensor& weights = parameters_.buffers(bucket).weights;
  return zero_ == 3 || weights.scalar_type() == master_[bucket].scalar_type() ? Tensor()
                                                                              : held_part(weights, bucket);
}

void detach_from_working_weights(parallel::Shards& master) {
  for (Tensor& shard : master) {
    if (shard.defined() && shard.nbytes() < shard.storage().nbytes()) {
      parallel::runs_out_of_memory([&] { shard = shard.clone(); });
    }
  }
}

}  // namespace braid::runtime
