// Integer ranges, and splitting work evenly among ranks or threads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace braid {

/// The integers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool contains(int64_t value) const { return begin <= value && value < end; }
  bool operator==(const Range&) const = default;
};

/// One of several parts: which one, and of how many.
struct Share {
  int index = 0;
  int parts = 1;
};

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

inline int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

inline Range intersect(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

/// A share of `count` items, cut at multiples of `granule`. Earlier shares take the remainder: 16 in
/// three parts is 6, 5 and 5. A share may be empty.
inline Range split(int64_t count, Share share, int64_t granule = 1) {
  const int64_t granules = ceil_div(count, granule);
  const auto start_of = [&](int64_t part) {
    return std::min(count,
                    granule * (part * (granules / share.parts) + std::min(part, granules % share.parts)));
  };
  return {start_of(share.index), start_of(share.index + 1)};
}

}  // namespace braid
