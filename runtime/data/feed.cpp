#include "runtime/data/feed.h"

namespace braid {

Batch Feed::load(const Order& order) const {
  const std::vector<int64_t> samples =
      samples_at(order.positions, order.data->size(), order.shuffle, order.seed);
  const Range mine =
      plan_.uses(rank_) ? plan_.samples_of(plan_.place_of(rank_).replica, std::ssize(samples)) : Range();
  return {std::ssize(samples), order.data->target_count(samples), mine,
          order.data->load(std::span(samples).subspan(mine.begin, mine.size()))};
}

Batch Feed::take(const Order& order) {
  return next_.valid() && order == next_order_ ? next_.get() : load(order);
}

void Feed::read_ahead(const Order& order) {
  next_order_ = order;
  next_ = std::async(std::launch::async, &Feed::load, this, order);
}

}  // namespace braid
