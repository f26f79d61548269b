#include "parallel/nn/layers/key_value_cache.h"

#include "kernels/heads.h"
#include "parallel/nn/layer_support.h"

namespace braid {
namespace {

using at::Tensor;

// The last position's attention. `queries` is [heads, 1, head size]. The query heads that share a key/value
// head are the rows of one product, so no key or value is copied.
Tensor attend_from_last(const Tensor& queries, const Tensor& history,
                        const kernels::AttentionOptions& options) {
  const Tensor keys = history.slice(0, 0, options.kv_heads);
  const Tensor values = history.slice(0, options.kv_heads);
  const Tensor scores =
      queries.reshape({options.kv_heads, -1, options.head_size}).bmm(keys.mT()).mul_(options.scale());
  if (options.soft_cap > 0) {
    scores.div_(options.soft_cap).tanh_().mul_(options.soft_cap);
  }
  if (options.bias.defined()) {
    const int64_t end = options.bias.size(1) / 2 + 1;  // The middle column is for the query's own position.
    scores.add_(options.bias.slice(1, end - keys.size(1), end).reshape(scores.sizes()));
  }
  return scores.softmax(-1).bmm(values).view({1, 1, -1});
}

}  // namespace

// The room doubles when it runs out, so a position is copied only once on average.
void KeyValueCache::History::append(const Tensor& heads, int64_t window) {
  const Tensor added = window > 0 ? heads.slice(1, -window) : heads;
  const int64_t count = added.size(1);
  if (window > 0) {
    visible_.begin = std::max(visible_.begin, visible_.end + count - window);
  }
  if (is_empty() || visible_.end + count > buffer_.size(1)) {
    const Tensor buffer = added.new_empty({added.size(0), 2 * (visible_.size() + count), added.size(2)});
    if (!is_empty()) {
      buffer.narrow(1, 0, visible_.size()).copy_(visible());
    }
    buffer_ = buffer;
    visible_ = {0, visible_.size()};
  }
  buffer_.narrow(1, visible_.end, count).copy_(added);
  visible_.end += count;
}

Tensor KeyValueCache::attend(const std::string& layer, const Tensor& qkv,
                             const kernels::AttentionOptions& options, const kernels::Kernels& kernels) {
  const Tensor heads = kernels::split_heads(qkv, options.head_size)[0];
  const Tensor queries = heads.slice(0, 0, options.heads);
  if (options.memory.defined()) {
    return qkv.size(1) > 1
               ? kernels.attention(qkv, options).output
               : attend_from_last(queries, kernels::split_heads(options.memory, options.head_size)[0],
                                  options);
  }
  History& history = histories_[layer];
  const bool is_first_pass = history.is_empty();
  TORCH_CHECK(is_first_pass || qkv.size(1) == 1, "a cached sequence grows by one position at a time");
  history.append(heads.slice(0, options.heads), options.window);
  return is_first_pass ? kernels.attention(qkv, options).output
                       : attend_from_last(queries, history.visible(), options);
}

Tensor KeyValueCache::memory(const std::string& layer, const std::function<Tensor()>& project) {
  return constant(layer, project, &memories_);
}

}  // namespace braid
