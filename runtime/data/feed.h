#pragma once

#include <future>

#include "runtime/data/dataset.h"

namespace braid {

/// A global batch, with one replica's share of it loaded on the host.
struct Batch {
  int64_t samples = 0;
  int64_t targets = 0;
  Range loaded;  ///< The samples that `fields` holds.
  Values fields;
};

/// Loads a replica's batches. While one is being used, it reads the next on another thread.
class Feed {
 public:
  /// Which batch, out of the endless sequence of a dataset's epochs.
  struct Order {
    const Dataset* data = nullptr;  ///< It must outlive the feed.
    Range positions;
    bool shuffle = false;
    uint64_t seed = 0;

    bool operator==(const Order&) const = default;
  };

  Feed(Plan plan, int rank) : plan_(std::move(plan)), rank_(rank) {}

  /// An error in reading ahead is thrown only if that batch is then asked for.
  Batch take(const Order& order);
  void read_ahead(const Order& order);

 private:
  Batch load(const Order& order) const;

  Plan plan_;
  int rank_;
  Order next_order_;
  std::future<Batch> next_;
};

}  // namespace braid
