#include "runtime/metrics/reporter.h"

#include "runtime/metrics/jsonl.h"

namespace braid::runtime {

Reporter::Reporter(const std::filesystem::path& output_dir, bool is_first_rank) : output_dir_(output_dir) {
  if (is_first_rank) {
    sinks_.emplace(output_dir);
  }
}

void Reporter::emit(const Event& event) {
  const std::scoped_lock lock(mutex_);
  if (!sinks_) {
    return;
  }
  if (const std::string line = jsonl_line(event, run_); !line.empty()) {
    if (copies_) {
      uncopied_ += line;
    }
    if (bucket_history_) {
      bucket_history_->add(line);
    }
    if (const auto reason = sinks_->log.add(line)) {
      sinks_->console.handle(
          Warning{*reason + "\n  Training goes on, and the metrics are written once they can be."});
    }
  }
  sinks_->console.handle(event);
}

checkpoints::CheckpointListener Reporter::checkpoint_listener() {
  return [this](const checkpoints::CheckpointEvent& event) {
    std::visit([this](const auto& each) { emit(each); }, event);
  };
}

void Reporter::begin_run(const RunFilter& run, parallel::Communicator& world) {
  const std::scoped_lock lock(mutex_);
  run_ = run.run;
  if (!output_dir_) {
    return;
  }
  copies_.emplace(*output_dir_, run, sinks_ ? &sinks_->log : nullptr, world);
  if (!copies_->has_any()) {
    copies_.reset();
  }
}

void Reporter::keep_history_in(const std::filesystem::path& bucket, const RunFilter& run, bool restores) {
  if (!sinks_ || !output_dir_) {
    return;
  }
  bucket_history_.emplace(bucket, *output_dir_, run);
  const std::string lines = restores ? read_bucket_history(bucket, run.run) : "";
  try {
    if (!lines.empty()) {
      sinks_->log.catch_up(merge_lines({lines, run.apply(read_metrics(*output_dir_))}));
    }
  } catch (const Error& error) {
    emit(Warning{
        fmt::format("the run's history in {} is incomplete: {}", output_dir_->string(), error.what())});
  }
}

void Reporter::save_history() {
  if (bucket_history_) {
    bucket_history_->save();
  }
}

void Reporter::try_to_save_history() try { save_history(); } catch (const Error& error) {
  emit(Warning{fmt::format("the bucket lacks the last of the metrics: {}", error.what())});
}

void Reporter::replicate() {
  if (!copies_) {
    return;
  }
  std::unique_lock lock(mutex_);
  const std::string lines = std::exchange(uncopied_, {});
  lock.unlock();
  copies_->add(lines);
}

void Reporter::finish(int64_t step) {
  if (!sinks_) {
    return;
  }
  MetricsLog& log = sinks_->log;
  try {
    log.flush();
  } catch (const Error& error) {
    if (!copies_) {
      throw;
    }
    emit(Warning{fmt::format("{}\n  The other nodes have the metrics, in history.jsonl.", error.what())});
  }
  try_to_save_history();
  emit(TrainingFinished{step, log.path()});
}

}  // namespace braid::runtime
