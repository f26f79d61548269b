// Prints where the steps of a job spend their time on one device: on a GPU by kernel, and on a CPU by
// LibTorch's operation, which leaves out Braid's own loops.
//
//   kernel_times JOB.toml [KEY=VALUE...]
#include <fmt/format.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <algorithm>
#include <map>

#include "config/job_file.h"
#include "kernels/cpu/memory_pool.h"
#include "launch/worker/rank.h"
#include "runtime/trainer.h"
#include "support/files.h"
#include "support/units.h"

namespace braid {
namespace {

namespace profiler = torch::autograd::profiler;

constexpr int untimed_steps = 2;
constexpr int timed_steps = 2;

struct KernelTime {
  std::string name;
  double seconds = 0;  // In each step, as are the calls.
  double calls = 0;
};

std::vector<KernelTime> slowest_first(const profiler::ProfilerResult& result, c10::DeviceType device) {
  std::map<std::string, KernelTime> by_name;
  for (const profiler::KinetoEvent& event : result.events()) {
    if (event.deviceType() != device) {
      continue;
    }
    KernelTime& time = by_name.try_emplace(event.name(), KernelTime{event.name()}).first->second;
    time.seconds += 1e-9 * static_cast<double>(event.durationNs()) / timed_steps;
    time.calls += 1.0 / timed_steps;
  }
  std::vector<KernelTime> times;
  times.reserve(by_name.size());
  for (const auto& [name, time] : by_name) {
    times.push_back(time);
  }
  std::ranges::sort(times, std::greater<>(), &KernelTime::seconds);
  return times;
}

void print_times(const std::vector<KernelTime>& times, double step_seconds) {
  if (times.empty()) {
    throw failure("the profiler has recorded no kernel; CUPTI may not work on this machine");
  }
  KernelTime all;
  for (const KernelTime& time : times) {
    all.seconds += time.seconds;
    all.calls += time.calls;
  }
  fmt::print("A step takes {}, with {} in {:.0f} kernels\n", format_seconds(step_seconds),
             format_seconds(all.seconds), all.calls);
  fmt::print("{:>6} {:>10} {:>7}  kernel\n", "share", "time", "calls");
  for (const auto& [name, seconds, calls] : times) {
    fmt::print("{:5.1f}% {:>10} {:7.1f}  {:.150}\n", 100 * seconds / all.seconds, format_seconds(seconds),
               calls, name);
  }
}

void time_kernels(config::Job job, parallel::Communicator& world) {
  job.train.steps = untimed_steps + timed_steps + 1;
  runtime::Reporter silent;
  runtime::Trainer trainer(std::move(job), world, silent);
  const auto train = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      trainer.advance();
    }
    // Reading a weight waits for the last update.
    const at::Tensor& weights = trainer.engine().state().slots.front().front();
    weights[0].item();
    return weights.device().type();
  };
  const c10::DeviceType device = train(untimed_steps);

  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  const std::set activities{device == c10::kCPU ? profiler::ActivityType::CPU : profiler::ActivityType::CUDA};
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
  const Stopwatch steps;
  train(timed_steps);
  const double seconds = steps.seconds() / timed_steps;
  print_times(slowest_first(*profiler::disableProfiler(), device), seconds);
}

}  // namespace
}  // namespace braid

int main(int argc, char** argv) try {
  using namespace braid;
  if (argc < 2) {
    throw bad_input("usage: kernel_times JOB.toml [KEY=VALUE...]");
  }
  kernels::memory_pool::install();
  const std::string text = read_bytes(argv[1]);
  const config::Job job =
      config::JobFile({argv[1], text, {}, text, {argv + 2, argv + argc}}, config::JobUse::train)
          .provisional();
  return launch::run_as_rank([&](parallel::Communicator& world) { time_kernels(job, world); });
} catch (const std::exception& error) {
  return braid::launch::report(error);
}
