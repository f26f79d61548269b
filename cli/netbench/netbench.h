// `braid netbench`: times and checks transfers, with the flags and the columns of nccl-tests.
#pragma once

#include "cli/netbench/collective_benchmark.h"
#include "runtime/engine/placement.h"
#include "support/units.h"

namespace braid::cli {

struct NetbenchOptions {
  BenchmarkKind kind = BenchmarkKind::all_reduce;
  int64_t min_bytes = 32 * mebibyte;
  int64_t max_bytes = 32 * mebibyte;
  int64_t step_bytes = mebibyte;
  int64_t step_factor = 1;  ///< Above 1, it takes the place of `step_bytes`.
  int rounds = 20;
  int warmup_rounds = 5;
  int checks = 1;
  int root = 0;
  std::string type = "float";
  config::DeviceChoice device = config::DeviceChoice::automatic;
  bool by_pairs = false;
};

inline constexpr std::array netbench_types = {std::pair{"float", at::kFloat},
                                              std::pair{"double", at::kDouble}, std::pair{"half", at::kHalf},
                                              std::pair{"bfloat16", at::kBFloat16}};

/// Collective. Rank 0 prints. Once all is printed, it throws if any value was wrong.
void netbench(const NetbenchOptions& options, parallel::Communicator& host);

}  // namespace braid::cli
