#include "checkpoints/uploader.h"

#include <ranges>

#include "checkpoints/storage/search.h"
#include "support/first_error.h"
#include "support/object_store.h"
#include "support/stopwatch.h"

namespace braid::checkpoints {

Uploader::Uploader(Config config, StorageView source, std::optional<Store> store,
                   std::optional<int64_t> intact_step)
    : config_(std::move(config)), source_(std::move(source)), store_(std::move(store)) {
  config_.terms.on_refusal = [this] { was_refused_ = true; };
  if (store_) {
    opened_ = &*store_;
  }
  if (intact_step) {
    intact_steps_.insert(*intact_step);
  }
}

Uploader::~Uploader() {
  cancellation_.request_stop();
  if (work_.valid()) {
    work_.wait();
  }
}

bool Uploader::is_taken_over() const {
  const Store* opened = opened_;
  return was_refused_ || (opened != nullptr && opened->is_taken_over());
}

void Uploader::start(Goal goal) {
  wait();
  is_running_ = true;
  work_ = std::async(std::launch::async, [this, goal = std::move(goal)] {
    const CancellableRequests scope(cancellation_.get_token());
    FirstError error;
    error.attempt([&] {
      if (const auto cause = run(goal)) {
        config_.emit(Warning{*cause + "\n  Training goes on, and the next save is uploaded."});
      }
    });
    is_running_ = false;
    error.rethrow();
  });
}

void Uploader::wait() {
  if (work_.valid()) {
    work_.get();
  }
}

std::optional<std::string> Uploader::run(const Goal& goal) {
  is_behind_ = goal.newest && (is_behind_ || goal.wants_newest);
  try {
    store();
    if (goal.newest && is_behind_) {
      copy(*goal.newest);
    }
    is_behind_ = false;
    const Annotations annotations = annotations_in(source_);
    copy_annotations(annotations);
    copy_annotations(goal.annotations);
    prune(goal);
    if (goal.copies_older) {
      copy_older(goal, annotations);
    }
  } catch (const AgreedError& error) {
    if (on_any_rank(source_.group(), cancellation_.stop_requested())) {
      return std::nullopt;
    }
    if (goal.newest && is_behind_) {
      std::string cause =
          fmt::format("step {} is not saved in {}: {}", *goal.newest, config_.dir.string(), error.what());
      config_.emit(CheckpointFailed{*goal.newest, cause});
      return cause;
    }
    config_.emit(
        Warning{fmt::format("{} could not be brought up to date: {}", config_.dir.string(), error.what())});
  }
  return std::nullopt;
}

Store& Uploader::store() {
  if (!store_) {
    Store opened(StorageView::shared(config_.dir, source_.group()), 1, config_.terms);
    opened.open_run(source_.run().value_or(Run()));
    opened_ = &store_.emplace(std::move(opened));
  }
  if (!has_listed_) {
    stored_ = annotations_in(store_->storage());
    has_listed_ = true;
  }
  return *store_;
}

// An earlier generation, or an attempt that seemed to fail, may have saved it.
bool Uploader::holds_intact(int64_t step) {
  if (!intact_steps_.contains(step) &&
      newest_intact({&store().storage()}, step_name(step), VerifyLevel::one_copy).found) {
    intact_steps_.insert(step);
    stored_.try_emplace(step);
  }
  return intact_steps_.contains(step);
}

bool Uploader::is_known_to_hold(int64_t step) {
  try {
    return holds_intact(step);
  } catch (const AgreedError&) {
    return false;
  }
}

void Uploader::copy(int64_t step) {
  const Stopwatch copying;
  if (holds_intact(step)) {
    return;
  }
  const CheckpointInfo found = inspect(source_, step_name(step), VerifyLevel::sizes).front();
  if (!found.is_intact()) {
    throw AgreedError(ExitStatus::failed, describe_problems(found, source_).front());
  }
  with_synced_errors(source_.group(), config_.save_history);
  store().copy_from(source_, found);
  intact_steps_.insert(step);
  stored_[step] = found.annotations();
  config_.emit(CheckpointUploaded{
      .step = step, .bytes = found.manifest.bytes(), .seconds = copying.seconds(), .dir = config_.dir});
}

void Uploader::copy_annotations(const Annotations& wanted) {
  for (const auto& [step, files] : wanted) {
    for (const auto& [file, text] : stored_.contains(step) ? files : FileSet()) {
      if (FileSet& stored = stored_[step]; !stored.contains(file) || stored[file] != text) {
        with_synced_errors(source_.group(), config_.save_history);
        store().annotate(step, file, text);
        stored[file] = text;
      }
    }
  }
}

// One that lacks shards is left, as the nodes that have them are gone.
void Uploader::copy_older(const Goal& goal, const Annotations& annotations) {
  for (const auto& [step, files] : std::views::reverse(annotations)) {
    if (!stored_.contains(step) && (files.contains(keep_mark) || goal.best_steps.contains(step)) &&
        inspect(source_, step_name(step), VerifyLevel::sizes).front().is_intact()) {
      copy(step);
    }
  }
}

// The job may not know of a best checkpoint that only the bucket has.
void Uploader::prune(const Goal& goal) {
  const auto after = intact_steps_.upper_bound(goal.confirmed_step);
  if (!goal.retention || after == intact_steps_.begin()) {
    return;
  }
  RetentionPolicy retention = *goal.retention;
  if (config_.keeps_best) {
    retention.spared_steps.merge(best_steps_in(stored_));
  }
  const std::pair basis(*std::prev(after), retention.spared_steps);
  if (basis != pruned_for_) {
    store().prune(basis.first, retention);
    pruned_for_ = basis;
  }
}

int64_t Uploader::save(const Manifest& manifest, const parallel::Layout& layout, const ShardBuffers& buffers,
                       bool is_permanent) {
  with_synced_errors(source_.group(), config_.save_history);
  const int64_t bytes = store().save(manifest, layout, buffers, is_permanent);
  intact_steps_.insert(manifest.progress.step);
  stored_.try_emplace(manifest.progress.step);
  is_behind_ = false;
  return bytes;
}

std::optional<std::filesystem::path> Uploader::set_aside(int64_t step) {
  if (intact_steps_.erase(step) == 0) {
    return std::nullopt;
  }
  return config_.dir / store().set_aside(step);
}

}  // namespace braid::checkpoints
