#include "planner/simulator.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "support/error.h"

namespace braid {
namespace {

// Follows the first rank of each stage, which has the most work.
class Simulation {
 public:
  Simulation(const Layout& layout, const Profile& profile, int micro_batches, double samples)
      : layout_(layout),
        spec_(layout.spec()),
        plan_(layout.plan()),
        profile_(profile),
        program_(compile(layout, micro_batches, Purpose::train)),
        shape_{static_cast<int64_t>(std::ceil(samples)), {0, plan_.tensor}},
        fullness_(samples / static_cast<double>(shape_.samples)),
        stages_(plan_.pipeline) {}

  double run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int stage = 0; stage < plan_.pipeline; ++stage) {
        while (advance_queue(stage) || advance_program(stage)) moved = true;
      }
    }
    // All stages meet to agree on the gradient's norm, and then each updates its own weights.
    double gradients_done = 0;
    for (int stage = 0; stage < plan_.pipeline; ++stage) {
      if (stages_[stage].next < program_.stages[stage].actions.size()) {
        throw failure("the simulated program is stuck");
      }
      gradients_done = std::max(gradients_done, stages_[stage].clock);
    }
    return gradients_done +
           static_cast<double>(layout_.most_held_elements()) * profile_.update_seconds_per_element;
  }

 private:
  struct Transfer {
    const Action* action;
    double issued;
    double seconds;
    bool uses_cores;
  };

  struct Stage {
    size_t next = 0;
    double clock = 0;
    std::vector<Transfer> queue;
    size_t ended = 0;
    double queue_clock = 0;
    std::map<int, double> ends;  // By transfer.
  };

  // Runs the stage's next action, unless it has to wait for a transfer whose end is not yet known.
  bool advance_program(int index) {
    Stage& stage = stages_[index];
    const std::vector<Action>& actions = program_.stages[index].actions;
    if (stage.next == actions.size()) return false;
    const Action& action = actions[stage.next];
    if (action.op == Op::await) {
      const auto end = stage.ends.find(action.transfer);
      if (end == stage.ends.end()) return false;
      stage.clock = std::max(stage.clock, end->second);
    } else if (starts_transfer(action.op)) {
      stage.queue.push_back(price_transfer(index, action));
      if (stage.queue.back().uses_cores) stage.clock += stage.queue.back().seconds;
    } else if (runs_block(action.op)) {
      // A block's own collectives join the back of the queue, and it waits for them.
      if (plan_.tensor > 1 && stage.ended < stage.queue.size()) return false;
      if (plan_.tensor > 1) stage.clock = std::max(stage.clock, stage.queue_clock);
      stage.clock += block_seconds(action);
    } else if (action.op != Op::release) {
      const int64_t bytes =
          bucket_bytes(index, action).bytes / (action.op == Op::close_gradient ? plan_.data : 1);
      stage.clock += static_cast<double>(bytes) / profile_.memory_bytes_per_second;
    }
    ++stage.next;
    return true;
  }

  // Ends the transfer at the front of the stage's queue, if its peers have reached it too.
  bool advance_queue(int index) {
    Stage& stage = stages_[index];
    if (stage.ended == stage.queue.size()) return false;
    const Transfer& transfer = stage.queue[stage.ended];
    double start = std::max(transfer.issued, stage.queue_clock);
    bool news = false;
    for (const Hop& hop : transfer.action->hops) {
      news |= ready_.emplace(end_of(hop, hop.outgoing), start).second;
    }
    for (const Hop& hop : transfer.action->hops) {
      const auto other = ready_.find(end_of(hop, !hop.outgoing));
      if (other == ready_.end()) return news;
      start = std::max(start, other->second);
    }
    stage.ends[transfer.action->transfer] = stage.queue_clock = start + transfer.seconds;
    ++stage.ended;
    return true;
  }

  using HopEnd = std::tuple<int, int, bool, bool>;
  static HopEnd end_of(const Hop& hop, bool outgoing) {
    return {hop.cut, hop.micro_batch, hop.gradient, outgoing};
  }

  Transfer price_transfer(int stage, const Action& action) {
    Link link = profile_.link(pipeline_route(plan_));
    int64_t bytes = 0;
    for (const Hop& hop : action.hops) bytes = std::max(bytes, spec_.live_bytes(hop.cut) * shape_.samples);
    if (action.op != Op::exchange) {
      const Collective collective = bucket_bytes(stage, action);
      bytes = collective.bytes;
      if (action.op != Op::tie) link = profile_.link(data_route(plan_, collective.kind));
    }
    return {&action, stages_[stage].clock, link.seconds(bytes), link.uses_cores};
  }

  // An action that manages a gradient buffer is as large as the reduction of that buffer.
  Collective bucket_bytes(int stage, const Action& action) {
    const Op op = starts_transfer(action.op) ? action.op : Op::reduce;
    const auto [entry, is_new] = collectives_.try_emplace({stage, op, action.bucket});
    if (is_new) {
      entry->second =
          bucket_collective(layout_, plan_.rank_at({.stage = stage}), {.op = op, .bucket = action.bucket});
    }
    return entry->second;
  }

  double block_seconds(const Action& action) {
    const auto [entry, is_new] = passes_.try_emplace(spec_.blocks[action.block].kind);
    PassSeconds& seconds = entry->second;
    if (is_new) {
      seconds = profile_.block_seconds(spec_, action.block, shape_);
      const BlockDescription block = spec_.describe(action.block, shape_);
      const auto price = [&](const Collective& c) {
        return profile_.link(tensor_route(plan_, c.kind)).seconds(c.bytes);
      };
      for (const Collective& collective : block.forward_collectives) seconds.forward += price(collective);
      for (const Collective& collective : block.backward_collectives) seconds.backward += price(collective);
    }
    return fullness_ * (action.op == Op::backward ? seconds.backward : seconds.forward);
  }

  const Layout& layout_;
  const ModelSpec& spec_;
  const Plan& plan_;
  const Profile& profile_;
  Program program_;
  BlockShape shape_;
  double fullness_;  // The mean micro-batch, over the largest.
  std::vector<Stage> stages_;
  std::map<HopEnd, double> ready_;
  std::map<std::string, PassSeconds> passes_;
  std::map<std::tuple<int, Op, int>, Collective> collectives_;
};

}  // namespace

double step_seconds(const Layout& layout, const Workload& workload, const Profile& profile) {
  const Plan& plan = layout.plan();
  const int count = plan.micro_batch_count(workload.batch);
  const double samples = static_cast<double>(ceil_div(workload.batch, plan.data)) / count;
  const auto with = [&](int micro_batches) {
    return profile.correction * Simulation(layout, profile, micro_batches, samples).run();
  };
  // Once the pipeline is full, each further micro-batch adds the same time.
  const int few = plan.pipeline + 1;
  if (count <= 3 * few) return with(count);
  const double shorter = with(few);
  return shorter + (with(2 * few) - shorter) * (count - few) / few;
}

double switch_seconds(const Layout& to, const Workload& workload, const Profile& profile) {
  const int64_t bytes = state_bytes(to, workload);
  double slowest = profile.link(pipeline_route(to.plan())).seconds(bytes);
  for (const auto& [route, link] : profile.links) slowest = std::max(slowest, link.seconds(bytes));
  return slowest;
}

}  // namespace braid
