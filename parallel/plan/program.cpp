// Compiles a stage's program in passes. Each pass reads the list of actions and writes a longer one.
#include "parallel/plan/program.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "parallel/plan/schedule.h"

namespace braid::parallel {
namespace {

// As traces and messages show it.
const char* op_name(Op op) {
  switch (op) {
    case Op::forward:
    case Op::forward_no_save:
      return "forward";
    case Op::recompute:
      return "recompute";
    case Op::backward:
      return "backward";
    case Op::weight_gradient:
      return "weight gradient";
    case Op::allocate_gradient:
      return "open gradient";
    case Op::accumulate_gradient:
      return "close gradient";
    case Op::release:
      return "release";
    case Op::gather:
      return "gather";
    case Op::reduce:
      return "reduce";
    case Op::reduce_across_replicas:
      return "merge";
    case Op::reduce_tied_gradients:
      return "tie";
    case Op::exchange:
      return "exchange";
    case Op::await:
      break;
  }
  return "await";
}

class StageCompiler {
 public:
  StageCompiler(const Layout& layout, int stage, Purpose purpose)
      : layout_(layout),
        plan_(layout.plan()),
        stage_(stage),
        chunks_(plan_.chunks()),
        purpose_(purpose),
        first_backward_(purpose == Purpose::train ? layout.spec().first_trained_block()
                                                  : layout.spec().block_count()) {}

  StageProgram compile(const std::vector<Tick>& ticks) && {
    expand_schedule(ticks);
    if (purpose_ == Purpose::train) {
      if (plan_.schedule == Schedule::zero_bubble && chunks_[stage_].begin > first_backward_) {
        defer_weight_gradients(take());
      }
      add_recompute(take());
      add_reductions(take());
      add_tied_reductions();
    }
    if (plan_.effective_zero() > 0) {
      add_gathers(take());
    }
    await_the_rest();
    return std::move(program_);
  }

 private:
  std::vector<Action> take() { return std::exchange(program_.actions, {}); }
  void emit(Action action) { program_.actions.push_back(std::move(action)); }
  void await(int transfer) { emit({.op = Op::await, .transfer = transfer}); }

  int start(Action action) {
    action.transfer = program_.transfers;
    emit(std::move(action));
    return program_.transfers++;
  }

  auto buckets_of(int64_t block, bool with_frozen) const {
    const ModelSpec& spec = layout_.spec();
    return std::views::filter(spec.blocks[block].buckets, [&spec, with_frozen](int bucket) {
      return with_frozen || !spec.buckets[bucket].is_frozen;
    });
  }

  auto trained_buckets(const Action& action) const { return buckets_of(action.block, /*with_frozen=*/false); }
  // Only ZeRO-3 divides frozen weights.
  auto gathered_buckets(const Action& action) const { return buckets_of(action.block, plan_.zero == 3); }

  bool uses(const Action& action, int bucket) const {
    return std::ranges::count(layout_.spec().blocks[action.block].buckets, bucket) > 0;
  }

  // Everything that a tick produces travels at the end of that tick, in one exchange for each stage. All
  // ranks then start their transfers in the order of the ticks, which is why none can deadlock.
  void expand_schedule(const std::vector<Tick>& ticks) {
    std::map<std::pair<int, bool>, int> arrivals;
    // One exchange may bring what two passes wait for.
    auto await_once = [&, awaited = std::set<int>()](int transfer) mutable {
      if (awaited.insert(transfer).second) {
        await(transfer);
      }
    };
    for (const Tick& tick : ticks) {
      if (const auto& pass = tick[stage_]) {
        if (const auto arrival = arrivals.extract({pass->micro_batch, pass->backward})) {
          await_once(arrival.mapped());
        }
        emit_blocks(*pass);
      }
      const std::vector<PipelineTransfer> p2p_transfers = p2p_after(tick);
      if (p2p_transfers.empty()) {
        continue;
      }
      // With no backward to pace it, the first stage would run ahead and hold every output at once.
      if (stage_ == 0 && chunks_[chunks_.size() - plan_.pipeline].end <= first_backward_ &&
          program_.transfers > 0) {
        await_once(program_.transfers - 1);
      }
      const int transfer = start({.op = Op::exchange, .p2p_transfers = p2p_transfers});
      for (const PipelineTransfer& p2p : p2p_transfers) {
        if (!p2p.outgoing) {
          arrivals[{p2p.micro_batch, p2p.gradient}] = transfer;
        }
      }
    }
  }

  void emit_blocks(const Pass& pass) {
    const Range blocks = chunks_[pass.chunk];
    for (int64_t i = 0; i < blocks.size(); ++i) {
      const auto block = static_cast<int>(pass.backward ? blocks.end - 1 - i : blocks.begin + i);
      if (block >= first_backward_) {
        emit({.op = pass.backward ? Op::backward : Op::forward,
              .block = block,
              .micro_batch = pass.micro_batch});
      } else if (!pass.backward) {
        emit({.op = Op::forward_no_save, .block = block, .micro_batch = pass.micro_batch});
      }
    }
  }

  std::vector<PipelineTransfer> p2p_after(const Tick& tick) const {
    std::vector<PipelineTransfer> p2p_transfers;
    const int stages = plan_.pipeline;
    const auto add_from = [&](int sender) {
      const std::optional<Pass>& pass = tick[sender];
      const int next_chunk = !pass ? -1 : pass->chunk + (pass->backward ? -1 : 1);
      if (!pass || next_chunk < 0 || next_chunk == std::ssize(chunks_)) {
        return;
      }
      const int receiver = next_chunk % stages;
      if (sender != stage_ && receiver != stage_) {
        return;
      }
      const auto cut = static_cast<int>(chunks_[std::max(pass->chunk, next_chunk)].begin);
      if (pass->backward && cut <= first_backward_) {
        return;
      }
      p2p_transfers.push_back({.outgoing = sender == stage_,
                               .peer_stage = sender == stage_ ? receiver : sender,
                               .cut = cut,
                               .micro_batch = pass->micro_batch,
                               .gradient = pass->backward});
    };
    add_from(stage_);
    if (stages > 1) {
      add_from((stage_ + stages - 1) % stages);
    }
    if (stages > 2) {
      add_from((stage_ + 1) % stages);
    }
    return p2p_transfers;
  }

  // The earlier stages wait for the inputs' gradients, and nobody for the weights'. Stage N defers those by N
  // micro-batches. It then keeps no more of them than the first, and has work left for the time in which the
  // last one goes back. Stages count from the first that has a backward pass.
  void defer_weight_gradients(std::vector<Action> actions) {
    const int64_t lag = std::ranges::count_if(chunks_.begin(), chunks_.begin() + stage_,
                                              [&](Range earlier) { return earlier.end > first_backward_; });
    const auto is_trained = [&](int64_t block) { return !buckets_of(block, /*with_frozen=*/false).empty(); };
    const int64_t trained_blocks = static_cast<int64_t>(
        std::ranges::count_if(std::views::iota(chunks_[stage_].begin, chunks_[stage_].end), is_trained));
    std::deque<Action> deferred;
    const auto catch_up_to = [&](int64_t count) {
      for (; std::ssize(deferred) > count; deferred.pop_front()) {
        emit(deferred.front());
      }
    };
    for (Action& action : actions) {
      action.defers_weight_gradients = action.op == Op::backward && is_trained(action.block);
      if (action.defers_weight_gradients) {
        deferred.push_back(
            {.op = Op::weight_gradient, .block = action.block, .micro_batch = action.micro_batch});
      }
      const bool ends_tick = action.op == Op::exchange;
      emit(std::move(action));
      if (ends_tick) {
        catch_up_to(lag * trained_blocks);
      }
    }
    catch_up_to(0);
  }

  std::set<int64_t> recomputed_blocks() const {
    const int64_t count = plan_.recomputed_layers(stage_);
    std::set<int64_t> blocks;
    for (size_t chunk = stage_; chunk < chunks_.size(); chunk += plan_.pipeline) {
      const Range layers = layers_among(chunks_[chunk], layout_.spec().block_count());
      for (int64_t block = layers.begin; block < layers.end && std::ssize(blocks) < count; ++block) {
        blocks.insert(block);
      }
    }
    return blocks;
  }

  // Activation checkpointing: forward keeps only the inputs, and runs again just before backward.
  void add_recompute(std::vector<Action> actions) {
    const std::set<int64_t> recomputed = recomputed_blocks();
    for (Action& action : actions) {
      if (runs_block(action.op) && recomputed.contains(action.block)) {
        if (action.op == Op::forward) {
          action.op = Op::forward_no_save;
          action.keeps_inputs = true;
        }
        if (action.op == Op::backward) {
          emit({.op = Op::recompute, .block = action.block, .micro_batch = action.micro_batch});
        }
      }
      emit(std::move(action));
    }
  }

  // Under ZeRO-0 and 1 a gradient is reduced once, after its last addition. Under ZeRO-2 and 3 it is
  // reduced after each, and freed one block later. It is summed across shard groups once, when it is
  // complete.
  void add_reductions(const std::vector<Action>& actions) {
    const bool transient = plan_.effective_zero() >= 2;
    const bool has_copies = plan_.replicate_degree() > 1;
    std::map<int, int> additions_left;
    for (const Action& action : actions) {
      if (!adds_gradient(action.op)) {
        continue;
      }
      for (const int bucket : trained_buckets(action)) {
        ++additions_left[bucket];
      }
    }
    std::set<int> opened;
    std::map<int, int> reducing;
    std::vector<int> copy_reductions;
    const auto finish_reductions = [&] {
      for (const auto& [bucket, transfer] : std::exchange(reducing, {})) {
        await(transfer);
        if (transient) {
          emit({.op = Op::accumulate_gradient, .bucket = bucket});
        }
        if (has_copies && additions_left[bucket] == 0) {
          copy_reductions.push_back(start({.op = Op::reduce_across_replicas, .bucket = bucket}));
        }
      }
    };
    for (const Action& action : actions) {
      if (adds_gradient(action.op)) {
        for (const int bucket : trained_buckets(action)) {
          if (reducing.contains(bucket)) {
            finish_reductions();
          }
          if (opened.insert(bucket).second || transient) {
            emit({.op = Op::allocate_gradient, .bucket = bucket});
          }
        }
      }
      emit(action);
      const bool hides_them =
          action.op == Op::forward || action.op == Op::forward_no_save || adds_gradient(action.op);
      if ((transient || has_copies) && hides_them) {
        finish_reductions();
      }
      if (!adds_gradient(action.op) || plan_.replicas() == 1) {
        continue;
      }
      for (const int bucket : trained_buckets(action)) {
        if (--additions_left[bucket] == 0 || transient) {
          reducing[bucket] = start({.op = Op::reduce, .bucket = bucket});
        }
      }
    }
    finish_reductions();
    for (const int transfer : copy_reductions) {
      await(transfer);
    }
  }

  void add_tied_reductions() {
    for (int bucket = 0; bucket < layout_.spec().bucket_count(); ++bucket) {
      if (layout_.is_tied_on(stage_, bucket)) {
        start({.op = Op::reduce_tied_gradients, .bucket = bucket});
      }
    }
  }

  // Weights are gathered one block ahead of their use. Under ZeRO-1 and 2 they then stay for the step.
  // Under ZeRO-3 they are released unless the next block needs them too.
  void add_gathers(std::vector<Action> actions) {
    std::set<int> present;
    std::map<int, int> arriving;
    const auto request = [&](const Action& action) {
      for (const int bucket : gathered_buckets(action)) {
        if (present.insert(bucket).second) {
          arriving[bucket] = start({.op = Op::gather, .bucket = bucket});
        }
      }
    };
    for (auto action = actions.begin(); action != actions.end(); ++action) {
      if (!runs_block(action->op)) {
        emit(*action);
        continue;
      }
      const auto next =
          std::find_if(action + 1, actions.end(), [](const Action& a) { return runs_block(a.op); });
      request(*action);
      if (next != actions.end()) {
        request(*next);
      }
      for (const int bucket : gathered_buckets(*action)) {
        if (const auto arrival = arriving.extract(bucket)) {
          await(arrival.mapped());
        }
      }
      emit(*action);
      for (const int bucket : gathered_buckets(*action)) {
        if (plan_.zero < 3 || (next != actions.end() && uses(*next, bucket))) {
          continue;
        }
        emit({.op = Op::release, .bucket = bucket});
        present.erase(bucket);
      }
    }
  }

  void await_the_rest() {
    std::vector<bool> awaited(program_.transfers, false);
    for (const Action& action : program_.actions) {
      if (action.op == Op::await) {
        awaited[action.transfer] = true;
      }
    }
    for (int transfer = 0; transfer < program_.transfers; ++transfer) {
      if (!awaited[transfer]) {
        await(transfer);
      }
    }
  }

  const Layout& layout_;
  const Plan& plan_;
  int stage_;
  std::vector<Range> chunks_;
  Purpose purpose_;
  int first_backward_;  // Blocks before this one have no backward pass.
  StageProgram program_;
};

}  // namespace

Program compile(const Layout& layout, int micro_batches, Purpose purpose) {
  const std::vector<Tick> ticks = schedule(layout.plan(), micro_batches, purpose);
  Program program{purpose, micro_batches, {}};
  for (int stage = 0; stage < layout.plan().pipeline; ++stage) {
    program.stages.push_back(StageCompiler(layout, stage, purpose).compile(ticks));
  }
  return program;
}

Collective bucket_collective(const Layout& layout, int stage, const Action& action) {
  const int64_t size = layout.size_of(stage, action.bucket);
  const Precision precision = layout.spec().precision;
  if (action.op == Op::gather) {
    return {CollectiveKind::all_gather, size * element_bytes(precision)};
  }
  const bool scatters = action.op == Op::reduce && layout.plan().zero > 0;
  return {
      scatters ? CollectiveKind::reduce_scatter : CollectiveKind::all_reduce,
      (scatters ? size : layout.held_size_of(stage, action.bucket)) * element_bytes(master_of(precision))};
}

Axis bucket_axis(const Layout& layout, const Action& action) {
  if (action.op == Op::reduce_across_replicas) {
    return layout.divides_experts(action.bucket) ? Axis::expert_replicate : Axis::replicate;
  }
  return layout.divides_experts(action.bucket) ? Axis::expert_shard : Axis::shard;
}

std::string to_string(const Action& action, const ModelSpec& spec) {
  const char* name = op_name(action.op);
  if (action.block >= 0) {
    return fmt::format("{} {} micro-batch {}", name, spec.blocks.at(action.block).name, action.micro_batch);
  }
  if (action.bucket >= 0) {
    return fmt::format("{} {}", name, spec.buckets.at(action.bucket).name);
  }
  if (action.p2p_transfers.empty()) {
    return fmt::format("{} transfer {}", name, action.transfer);
  }
  std::string text;
  for (const PipelineTransfer& p2p : action.p2p_transfers) {
    text += fmt::format("{}{} {} micro-batch {}", text.empty() ? "" : ", ", p2p.outgoing ? "send" : "receive",
                        p2p.gradient ? "gradients" : "activations", p2p.micro_batch);
  }
  return text;
}

}  // namespace braid::parallel
