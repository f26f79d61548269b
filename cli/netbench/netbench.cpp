#include "cli/netbench/netbench.h"

#include <unistd.h>

#include <algorithm>

#include "cli/netbench/pairs.h"
#include "parallel/comm/agreement.h"
#include "support/files.h"
#include "support/machine.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/version.h"

namespace braid::cli {
namespace {

constexpr const char* row_format = "{:>12} {:>13} {:>9} {:>7} {:>7}";
constexpr const char* result_format = " {:>9} {:>7} {:>7} {:>6}";

std::string collective_name(BenchmarkKind kind) {
  return std::ranges::find(benchmark_names, kind, [](const auto& entry) { return entry.first; })->second;
}

// Uses enough decimals that a slow link still shows three digits.
std::string format_rate(double value) {
  return fmt::format("{:.{}f}", value, value < 0.1 ? 5 : value < 1 ? 3 : 2);
}

void check_options(const NetbenchOptions& options, const runtime::DeviceAssignment& placement) {
  const int ranks = placement.world->size();
  const std::vector<std::string> machines = gather_text(*placement.world, machine_id());
  with_synced_errors(*placement.world, [&] {
    if (options.min_bytes > options.max_bytes && !options.by_pairs) {
      throw bad_input("-b is {}, which is more than -e, {}; give both", format_bytes(options.min_bytes),
                      format_bytes(options.max_bytes));
    }
    if (options.root >= ranks) {
      throw bad_input("-r is {}, but the ranks are 0 to {}", options.root, ranks - 1);
    }
    if (options.by_pairs && options.max_bytes < 8) {
      throw bad_input("-e is {}, but --pairs needs at least 8 bytes to time", options.max_bytes);
    }
    if (options.by_pairs && ranks < 2) {
      throw bad_input("--pairs needs two ranks; start it with a launcher");
    }
    const kernels::Device& device = *placement.device;
    const int64_t sharers = device.is_gpu() ? placement.sharers : std::ranges::count(machines, machine_id());
    // Five arrays: the input, the output, the expected result and two temporaries.
    const int64_t most = device.memory_bytes() / sharers / 5;
    if (options.max_bytes > most) {
      throw bad_input("-e is {}, but a rank's memory allows at most {}", format_bytes(options.max_bytes),
                      format_bytes(most));
    }
  });
}

std::string heading(const NetbenchOptions& options, const runtime::DeviceAssignment& placement) {
  const bool multiplies = options.step_factor > 1;
  std::string text = fmt::format(
      "# braid {} netbench {}\n"
      "# nThread 1 nGpus 1 minBytes {} maxBytes {} step: {}({}) warmup iters: {} iters: {} validation: {}\n"
      "#\n# Using devices\n",
      version(), options.by_pairs ? "--pairs" : collective_name(options.kind),
      options.by_pairs ? options.max_bytes : options.min_bytes, options.max_bytes,
      multiplies ? options.step_factor : options.step_bytes, multiplies ? "factor" : "bytes",
      options.warmup_rounds, options.rounds, options.checks);
  const kernels::Device& device = *placement.device;
  const std::string mine =
      fmt::format("#  Rank {:2} Group  0 Pid {:6} on {:>10} device {:2} {}\n", placement.world->rank(),
                  ::getpid(), node_name(), std::max<int>(0, device.id().index()), device.name());
  for (const std::string& line : gather_text(*placement.world, mine)) {
    text += line;
  }
  return text + "#\n";
}

std::string column_titles() {
  const std::string names = fmt::format(result_format, "time", "algbw", "busbw", "#wrong");
  const std::string units = fmt::format(result_format, "(us)", "(GB/s)", "(GB/s)", "");
  return fmt::format("#{:51}{:^33}{:^33}\n#{}{}{}\n#{}{}{}\n", "", "out-of-place", "in-place",
                     fmt::format(row_format, "size", "count", "type", "redop", "root").substr(1), names,
                     names, fmt::format(row_format, "(B)", "(elements)", "", "", "").substr(1), units, units);
}

// Returns the number of wrong values.
int64_t sweep(const NetbenchOptions& options, CollectiveBenchmark::Config config,
              const runtime::DeviceAssignment& placement,
              const std::function<void(const std::string&)>& say) {
  const bool sums = config.kind == BenchmarkKind::all_reduce || config.kind == BenchmarkKind::reduce_scatter;
  int64_t all_wrong = 0;
  double bandwidths = 0;
  int result_count = 0;
  say(column_titles());
  for (config.bytes = options.min_bytes; config.bytes <= options.max_bytes;) {
    CollectiveBenchmark benchmark(config, *placement.device, *placement.world);
    std::string row =
        fmt::format(row_format, benchmark.bytes(), benchmark.count(), options.type, sums ? "sum" : "none",
                    config.kind == BenchmarkKind::broadcast ? config.root : -1);
    benchmark.seconds(/*in_place=*/false, options.warmup_rounds);
    for (const bool in_place : {false, true}) {
      const double seconds = benchmark.seconds(in_place, options.rounds);
      int64_t wrong = 0;
      for (int check = 0; check < options.checks; ++check) {
        wrong += benchmark.wrong(in_place);
      }
      const double rate = static_cast<double>(benchmark.bytes()) / std::max(seconds, 1e-9) / 1e9;
      row += fmt::format(result_format, fmt::format("{:.1f}", seconds * 1e6), format_rate(rate),
                         format_rate(rate * benchmark.bus_factor()),
                         options.checks > 0 ? std::to_string(wrong) : "N/A");
      all_wrong += wrong;
      bandwidths += rate * benchmark.bus_factor();
      ++result_count;
    }
    say(row + "\n");
    config.bytes = options.step_factor > 1 ? std::max<int64_t>(1, config.bytes * options.step_factor)
                                           : config.bytes + options.step_bytes;
  }
  say(fmt::format("# Out of bounds values : {} {}\n# Avg bus bandwidth    : {:.6g}\n", all_wrong,
                  all_wrong == 0 ? "OK" : "FAILED", bandwidths / result_count));
  return all_wrong;
}

}  // namespace

void netbench(const NetbenchOptions& options, parallel::Communicator& host) {
  with_synced_errors(host, [&] {
    if (options.device != config::DeviceChoice::cuda || !kernels::visible_gpus().uuids.empty()) {
      return;
    }
    throw bad_input("--device is cuda, but there is no GPU to use: {}", kernels::visible_gpus().why_none);
  });
  runtime::DeviceAssignment placement = runtime::place_ranks(options.device, host);
  // A subgroup is connected from the start, which a broadcast's exchanges among only some ranks need.
  if (!options.by_pairs) {
    placement.world = first_ranks(*placement.world, host.size());
  }
  check_options(options, placement);
  const auto say = [&](const std::string& text) {
    if (host.rank() == 0) {
      print(text);
    }
  };
  say(heading(options, placement));
  if (host.size() == 1) {
    say("# One rank transfers nothing. To time a link, add -g 2 or use a launcher.\n#\n");
  }
  CollectiveBenchmark::Config config{.kind = options.kind, .bytes = options.max_bytes, .root = options.root};
  for (const auto& [name, type] : netbench_types) {
    if (name == options.type) {
      config.type = type;
    }
  }
  int64_t wrong = 0;
  if (options.by_pairs) {
    const PairResults results = benchmark_pairs(
        config, {.checked = options.checks, .warmup = options.warmup_rounds, .timed = options.rounds},
        placement);
    say(to_string(results));
    for (const PairResults::PairRoute& route : results.routes) {
      wrong += route.wrong;
    }
  } else {
    wrong = sweep(options, config, placement, say);
  }
  if (wrong == 0) {
    return;
  }
  barrier(host);  // No rank may exit before the table is printed.
  throw AgreedError(
      ExitStatus::failed,
      fmt::format("{} came out wrong, so a link, a device or memory corrupts data. Do not train "
                  "here{}",
                  counted(wrong, "value"), options.by_pairs ? "" : "; --pairs may find the place"));
}

}  // namespace braid::cli
