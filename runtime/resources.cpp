#include "runtime/resources.h"

#include <ATen/Parallel.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <mutex>
#include <sstream>

#include "kernels/kernels.h"
#include "parallel/comm/agreement.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid {
namespace {

int64_t sharers_of(int core, const std::vector<std::vector<int>>& everyone) {
  return std::ranges::count_if(everyone,
                               [&](const auto& theirs) { return std::ranges::binary_search(theirs, core); });
}

}  // namespace

int fair_threads(const std::vector<int>& mine, const std::vector<std::vector<int>>& everyone) {
  double cores = 1e-6;  // Three thirds must come to one.
  for (const int core : mine) cores += 1.0 / static_cast<double>(sharers_of(core, everyone));
  return std::max(1, static_cast<int>(cores));
}

Resources claim_resources(Communicator& world) {
  Resources resources{.nodes = gather_text(world, node_name())};
  const std::vector<std::string> machines = gather_text(world, machine_id());
  const std::vector<int> mine = allowed_cores();
  const std::vector<std::string> core_lists = gather_text(world, fmt::to_string(fmt::join(mine, " ")));
  std::vector<std::vector<int>> neighbours;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (machines[rank] != machines[world.rank()]) continue;
    std::istringstream list(core_lists[rank]);
    neighbours.emplace_back(std::istream_iterator<int>(list), std::istream_iterator<int>());
  }

  for (const int core : parent_cores()) resources.unbound_cores += sharers_of(core, neighbours) == 0 ? 1 : 0;

  const auto local_ranks = static_cast<double>(neighbours.size());
  double threads = fair_threads(mine, neighbours);
  if (const auto quota = core_quota()) threads = std::min(threads, *quota / local_ranks);
  if (const auto wanted = parse_integer(environment_variable("OMP_NUM_THREADS").value_or(""))) {
    threads = static_cast<double>(*wanted);
  }

  // Ranks with equal numbers of threads sum in the same order, so replicated weights stay bit for bit alike.
  const std::vector<double> negated = largest_of(
      world,
      {-threads, -static_cast<double>(usable_memory_bytes()) / local_ranks, has_fast_bf16() ? -1.0 : 0.0});
  resources.threads = std::max(1, static_cast<int>(-negated[0]));
  resources.memory_bytes = static_cast<int64_t>(-negated[1]);
  resources.fast_bf16 = negated[2] < 0;

  static std::mutex ranks_may_be_threads;
  const std::scoped_lock lock(ranks_may_be_threads);
  if (at::get_num_threads() != resources.threads) at::set_num_threads(resources.threads);
  return resources;
}

}  // namespace braid
