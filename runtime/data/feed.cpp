#include "runtime/data/feed.h"

namespace braid {
namespace {

Batch load(const Feed::Order& order, Share replica) {
  const std::vector<int64_t> samples =
      samples_at(order.positions, order.data->size(), order.shuffle, order.seed);
  const Range mine = split(std::ssize(samples), replica);
  return {std::ssize(samples), order.data->target_count(samples), mine,
          order.data->load(std::span(samples).subspan(mine.begin, mine.size()))};
}

}  // namespace

Batch Feed::take(const Order& order) {
  return next_.valid() && order == next_order_ ? next_.get() : load(order, replica_);
}

void Feed::read_ahead(const Order& order) {
  next_order_ = order;
  next_ = std::async(std::launch::async, load, order, replica_);
}

}  // namespace braid
