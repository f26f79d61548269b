#include "runtime/engine/engine.h"

#include <ATen/ops/zeros.h>

#include <cmath>
#include <span>

#include "parallel/comm/agreement.h"
#include "support/error.h"
#include "support/heartbeat.h"
#include "support/stopwatch.h"

namespace braid::runtime {
namespace {

void require_finite(double value, const char* subject, int64_t step) {
  if (std::isfinite(value)) {
    return;
  }
  throw NumericalFailure(fmt::format(
      "the {} is non-finite ({}) at step {}, so training has stopped, and nothing more is saved. {}", subject,
      std::isnan(value) ? "NaN" : "infinite", step,
      step > 1 ? "Lower optimizer.lr, or lengthen lr_schedule.warmup_steps"
               : "Check the data and the first weights, or lower optimizer.lr"));
}

parallel::TrainState& with_moments_in_place(parallel::TrainState& state, const parallel::Plan& plan,
                                            const kernels::Device& device) {
  for (size_t slot = 1; plan.offload && device.is_gpu() && slot < state.slots.size(); ++slot) {
    for (at::Tensor& shard : state.slots[slot]) {
      if (!shard.defined()) {
        continue;
      }
      shard = device.page_locked(shard);
      kernels::cpu_device().trim_memory();
    }
  }
  return state;
}

// Single numbers that the model's last block leaves, summed over micro-batches on the device.
class NamedSums {
 public:
  // `sums` has an element for each name.
  NamedSums(std::vector<std::string> names, at::Tensor sums)
      : names_(std::move(names)), sums_(std::move(sums)) {}

  void operator()(const MicroBatch& /*data*/, const Values& results) const {
    for (int64_t index = 0; index < std::ssize(names_); ++index) {
      sums_[index].add_(results.at(names_[index]));
    }
  }

 private:
  std::vector<std::string> names_;
  at::Tensor sums_;
};

// The first of `sums` are those of `names`.
NamedMetrics means_of(const std::vector<std::string>& names, std::span<const double> sums, int64_t targets) {
  NamedMetrics means;
  for (size_t index = 0; index < names.size(); ++index) {
    means.emplace_back(names[index], sums[index] / static_cast<double>(std::max<int64_t>(1, targets)));
  }
  return means;
}

}  // namespace

Engine::Engine(const Model& model, const EngineConfig& config, parallel::Layout layout,
               parallel::TrainState& state, PlanGroups&& groups, parallel::Communicator& world)
    : config_(config),
      world_(world),
      device_(model.device()),
      kernels_(model.kernels()),
      layout_(std::move(layout)),
      state_(with_moments_in_place(state, layout_.plan(), device_)),
      buffers_(layout_, world.rank(), state.weights()),
      executor_(model, layout_, buffers_, std::move(groups)),
      training_(&program_for(parallel::Purpose::train, layout_.plan().micro_batch_count(config.train.batch))),
      loader_(layout_, world.rank(), config.train.batch),
      updater_(config_.optimizer, config.train.batch, layout_, state_, buffers_, device_) {}

PendingStep Engine::forward_backward(const data::Mix& data, StepHyperparameters hyperparameters,
                                     StepTimer* timer) {
  const Stopwatch began;
  is_guarded_ = std::exchange(guards_next_step_, false);
  reference_seconds_ = 0;
  const int64_t retries_before = device_.allocator_retries();
  const parallel::Progress& progress = state_.progress;
  mark_phase(fmt::format("step {}", progress.step + 1));
  mark_action("reading data");
  std::vector<int64_t> cursors = progress.cursors;
  const data::Batch batch =
      take_batch(data.draw(cursors, config_.train.batch, config_.shuffle, progress.seed));
  std::vector<int64_t> ahead = cursors;
  loader_.prefetch(data.draw(ahead, config_.train.batch, config_.shuffle, progress.seed));

  StepResult result{.step = progress.step + 1,
                    .lr = hyperparameters.lr,
                    .samples = batch.samples,
                    .targets = batch.targets,
                    .work = batch.work,
                    .input_tokens = batch.input_tokens};
  if (layout_.spec().precision == Precision::fp16) {
    // A fixed scale is the job's, so that a resume can lower it.
    const bool is_carried_over = progress.loss_scale && config_.train.loss_scale_window > 0;
    result.loss_scale = is_carried_over ? progress.loss_scale->value : config_.train.loss_scale;
  }
  const double scale = result.loss_scale.value_or(1);
  const std::vector<std::string> metrics = layout_.spec().metric_names();
  const at::Tensor totals = zeros_on_device(2 + std::ssize(metrics));
  RoutingTotals routing = zero_routing_totals();
  training_ = &program_for(parallel::Purpose::train, batch.micro_batch_count());
  run(*training_, batch, totals[0],
      {.key = RandomKey(progress.seed).with("dropout").with(result.step),
       .loss_scale = scale,
       .timer = timer,
       .on_results = NamedSums(metrics, totals.slice(0, 2)),
       .routing_totals = &routing});
  if (timer != nullptr) {
    timer->start_next();
  }
  mark_action("gradient norm");
  allocating([&] { add_owned_squares(totals[1]); });
  const std::vector<double> sums = sum_over_ranks(totals);
  result.loss = sums[0] / static_cast<double>(std::max<int64_t>(1, batch.targets));
  result.grad_norm = std::sqrt(sums[1]) / scale;
  result.metrics = means_of(metrics, std::span(sums).subspan(2), batch.targets);
  if (routing.counts.defined()) {
    report_routing(routing, result);
  }
  Update update = update_for(result, hyperparameters);
  is_guarded_ = false;

  return {.result = result,
          .update = std::move(update),
          .cursors = std::move(cursors),
          .began = began,
          .earlier_allocator_retries = retries_before};
}

StepResult Engine::update(parallel::TrainState& state, const PendingStep& step, StepTimer* timer) {
  StepResult result = step.result;
  parallel::Progress& progress = state.progress;
  check_overflow(result, progress);
  if (timer != nullptr) {
    timer->start_next();
  }
  mark_action("update");
  if (!result.skipped) {
    updater_.apply(step.update);
    progress.updates = step.update.number;
  }
  if (timer != nullptr) {
    timer->stop();
  }
  progress.step = result.step;
  progress.cursors = step.cursors;

  const std::vector<double> largest =
      largest_of(world_, {step.began.seconds(), static_cast<double>(device_.peak_bytes()),
                          static_cast<double>(device_.allocator_retries() - step.earlier_allocator_retries),
                          reference_seconds_});
  result.seconds = largest[0];
  result.reference_seconds = largest[3];
  result.peak_bytes = static_cast<int64_t>(largest[1]);
  result.allocator_retries = static_cast<int64_t>(largest[2]);
  return result;
}

const parallel::Program& Engine::program_for(parallel::Purpose purpose, int micro_batches) {
  const auto [entry, is_new] = programs_.try_emplace({purpose, micro_batches});
  if (is_new) {
    entry->second = parallel::compile(layout_, micro_batches, purpose);
  }
  return entry->second;
}

data::Batch Engine::take_batch(const std::vector<data::Draw>& draws) {
  data::Batch batch = load_batch(draws);
  if (layout_.spec().dpo_beta) {
    if (!std::ranges::all_of(draws, [&](const data::Draw& draw) { return config_.references->has(draw); })) {
      add_references(batch, draws);
    }
    config_.references->attach_to(batch, draws);
  }
  return batch;
}

void Engine::compute_references(const std::vector<data::Draw>& pairs) { take_batch(pairs); }

void Engine::add_references(const data::Batch& batch, const std::vector<data::Draw>& draws) {
  if (!config_.is_reference) {
    throw AgreedError(ExitStatus::bad_input,
                      "the model reads the pairs differently than DPO's reference model does; give both the "
                      "same tokenizer");
  }
  const Stopwatch computing;
  const at::Tensor values = zeros_on_device(2 * batch.samples).view({-1, 2});
  const auto keep = [&](const MicroBatch& micro, const Values& results) {
    const at::Tensor pairs = results.at(log_probabilities_value).view({-1, 2});
    for (int64_t pair = 0; pair < std::ssize(micro.places); ++pair) {
      values[micro.places[pair]].copy_(pairs[pair]);
    }
  };
  run_forward(batch, zeros_on_device(1)[0], {.uses_adapters = false, .on_results = keep});
  config_.references->add(draws, sum_over_ranks(values));
  reference_seconds_ += computing.seconds();
}

void Engine::run(const parallel::Program& program, const data::Batch& batch, const at::Tensor& loss,
                 Executor::Options options) {
  if (!is_guarded_) {
    return executor_.run(program, batch, loss, options);
  }
  StepGuard guard(layout_.mesh(), executor_.groups());
  options.guard = &guard;
  executor_.run(program, batch, loss, options);
  require_memory(world_, guard.has_run_out());
}

// For `work` that does not communicate.
void Engine::allocating(const std::function<void()>& work) const {
  if (is_guarded_) {
    with_synced_allocations(world_, work);
  } else {
    work();
  }
}

void Engine::run_forward(const data::Batch& batch, const at::Tensor& loss, const Executor::Options& options) {
  run(program_for(parallel::Purpose::evaluate, batch.micro_batch_count()), batch, loss, options);
}

// All ranks learn of bad data together, and before the step, so that the state can still be saved.
data::Batch Engine::load_batch(const std::vector<data::Draw>& draws) {
  data::Batch batch;
  std::exception_ptr refusal;
  allocating([&] {
    try {
      batch = loader_.take(draws);
    } catch (const Error& error) {
      if (error.status() != ExitStatus::bad_input) {
        throw;
      }
      refusal = std::current_exception();
    }
  });
  if (!on_any_rank(world_, refusal != nullptr)) {
    return batch;
  }
  with_synced_errors(world_, [&] {
    if (refusal) {
      std::rethrow_exception(refusal);
    }
  });
  return batch;
}

std::optional<double> Engine::update_seconds_per_element() const {
  const int64_t elements = layout_.held_elements(layout_.mesh().place_of(world_.rank()).stage);
  const std::optional<double> seconds = updater_.seconds();
  if (!seconds || elements == 0) {
    return std::nullopt;
  }
  return *seconds / static_cast<double>(elements);
}

Update Engine::update_for(const StepResult& result, StepHyperparameters hyperparameters) {
  Update update{hyperparameters,
                clip_factor(result.grad_norm, config_.train.clip) / result.loss_scale.value_or(1),
                state_.progress.updates + 1};
  if (config_.optimizer.type == config::OptimizerType::lamb && std::isfinite(result.grad_norm)) {
    at::Tensor squares;
    allocating([&] { squares = updater_.owned_trust_squares(update); });
    update.trust = trust_ratios(config_.optimizer, sum_over_ranks(squares));
  }
  return update;
}

// Every rank has the same sums, and so comes to the same verdict. The scale plays no part in the forward
// pass, so lowering it cannot fix a loss that is not finite.
void Engine::check_overflow(StepResult& result, parallel::Progress& progress) const {
  require_finite(result.loss, "loss", result.step);
  result.skipped = !std::isfinite(result.grad_norm) && result.loss_scale > 1;
  if (!result.skipped) {
    require_finite(result.grad_norm, "gradient's norm", result.step);
  }
  if (!result.loss_scale) {
    return;
  }
  const int64_t clean_steps = progress.loss_scale ? progress.loss_scale->clean_steps : 0;
  progress.loss_scale =
      next_loss_scale({*result.loss_scale, clean_steps}, result.skipped, config_.train.loss_scale_window);
}

Score Engine::evaluate(const std::vector<std::unique_ptr<Dataset>>& data, Range samples) {
  const auto batch_from = [&](int64_t first) {
    const Range batch{samples.begin + first, samples.begin + first + config_.train.batch};
    return data::draw_in_order(data, intersect(batch, samples), state_.progress.seed);
  };
  mark_phase(fmt::format("the evaluation after step {}", state_.progress.step));
  const bool counts_hits = layout_.spec().counts_hits();
  const std::vector<std::string> metrics = layout_.spec().metric_names();
  std::vector<std::string> summed = metrics;
  if (counts_hits) {
    summed.emplace_back(hits_value);
  }
  const at::Tensor totals = zeros_on_device(1 + std::ssize(summed));
  int64_t targets = 0;
  std::vector<data::Draw> draws = batch_from(0);
  for (int64_t next = config_.train.batch; !draws.empty(); next += config_.train.batch) {
    const data::Batch batch = take_batch(std::exchange(draws, batch_from(next)));
    if (!draws.empty()) {
      loader_.prefetch(draws);
    }
    run_forward(batch, totals[0], {.on_results = NamedSums(summed, totals.slice(0, 1))});
    targets += batch.targets;
  }
  const std::vector<double> sums = sum_over_ranks(totals);
  const auto count = static_cast<double>(std::max<int64_t>(1, targets));
  require_finite(sums[0], "validation loss", state_.progress.step);
  return {.loss = sums[0] / count,
          .accuracy = counts_hits ? std::optional(sums.back() / count) : std::nullopt,
          .metrics = means_of(metrics, std::span(sums).subspan(1), targets),
          .samples = samples.size(),
          .targets = targets};
}

at::Tensor Engine::zeros_on_device(int64_t count) const {
  at::Tensor zeros;
  allocating([&] { zeros = at::zeros({count}, at::device(device_.id()).dtype(at::kDouble)); });
  return zeros;
}

std::vector<double> Engine::sum_over_ranks(const at::Tensor& numbers) {
  const at::Tensor on_host = numbers.cpu();
  const auto* first = on_host.const_data_ptr<double>();
  return sum_of(world_, {first, first + on_host.numel()});
}

// They are undefined if the model has no experts.
RoutingTotals Engine::zero_routing_totals() const {
  RoutingTotals totals;
  if (const ModelSpec& spec = layout_.spec(); !spec.expert_layers.empty()) {
    totals.balance_loss = zeros_on_device(1)[0];
    allocating([&] {
      totals.counts = at::zeros({std::ssize(spec.expert_layers), spec.expert_count()}, at::kDouble);
    });
  }
  return totals;
}

void Engine::report_routing(const RoutingTotals& totals, StepResult& result) {
  const double balance_loss = sum_over_ranks(totals.balance_loss).front() /
                              static_cast<double>(result.samples * totals.counts.size(0));
  world_.all_reduce(totals.counts).wait();
  result.expert_loads = expert_loads(layout_.spec(), totals.counts);
  const auto [least, most] = load_range(result.expert_loads);
  result.metrics.insert(
      result.metrics.end(),
      {{"balance_loss", balance_loss}, {"max_expert_load", most}, {"min_expert_load", least}});
}

void Engine::add_owned_squares(const at::Tensor& sum) const {
  for (int bucket = 0; bucket < layout_.spec().bucket_count(); ++bucket) {
    for (const parallel::Piece& piece : buffers_.layout_of(bucket).owned_pieces) {
      if (layout_.spec().buckets[bucket].is_frozen ||
          layout_.spec().parameters[piece.parameter].is_statistic) {
        continue;
      }
      kernels_.add_squares(sum, gradients()[bucket].narrow(0, piece.offset, piece.area.size()));
    }
  }
}

void Engine::retire(std::unique_ptr<Engine> engine, parallel::TrainState& state) {
  const kernels::Device& device = engine->device_;

  engine.reset();
  detach_from_working_weights(state.weights());
  device.trim_memory();
}

}  // namespace braid::runtime
