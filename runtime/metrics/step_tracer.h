#pragma once

#include "runtime/metrics/reporter.h"

namespace braid::runtime {

struct TraceConfig {
  std::filesystem::path output_dir;
  std::optional<int64_t> trace_step;
  int64_t breakdown_every = 0;  ///< In steps. Zero for never.
};

/// Times the actions of some steps: for `output.trace_step`, for `output.breakdown`, and once in each plan
/// for `braid report`. Every call is collective.
class StepTracer {
 public:
  StepTracer(TraceConfig config, const kernels::Device& device, parallel::Communicator& world,
             Reporter& reporter)
      : config_(std::move(config)), device_(device), world_(world), reporter_(reporter) {}

  /// Has `step` traced for the report, unless the program is too large.
  void trace_for_report(int64_t step, const parallel::Program& program);

  /// Null if nothing needs that step's times. It is valid until `end_step`.
  StepTimer* begin_step(int64_t step);
  void end_step(int64_t step, const Engine& engine, const ClusterProfiler& profiler);

 private:
  bool is_traced(int64_t step) const;
  bool is_broken_down(int64_t step) const;
  void write_traces(int64_t step, std::vector<planner::Timeline> measured,
                    std::vector<planner::Timeline> predicted);

  TraceConfig config_;
  const kernels::Device& device_;
  parallel::Communicator& world_;
  Reporter& reporter_;
  int64_t report_step_ = 0;
  std::unique_ptr<StepTimer> timer_;
};

}  // namespace braid::runtime
