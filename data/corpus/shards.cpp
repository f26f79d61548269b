#include "data/corpus/shards.h"

#include <algorithm>

namespace braid::data {
namespace {

template <class Source>
class Shards : public Source {
 public:
  explicit Shards(std::vector<std::shared_ptr<const Source>> shards) : shards_(std::move(shards)) {
    for (const auto& shard : shards_) {
      starts_.push_back(starts_.back() + shard->size());
    }
  }

  int64_t size() const override { return starts_.back(); }

 protected:
  /// The shard that holds `index`, and the place within it.
  std::pair<const Source&, int64_t> locate(int64_t index) const {
    const auto shard = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
    return {*shards_.at(shard), index - starts_[shard]};
  }

 private:
  std::vector<std::shared_ptr<const Source>> shards_;
  std::vector<int64_t> starts_ = {0};
};

class TokenShards final : public Shards<TokenSource> {
 public:
  using Shards::Shards;

  void read(int64_t start, std::span<int64_t> tokens) const override {
    while (!tokens.empty()) {
      const auto [shard, place] = locate(start);
      const int64_t count = std::min(std::ssize(tokens), shard.size() - place);
      shard.read(place, tokens.first(count));
      tokens = tokens.subspan(count);
      start += count;
    }
  }

  std::vector<int64_t> document_starts(int64_t begin, int64_t end) const override {
    std::vector<int64_t> starts;
    while (begin < end) {
      const auto [shard, place] = locate(begin);
      const int64_t count = std::min(end - begin, shard.size() - place);
      for (const int64_t start : shard.document_starts(place, place + count)) {
        starts.push_back(begin - place + start);
      }
      begin += count;
    }
    return starts;
  }
};

class ImageShards final : public Shards<Images> {
 public:
  using Shards::Shards;

  int64_t classes() const override { return locate(0).first.classes(); }

  int64_t read(int64_t index, std::span<uint8_t, bytes> pixels) const override {
    const auto [shard, place] = locate(index);
    return shard.read(place, pixels);
  }
};

}  // namespace

std::shared_ptr<const TokenSource> join(std::vector<std::shared_ptr<const TokenSource>> shards) {
  return shards.size() == 1 ? shards.front() : std::make_shared<TokenShards>(std::move(shards));
}

std::shared_ptr<const Images> join(std::vector<std::shared_ptr<const Images>> shards) {
  return shards.size() == 1 ? shards.front() : std::make_shared<ImageShards>(std::move(shards));
}

}  // namespace braid::data
