#include "cli/verify/trial.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "parallel/comm/agreement.h"
#include "parallel/reshard.h"
#include "runtime/trainer.h"

namespace braid::cli {
namespace {

std::vector<parallel::Shards> gather_whole(std::vector<parallel::Shards> fields,
                                           const parallel::Layout& layout, parallel::Communicator& group) {
  const parallel::Layout whole(layout.spec(), parallel::Plan{.stage_blocks = {layout.spec().block_count()}});
  for (parallel::Shards& field : fields) {
    for (at::Tensor& shard : field) {
      shard = shard.defined() ? shard.to(at::kCPU, shard.scalar_type(), false, /*copy=*/true) : shard;
    }
  }
  parallel::reshard(fields, layout, whole, group);
  return fields;
}

// Frozen buckets have none. As a slot after the first, they are resharded without those.
parallel::Shards whole_gradients(const runtime::Engine& engine, parallel::Communicator& group) {
  return gather_whole({engine.state().slots.front(), engine.gradients()}, engine.layout(), group).back();
}

parallel::TrainState whole_state(const runtime::Engine& engine, parallel::Communicator& group) {
  return {engine.state().progress, gather_whole(engine.state().slots, engine.layout(), group)};
}

bool same_bits(const parallel::TrainState& a, const parallel::TrainState& b) {
  const auto same_shard = [](const at::Tensor& x, const at::Tensor& y) {
    if (!x.defined() || !y.defined()) {
      return x.defined() == y.defined();
    }
    return x.nbytes() == y.nbytes() && std::memcmp(x.data_ptr(), y.data_ptr(), x.nbytes()) == 0;
  };
  return a.progress == b.progress &&
         std::ranges::equal(a.slots, b.slots, [&](const parallel::Shards& x, const parallel::Shards& y) {
           return std::ranges::equal(x, y, same_shard);
         });
}

// Uneven recompute and shares, the other placement, the ranks in any order, and offloading.
void add_options(parallel::Plan& plan, const ModelSpec& spec, int64_t batch, RandomKey key) {
  std::vector<int> counts(plan.pipeline);
  for (int stage = 0; stage < plan.pipeline; ++stage) {
    counts[stage] = static_cast<int>(
        key.with(stage).below(parallel::layers_among(plan.blocks_of(stage), spec.block_count()).size() + 1));
  }
  plan.recompute_by_stage(counts);
  plan.replica_batches.assign(plan.data, 0);
  for (int64_t sample = 0; sample < batch; ++sample) {
    ++plan.replica_batches[key.with("shares").with(sample).below(plan.data)];
  }
  plan.align_to_sample_groups();
  plan.placement = static_cast<parallel::RankPlacement>(key.with("packing").below(2));
  std::vector<int> ranks = plan.working_ranks();
  std::ranges::sort(ranks, {}, [&](int rank) { return key.with("order").with(rank).bits(); });
  plan.rank_order = parallel::runs_of(ranks);
  plan.offload = key.with("offload").below(2) == 0;
}

// Each is drawn by itself, so that they meet in every combination.
void add_savings(parallel::Plan& plan, RandomKey key) {
  plan.schedule =
      static_cast<parallel::Schedule>(key.with("schedule").below(std::ssize(parallel::schedule_names)));
  if (plan.schedule == parallel::Schedule::interleaved) {
    plan.virtual_stages = 2 + static_cast<int>(key.with("rounds").below(2));
  }
  plan.sequence_parallel = key.with("sequence").below(2) == 0;
  plan.selective_recompute = key.with("selective").below(2) == 0;
  const int group = 2 + static_cast<int>(key.with("group").below(2));
  if (plan.replicas() % group == 0) {
    plan.zero_group = group;
  }
}

// A third of the draws divide the sequences, if the model allows it.
int random_context(const ModelSpec& spec, int ranks, RandomKey key) {
  std::vector<int> degrees;
  for (int degree = 2; degree <= ranks && spec.context_heads > 0; ++degree) {
    if (ranks % degree == 0) {
      degrees.push_back(degree);
    }
  }
  return degrees.empty() || key.below(3) > 0 ? 1 : degrees[key.with("degree").below(std::ssize(degrees))];
}

// Follows one trial through its starts, carrying the record and the last state from each to the next.
class Recorder {
 public:
  void follow(const config::Job& job, int ranks, int64_t last_step, parallel::Communicator& world) {
    on_first_ranks(world, ranks, [&](parallel::Communicator& group) { train_until(job, last_step, group); });
  }

  Record finish() && {
    if (!state_.slots.empty()) {
      record_.weights = state_.weights();
    }
    return std::move(record_);
  }

 private:
  void train_until(const config::Job& job, int64_t last_step, parallel::Communicator& group) {
    runtime::Reporter silent;
    runtime::Trainer trainer(job, group, silent);
    if (trainer.step() > 0) {
      check_handover(trainer.engine(), group);
    }
    while (trainer.step() < last_step) {
      if (std::ranges::count(job.switches, trainer.step(), &config::Switch::after_step) > 0) {
        state_ = whole_state(trainer.engine(), group);
        trainer.maybe_replan();
        check_handover(trainer.engine(), group);
      }
      const runtime::Trainer::Outcome outcome = trainer.advance();
      record_.losses.push_back(outcome.step.loss);
      if (!outcome.step.expert_loads.empty()) {
        constexpr int routing_metrics = 3;
        for (const auto& [name, value] : std::span(outcome.step.metrics).last(routing_metrics)) {
          record_.routing.push_back(value);
        }
      }
      record_.grad_norms.push_back(outcome.step.grad_norm);
      if (const auto& validation = outcome.validation) {
        record_.validation_losses.push_back(validation->loss);
        if (validation->accuracy) {
          record_.validation_losses.push_back(*validation->accuracy);
        }
      }
      record_.gradients.push_back(whole_gradients(trainer.engine(), group));
    }
    state_ = whole_state(trainer.engine(), group);
  }

  void check_handover(const runtime::Engine& engine, parallel::Communicator& group) {
    ++record_.handovers;
    if (same_bits(state_, whole_state(engine, group))) {
      ++record_.exact_handovers;
    }
  }

  Record record_;
  parallel::TrainState state_;
};

}  // namespace

std::string to_string(const Trial& trial) {
  std::string text;
  for (const Leg& leg : trial) {
    const char* verb = text.empty() ? "start on" : leg.resumes ? "resume on" : "switch to";
    text += fmt::format("  {:<9} {}, until step {}\n", verb, to_string(leg.plan), leg.last_step);
  }
  return text;
}

parallel::Plan random_plan(const ModelSpec& spec, int ranks, int64_t batch, RandomKey key) {
  std::vector<parallel::Plan> degrees =
      planner::possible_degrees(spec, {.context = random_context(spec, ranks, key.with("context"))}, ranks);
  // Half of an expert model's draws are among those with the replicas to divide it.
  if (!spec.expert_layers.empty() && ranks > 1 && key.with("replicas").below(2) == 0) {
    std::erase_if(degrees, [](const parallel::Plan& each) { return each.replicas() == 1; });
  }
  // Stages of unequal degrees far outnumber the others, and get a third of the draws.
  const bool is_uneven = !degrees.back().stage_tensor.empty() && key.with("uneven").below(3) == 0;
  std::erase_if(degrees, [&](const parallel::Plan& each) { return each.stage_tensor.empty() == is_uneven; });
  parallel::Plan plan = degrees[key.with("degrees").below(std::ssize(degrees))];
  if (!spec.expert_layers.empty() && plan.replicas() > 1 && key.with("experts").below(4) > 0) {
    plan.expert = 2 + static_cast<int>(key.with("expert").below(plan.replicas() - 1));
  }
  plan.zero = static_cast<int>(key.with("zero").below(4));
  plan.micro_batch = plan.sample_group + key.with("micro-batch").below(ceil_div(batch, plan.data));
  plan.recompute = static_cast<double>(key.with("recompute").below(3)) / 2;
  plan.stage_blocks.assign(plan.pipeline, 1);
  for (int block = plan.pipeline; block < spec.block_count(); ++block) {
    ++plan.stage_blocks[key.with(block).below(plan.pipeline)];
  }
  if (key.with("options").below(2) == 0) {
    add_options(plan, spec, batch, key.with("options"));
  }
  add_savings(plan, key.with("savings"));
  return plan;
}

Trial random_trial(const ModelSpec& spec, int ranks, int most_ranks, int64_t batch, int64_t steps,
                   RandomKey key) {
  const int64_t first_end = 1 + key.with("switch").below(steps - 2);
  const int64_t second_end = first_end + 1 + key.with("resume").below(steps - 1 - first_end);
  const auto other_ranks =
      static_cast<int>(1 + (ranks + key.with("ranks").below(std::max(1, most_ranks - 1))) % most_ranks);
  return {{random_plan(spec, ranks, batch, key.with(1)), first_end, false},
          {random_plan(spec, ranks, batch, key.with(2)), second_end, false},
          {random_plan(spec, other_ranks, batch, key.with(3)), steps, true}};
}

Record run_trial(config::Job job, const Trial& trial, const std::filesystem::path& scratch,
                 parallel::Communicator& world) {
  job.train.steps = trial.back().last_step;
  job.train.epochs.reset();
  job.checkpoint.reset();
  job.output_dir = scratch;  // The real run's metrics name other checkpoints.
  const bool resumes = std::ranges::any_of(trial, &Leg::resumes);
  Recorder recorder;
  for (auto leg = trial.begin(); leg != trial.end();) {
    job.parallel = parallel::PlanConstraints::exactly(leg->plan);
    job.switches.clear();
    const int ranks = leg->plan.working_ranks().back() + 1;
    int64_t last_step = leg->last_step;
    for (++leg; leg != trial.end() && !leg->resumes; ++leg) {
      job.switches.push_back(
          {std::exchange(last_step, leg->last_step), parallel::PlanConstraints::exactly(leg->plan)});
    }
    if (resumes) {
      job.checkpoint = {.dir = scratch, .every = last_step};
    }
    recorder.follow(job, ranks, last_step, world);
  }
  if (resumes && world.rank() == 0) {
    std::filesystem::remove_all(scratch);
  }
  return std::move(recorder).finish();
}

Record run_on_one_rank(config::Job job, int64_t steps, parallel::Communicator& world) {
  job.train.steps = steps;
  job.train.epochs.reset();
  job.checkpoint.reset();
  job.parallel = {};
  job.switches.clear();
  Recorder recorder;
  recorder.follow(job, 1, steps, world);
  return std::move(recorder).finish();
}

}  // namespace braid::cli
