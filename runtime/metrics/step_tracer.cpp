#include "runtime/metrics/step_tracer.h"

#include "parallel/comm/agreement.h"
#include "runtime/metrics/traced_step.h"

namespace braid::runtime {

void StepTracer::trace_for_report(int64_t step, const parallel::Program& program) {
  constexpr size_t most_actions = 20000;  // More would take time to gather, and make the report slow to open.
  size_t actions = 0;
  for (const parallel::StageProgram& stage : program.stages) {
    actions = std::max(actions, stage.actions.size());
  }
  report_step_ = !config_.trace_step && actions * world_.size() <= most_actions ? step : 0;
}

bool StepTracer::is_traced(int64_t step) const {
  return !reporter_.is_silent() && (config_.trace_step == step || report_step_ == step);
}

bool StepTracer::is_broken_down(int64_t step) const {
  return config_.breakdown_every > 0 && step % config_.breakdown_every == 0;
}

StepTimer* StepTracer::begin_step(int64_t step) {
  if (is_traced(step)) {
    barrier(world_);
  }
  timer_ = is_traced(step) || is_broken_down(step) ? std::make_unique<StepTimer>(device_) : nullptr;
  return timer_.get();
}

void StepTracer::end_step(int64_t step, const Engine& engine, const ClusterProfiler& profiler) {
  const std::unique_ptr<StepTimer> timer = std::move(timer_);
  if (is_broken_down(step)) {
    reporter_.emit(StepBrokenDown{step, timer->breakdown(engine.layout(), engine.program(), world_)});
  }
  if (!is_traced(step)) {
    return;
  }
  std::vector<planner::Timeline> measured = timer->gather(engine.layout(), engine.program(), world_);
  on_first_rank(world_, [&] {
    const planner::Planner planner = profiler.planner({});
    write_traces(step, std::move(measured),
                 planner::step_timelines(planner.workload(), planner.profile(), engine.layout().plan()));
  });
}

void StepTracer::write_traces(int64_t step, std::vector<planner::Timeline> measured,
                              std::vector<planner::Timeline> predicted) {
  const TracedStep traced{.step = step, .measured = std::move(measured), .predicted = std::move(predicted)};
  try {
    write_traced_step(config_.output_dir, traced);
  } catch (const Error& error) {
    reporter_.emit(Warning{error.what()});
  }
  if (config_.trace_step == step) {
    write_text(config_.output_dir / "trace-measured.json", planner::trace_text(traced.measured));
    write_text(config_.output_dir / "trace-predicted.json", planner::trace_text(traced.predicted));
    reporter_.emit(StepTraced{step, config_.output_dir});
  }
}

}  // namespace braid::runtime
