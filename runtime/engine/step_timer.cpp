#include "runtime/engine/step_timer.h"

#include <algorithm>

#include "parallel/comm/agreement.h"

namespace braid::runtime {
namespace {

constexpr std::array closing_laps = {"gradient norm", "update"};

double& part_for(parallel::Op op, Breakdown& parts) {
  if (op == parallel::Op::forward || op == parallel::Op::forward_no_save) {
    return parts.forward;
  }
  return op == parallel::Op::await || parallel::starts_transfer(op) ? parts.waiting : parts.backward;
}

std::vector<planner::Span> spans_of(const parallel::StageProgram& program, const ModelSpec& spec,
                                    const std::vector<double>& timer) {
  std::vector<planner::Span> spans;
  std::vector<planner::Span> queue;
  std::vector<size_t> places(program.transfers);
  size_t ended = 0;
  double now = 0;
  auto lap = timer.begin();
  for (const parallel::Action& action : program.actions) {
    const double start = std::exchange(now, now + *lap++);
    if (action.op == parallel::Op::await) {
      spans.push_back(
          {planner::Stream::compute, "wait: " + queue[places[action.transfer]].name, start, now - start});
      for (; ended <= places[action.transfer]; ++ended) {
        queue[ended].seconds = now - queue[ended].start;
      }
    } else if (parallel::starts_transfer(action.op)) {
      places[action.transfer] = queue.size();
      queue.push_back({planner::Stream::transfers, parallel::to_string(action, spec), start});
    } else {
      spans.push_back({planner::Stream::compute, parallel::to_string(action, spec), start, now - start});
    }
  }
  for (const char* name : closing_laps) {
    spans.push_back({planner::Stream::compute, name, now, *lap});
    now += *lap++;
  }
  spans.insert(spans.end(), queue.begin(), queue.end());
  return spans;
}

}  // namespace

void StepTimer::start_next() {
  stop();
  timers_.push_back(device_.start_timer());
}

void StepTimer::stop() {
  if (!timers_.empty()) {
    timers_.back()->stop();
  }
}

Breakdown StepTimer::breakdown(const parallel::Layout& layout, const parallel::Program& program,
                               parallel::Communicator& world) const {
  const parallel::Plan& plan = layout.plan();
  Breakdown mine;
  if (plan.uses(world.rank())) {
    const std::vector<parallel::Action>& actions =
        program.stages[layout.mesh().place_of(world.rank()).stage].actions;
    for (size_t lap = 0; lap < timers_.size(); ++lap) {
      double& part = lap >= actions.size() ? mine.update : part_for(actions[lap].op, mine);
      part += timers_[lap]->seconds() / plan.ranks();
    }
  }
  const std::vector<double> sums = sum_of(world, {mine.forward, mine.backward, mine.waiting, mine.update});
  return {sums[0], sums[1], sums[2], sums[3]};
}

std::vector<planner::Timeline> StepTimer::gather(const parallel::Layout& layout,
                                                 const parallel::Program& program,
                                                 parallel::Communicator& world) const {
  size_t most = 0;
  for (const parallel::StageProgram& stage : program.stages) {
    most = std::max(most, stage.actions.size());
  }
  std::vector<double> mine(most + closing_laps.size());
  std::ranges::transform(timers_, mine.begin(), &kernels::Timer::seconds);
  const std::vector<std::vector<double>> all = gather_numbers(world, mine);
  std::vector<planner::Timeline> timelines;
  if (world.rank() != 0) {
    return timelines;
  }
  for (const int rank : layout.plan().working_ranks()) {
    timelines.push_back(
        {{rank}, spans_of(program.stages[layout.mesh().place_of(rank).stage], layout.spec(), all[rank])});
  }
  return timelines;
}

}  // namespace braid::runtime
