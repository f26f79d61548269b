#include "checkpoints/saver.h"

#include <fmt/ranges.h>

#include <ctime>

#include "checkpoints/divergence.h"
#include "checkpoints/format/shards.h"
#include "parallel/comm/agreement.h"
#include "support/heartbeat.h"
#include "support/object_store.h"
#include "support/signals.h"

namespace braid::checkpoints {
namespace {

// With `every = "auto"`, saving takes at most about a twentieth of the time.
constexpr double interval_per_save = 20;
constexpr double shortest_interval = 10;
constexpr double longest_interval = 30 * 60;

// Until a save has been timed: all its copies, in fp32, through one slow disk.
double guess_seconds(const Manifest& base_manifest, const CheckpointConfig& config,
                     const StorageView& storage) {
  constexpr double bytes_per_second = 100e6;
  double elements = 0;
  for (const auto& [name, shape] : base_manifest.shapes) {
    elements +=
        static_cast<double>(element_count(shape)) * static_cast<double>(base_manifest.stored_fields(name));
  }
  const int copies = std::min(config.replicas, storage.site_count()) + (config.shared_dir ? 1 : 0);
  return elements * static_cast<double>(sizeof(float) * copies) / bytes_per_second;
}

bool is_multiple(int64_t number, int64_t period) { return period > 0 && number % period == 0; }

}  // namespace

Saver::Saver(Manifest base_manifest, std::string validation_data, std::unique_ptr<CheckpointManager> manager,
             parallel::Communicator& world, CheckpointListener listener)
    : config_(manager->config()),
      base_manifest_(std::move(base_manifest)),
      validation_data_(std::move(validation_data)),
      manager_(std::move(manager)),
      world_(world),
      channel_(world.on_channel(parallel::Channel::saving)),
      emit_(std::move(listener)),
      unrepaired_steps_(manager_->older_steps()),
      lowest_validation_loss_(manager_->lowest_validation_loss(validation_data_)),
      pruning_is_pending_(base_manifest_.number > 0),
      expected_seconds_(guess_seconds(base_manifest_, config_, *manager_->storages().front())),
      automatic_interval_(shortest_interval) {
  manager_->start_uploader();
}

Saver::~Saver() {
  if (background_.valid()) {
    background_.wait();
  }
}

void Saver::in_background(std::function<void()> task) {
  background_ = std::async(std::launch::async,
                           [this, earlier = std::move(background_), task = std::move(task)]() mutable {
                             try {
                               if (earlier.valid()) {
                                 earlier.get();
                               }
                               // It may hold the snapshot, which must not last as long as the future.
                               std::exchange(task, nullptr)();
                             } catch (...) {
                               has_failed_ = true;
                               throw;
                             }
                           });
}

void Saver::wait() {
  if (background_.valid()) {
    background_.get();
  }
}

void Saver::reserve_snapshot(const StateView& view) {
  std::string refusal;
  try {
    snapshot_.emplace(owned_buffers(view.state, view.layout, world_.rank()));
  } catch (const std::exception& error) {
    refusal = error.what();
  }
  for (const std::string& theirs : gather_text(world_, refusal.substr(0, refusal.find('\n')))) {
    if (theirs.empty()) {
      continue;
    }
    snapshot_.reset();
    return emit_(
        Warning{"saves will pause training, as a rank was refused the memory for a snapshot: " + theirs});
  }
  in_background([this] {
    if (snapshot_) {
      snapshot_->touch();
    }
  });
}

void Saver::release_snapshot() {
  wait();
  is_release_pending_ = false;
  snapshot_.reset();
}

RetentionPolicy Saver::retention(std::optional<int64_t> last_good_step) const {
  return {.count = config_.keep, .every = config_.keep_every, .last_good_step = last_good_step};
}

void Saver::confirm_last_save(const parallel::LossTrend& trend) {
  has_trained_ = true;
  unconfirmed_step_.reset();
  if (std::exchange(pruning_is_pending_, false)) {
    in_background([this, kept = retention(last_good_weights(trend))] {
      manager_->copy_best_to_shared_dir();
      manager_->prune(kept);
    });
  }
}

// A resumed checkpoint is not quarantined, as a change to the job may be to blame.
std::string Saver::quarantine(int64_t step) {
  wait();
  if (step > 0 && !has_trained_) {
    return fmt::format(
        "\n  If the checkpoint of step {} is itself the cause, go back to an earlier one with --resume-from",
        step);
  }
  const auto aside = unconfirmed_step_ == step ? manager_->set_aside(step) : std::nullopt;
  if (!aside) {
    return "";
  }
  return fmt::format("\n  The checkpoint of step {} holds the weights that gave it, so it is set aside as {}",
                     step, aside->string());
}

std::optional<int64_t> Saver::keep_permanently(int64_t step) {
  wait();
  return manager_->keep_permanently(step);
}

void Saver::record_validation(const StateView& view, double loss) {
  const int64_t step = view.state.progress.step;
  if (loss < lowest_validation_loss_) {
    const bool needs_save = config_.keep_best && has_trained_ && unconfirmed_step_ != step;
    if (needs_save && on_any_rank(world_, is_awaiting_bucket())) {
      return emit_(Warning{
          fmt::format("step {} has the lowest validation loss, but is not saved, as the bucket is still "
                      "taking the last save. "
                      "To keep every best step, save to a disk, and put the bucket in checkpoint.shared_dir",
                      step)});
    }
    lowest_validation_loss_ = loss;
    if (needs_save) {
      start_save(view);
    }
  }
  in_background([this, step, loss] { manager_->record_validation(step, {loss, validation_data_}); });
}

Saver::BoundaryStatus Saver::agree_on_status() {
  const bool is_saving =
      background_.valid() && background_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  const auto flag = [](bool value) { return value ? 1.0 : 0.0; };
  const std::vector<double> largest =
      largest_of(world_, {static_cast<double>(stop_request().value_or(StopRequest()).signal), flag(is_saving),
                          flag(has_failed_), flag(manager_->is_taken_over()), flag(interval_has_passed()),
                          flag(manager_->saves_to_bucket()), flag(is_awaiting_bucket()),
                          flag(manager_->is_uploading()), flag(manager_->has_pending_upload())});
  return {.signal = static_cast<int>(largest[0]),
          .is_saving = largest[1] > 0,
          .has_failed = largest[2] > 0,
          .is_taken_over = largest[3] > 0,
          .interval_has_passed = largest[4] > 0,
          .saves_to_bucket = largest[5] > 0,
          .is_awaiting_bucket = largest[6] > 0,
          .is_uploading = largest[7] > 0,
          .has_pending_upload = largest[8] > 0};
}

void Saver::on_step_boundary(const StateView& view, bool may_save) {
  const BoundaryStatus status = agree_on_status();
  is_busy_ = status.is_saving;
  if (status.has_failed) {
    wait();  // It throws the failure.
  }
  if (status.is_taken_over) {
    throw AgreedError(ExitStatus::failed, fmt::format("another job has taken over the checkpoints in {}, as "
                                                      "this one seemed to have gone; so this one stops",
                                                      config_.bucket().value_or(config_.dir).string()));
  }
  if (status.signal != 0) {
    throw AgreedError(status_after(status.signal), stop(view, status.signal, /*abandons_work=*/false));
  }
  const bool is_wanted = status.interval_has_passed || (config_.is_automatic && view.evaluation_is_pending);
  const int64_t step = view.state.progress.step;
  is_postponed_ |= may_save && is_multiple(step, config_.every);
  const bool is_due = (is_postponed_ && !status.is_awaiting_bucket) || (is_wanted && !is_busy_);
  const bool saves = may_save && ((is_due && !is_release_pending_) || is_multiple(step, config_.keep_every));
  saves_to_bucket_ = status.saves_to_bucket;
  if (saves) {
    start_save(view);
  } else if (status.has_pending_upload && !status.is_uploading && !is_busy_) {
    in_background([this] { manager_->start_upload(); });
  }
  if (saves || (may_save && !is_busy_)) {
    repair_one_older();
  }
}

// Permanent and best saves cannot be held back, and might otherwise postpone a release for ever.
bool Saver::try_to_postpone_release() {
  const bool is_overdue = is_release_pending_ && saves_when_postponed_ != base_manifest_.number;
  is_release_pending_ = is_busy_ && saves_to_bucket_ && !is_overdue;
  saves_when_postponed_ = base_manifest_.number;
  return is_release_pending_;
}

// One at a time, so that no save waits long for them.
void Saver::repair_one_older() {
  if (unrepaired_steps_.empty()) {
    return;
  }
  in_background([this, step = unrepaired_steps_.back()] { manager_->repair_older(step); });
  unrepaired_steps_.pop_back();
  is_busy_ = true;
}

bool Saver::interval_has_passed() const {
  const auto interval = config_.is_automatic ? automatic_interval_.load() : config_.every_seconds;
  return interval && since_save_.seconds() >= *interval;
}

CheckpointManager::Request Saver::request_for(const StateView& view, const Snapshot* snapshot) {
  ++base_manifest_.number;
  CheckpointManager::Request request{base_manifest_, view.layout,
                                     owned_buffers(view.state, view.layout, world_.rank())};
  if (snapshot != nullptr) {
    request.buffers = snapshot->take(request.buffers);
  }
  std::ranges::copy(frozen_buffers(base_manifest_, view.state, view.layout, world_.rank()),
                    std::back_inserter(request.buffers));
  request.manifest.time = std::time(nullptr);
  request.manifest.progress = view.state.progress;
  request.manifest.evaluation_is_pending = view.evaluation_is_pending;
  request.manifest.loss_trend = view.loss_trend;
  request.is_permanent = view.is_final || is_multiple(view.state.progress.step, config_.keep_every);
  request.to_shared_dir = request.is_permanent || is_multiple(base_manifest_.number, config_.shared_every);
  return request;
}

void Saver::start_save(const StateView& view) {
  const Stopwatch began;
  if (!snapshot_ || is_writing_) {
    wait();
  }
  since_save_ = {};
  is_postponed_ = false;
  unconfirmed_step_ = view.state.progress.step;
  pruning_is_pending_ = true;
  CheckpointManager::Request request = request_for(view, snapshot_ ? &*snapshot_ : nullptr);
  const auto write_or_warn = [this, began](const CheckpointManager::Request& saved,
                                           std::optional<double> pause_seconds) {
    for (const std::string& cause : write(saved, began, pause_seconds)) {
      emit_(Warning{cause + "\n  Training goes on, and earlier checkpoints are intact."});
    }
    is_writing_ = false;
    manager_->start_upload();
  };
  if (!snapshot_) {
    return write_or_warn(request, std::nullopt);
  }
  is_busy_ = true;
  is_writing_ = true;
  in_background([write_or_warn, request = std::move(request), pause = began.seconds()] {
    write_or_warn(request, pause);
  });
}

std::vector<std::string> Saver::write(const CheckpointManager::Request& request, const Stopwatch& began,
                                      std::optional<double> pause_seconds) {
  const Stopwatch writing;
  const int64_t step = request.manifest.progress.step;
  const CheckpointManager::SaveResult result = manager_->save(request);
  const std::vector<double> seconds =
      largest_of(*channel_, {pause_seconds.value_or(began.seconds()), began.seconds(), writing.seconds()});
  for (const std::string& cause : result.failures) {
    emit_(CheckpointFailed{step, cause});
  }
  if (result.bytes == 0) {
    return result.failures;
  }
  mark_saved(step);
  // A last save also goes to the shared folder, so one that did not would underestimate it.
  if (result.is_in_shared_dir == config_.shared_dir.has_value()) {
    expected_seconds_ = seconds[2];
  }
  // The quicker of the last two, as one stall of a disk should not put the next save far off.
  const double before = std::exchange(last_save_seconds_, seconds[2]);
  const double typical = before > 0 ? std::min(before, seconds[2]) : seconds[2];
  automatic_interval_ = std::clamp(interval_per_save * typical, shortest_interval, longest_interval);
  emit_(CheckpointSaved{.step = step,
                        .bytes = result.bytes,
                        .pause_seconds = seconds[0],
                        .seconds = seconds[1],
                        .is_in_shared_dir = result.is_in_shared_dir,
                        .branch = manager_->run().branch_at(step)});
  return result.failures;
}

std::vector<std::string> Saver::save_in_foreground(const StateView& view, bool uploads) {
  const Stopwatch began;
  wait();
  const int64_t step = view.state.progress.step;
  std::vector<std::string> failures;
  if (step > 0 && !manager_->has(step)) {
    CheckpointManager::Request request = request_for(view);
    request.to_shared_dir = true;
    request.is_last = true;
    // The state will not change again. But each copy from a GPU would wait behind the work of an abandoned
    // step.
    if (snapshot_ && !request.buffers.empty() && !request.buffers.front().is_cpu()) {
      request.buffers = snapshot_->take(request.buffers);
    }
    failures = write(request, began, std::nullopt);
  }
  if (!uploads || !failures.empty()) {
    return failures;
  }
  const std::optional<std::string> cause = manager_->finish_uploads(/*copies_older=*/false);
  return cause ? std::vector{*cause} : failures;
}

void Saver::try_to_save(const StateView& view) {
  if (has_trained_) {
    unconfirmed_step_ = view.state.progress.step;
  }
  save_in_foreground(view, /*uploads=*/true);
}

void Saver::save_or_throw(const StateView& view, bool uploads) {
  const std::vector<std::string> failures = save_in_foreground(view, uploads);
  if (failures.empty()) {
    return;
  }
  throw AgreedError(ExitStatus::failed, fmt::format("{}\n  Earlier checkpoints are intact. Fix that, and "
                                                    "run the job again to go on from the newest.",
                                                    fmt::join(failures, "\n  ")));
}

void Saver::finish(const StateView& view) {
  save_or_throw(view, /*uploads=*/true);
  // The step may have been saved before it became the last.
  if (!has_trained_) {
    manager_->keep_permanently(view.state.progress.step);
  }
  manager_->copy_best_to_shared_dir();
  const parallel::LossTrend& trend = view.loss_trend;
  const auto last_good_step = trend.high_steps > 0 ? std::optional(last_good_weights(trend)) : std::nullopt;
  if (has_trained_) {
    manager_->prune(retention(last_good_step));
  }
  manager_->finish_uploads(/*copies_older=*/true);
  for (const int64_t step : unrepaired_steps_) {
    manager_->repair_older(step);
  }
  manager_.reset();
}

// No step will show that this checkpoint is sound, so the one before it stays.
std::string Saver::stop(const StateView& view, int signal, bool abandons_work) {
  const int64_t step = view.state.progress.step;
  // After a regrouping, the next generation uploads the checkpoint while it trains.
  const bool uploads = signal != regroup_signal;
  {
    const double elapsed = stop_request().value_or(StopRequest()).seconds_ago;
    // `shared_dir` is written second, so waiting for a bucket in `dir` would use up its time.
    const bool waits = uploads && !(config_.shared_dir && is_in_bucket(config_.dir));
    const WaitingOutOutages within_grace(waits ? config_.grace_seconds.value_or(0) - elapsed : 0);
    save_or_throw(view, uploads);
  }
  RetentionPolicy kept = retention(last_good_weights(view.loss_trend));
  kept.count = std::max<int64_t>(2, kept.count);
  if (!config_.grace_seconds) {
    manager_->copy_best_to_shared_dir();
  }
  if (has_trained_) {
    manager_->prune(kept);
  }
  if (uploads) {
    manager_->finish_uploads(/*copies_older=*/!config_.grace_seconds);
  }
  const char* where = manager_->is_only_on_nodes() ? " on the nodes' own disks, so keep those" : "";
  manager_.reset();
  if (signal != regroup_signal) {
    emit_(Preempted{.step = step, .signal = signal, .abandons_work = abandons_work});
  }
  // A launcher may kill the other ranks as soon as one has left.
  barrier(*channel_);
  if (signal == regroup_signal) {
    return "";
  }
  return fmt::format(
      "stopped by {} {}", stop_signal_name(signal),
      step > 0 ? fmt::format("after step {}, which is saved{}; run the same command to go on", step, where)
               : "before the first step had ended, so there was nothing to save");
}

}  // namespace braid::checkpoints
