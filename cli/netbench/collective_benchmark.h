// Times and checks one collective at one size, on inputs whose result is known.
#pragma once

#include <array>

#include "kernels/device.h"
#include "parallel/comm/communicator.h"
#include "support/range.h"

namespace braid::cli {

enum class BenchmarkKind { all_reduce, all_gather, reduce_scatter, broadcast, sendrecv, all_to_all };
inline constexpr std::array benchmark_names = {std::pair{BenchmarkKind::all_reduce, "all_reduce"},
                                               std::pair{BenchmarkKind::all_gather, "all_gather"},
                                               std::pair{BenchmarkKind::reduce_scatter, "reduce_scatter"},
                                               std::pair{BenchmarkKind::broadcast, "broadcast"},
                                               std::pair{BenchmarkKind::sendrecv, "sendrecv"},
                                               std::pair{BenchmarkKind::all_to_all, "all_to_all"}};

/// Every call is collective.
class CollectiveBenchmark {
 public:
  struct Config {
    BenchmarkKind kind = BenchmarkKind::all_reduce;
    at::ScalarType type = at::kFloat;
    /// The size of the full array. It is rounded down to whole elements and equal shards.
    int64_t bytes = 0;
    int root = 0;
  };

  CollectiveBenchmark(const Config& config, const kernels::Device& device, parallel::Communicator& group);

  int64_t bytes() const { return static_cast<int64_t>(data_.nbytes()); }
  /// The number of elements; for all-gather, reduce-scatter and all-to-all, those of one rank's shard.
  int64_t count() const;
  /// Bus bandwidth divided by algorithm bandwidth, as nccl-tests defines them.
  double bus_factor() const;

  /// The mean over the ranks of one round's time. Out of place, a round keeps its input.
  double seconds(bool in_place, int rounds);
  /// Runs one round, and counts the wrong elements of all ranks.
  int64_t wrong(bool in_place);

 private:
  at::Tensor tiled(const at::Tensor& tile) const { return tiled(tile, {0, data_.numel()}); }
  at::Tensor tiled(const at::Tensor& tile, Range elements) const;
  at::Tensor part(const at::Tensor& whole, int rank) const;
  at::Tensor expected() const;
  void run(bool in_place);
  void broadcast();

  Config config_;
  const kernels::Device& device_;
  parallel::Communicator& group_;
  at::Tensor data_;
  at::Tensor input_;
};

}  // namespace braid::cli
