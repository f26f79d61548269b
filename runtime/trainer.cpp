#include "runtime/trainer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "kernels/cpu/memory_pool.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"

namespace braid {
namespace {

int64_t step_count(const TrainConfig& train, const Dataset& data) {
  if (train.steps) return *train.steps;
  const double samples = std::round(train.epochs.value_or(1) * static_cast<double>(data.size()));
  return std::max<int64_t>(1, ceil_div(static_cast<int64_t>(std::min(samples, 1e18)), train.batch));
}

}  // namespace

void train(const Job& job, Communicator& world) {
  std::unique_ptr<Reporter> reporter;
  together(world, [&] {
    reporter = world.rank() == 0 ? std::make_unique<Reporter>(job.output_dir) : std::make_unique<Reporter>();
  });
  Trainer trainer(job, world, *reporter);
  while (!trainer.finished()) {
    trainer.replan();
    trainer.advance();
  }
  reporter->finish(trainer.step());
}

Trainer::Outcome Trainer::advance() {
  Outcome outcome{train_step(), {}};
  reporter_.step(outcome.step, engine_->layout().plan());
  pilot_->observe(outcome.step);

  if (data_.validation && is_due(job_.train.eval_every)) {
    outcome.validation_loss = engine_->evaluate(*data_.validation);
    reporter_.evaluation(step(), *outcome.validation_loss);
  }
  if (job_.checkpoint && is_due(job_.checkpoint->every)) save();
  return outcome;
}

// Weights can be finite and still ruined, which only the next step shows. Until then a new checkpoint is on
// probation, and the older ones stay.
StepResult Trainer::train_step() {
  const bool on_probation = std::exchange(just_saved_, false);
  try {
    const StepResult result =
        engine_->step(*data_.train, learning_rate(job_.optimizer.lr, job_.lr_schedule, step() + 1, steps_));
    if (on_probation) checkpoints_->prune();
    return result;
  } catch (const Diverged& error) {
    if (!on_probation) throw;
    throw Diverged(fmt::format(
        "{}\n  The checkpoint of step {} holds the weights that gave it, so it is set aside as {}",
        error.what(), step(), checkpoints_->set_aside(step()).string()));
  }
}

void Trainer::replan() {
  if (!pilot_->has_decision_after(step())) return;
  const Layout before = engine_->layout();
  TrainState state = Engine::retire(std::move(engine_));
  const Decision decision = pilot_->decide(state.progress.step, before);
  const Stopwatch switching;
  reshard(state.fields, before, Layout(model_->spec(), decision.choice.plan), world_);
  adopt(decision, std::move(state));
  reporter_.plan(step(), decision, decision.choice.plan == before.plan() ? 0 : switching.seconds());
}

void Trainer::save() {
  const Stopwatch saving;
  Manifest manifest;
  manifest.precision = name_of(model_->spec().precision);
  manifest.job = identity_;
  manifest.fields = field_names(job_.optimizer);
  const int64_t bytes = checkpoints_->save(manifest, engine_->state(), engine_->layout());
  reporter_.checkpoint(step(), saving.seconds(), bytes);
  just_saved_ = true;
  if (finished()) checkpoints_->prune();
}

Trainer::Trainer(Job job, Communicator& world, Reporter& reporter)
    : job_(std::move(job)), world_(world), reporter_(reporter), resources_(claim_resources(world)) {
  std::optional<Manifest> saved;
  if (job_.checkpoint) {
    checkpoints_ = std::make_unique<CheckpointFolder>(job_.checkpoint->dir, job_.checkpoint->keep, world);
    saved = checkpoints_->newest();
  }
  together(world, [&] {
    model_ = build_model(job_.model, choose_precision(saved));
    data_ = open_datasets(job_, {world.rank(), world.size()});
    steps_ = step_count(job_.train, *data_.train);
    identity_ = identity_of(job_, model_->spec(), *data_.train);
    if (saved) require_same_job(identity_, *saved, checkpoints_->path_of(saved->progress.step));
  });
  check_ranks_agree();

  const int64_t first_step = saved ? saved->progress.step : 0;
  pilot_ = std::make_unique<Pilot>(*model_, job_, resources_, Range{first_step, steps_}, world);
  const Decision& decision = pilot_->first_decision();
  const Layout layout(model_->spec(), decision.choice.plan);
  reporter_.start(job_, model_->spec(), resources_, steps_);
  if (saved) {
    adopt(decision, checkpoints_->load(*saved, layout));
    reporter_.resume(first_step, checkpoints_->path_of(first_step));
  } else {
    adopt(decision, initial_state(layout, world.rank(), moment_count(job_.optimizer), job_.train.seed));
  }
  reporter_.plan(first_step, decision, 0);
}

Precision Trainer::choose_precision(const std::optional<Manifest>& saved) const {
  if (job_.train.precision) return *job_.train.precision;
  for (const Precision precision : {Precision::fp64, Precision::fp32, Precision::bf16}) {
    if (saved && saved->precision == name_of(precision)) return precision;
  }
  return resources_.fast_bf16 ? Precision::bf16 : Precision::fp32;
}

// Each rank has read its own node's copy of the job and the data.
void Trainer::check_ranks_agree() {
  const std::vector<std::string> jobs = gather_text(
      world_,
      fmt::format("{} {} {}", job_.settings, identity_, data_.validation ? data_.validation->size() : 0));
  const auto odd = std::ranges::find_if(jobs, [&](const std::string& job) { return job != jobs.front(); });
  if (odd == jobs.end()) return;
  const auto rank = odd - jobs.begin();
  throw AgreedError(
      ExitStatus::bad_input,
      fmt::format("rank {} on {} has another job file or other data than rank 0; give every node the same",
                  rank, resources_.nodes[rank]));
}

void Trainer::adopt(const Decision& decision, TrainState state) {
  const MemoryUse& memory = decision.choice.memory;
  memory_pool::set_cap(decision.memory_limit - memory.process - allocator_slack(0));
  engine_ = std::make_unique<Engine>(*model_, job_, Layout(model_->spec(), decision.choice.plan),
                                     std::move(state), world_);
}

}  // namespace braid
