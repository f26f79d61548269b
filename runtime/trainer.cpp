#include "runtime/trainer.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/chat/chat.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "runtime/resume/differences.h"
#include "checkpoints/run_choice.h"
#include "runtime/resume/state_loader.h"
#include "data/datasets/file_lists.h"
#include "runtime/elasticity.h"
#include "checkpoints/divergence.h"
#include "support/checksum.h"
#include "support/heartbeat.h"
#include "support/privacy.h"
#include "support/signals.h"
#include "support/text.h"

namespace braid {
namespace {

// More would take time to gather, and make the report slow to open.
constexpr size_t most_traced_actions = 20000;

// A loss scale that halves comes down from its highest in fewer.
constexpr int64_t most_skipped_in_a_row = 100;

Diverged all_skipped(const std::string& steps) {
  return Diverged(
      fmt::format("{} overflowed fp16, and changed no weights. Lower train.loss_scale, leave "
                  "train.loss_scale_window at its default, or train in bf16",
                  steps));
}

}  // namespace

void train(const Job& job, Communicator& world) {
  withhold_from_new_files(withheld_from_output(job));
  if (!job.start.generation.leavers.empty()) {
    return hand_over(job, world);
  }
  if (job.checkpoint) {
    exit_on_stop_signals();
  }
  std::unique_ptr<Reporter> reporter;
  together(world, [&] {
    reporter = world.rank() == 0 ? std::make_unique<Reporter>(job.output_dir) : std::make_unique<Reporter>();
  });
  reporter->keep_copies(job.output_dir);
  Trainer trainer(job, world, *reporter);
  trainer.trace_for_report();
  if (job.checkpoint) {
    catch_stop_signals();
  }
  try {
    while (!trainer.finished()) {
      trainer.replan();
      trainer.advance();
    }
  } catch (const AgreedError&) {
    reporter->update_copies();
    throw;
  }
  reporter->update_copies();
  if (trainer.engine().state().progress.updates == 0) {
    throw all_skipped(fmt::format("all {} steps", trainer.step()));
  }
  on_first_rank(world, [&] { reporter->finish(trainer.step()); });
}

Trainer::Outcome Trainer::advance() {
  Outcome outcome;
  saving_on_error([&] { outcome.step = train_step(); });
  check_health(outcome.step);
  reporter_.update_copies();  // Before any save, or the step might never be recorded again.
  const auto update = controller_->is_profiling() ? engine_->update_seconds_per_element() : std::nullopt;
  if (const auto seconds = controller_->observe(outcome.step.seconds, update)) {
    reporter_.check(step(), *seconds);
  }
  outcome.validation = close_step(/*has_trained=*/true);
  return outcome;
}

// Weights that give no finite loss are not to be resumed. Bad data says nothing against them.
void Trainer::saving_on_error(const std::function<void()>& work) {
  if (!saver_) {
    return work();
  }
  try {
    work();
  } catch (const Diverged& error) {
    throw Diverged(error.what() + saver_->quarantine(step()));
  } catch (const RankError&) {
    const StateLock::Guard guard(&state_lock_);
    saver_->try_to_save(view());
    throw;
  }
}

StepResult Trainer::train_step() {
  const bool is_traced = job_.trace_step == step() + 1 || (traces_for_report_ && report_step_ == step() + 1);
  const bool is_broken_down =
      job_.prints_breakdown && (step() + 1) % std::max<int64_t>(1, job_.print_every) == 0;
  StepTimer timer(device_);
  if (is_traced) {
    barrier(world_);
  }
  StepResult result =
      engine_->step(data_.train, next_hyperparameters(job_, engine_->state().progress, steps_),
                    is_traced || is_broken_down ? &timer : nullptr, &state_lock_);
  if (is_broken_down) {
    result.breakdown = timer.breakdown(engine_->layout(), engine_->program(), world_);
  }
  if (!std::exchange(has_named_back_ends_, true)) {
    reporter_.attention(model_->kernels().attention_back_ends());
  }
  reporter_.step(result, engine_->layout().plan());
  if (is_traced) {
    trace(timer);
  }
  return result;
}

void Trainer::check_health(const StepResult& result) {
  const StateLock::Guard guard(&state_lock_);
  skipped_in_a_row_ = result.skipped ? skipped_in_a_row_ + 1 : 0;
  if (skipped_in_a_row_ == most_skipped_in_a_row) {
    if (saver_) {
      saver_->try_to_save(view());
    }
    throw all_skipped(fmt::format("the last {} steps", most_skipped_in_a_row));
  }
  if (observe_loss(loss_trend_, result.step, result.loss)) {
    reporter_.divergence(result, loss_trend_,
                         saver_ ? saver_->keep_permanently(last_good_weights(loss_trend_)) : std::nullopt);
  }
}

// Saves and evaluates, as far as either is due. The save comes first, as an evaluation can be long.
std::optional<Evaluation> Trainer::close_step(bool has_trained) {
  if (saver_) {
    mark_phase(fmt::format("checkpointing after step {}", step()));
    const StateLock::Guard guard(&state_lock_);
    if (has_trained) {
      saver_->confirm(loss_trend_);
    }
    if (finished() && view().evaluation_is_pending) {
      saver_->try_to_save(view());
    }
    if (!finished() || view().evaluation_is_pending) {
      saver_->on_step_boundary(view(), /*may_save=*/has_trained && !finished());
    }
  }
  const auto result = view().evaluation_is_pending ? std::optional(evaluate()) : std::nullopt;
  if (!saver_) {
    return result;
  }
  if (saver_->is_busy()) {
    controller_->excuse_next_step();
  }
  if (finished()) {
    mark_phase(fmt::format("checkpointing after step {}", step()));
    const StateLock::Guard guard(&state_lock_);
    state_lock_.close();
    saver_->finish(view());
  }
  return result;
}

Evaluation Trainer::evaluate() {
  Evaluation result;
  saving_on_error([&] { result = engine_->evaluate(data_.validation); });
  const StateLock::Guard guard(&state_lock_);
  reporter_.evaluation(step(), result);
  evaluated_step_ = step();
  if (saver_) {
    saver_->record_validation(view(), result.loss);
  }
  return result;
}

void Trainer::handle_signals() {
  const StateLock::Guard guard(&state_lock_);
  if (saver_) {
    saver_->on_step_boundary(view(), /*may_save=*/false);
  }
}

StateView Trainer::view() const {
  const TrainState& state = engine_ ? engine_->state() : resting_->state;
  const int64_t done = state.progress.step;
  const int64_t every = job_.train.eval_every;
  const bool is_due = done >= steps_ || (every > 0 && done % every == 0);
  return {state, engine_ ? engine_->layout() : resting_->layout, loss_trend_,
          !data_.validation.empty() && is_due && evaluated_step_ != done, done >= steps_};
}

void Trainer::trace(const StepTimer& timer) {
  const std::vector<Timeline> measured = timer.gather(engine_->layout(), engine_->program(), world_);
  on_first_rank(world_, [&] {
    const Planner planner = controller_->profiler().planner({});
    reporter_.traces(
        {step(), measured, step_timelines(planner.workload(), planner.profile(), engine_->layout().plan())},
        job_.trace_step == step());
  });
}

void Trainer::replan() {
  if (!controller_->has_decision_after(step())) {
    return;
  }
  mark_phase(fmt::format("planning after step {}", step()));
  const Stopwatch planning;
  const Plan before = engine_->layout().plan();
  {
    const StateLock::Guard guard(&state_lock_);
    if (saver_) {
      saver_->release_snapshot();
    }
    resting_ = std::make_unique<Resting>(Resting{engine_->layout()});
    resting_->state = Engine::retire(std::move(engine_));
  }
  Decision decision = controller_->decide(resting_->state.progress.step, before);
  const Stopwatch switching;
  {
    const StateLock::Guard guard(&state_lock_);
    AppliedDecision settled = switcher().settle(decision, &resting_->state, before);
    decision = settled.decision;
    adopt(decision, std::move(settled.groups), std::move(resting_->state));
  }
  reporter_.plan(step(), decision,
                 {planning.seconds(), decision.choice.plan == before ? 0 : switching.seconds()});
  if (job_.switches.empty()) {
    on_first_rank(world_, [&] { reporter_.profile(controller_->profiler()); });
  }
  handle_signals();
}

Trainer::Trainer(Job job, Communicator& host, Reporter& reporter)
    : job_(std::move(job)),
      placement_(place_ranks(job_.train.device, host)),
      device_(*placement_.device),
      world_(*placement_.world),
      reporter_(reporter),
      resources_(claim_resources(placement_)) {
  const StartOptions& start = job_.start;
  require_ranks_agree(fmt::format("{} {} {} {} {}", job_.settings, start.step.value_or(-1), start.restarts,
                                  start.run.value_or(""), start.allowed_changes),
                      "another job file or other flags");
  auto manager = job_.checkpoint ? std::make_unique<CheckpointManager>(job_, *job_.checkpoint,
                                                                       resources_.nodes, world_, reporter_)
                                 : nullptr;
  const Run run = manager ? manager->run() : new_run(start.generation, world_);
  reporter_.begin_run({run.id, !run.adopted.empty()},
                      host);  // While the memory that this takes is still free.
  StateLoader loader(job_, run, manager.get(), resources_.nodes, world_, reporter_);
  const Manifest* saved = loader.saved();
  together(world_, [&] { job_.fit_to(startup_info(saved)); });
  if (!start.generation.job_has_begun) {
    reporter_.remarks(job_);
    std::vector folders{job_.output_dir};
    if (job_.checkpoint) {
      folders.push_back(job_.checkpoint->dir);
    }
    for (const std::string& warning : health_warnings(placement_, resources_, folders)) {
      reporter_.warn(warning);
    }
  }
  Manifest base_manifest = open_model_and_data(saved);
  StateLoader::Admission admission;
  std::string validation_data;
  together(world_, [&] {
    admission = loader.admit(base_manifest, model_->spec(), data_);
    if (manager) {
      base_manifest.files = std::make_shared<FileSet>(ModelFiles::of(job_, data_, loader.inherited_files()).all());
    }
    if (manager) {
      validation_data = checksum_of(data_.describe_validation());
    }
  });
  if (job_.model_folder) {
    require_ranks_agree(loader.pretrained_fingerprint(), "other weights in model.from");
  }
  base_manifest.base_weights = loader.base_weights(model_->spec());
  base_manifest.number = saved != nullptr ? saved->number : 0;
  const Progress& progress = admission.progress;
  steps_ = admission.steps;
  loss_trend_ = admission.loss_trend;
  evaluated_step_ = loader.is_evaluated(validation_data) ? progress.step : -1;

  const Stopwatch planning;
  controller_ =
      std::make_unique<PlanController>(*model_, job_, resources_, Range{progress.step, steps_}, world_);
  auto [decision, groups] = switcher().settle(controller_->first_decision(), nullptr, {});
  const Reporter::Pause pause{planning.seconds(), 0};
  reporter_.start(job_, model_->spec(), placement_, resources_, steps_);
  for (const std::string& note : data_.notes) {
    reporter_.note(note);
  }
  for (const std::string& warning : data_.warnings) {
    reporter_.warn(warning);
  }
  TrainState state = loader.state(Layout(model_->spec(), decision.choice.plan), device_.id());
  if (job_.checkpoint) {
    saver_ = std::make_unique<Saver>(*job_.checkpoint, std::move(base_manifest), validation_data,
                                     std::move(manager), world_, reporter_);
  }
  adopt(decision, std::move(groups), std::move(state));
  reporter_.plan(step(), decision, pause);
  if (job_.checkpoint && job_.checkpoint->grace_seconds) {
    preemption_handler_ = std::make_unique<PreemptionHandler>(
        *job_.checkpoint->grace_seconds, state_lock_, *saver_, [this] { return view(); }, world_, reporter_);
  }
  close_step(/*has_trained=*/false);
}

Manifest Trainer::open_model_and_data(const Manifest* saved) {
  if (saved != nullptr && !saved->data_files.empty() && !job_.start.allows("data")) {
    job_.start.data_files = saved->data_files;
  }
  job_.start.data_files.try_emplace(pinned_date, 1, broadcast_text(world_, 0, todays_date()));
  Manifest description;
  together(world_, [&] {
    model_ = build_model(job_.model, choose_precision(saved));
    model_->place_on(device_);
    data_ = open_data(job_, {world_.rank(), world_.size()});
    description = describe_job(job_, model_->spec(), data_);
    load_sample({data_.train.sources.front().data.get()}, model_->spec());
  });
  // Only now, as one rank may have had to tokenize for all.
  if (!resources_.own_cores.empty()) {
    pin_.emplace(resources_.own_cores);
  }
  std::string identity;
  for (const Manifest::Source& source : description.sources) {
    identity += fmt::format("{} {} {} ", source.samples, source.fingerprint, source.checksum);
  }
  for (const auto& part : data_.validation) {
    identity += fmt::format("{} ", part->size());
  }
  require_ranks_agree(identity, "another job file or other data");
  return description;
}

StartupInfo Trainer::startup_info(const Manifest* saved) const {
  const Generation& generation = job_.start.generation;
  StartupInfo known{.ranks = world_.size(),
                    .first_ranks = generation.first_ranks > 0 ? generation.first_ranks : world_.size(),
                    .may_change = saved != nullptr || job_.start.is_elastic};
  if (saved != nullptr && saved->job.contains("train.batch") && !job_.start.allows("batch")) {
    known.saved_batch = parse_integer(saved->job.at("train.batch"));
  }
  return known;
}

Precision Trainer::choose_precision(const Manifest* saved) const {
  Precision precision = resources_.fastest_precision;
  for (const Precision earlier : all_precisions) {
    if (saved != nullptr && saved->precision == name_of(earlier)) {
      precision = earlier;
    }
  }
  precision = job_.train.precision.value_or(precision);
  if (device_.supports(precision)) {
    return precision;
  }
  throw bad_input(R"({} {}, which the {} lacks; set train.precision = "{}")",
                  job_.train.precision ? "train.precision is" : "the checkpoint was trained in",
                  name_of(precision), device_.name(), name_of(resources_.fastest_precision));
}

// Each rank has read its own node's copy of the job and the data.
void Trainer::require_ranks_agree(const std::string& mine, const char* subject) {
  const std::vector<std::string> all = gather_text(world_, checksum_of(mine));
  const auto odd =
      std::ranges::find_if(all, [&](const std::string& theirs) { return theirs != all.front(); });
  if (odd == all.end()) {
    return;
  }
  const auto rank = odd - all.begin();
  throw AgreedError(ExitStatus::bad_input,
                    fmt::format("rank {} on {} has {} than rank 0; give every node the same", rank,
                                resources_.nodes[rank], subject));
}

void Trainer::adopt(const Decision& decision, PlanGroups groups, TrainState state) {
  switcher().cap_memory(decision, /*strict=*/false);
  engine_ = std::make_unique<Engine>(*model_, job_, Layout(model_->spec(), decision.choice.plan),
                                     std::move(state), std::move(groups), world_);
  size_t actions = 0;
  for (const StageProgram& stage : engine_->program().stages) {
    actions = std::max(actions, stage.actions.size());
  }
  const bool is_worth_tracing = !job_.trace_step && actions * world_.size() <= most_traced_actions;
  report_step_ = is_worth_tracing ? std::min(step() + 2, steps_) : 0;
  if (decision.snapshot_fits && !finished()) {
    saver_->reserve_snapshot(view());
  }
}

}  // namespace braid
