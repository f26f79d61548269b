#include "cli/netbench/collective_benchmark.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <random>

#include "parallel/comm/agreement.h"
#include "parallel/comm/all_to_all.h"
#include "support/units.h"

namespace braid::cli {
namespace {

using at::Tensor;

// Prime, so that a piece that lands in the wrong place does not match.
constexpr int64_t tile_elements = 65521;

Tensor random_tile(int rank) {
  Tensor tile = at::empty({tile_elements}, at::kFloat);
  std::mt19937 random(rank);
  std::generate_n(tile.data_ptr<float>(), tile_elements, [&] { return static_cast<float>(random() % 32); });
  return tile;
}

// The sum of the inputs of a range of ranks. It telescopes, so it stays small for any number of ranks, and
// even bf16 adds it exactly.
Tensor values_of(Range ranks) {
  return random_tile(static_cast<int>(ranks.end)).sub(random_tile(static_cast<int>(ranks.begin)));
}

Tensor values_of(int rank) { return values_of({rank, rank + 1}); }

bool is_sharded(BenchmarkKind kind) {
  return kind == BenchmarkKind::all_gather || kind == BenchmarkKind::reduce_scatter ||
         kind == BenchmarkKind::all_to_all;
}

}  // namespace

CollectiveBenchmark::CollectiveBenchmark(const Config& config, const kernels::Device& device,
                                         parallel::Communicator& group)
    : config_(config), device_(device), group_(group) {
  const int64_t parts = is_sharded(config.kind) ? group.size() : 1;
  const int64_t elements = config.bytes / static_cast<int64_t>(c10::elementSize(config.type)) / parts * parts;
  data_ = at::empty({elements}, at::TensorOptions(config.type).device(device.id()));
  input_ = tiled(values_of(group.rank()));
  data_.copy_(input_);
}

int64_t CollectiveBenchmark::count() const {
  return data_.numel() / (is_sharded(config_.kind) ? group_.size() : 1);
}

double CollectiveBenchmark::bus_factor() const {
  const double others = 1 - 1.0 / group_.size();
  if (config_.kind == BenchmarkKind::all_reduce) {
    return 2 * others;
  }
  return is_sharded(config_.kind) ? others : 1;
}

double CollectiveBenchmark::seconds(bool in_place, int rounds) {
  barrier(group_);
  const std::unique_ptr<kernels::Timer> timer = device_.start_timer();
  for (int round = 0; round < rounds; ++round) {
    run(in_place);
  }
  timer->stop();
  return sum_of(group_, {timer->seconds()}).front() / group_.size() / std::max(1, rounds);
}

int64_t CollectiveBenchmark::wrong(bool in_place) {
  if (in_place) {
    data_.copy_(input_);
  } else {
    data_.fill_(100);  // No correct value is this large.
  }
  run(in_place);
  Tensor differs = data_.ne(expected());
  if (config_.kind == BenchmarkKind::reduce_scatter) {
    differs = part(differs, group_.rank());
  }
  const auto mine = static_cast<double>(differs.count_nonzero().item<int64_t>());
  return static_cast<int64_t>(sum_of(group_, {mine}).front());
}

Tensor CollectiveBenchmark::tiled(const Tensor& tile, Range elements) const {
  const int64_t first = elements.begin % tile_elements;
  return device_.upload(tile.to(config_.type))
      .repeat({ceil_div(first + elements.size(), tile_elements)})
      .slice(0, first, first + elements.size());
}

Tensor CollectiveBenchmark::part(const Tensor& whole, int rank) const {
  const Range range = split(whole.numel(), {rank, group_.size()});
  return whole.slice(0, range.begin, range.end);
}

Tensor CollectiveBenchmark::expected() const {
  const int ranks = group_.size();
  if (config_.kind == BenchmarkKind::broadcast) {
    return tiled(values_of(config_.root));
  }
  if (config_.kind == BenchmarkKind::sendrecv) {
    return tiled(values_of((group_.rank() + ranks - 1) % ranks));
  }
  if (config_.kind != BenchmarkKind::all_gather && config_.kind != BenchmarkKind::all_to_all) {
    return tiled(values_of({0, ranks}));
  }
  Tensor gathered = data_.new_empty(data_.sizes());
  for (int rank = 0; rank < ranks; ++rank) {
    const int sent = config_.kind == BenchmarkKind::all_gather ? rank : group_.rank();
    part(gathered, rank).copy_(tiled(values_of(rank), split(data_.numel(), {sent, ranks})));
  }
  return gathered;
}

// Braid's ring collectives work in place, so one that must keep its input starts with a copy.
void CollectiveBenchmark::run(bool in_place) {
  const int rank = group_.rank();
  const int ranks = group_.size();
  if (data_.numel() == 0) {
    return;
  }
  switch (config_.kind) {
    case BenchmarkKind::all_reduce:
      if (!in_place) {
        data_.copy_(input_);
      }
      return group_.all_reduce(data_).wait();
    case BenchmarkKind::reduce_scatter:
      if (!in_place) {
        data_.copy_(input_);
      }
      return group_.reduce_scatter(data_).wait();
    case BenchmarkKind::all_gather:
      if (!in_place) {
        part(data_, rank).copy_(part(input_, rank));
      }
      return group_.all_gather(data_).wait();
    case BenchmarkKind::broadcast:
      if (!in_place && rank == config_.root) {
        data_.copy_(input_);
      }
      return broadcast();
    case BenchmarkKind::all_to_all:
      return all_to_all(group_, input_.chunk(ranks), data_.chunk(ranks)).wait();
    case BenchmarkKind::sendrecv:
      if (ranks == 1) {
        data_.copy_(input_);
        return;
      }
      return group_.exchange({{(rank + 1) % ranks, input_}}, {{(rank + ranks - 1) % ranks, data_}}).wait();
  }
}

// A pipelined chain: each rank forwards one piece while it receives the next.
void CollectiveBenchmark::broadcast() {
  const int rank = group_.rank();
  const int ranks = group_.size();
  const int position = (rank - config_.root + ranks) % ranks;
  const std::vector<Tensor> pieces = data_.split(std::max(256 * kibibyte, data_.numel() / 64));
  std::vector<parallel::Work> transfers;
  for (size_t piece = 0; piece <= pieces.size(); ++piece) {
    std::vector<parallel::Message> sends;
    std::vector<parallel::Message> receives;
    if (piece > 0 && position + 1 < ranks) {
      sends.push_back({(rank + 1) % ranks, pieces[piece - 1]});
    }
    if (piece < pieces.size() && position > 0) {
      receives.push_back({(rank + ranks - 1) % ranks, pieces[piece]});
    }
    if (!sends.empty() || !receives.empty()) {
      transfers.push_back(group_.exchange(sends, receives));
    }
  }
  for (const parallel::Work& transfer : transfers) {
    transfer.wait();
  }
}

}  // namespace braid::cli
