#include "runtime/trainer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "runtime/planning/rehearsal.h"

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
  const auto update = pilot_->is_profiling() ? engine_->update_seconds_per_element() : std::nullopt;
  if (const auto seconds = pilot_->observe(outcome.step.seconds, update)) reporter_.check(step(), *seconds);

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
    const bool is_traced = job_.trace_step == step() + 1;
    Laps laps(device_);
    if (is_traced) barrier(world_);
    const StepResult result =
        engine_->step(*data_.train, learning_rate(job_.optimizer.lr, job_.lr_schedule, step() + 1, steps_),
                      is_traced ? &laps : nullptr);
    if (is_traced) trace(laps);
    if (on_probation) checkpoints_->prune();
    return result;
  } catch (const Diverged& error) {
    if (!on_probation) throw;
    throw Diverged(fmt::format(
        "{}\n  The checkpoint of step {} holds the weights that gave it, so it is set aside as {}",
        error.what(), step(), checkpoints_->set_aside(step()).string()));
  }
}

void Trainer::trace(const Laps& laps) {
  const std::vector<Timeline> measured = laps.gather(engine_->layout(), engine_->program(), world_);
  on_first_rank(world_, [&] {
    const Planner planner = pilot_->navigator().planner({});
    reporter_.traces(step(), measured,
                     step_timelines(planner.workload(), planner.profile(), engine_->layout().plan()));
  });
}

void Trainer::replan() {
  if (!pilot_->has_decision_after(step())) return;
  const Stopwatch planning;
  const Plan before = engine_->layout().plan();
  TrainState state = Engine::retire(std::move(engine_));
  Decision decision = pilot_->decide(state.progress.step, before);
  const Stopwatch switching;
  decision = settle(decision, &state, before);
  adopt(decision, std::move(state));
  reporter_.plan(step(), decision,
                 {planning.seconds(), decision.choice.plan == before ? 0 : switching.seconds()});
  if (job_.switches.empty()) on_first_rank(world_, [&] { reporter_.profile(pilot_->navigator()); });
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

Trainer::Trainer(Job job, Communicator& host, Reporter& reporter)
    : job_(std::move(job)),
      placement_(place_ranks(job_.train.device, host)),
      device_(*placement_.device),
      world_(*placement_.world),
      reporter_(reporter),
      resources_(claim_resources(placement_)) {
  std::optional<Manifest> saved;
  if (job_.checkpoint) {
    checkpoints_ = std::make_unique<CheckpointFolder>(job_.checkpoint->dir, job_.checkpoint->keep, world_);
    saved = checkpoints_->newest();
  }
  together(world_, [&] {
    model_ = build_model(job_.model, choose_precision(saved));
    model_->place_on(device_);
    data_ = open_datasets(job_, {world_.rank(), world_.size()});
    steps_ = step_count(job_.train, *data_.train);
    identity_ = identity_of(job_, model_->spec(), *data_.train);
    if (saved) require_same_job(identity_, *saved, checkpoints_->path_of(saved->progress.step));
  });
  check_ranks_agree();

  const int64_t first_step = saved ? saved->progress.step : 0;
  const Stopwatch planning;
  pilot_ = std::make_unique<Pilot>(*model_, job_, resources_, Range{first_step, steps_}, world_);
  const Decision decision = settle(pilot_->first_decision(), nullptr, {});
  const Reporter::Pause pause{planning.seconds(), 0};
  const Layout layout(model_->spec(), decision.choice.plan);
  reporter_.start(job_, model_->spec(), placement_, resources_, steps_);
  if (saved) {
    adopt(decision, checkpoints_->load(*saved, layout, device_.id()));
    reporter_.resume(first_step, checkpoints_->path_of(first_step));
  } else {
    adopt(decision,
          initial_state(layout, world_.rank(), moment_count(job_.optimizer), job_.train.seed, device_.id()));
  }
  reporter_.plan(first_step, decision, pause);
}

Precision Trainer::choose_precision(const std::optional<Manifest>& saved) const {
  Precision precision = resources_.fastest_precision;
  for (const Precision earlier : all_precisions) {
    if (saved && saved->precision == name_of(earlier)) precision = earlier;
  }
  precision = job_.train.precision.value_or(precision);
  if (device_.supports(precision)) return precision;
  throw bad_input(R"({} {}, which the {} lacks; set train.precision = "{}")",
                  job_.train.precision ? "train.precision is" : "the checkpoint was trained in",
                  name_of(precision), device_.name(), name_of(resources_.fastest_precision));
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

// Moves the state, if there is one yet, from its `current` plan to the decision's, and rehearses that if it
// is in doubt. For as long as any rank runs out of memory, all retreat to a leaner plan.
Decision Trainer::settle(Decision decision, TrainState* state, Plan current) {
  const ModelSpec& spec = model_->spec();
  while (true) {
    const Plan& plan = decision.choice.plan;
    if (state != nullptr) {
      reshard(state->fields, Layout(spec, std::exchange(current, plan)), Layout(spec, plan), world_,
              device_.id());
    }
    const std::optional<int> rank =
        pilot_->doubts(decision) ? first_out_of_memory(decision, state) : std::nullopt;
    if (!rank) return decision;
    decision = pilot_->retreat(decision, *rank, state != nullptr);
  }
}

std::optional<int> Trainer::first_out_of_memory(const Decision& decision, TrainState* state) {
  const Layout layout(model_->spec(), decision.choice.plan);
  cap_memory(decision, /*strict=*/placement_.sharers == 1);
  const bool fitted = rehearse(*model_, job_, layout, world_.rank(), state);
  cap_memory(decision, /*strict=*/false);
  const std::vector<std::string> verdicts = gather_text(world_, fitted ? "" : "ran out");
  const auto first = std::ranges::find_if_not(verdicts, &std::string::empty);
  return first == verdicts.end() ? std::nullopt : std::optional<int>(first - verdicts.begin());
}

void Trainer::cap_memory(const Decision& decision, bool strict) const {
  // A cap that refuses nothing is set lower, to leave room for going over it.
  const int64_t headroom = strict || device_.is_gpu() ? 0 : allocator_slack(0);
  const int64_t bytes = decision.tensor_bytes - headroom;
  device_.cap_memory(bytes * placement_.sharers, strict);
}

void Trainer::adopt(const Decision& decision, TrainState state) {
  cap_memory(decision, /*strict=*/false);
  engine_ = std::make_unique<Engine>(*model_, job_, Layout(model_->spec(), decision.choice.plan),
                                     std::move(state), world_);
}

}  // namespace braid
