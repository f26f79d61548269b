// The flags of `braid netbench`. Those of nccl-tests that have no meaning here take only their defaults.
#pragma once

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <ranges>

#include "cli/netbench/netbench.h"
#include "support/error.h"
#include "support/text.h"

namespace braid::cli {

struct NetbenchArguments {
  NetbenchOptions options;
  int ranks = 1;

  void add_to(CLI::App& command) {
    CLI::Option* collective =
        command
            .add_option_function<std::string>(
                "collective", [this](const std::string& name) { choose(name); },
                "all_reduce (the default), all_gather, reduce_scatter, all_to_all, broadcast or sendrecv")
            ->type_name("NAME");
    add_size(command, "-b,--minbytes", options.min_bytes, 0, "The first size (default: 32M)");
    add_size(command, "-e,--maxbytes", options.max_bytes, 1, "The largest size (default: 32M)");
    add_size(command, "-i,--stepbytes", options.step_bytes, 1, "The increment between sizes (default: 1M)");
    const auto add_count = [&](const char* name, auto& value, int least, int most, const char* help) {
      command.add_option(name, value, help)->check(CLI::Range(least, most))->capture_default_str();
    };
    add_count("-f,--stepfactor", options.step_factor, 1, 1024,
              "The factor between sizes, instead of a fixed increment");
    add_count("-n,--iters", options.rounds, 1, INT32_MAX, "Timed rounds of each size");
    add_count("-w,--warmup-iters", options.warmup_rounds, 0, INT32_MAX, "Untimed warm-up rounds");
    add_count("-c,--check", options.checks, 0, INT32_MAX, "Rounds whose values are checked");
    add_count("-r,--root", options.root, 0, INT32_MAX, "The rank that broadcasts");
    add_count("-g,--ngpus", ranks, 1, 1024, "Without a launcher, the ranks to start on this machine");
    std::vector<std::string> types;
    types.reserve(netbench_types.size());
    for (const auto& [name, type] : netbench_types) {
      types.emplace_back(name);
    }
    command.add_option("-d,--datatype", options.type, "The elements' type")
        ->transform(CLI::IsMember(types, CLI::ignore_case))
        ->capture_default_str();
    const auto set_device = [this](const std::string& name) {
      if (name != "auto") {
        options.device = name == "cpu" ? config::DeviceChoice::cpu : config::DeviceChoice::cuda;
      }
    };
    command.add_option_function<std::string>("--device", set_device, "Where the tensors are (default: auto)")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
    command
        .add_flag("--pairs", options.by_pairs, "Time each link alone, at the size -e, and name the slow ones")
        ->excludes(collective);
    add_hidden(command, "--hostfile", {},
               "it belongs to the launcher: braid launch --hostfile FILE netbench");
    for (const auto& [name, value] : {std::pair{"-t,--nthreads", "1"},
                                      {"-o,--op", "sum"},
                                      {"-m,--agg-iters", "1"},
                                      {"-a,--average", "1"},
                                      {"-p,--parallel-init", "0"},
                                      {"-G,--cudagraph", "0"},
                                      {"-N,--run-cycles", "1"}}) {
      add_hidden(command, name, {value}, fmt::format("netbench takes only nccl-tests' default, {}", value));
    }
    // Every round blocks anyway.
    add_hidden(command, "-z,--blocking", {"0", "1"}, "it must be 0 or 1");
  }

 private:
  // Accepts spellings such as all_gather, all-gather, AllGather and all_gather_perf.
  void choose(const std::string& name) {
    const std::string wanted = plain_name(name) == "sendreceive" ? "sendrecv" : plain_name(name);
    for (const auto& [kind, kind_name] : benchmark_names) {
      const std::string known = plain_name(kind_name);
      options.kind = kind;
      if (wanted == known || wanted == known + "perf") {
        return;
      }
    }
    throw CLI::ValidationError(fmt::format("there is no collective called {}; choose from {}", name,
                                           fmt::join(std::views::values(benchmark_names), ", ")));
  }

  static void add_hidden(CLI::App& command, const char* name, const std::vector<std::string>& allowed,
                         const std::string& rule) {
    const auto check = [=](const std::string& text) {
      if (std::ranges::count(allowed, lower_case(text)) > 0) {
        return;
      }
      throw CLI::ValidationError(fmt::format("{} is {}, but {}", split_at(name, ",").front(), text, rule));
    };
    command.add_option_function<std::string>(name, check)->group("");
  }

  static void add_size(CLI::App& command, const char* name, int64_t& bytes, int64_t least, const char* help) {
    const auto take = [=, &bytes](const std::string& text) {
      // A bare K, M or G is binary.
      bytes = parse_integer(text).value_or(parse_bytes(text + "iB").value_or(parse_bytes(text).value_or(-1)));
      if (bytes < least || bytes > 1024 * gibibyte) {
        throw CLI::ValidationError(split_at(name, ",").front(),
                                   text + " is not a size, such as 8, 64K or 1G");
      }
    };
    command.add_option_function<std::string>(name, take, help)->type_name("SIZE");
  }
};

}  // namespace braid::cli
