#include "planner/cost/simulator.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "support/error.h"

namespace braid::planner {
namespace {

// How many times an action reads or writes this rank's range of a bucket.
constexpr int64_t accumulate_passes = 3;
constexpr int64_t copy_passes = 2;

// How far into a block its first collective over the tensor group comes.
constexpr double before_first_collective = 1.0 / 3;

class Simulation {
 public:
  // With fewer micro-batches than the step has, each is of the step's mean size.
  Simulation(const Workload& workload, const Profile& profile, const PlanTopology& topology,
             const parallel::Layout& layout, int micro_batches, bool records)
      : workload_(workload),
        profile_(profile),
        topology_(topology),
        layout_(layout),
        stages_(layout.plan().pipeline),
        program_(parallel::compile(layout, micro_batches, parallel::Purpose::train)),
        records_(records),
        clock_(topology.resources) {
    const int count = layout.plan().micro_batch_count(workload.batch());
    for (int replica_class = 0; replica_class < topology.replica_class_count(); ++replica_class) {
      const int64_t share = topology.share_of(replica_class, layout.plan(), workload.batch());
      const double mean = static_cast<double>(share) / count;
      const int64_t group = layout.plan().sample_group;
      const int64_t groups = ceil_div(share, group);
      for (int stage = 0; stage < stages_; ++stage) {
        Worker& worker = workers_.emplace_back(
            Worker{.replica_class = replica_class, .stage = stage, .samples = {mean, mean}});
        if (micro_batches == count) {
          worker.samples = {static_cast<double>(std::min(share, ceil_div(groups, count) * group)),
                            static_cast<double>(std::min(share, groups / count * group))};
        }
        worker.large_micro_batches = groups % count;
        for (const int size : {0, 1}) {
          worker.samples[size] *= workload.imbalance(share);
          worker.blocks[size] = block_seconds(workload, profile, topology.tensor_group(replica_class, stage),
                                              worker.samples[size]);
        }
        worker.has_ended.resize(program_.stages[stage].transfers);
      }
    }
  }

  TimeUse run() {
    for (int worker = 0; worker < std::ssize(workers_); ++worker) {
      proceed(worker);
    }
    while (const auto task = clock_.finish_next()) {
      finish(tasks_[*task]);
    }
    if (std::ranges::any_of(workers_,
                            [&](const Worker& worker) { return worker.next < actions_of(worker).size(); })) {
      throw failure("the simulated program is stuck");
    }

    // All ranks synchronize on the gradient's norm. Each then updates its weights, and they synchronize
    // again.
    const double gradients_done = clock_.now();
    double longest_update = 0;
    for (Worker& worker : workers_) {
      worker.time.parts[stages_ > 1 ? TimeUse::pipeline : TimeUse::data] += gradients_done - worker.since;
      const double seconds = update_seconds(worker);
      if (records_) {
        worker.spans.push_back({Stream::compute, "update", gradients_done, seconds});
      }
      longest_update = std::max(longest_update, seconds);
    }
    TimeUse time = std::ranges::max_element(workers_, {}, [](const Worker& worker) {
                     return worker.time.parts[TimeUse::compute] + worker.time.parts[TimeUse::recompute];
                   })->time;
    time.parts[TimeUse::update] = longest_update + syncs_per_step * topology_.sync_seconds;
    return time;
  }

  std::vector<Span> spans_of(int replica_class, int stage) {
    return std::move(workers_[replica_class * stages_ + stage].spans);
  }

 private:
  // A stage slot, as it runs its stage's program.
  struct Worker {
    int replica_class = 0;
    int stage = 0;
    std::array<double, 2> samples{};  // In the first `large_micro_batches`, and in the others.
    int64_t large_micro_batches = 0;
    std::array<std::vector<BlockSeconds>, 2> blocks;

    size_t next = 0;  // Its action.
    double since = 0;
    double done = 0;  // The part of that action, if it is a block that has had to wait for the queue.
    bool is_computing = false;

    std::vector<const parallel::Action*> queue;
    size_t front = 0;
    double front_since = 0;
    size_t p2p_left = 0;
    std::vector<bool> has_ended;  // By transfer.

    TimeUse time;
    std::vector<Span> spans;

    int size_of(int micro_batch) const { return micro_batch < large_micro_batches ? 0 : 1; }
    const parallel::Action* transfer() const { return front < queue.size() ? queue[front] : nullptr; }
  };

  struct Task {
    enum { compute, p2p, collective } kind;
    int worker;
    int peer;  // Of a point-to-point transfer.
  };

  const std::vector<parallel::Action>& actions_of(const Worker& worker) const {
    return program_.stages[worker.stage].actions;
  }

  void start(Task task, double seconds, const Load& load) {
    clock_.start(static_cast<int>(tasks_.size()), seconds, load);
    tasks_.push_back(task);
  }

  void finish(Task task) {
    if (task.kind == Task::compute) {
      Worker& worker = workers_[task.worker];
      worker.is_computing = false;
      if (worker.done == 1) {
        end_action(worker);
      }
      proceed(task.worker);
    } else if (task.kind == Task::p2p) {
      for (const int end : {task.worker, task.peer}) {
        if (--workers_[end].p2p_left == 0) {
          end_transfers({end});
        }
      }
    } else {
      end_transfers(members_of(task.worker));
    }
  }

  // Runs a worker's actions until one takes time, or has to wait for a transfer.
  void proceed(int index) {
    Worker& worker = workers_[index];
    while (!worker.is_computing && worker.next < actions_of(worker).size()) {
      const parallel::Action& action = actions_of(worker)[worker.next];
      if (action.op == parallel::Op::await && !worker.has_ended[action.transfer]) {
        return;
      }
      const double seconds = seconds_of(worker, action);
      if (seconds > 0) {
        // A block's own collectives join the back of the queue, so it stops at the first until that is empty.
        const bool is_held_up = parallel::runs_block(action.op) &&
                                layout_.plan().has_block_collectives(worker.stage) &&
                                worker.transfer() != nullptr;
        if (is_held_up && worker.done > 0) {
          return;
        }
        const double from = std::exchange(worker.done, is_held_up ? before_first_collective : 1);
        worker.is_computing = true;
        start({Task::compute, index, 0}, (worker.done - from) * seconds,
              topology_.slot(worker.replica_class, worker.stage).cores);
      } else {
        end_action(worker);
      }
      if (parallel::starts_transfer(action.op)) {
        worker.queue.push_back(&action);
        if (worker.transfer() == &action) {
          open_transfer(index);
        }
      }
    }
  }

  double seconds_of(const Worker& worker, const parallel::Action& action) const {
    if (parallel::runs_block(action.op)) {
      const BlockSeconds& block = block_of(worker, action);
      if (action.defers_weight_gradients) {
        return block.backward_without_weights();
      }
      return action.op == parallel::Op::backward ? block.backward() : block.forward();
    }
    if (action.op == parallel::Op::weight_gradient) {
      return block_of(worker, action).compute.weights;
    }
    const int64_t elements = streamed_elements(worker.stage, action);
    const int64_t bytes =
        elements == 0 ? 0 : elements * element_bytes(layout_.spec().state_precision(action.bucket));
    const double seconds = bytes == 0 ? 0 : streaming_seconds(worker, bytes, &Rates::memory_bytes);
    if (action.op != parallel::Op::gather && action.op != parallel::Op::reduce &&
        action.op != parallel::Op::reduce_across_replicas) {
      return seconds;
    }
    const DeviceProfile& device =
        profile_.devices[topology_.tensor_group(worker.replica_class, worker.stage).smallest_device];
    return seconds + device.rates.interference * transfer_seconds(worker, action);
  }

  // A gradient buffer is zeroed, a rank's range of it is added to the step's sum, and under ZeRO-3 its
  // weights are copied in.
  int64_t streamed_elements(int stage, const parallel::Action& action) const {
    if (action.op == parallel::Op::allocate_gradient) {
      return layout_.size_of(stage, action.bucket);
    }
    if (action.op == parallel::Op::accumulate_gradient) {
      return accumulate_passes * layout_.held_size_of(stage, action.bucket);
    }
    return action.op == parallel::Op::gather && layout_.plan().zero == 3
               ? copy_passes * layout_.held_size_of(stage, action.bucket)
               : 0;
  }

  double transfer_seconds(const Worker& worker, const parallel::Action& action) const {
    return topology_.links_for(layout_, action, worker.stage)
        .seconds(profile_, largest_bucket_collective(layout_, worker.stage, action));
  }

  const BlockSeconds& block_of(const Worker& worker, const parallel::Action& action) const {
    return worker.blocks[worker.size_of(action.micro_batch)][workload_.kind_of(action.block)];
  }

  double streaming_seconds(const Worker& worker, int64_t bytes, double Rates::* rate) const {
    double seconds = 0;
    for (const int index : topology_.tensor_group(worker.replica_class, worker.stage).devices) {
      const DeviceProfile& device = profile_.devices[index];
      seconds = std::max(seconds, device.slowdown * static_cast<double>(bytes) / (device.rates.*rate));
    }
    return seconds;
  }

  double update_seconds(const Worker& worker) const {
    const int rank =
        layout_.mesh().rank_at({worker.stage, topology_.replica_classes[worker.replica_class].front(), 0});
    const int64_t elements = layout_.held_elements(worker.stage);
    const int64_t offloaded = layout_.plan().offload ? elements * workload_.offload_bytes() : 0;
    return profile_.oversubscription(rank) *
               streaming_seconds(worker, elements * workload_.update_bytes(), &Rates::update_bytes) +
           streaming_seconds(worker, offloaded, &Rates::host_bytes);
  }

  void end_action(Worker& worker) {
    const parallel::Action& action = actions_of(worker)[worker.next++];
    const double since = std::exchange(worker.since, clock_.now());
    double seconds = clock_.now() - since;
    worker.done = 0;
    if (seconds == 0) {
      return;
    }
    TimeUse::Part part = TimeUse::data;
    const parallel::Action* subject = &action;
    if (action.op == parallel::Op::await) {
      subject = *std::find_if(worker.queue.rbegin(), worker.queue.rend(), [&](const parallel::Action* other) {
        return other->transfer == action.transfer;
      });
      if (subject->op == parallel::Op::exchange || subject->op == parallel::Op::reduce_tied_gradients) {
        part = TimeUse::pipeline;
      }
    }
    if (records_) {
      const std::string name = (subject != &action ? "wait: " : "") + to_string(*subject, workload_.spec());
      worker.spans.push_back({Stream::compute, name, since, seconds});
    }
    if (parallel::runs_block(action.op)) {
      const BlockSeconds& block = block_of(worker, action);
      const double waiting =
          action.op == parallel::Op::backward
              ? block.tensor.backward + (action.defers_weight_gradients ? block.tensor.weights : 0)
              : block.tensor.forward;
      const double own = seconds_of(worker, action);
      // With cores to itself, a block runs over only as far as the queue has held it up.
      if (profile_.cores.empty()) {
        worker.time.parts[layout_.plan().replicas() > 1 ? TimeUse::data : TimeUse::pipeline] +=
            std::max(0.0, seconds - own);
        seconds = own;
      }
      worker.time.parts[TimeUse::tensor] += seconds * waiting / own;
      const double exchanging =
          action.op == parallel::Op::backward ? block.all_to_all.backward : block.all_to_all.forward;
      worker.time.parts[TimeUse::all_to_all] += seconds * exchanging / own;
      seconds *= 1 - (waiting + exchanging) / own;
      part = action.op == parallel::Op::recompute ? TimeUse::recompute : TimeUse::compute;
    } else if (action.op == parallel::Op::allocate_gradient || action.op == parallel::Op::weight_gradient) {
      part = TimeUse::compute;
    }
    worker.time.parts[part] += seconds;
  }

  // The workers that take part in the collective at the front of one's queue.
  std::vector<int> members_of(int index) const {
    const Worker& worker = workers_[index];
    std::vector<int> members;
    if (worker.transfer()->op == parallel::Op::reduce_tied_gradients) {
      for (const int stage : layout_.stages_of(worker.transfer()->bucket)) {
        members.push_back(worker.replica_class * stages_ + stage);
      }
    } else {
      for (int replica_class = 0; replica_class < topology_.replica_class_count(); ++replica_class) {
        members.push_back(replica_class * stages_ + worker.stage);
      }
    }
    return members;
  }

  // A transfer has come to the front of a queue. Each part of it starts once its peers have it there too.
  void open_transfer(int index) {
    Worker& worker = workers_[index];
    const parallel::Action& action = *worker.transfer();
    worker.front_since = clock_.now();
    worker.p2p_left = action.p2p_transfers.size();
    for (const parallel::PipelineTransfer& p2p : action.p2p_transfers) {
      open_p2p(index, p2p);
    }
    if (action.op == parallel::Op::exchange) {
      return;
    }
    const bool all_are_there = std::ranges::all_of(members_of(index), [&](int member) {
      const parallel::Action* theirs = workers_[member].transfer();
      return workers_[member].front_since >= 0 && theirs != nullptr &&
             (action.op == parallel::Op::reduce_tied_gradients
                  ? theirs->op == parallel::Op::reduce_tied_gradients && theirs->bucket == action.bucket
                  : theirs == &action);
    });
    if (!all_are_there) {
      return;
    }
    start({Task::collective, index, 0}, transfer_seconds(worker, action),
          topology_.links_for(layout_, action, worker.stage).load);
  }

  void open_p2p(int index, const parallel::PipelineTransfer& p2p) {
    const Worker& worker = workers_[index];
    const int peer = worker.replica_class * stages_ + p2p.peer_stage;
    const parallel::Action* theirs = workers_[peer].transfer();
    const auto is_other_end = [&](const parallel::PipelineTransfer& other) {
      return other.peer_stage == worker.stage && other.outgoing != p2p.outgoing && other.cut == p2p.cut &&
             other.micro_batch == p2p.micro_batch && other.gradient == p2p.gradient;
    };
    if (theirs == nullptr || workers_[peer].front_since < 0 ||
        std::ranges::none_of(theirs->p2p_transfers, is_other_end)) {
      return;
    }
    const int sender = p2p.outgoing ? worker.stage : p2p.peer_stage;
    const PlanTopology::StageSlot& slot = topology_.slot(worker.replica_class, sender);
    const auto total = [&](int64_t sample_bytes) {
      return std::llround(worker.samples[worker.size_of(p2p.micro_batch)] *
                          static_cast<double>(sample_bytes));
    };
    start({Task::p2p, index, peer},
          topology_.p2p_seconds(profile_, worker.replica_class, sender, p2p.gradient,
                                total(workload_.live_bytes(p2p.cut)),
                                total(workload_.joined_bytes(p2p.cut, layout_.plan().activation_memory()))),
          (p2p.gradient ? slot.backward : slot.forward).load);
  }

  void end_transfers(const std::vector<int>& members) {
    for (const int index : members) {
      Worker& worker = workers_[index];
      const parallel::Action& action = *worker.queue[worker.front++];
      const double since = std::exchange(worker.front_since, -1);  // Its next has yet to be opened.
      worker.has_ended[action.transfer] = true;
      if (records_) {
        worker.spans.push_back(
            {Stream::transfers, to_string(action, workload_.spec()), since, clock_.now() - since});
      }
    }
    for (const int index : members) {
      if (workers_[index].transfer() != nullptr) {
        open_transfer(index);
      }
      proceed(index);
    }
  }

  const Workload& workload_;
  const Profile& profile_;
  const PlanTopology& topology_;
  const parallel::Layout& layout_;
  int stages_;
  parallel::Program program_;
  bool records_;
  ContentionClock clock_;
  std::vector<Worker> workers_;
  std::vector<Task> tasks_;
};

}  // namespace

double TimeUse::total() const { return std::accumulate(parts.begin(), parts.end(), 0.0); }

TimeUse step_time(const Workload& workload, const Profile& profile, const PlanTopology& topology,
                  const parallel::Layout& layout) {
  const auto with = [&](int micro_batches) {
    return Simulation(workload, profile, topology, layout, micro_batches, false).run();
  };
  // Once the pipeline is full, each further round of micro-batches adds the same time.
  const int count = layout.plan().micro_batch_count(workload.batch());
  const int stages = layout.plan().pipeline;
  const int few = layout.plan().rounds() > 1 ? 2 * stages : stages + 1;
  const int more = few + std::max(2, stages);
  if (count <= few + more) {
    return with(count);
  }
  TimeUse time = with(few);
  const TimeUse longer = with(more);
  for (size_t part = 0; part < time.parts.size(); ++part) {
    time.parts[part] =
        std::lerp(time.parts[part], longer.parts[part], static_cast<double>(count - few) / (more - few));
  }
  return time;
}

std::vector<Timeline> step_timelines(const Workload& workload, const Profile& profile,
                                     const parallel::Plan& plan) {
  const PlanTopology topology(profile, plan);
  const parallel::Layout layout(workload.spec(), plan);
  Simulation simulation(workload, profile, topology, layout, plan.micro_batch_count(workload.batch()), true);
  simulation.run();
  std::vector<Timeline> timelines;
  for (int replica_class = 0; replica_class < topology.replica_class_count(); ++replica_class) {
    for (int stage = 0; stage < plan.pipeline; ++stage) {
      Timeline& timeline = timelines.emplace_back(Timeline{{}, simulation.spans_of(replica_class, stage)});
      for (const int replica : topology.replica_classes[replica_class]) {
        std::ranges::copy(layout.mesh().group(parallel::Axis::tensor, {stage, replica}),
                          std::back_inserter(timeline.ranks));
      }
    }
  }
  return timelines;
}

}  // namespace braid::planner
