#include "runtime/trainer.h"

#include <numeric>

#include "checkpoints/divergence.h"
#include "parallel/comm/agreement.h"
#include "planner/network_survey.h"
#include "runtime/elasticity.h"
#include "runtime/resume/reference_model.h"
#include "support/files.h"
#include "support/heartbeat.h"
#include "support/object_store.h"
#include "support/signals.h"

namespace braid::runtime {
namespace {

NumericalFailure all_skipped(const std::string& steps) {
  return NumericalFailure(
      fmt::format("{} overflowed fp16, and changed no weights. Lower train.loss_scale, leave "
                  "train.loss_scale_window at its default, or train in bf16",
                  steps));
}

double epochs_done(const parallel::Progress& progress, const data::Mix& data) {
  const int64_t samples = std::accumulate(progress.cursors.begin(), progress.cursors.end(), int64_t{0});
  return static_cast<double>(samples) / static_cast<double>(data.size());
}

TraceConfig trace_config(const config::Job& job) {
  return {.output_dir = job.output_dir,
          .trace_step = job.trace_step,
          .breakdown_every = job.prints_breakdown ? std::max<int64_t>(1, job.print_every) : 0};
}

}  // namespace

void train(const config::JobFile& file, const checkpoints::StartOptions& start,
           parallel::Communicator& world) {
  const config::Job& job = file.provisional();
  keep_output_private(job, world);
  if (!start.generation.leaving_nodes.empty()) {
    return drain_nodes(job, start, world);
  }
  if (job.checkpoint) {
    exit_on_stop_signals();  // There is nothing to save yet.
  }
  std::unique_ptr<Reporter> reporter;
  with_synced_errors(world,
                     [&] { reporter = std::make_unique<Reporter>(job.output_dir, world.rank() == 0); });
  std::optional<WaitingOutOutages> recovering;
  if (start.generation.job_has_begun) {
    recovering.emplace();
  }
  Trainer trainer(file, world, *reporter, start);
  recovering.reset();
  if (job.checkpoint) {
    catch_stop_signals();
  }
  try {
    while (!trainer.finished()) {
      trainer.maybe_replan();
      trainer.advance();
    }
  } catch (const AgreedError& error) {
    reporter->replicate();
    if (error.status() != status_after(regroup_signal)) {
      on_first_rank(world, [&] { reporter->try_to_save_history(); });
    }
    throw;
  }
  reporter->replicate();
  if (trainer.engine().state().progress.updates == 0) {
    throw all_skipped(fmt::format("all {} steps", trainer.step()));
  }
  on_first_rank(world, [&] { reporter->finish(trainer.step()); });
}

Trainer::Outcome Trainer::advance() {
  Outcome outcome;
  with_failure_handling([&] { outcome.step = train_step(); });
  check_skipped_steps(outcome.step);
  check_divergence(outcome.step);
  reporter_.replicate();  // Before any save, or the step might never be recorded again.
  observe_speed(outcome.step);
  outcome.validation = save_and_evaluate(/*has_trained=*/true);
  return outcome;
}

StepResult Trainer::train_step() {
  const StepHyperparameters hyperparameters =
      next_hyperparameters(job_.optimizer, job_.lr_schedule, state_->train.progress, steps_);
  StepTimer* timer = nullptr;
  PendingStep pending;
  while (true) {
    try {
      timer = tracer_.begin_step(step() + 1);
      pending = engine_->forward_backward(session_->data.train, hyperparameters, timer);
      break;
    } catch (const parallel::RankOutOfMemory& error) {
      change_plan([&] { return controller_.fall_back(decision_, error.rank(), decision_.choice.plan); });
    }
  }
  const StepResult result =
      state_.modify([&](State& state) { return engine_->update(state.train, pending, timer); });

  if (!std::exchange(has_reported_attention_, true)) {
    reporter_.emit(AttentionChosen{session_->model->kernels().attention_back_ends()});
  }
  const double epoch = epochs_done(state_->train.progress, session_->data.train);
  reporter_.emit(StepFinished{.result = result,
                              .epoch = epoch,
                              .plan = engine_->layout().plan(),
                              .ranks = world_.size(),
                              .is_last = finished(),
                              .expert_layers = engine_->layout().spec().expert_layers});
  tracer_.end_step(step(), *engine_, controller_.profiler());
  return result;
}

void Trainer::check_skipped_steps(const StepResult& result) {
  // A dynamic loss scale reaches 1 within 60 halvings, so only a fixed one meets this limit.
  constexpr int64_t most_skipped_in_a_row = 100;
  skipped_in_a_row_ = result.skipped ? skipped_in_a_row_ + 1 : 0;
  if (skipped_in_a_row_ == most_skipped_in_a_row) {
    with_saver(&checkpoints::Saver::try_to_save);
    throw all_skipped(fmt::format("the last {} steps", most_skipped_in_a_row));
  }
}

void Trainer::check_divergence(const StepResult& result) {
  state_.modify([&](State& state) {
    if (checkpoints::observe_loss(state.loss_trend, result.step, result.loss)) {
      const auto kept = state.saver
                            ? state.saver->keep_permanently(checkpoints::last_good_weights(state.loss_trend))
                            : std::nullopt;
      reporter_.emit(LossDiverged{
          .step = result.step, .loss = result.loss, .trend = state.loss_trend, .kept_step = kept});
    }
  });
}

void Trainer::observe_speed(const StepResult& result) {
  controller_.observe_expert_loads(result.expert_loads);
  const auto update = controller_.is_profiling() ? engine_->update_seconds_per_element() : std::nullopt;
  if (const auto seconds =
          controller_.observe(result.seconds - result.reference_seconds, result.work, update)) {
    reporter_.emit(
        PlanChecked{.step = step(), .predicted_seconds = decision_.predicted_seconds, .seconds = *seconds});
  }
}

// The save comes first, as an evaluation can be long.
std::optional<Evaluation> Trainer::save_and_evaluate(bool has_trained) {
  with_saver([&](checkpoints::Saver& saver, const checkpoints::StateView& now) {
    mark_phase(fmt::format("checkpointing after step {}", step()));
    if (has_trained) {
      saver.confirm_last_save(now.loss_trend);
    }
    if (now.is_final && now.evaluation_is_pending) {
      saver.try_to_save(now);
    }
    if (!now.is_final || now.evaluation_is_pending) {
      saver.on_step_boundary(now, /*may_save=*/has_trained && !now.is_final);
    }
  });
  const auto result = view().evaluation_is_pending ? std::optional(evaluate()) : std::nullopt;
  if (const std::optional<checkpoints::Saver>& saver = state_->saver; saver && saver->is_busy()) {
    controller_.ignore_next_step();
  }
  if (finished()) {
    with_saver([&](checkpoints::Saver& saver, const checkpoints::StateView& now) {
      mark_phase(fmt::format("checkpointing after step {}", step()));
      state_.lock().close();
      saver.finish(now);
    });
  }
  return result;
}

Evaluation Trainer::evaluate() {
  Evaluation result;
  with_failure_handling([&] { result = evaluate_sources(*engine_, *session_); });
  state_.modify([&](State& state) {
    reporter_.emit(Evaluated{step(), result});
    state.evaluated_step = step();
    if (state.saver) {
      state.saver->record_validation(view(), result.loss);
    }
  });
  return result;
}

// No checkpoint holds these weights, so their loss is only reported, and takes no part in `keep_best`.
void Trainer::evaluate_base_model() {
  if ((job_.model_folder || job_.initial_weights) && !session_->data.validation.empty()) {
    reporter_.emit(Evaluated{0, evaluate_sources(*engine_, *session_)});
    reporter_.replicate();
  }
}

void Trainer::maybe_replan() {
  bool is_postponed = false;
  if (controller_.has_optional_decision()) {
    with_saver([&](checkpoints::Saver& saver, const checkpoints::StateView& /*now*/) {
      is_postponed = saver.try_to_postpone_release();
    });
  }
  if (controller_.has_decision() && !is_postponed) {
    with_failure_handling([&] { change_plan([&] { return controller_.decide(); }); });
  }
}

void Trainer::change_plan(const std::function<planner::Decision()>& decide) {
  mark_phase(fmt::format("planning after step {}", step()));
  const Stopwatch planning;
  const parallel::Plan before = engine_->layout().plan();
  state_.modify([&](State& state) {
    if (state.saver) {
      state.saver->release_snapshot();
    }
    Engine::retire(std::move(engine_), state.train);
  });
  const planner::Decision decision = decide();
  const Stopwatch switching;
  state_.modify([&](State& state) { switch_to(state, decision); });
  report_zones();
  reporter_.emit(PlanChosen{.step = step(),
                            .decision = decision_,
                            .planning_seconds = planning.seconds(),
                            .switch_seconds = decision_.choice.plan == before ? 0 : switching.seconds()});
  if (controller_.is_learning() && !reporter_.is_silent()) {
    save_profile();
  }
  controller_.record_start(decision_, planning.seconds());
  // A signal may have come meanwhile.
  with_saver([](checkpoints::Saver& saver, const checkpoints::StateView& now) {
    saver.on_step_boundary(now, /*may_save=*/false);
  });
}

Trainer::Trainer(const config::JobFile& file, parallel::Communicator& host, Reporter& reporter,
                 const checkpoints::StartOptions& start)
    : Trainer(start_up(file, start, host, reporter), reporter) {}

Trainer::Trainer(Startup startup, Reporter& reporter)
    : session_(startup.session),
      job_(session_->job),
      world_(session_->world()),
      reporter_(reporter),
      steps_(startup.loader->starting_point().steps),
      controller_(*session_->model,
                  autotune_config(job_, *session_->model, session_->start.generation.job_has_begun,
                                  !startup.is_first_start),
                  session_->resources, {startup.loader->starting_point().progress.step, steps_}, world_),
      tracer_(trace_config(job_), *session_->placement.device, world_, reporter) {
  std::optional<AppliedDecision> applied = switcher().prepare(controller_.first_decision());
  const planner::Decision first = applied->decision;
  const double planning_seconds = since_start_.seconds();
  announce(*session_, steps_, reporter);

  const parallel::Layout layout(session_->model->spec(), first.choice.plan);
  prepare_references(*session_, *startup.loader, layout, startup.base_manifest, reporter);
  state_.modify([&](State& state) {
    state.train = startup.loader->load(layout);
    state.loss_trend = startup.loader->starting_point().loss_trend;
    state.evaluated_step = startup.loader->is_evaluated(startup.validation_data) ? step() : -1;
    if (startup.checkpoints) {
      state.saver.emplace(std::move(startup.base_manifest), startup.validation_data,
                          std::move(startup.checkpoints), world_, reporter.checkpoint_listener());
    }
    state.layout = std::make_unique<parallel::Layout>(layout);
    try {
      start_engine(state, *applied);
    } catch (const parallel::RankOutOfMemory& error) {
      applied.reset();
      switch_to(state, controller_.fall_back(first, error.rank(), first.choice.plan));
    }
  });
  reporter.emit(PlanChosen{.step = step(), .decision = decision_, .planning_seconds = planning_seconds});
  controller_.record_start(decision_, planning_seconds);
  if (startup.is_first_start) {
    evaluate_base_model();
  }

  if (const auto grace = job_.checkpoint ? job_.checkpoint->grace_seconds : std::nullopt) {
    with_saver([&, seconds = *grace](checkpoints::Saver& saver, const checkpoints::StateView& /*now*/) {
      preemption_ = std::make_unique<checkpoints::PreemptionHandler>(
          seconds, state_.lock(), saver, [this] { return view(); }, world_, reporter.checkpoint_listener());
    });
  }
  save_and_evaluate(/*has_trained=*/false);
}

void Trainer::switch_to(State& state, const planner::Decision& decision) {
  switcher().apply(decision, state.train, state.layout,
                   [&](AppliedDecision& applied) { start_engine(state, applied); });
}

void Trainer::start_engine(State& state, AppliedDecision& applied) {
  const planner::Decision& decision = applied.decision;
  switcher().cap_memory(decision, /*strict=*/false);
  const EngineConfig config{.train = job_.train,
                            .optimizer = job_.optimizer,
                            .shuffle = job_.data.shuffle,
                            .references = session_->references.get(),
                            .is_reference = job_.model.lora.has_value()};
  try {
    with_synced_allocations(world_, [&] {
      engine_ = std::make_unique<Engine>(*session_->model, config, *state.layout, state.train,
                                         std::move(applied.groups), world_);
    });
  } catch (const parallel::RankOutOfMemory&) {
    engine_.reset();
    detach_from_working_weights(state.train.weights());
    throw;
  }
  decision_ = decision;
  if (decision.cause != planner::DecisionCause::only_plan) {
    engine_->guard_next_step();
  }
  if (decision.cause != planner::DecisionCause::trial) {
    tracer_.trace_for_report(std::min(step() + 2, steps_),
                             engine_->program());  // The first step is not typical.
  }
  if (state.saver && decision.snapshot_fits && !finished()) {
    state.saver->reserve_snapshot(view());
  }
}

// Every node's output folder gets a copy, so that a resume on any of them starts from it.
void Trainer::save_profile() {
  const std::string text = ask_first_rank(world_, [&] { return to_text(controller_.stored_profile()); });
  try {
    if (reporter_.writes_to_folder()) {
      write_text(job_.output_dir / profile_file, text);
    }
  } catch (const Error& error) {
    reporter_.emit(Warning{error.what()});
  }
  if (decision_.cause == planner::DecisionCause::trial) {
    return;
  }
  if (const std::string remark = controller_.profiler().write_to_cache(text); !remark.empty()) {
    reporter_.emit(Note{remark});
  }
}

void Trainer::report_zones() {
  const std::string zones = planner::zones_text(controller_.profiler().profile());
  if (std::exchange(reported_zones_, zones) != zones && !zones.empty()) {
    reporter_.emit(Note{"slower links divide the nodes into the zones " + zones});
  }
}

// After non-finite values, the last checkpoint is set aside unless a good step has followed it. After an
// error on one rank, such as bad data or having no plan left that fits, the weights are still good, so they
// are saved.
void Trainer::with_failure_handling(const std::function<void()>& work) {
  try {
    work();
  } catch (const NumericalFailure& error) {
    with_saver([&](checkpoints::Saver& saver, const checkpoints::StateView& /*now*/) {
      throw NumericalFailure(error.what() + saver.quarantine(step()));
    });
    throw;
  } catch (const parallel::RankError&) {
    with_saver(&checkpoints::Saver::try_to_save);
    throw;
  }
}

// It does nothing if the job keeps no checkpoints.
void Trainer::with_saver(const std::function<void(checkpoints::Saver&, const checkpoints::StateView&)>& use) {
  state_.modify([&](State& state) {
    if (state.saver) {
      use(*state.saver, view());
    }
  });
}

checkpoints::StateView Trainer::view() const {
  const int64_t every = job_.train.eval_every;
  const bool is_due = finished() || (every > 0 && step() % every == 0);
  return {.state = state_->train,
          .layout = *state_->layout,
          .loss_trend = state_->loss_trend,
          .evaluation_is_pending =
              is_due && !session_->data.validation.empty() && state_->evaluated_step != step(),
          .is_final = finished()};
}

PlanSwitcher Trainer::switcher() { return {*session_->model, session_->placement, controller_}; }

}  // namespace braid::runtime
