#include "runtime/resume/state_loader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "checkpoints/storage/load.h"
#include "parallel/comm/agreement.h"
#include "runtime/resume/differences.h"
#include "checkpoints/run_choice.h"
#include "runtime/optimizer/lr_schedule.h"
#include "runtime/optimizer/optimizer.h"
#include "support/heartbeat.h"

namespace braid {
namespace {

std::string leaving_out(const std::vector<std::string>& tensors) {
  constexpr size_t most_named = 4;
  if (tensors.empty()) {
    return "";
  }
  return fmt::format(
      ", without {}{}, for which the model has no use",
      fmt::join(std::span(tensors).first(std::min(most_named, tensors.size())), ", "),
      tensors.size() > most_named ? fmt::format(" and {} more", tensors.size() - most_named) : "");
}

}  // namespace

StateLoader::StateLoader(const Job& job, const Run& run, CheckpointManager* manager,
                         const std::vector<std::string>& nodes, Communicator& world, Reporter& reporter)
    : job_(job),
      run_(run),
      own_lines_{run.id, !run.adopted.empty() || !job.start.generation.job_has_begun},
      manager_(manager),
      nodes_(nodes),
      world_(world),
      reporter_(reporter) {
  const Stopwatch searching;
  if (manager == nullptr && (job.start.step || job.start.run)) {
    throw AgreedError(ExitStatus::bad_input,
                      fmt::format("{} needs checkpoints, but checkpoint.enabled is false",
                                  job.start.step ? "--resume-from" : "--run"));
  }
  if (manager != nullptr && !job.start.restarts) {
    find_checkpoint();
  }
  search_seconds_ = searching.seconds();
  if (search_.found) {
    inherit_privacy(*search_.found, *search_.storage, search_.storage->path());
    if (job.initial_weights) {
      inherited_ = ModelFiles(load_files(*search_.found, *search_.storage));
    }
  } else if (job.initial_weights) {
    const SourceCheckpoint& source_checkpoint = source_checkpoint_.emplace(*job.initial_weights, nodes, world);
    inherit_privacy(source_checkpoint.found, source_checkpoint.location.storage,
                    job.checkpoint ? job.checkpoint->dir : job.output_dir);
    inherited_ = ModelFiles(load_files(source_checkpoint.found, source_checkpoint.location.storage));
  }
}

void StateLoader::find_checkpoint() {
  const std::optional<int64_t> asked = job_.start.step;
  search_ = newest_whole(manager_->storages(), asked ? std::optional(step_name(*asked)) : std::nullopt,
                         VerifyLevel::every_copy);
  // Another node may have been the first before, and have the metrics on its own disk.
  const auto last_save = [&] { return last_saved_step(job_.output_dir, own_lines_); };
  const int64_t logged = logged_on_nodes(last_save, nodes_, world_).front().step;
  const auto reported = logged > 0 ? std::optional(logged) : std::nullopt;
  if (!search_.found) {
    if (!asked && !reported && job_.start.generation.saved_step == 0 && search_.passed_over.empty()) {
      return;
    }
    throw StateMissing(nothing_to_resume(reported));
  }
  const int64_t step = search_.found->manifest.progress.step;
  resumed_folder_ = search_.found->folder_in(*search_.storage);
  if (!search_.passed_over.empty()) {
    warnings_.push_back(fmt::format("falling back on {}, as the newest checkpoint cannot be used:{}",
                                    resumed_folder_.string(), search_.passed_over));
  } else if (!asked && logged > step) {
    warnings_.push_back(fmt::format(
        "the metrics say that step {} was saved, but the newest checkpoint that is left is of step {}",
        logged, step));
  }
}

// Steps that the user has given up are not lost.
int64_t StateLoader::lost_steps() const {
  if (job_.start.step || !(search_.found || job_.start.generation.job_has_begun)) {
    return 0;
  }
  const auto last_step = [&] { return last_trained_step(job_.output_dir, own_lines_); };
  return std::max<int64_t>(
      0, logged_on_nodes(last_step, nodes_, world_).front().step - admission_.progress.step);
}

void StateLoader::report_unsaved_run() const {
  if (manager_ == nullptr || search_.found || job_.start.restarts || job_.start.generation.job_has_begun) {
    return;
  }
  const auto last_step = [&] { return last_trained_step(job_.output_dir); };
  if (const int64_t step = logged_on_nodes(last_step, nodes_, world_).front().step; step > 0) {
    reporter_.note(fmt::format(
        "an earlier run reached step {} but left no checkpoint, so training starts from step 0", step));
  }
}

std::string StateLoader::nothing_to_resume(std::optional<int64_t> reported) const {
  const std::vector<const Storage*> storages = manager_->storages();
  std::vector<std::string> folders;
  std::set<int64_t> steps;
  for (const Storage* storage : storages) {
    folders.push_back(storage->path().string());
    for (const int64_t step : storage->steps()) {
      steps.insert(step);
    }
  }
  const std::string where = fmt::to_string(fmt::join(folders, " or "));
  if (job_.start.step && !search_.passed_over.empty()) {
    return fmt::format("--resume-from is {}, but that checkpoint cannot be used:{}", *job_.start.step,
                       search_.passed_over);
  }
  if (job_.start.step) {
    return fmt::format("--resume-from is {}, but there is no such checkpoint in {}{}{}", *job_.start.step,
                       where, steps.empty() ? "" : "; the steps kept are ", fmt::join(steps, ", "));
  }
  const char* remedy = search_.may_be_elsewhere || storages.front()->site_count() > 1 ||
                               (job_.checkpoint && job_.checkpoint->storage == CheckpointStorage::node_local)
                           ? "Bring back the nodes that have what is missing"
                           : "Put back what is missing";
  if (!search_.passed_over.empty()) {
    return fmt::format(
        "no checkpoint in {} can be used:{}\n  {}. To train from step 0, add --restart, which sets the rest "
        "aside.",
        where, search_.passed_over, remedy);
  }
  if (!reported) {
    return fmt::format("the job has saved, but there is no checkpoint in {}.\n  {}.", where, remedy);
  }
  return fmt::format(
      "the metrics in {} say that step {} was saved, but there is no checkpoint in {}.\n  {}, or correct "
      "checkpoint.dir. To train from step 0, add --restart, or set another output.dir.",
      job_.output_dir.string(), reported.value_or(0), where, remedy);
}

bool StateLoader::is_evaluated(const std::string& validation_data) const {
  if (!search_.found) {
    return true;
  }
  const std::optional<ValidationLoss>& validation = search_.found->validation;
  return validation ? validation->data == validation_data : !search_.found->manifest.evaluation_is_pending;
}

StateLoader::Admission StateLoader::admit(const Manifest& now, const ModelSpec& spec, const JobData& data) {
  if (search_.found) {
    admit_resume(*search_.found, now, data);
    return admission_;
  }
  admission_.progress = {.cursors = std::vector<int64_t>(now.sources.size()), .seed = job_.train.seed};
  admission_.steps = step_count(job_.train, data.train.size(), admission_.progress);
  if (source_checkpoint_) {
    require_same_model(source_checkpoint_->found.manifest, now, source_checkpoint_->found.folder_in(source_checkpoint_->location.storage));
    if (const auto own = inherited_.tokenizer(job_.initial_weights.value_or(""))) {
      require_models_tokenizer(job_, *own, "model.weights");
    }
  } else if (job_.model_folder) {
    if (job_.hub_model) {
      fetch_hub_weights(*job_.hub_model);
    }
    pretrained_fingerprint_ = pretrained_.emplace(*job_.model_folder, job_.model, spec).fingerprint();
  }
  return admission_;
}

void StateLoader::admit_resume(const CheckpointInfo& found, const Manifest& now, const JobData& data) {
  Manifest saved = found.manifest;
  if (is_read_differently(saved, now, data)) {
    saved.sources = now.sources;
    warnings_.emplace_back(
        "the samples are now read differently than by the release that saved this checkpoint; see the "
        "changelog. "
        "Training goes on from the same place in the data, which `braid prepare --show 3 --decode` prints");
  }
  Progress& progress = admission_.progress;
  progress = carry_over(saved, now, job_, resumed_folder_);
  admission_.steps = step_count(job_.train, data.train.size(), progress);
  if (progress.cursors == saved.progress.cursors) {
    admission_.loss_trend = saved.loss_trend;
  }
  differences_ = differences_between(saved, now);
  // Later generations stay on the branch that the first has taken.
  if (job_.start.generation.run.empty()) {
    run_.branches = saved.run.branches;
    const std::vector<std::string> changes = training_differences(saved, now);
    if (!changes.empty() || admission_.steps != saved_length(saved)) {
      run_.branch_off(progress.step, fmt::format("{} {}", admission_.steps, changes));
    }
  }
  if (progress.step >= admission_.steps) {
    return require_same_result(saved, now, admission_.steps, resumed_folder_);
  }
  if (auto jump = learning_rate_jump(saved, job_, admission_.steps)) {
    differences_.push_back(std::move(*jump));
  }
}

std::string StateLoader::base_weights(const ModelSpec& spec) const {
  if (manager_ == nullptr) {
    return "";
  }
  if (search_.found) {
    return require_same_base(job_, search_.found->manifest, resumed_folder_, spec, nodes_, world_);
  }
  if (source_checkpoint_) {
    return source_checkpoint_->identity();
  }
  return pretrained_ ? identity_of(*pretrained_, spec, world_) : "";
}

TrainState StateLoader::state(const Layout& layout, at::Device device) {
  const Stopwatch loading;
  const int moments = moment_count(job_.optimizer);
  const Progress& progress = admission_.progress;
  TrainState state = search_.found ? unwritten_state(layout, world_.rank(), moments, device)
                     : source_checkpoint_ || pretrained_
                         ? blank_state(layout, world_.rank(), moments, device)
                         : initial_state(layout, world_.rank(), moments, progress.seed, device);
  state.progress = progress;
  if (source_checkpoint_) {
    load_slots(std::span(state.slots).first(1), layout, source_checkpoint_->found, source_checkpoint_->location.storage);
    reporter_.note("starting from the weights of " +
                   source_checkpoint_->found.folder_in(source_checkpoint_->location.storage).string());
  }
  if (pretrained_) {
    together(world_, [&, &source = *pretrained_] { source.load(state.weights(), layout, world_.rank()); });
    reporter_.note(fmt::format("starting from the weights in {}{}", job_.model_folder.value_or("").string(),
                               leaving_out(pretrained_->unused())));
  }
  if (search_.found) {
    load_slots(state.slots, layout, *search_.found, *search_.storage);
  }
  const double seconds = search_seconds_ + loading.seconds();

  for (const std::string& warning : warnings_) {
    reporter_.warn(warning);
  }
  if (manager_ != nullptr) {
    manager_->rewind_to(search_, run_, job_.start.restarts || job_.start.step);
  }
  if (job_.start.restarts) {
    reporter_.restart();
  }
  report_unsaved_run();
  if (const int64_t lost = lost_steps(); search_.found || lost > 0) {
    reporter_.resume({.step = progress.step,
                      .checkpoint = resumed_folder_,
                      .seconds = seconds,
                      .lost_steps = lost,
                      .differences = differences_,
                      .branch = run_.branch_at(progress.step)});
  }
  if (search_.found) {
    // Only a manifest that names no run can be the end of a run without saying so.
    const Manifest& saved = search_.found->manifest;
    if (saved.run.id.empty() && saved_length(saved) == progress.step) {
      manager_->keep_permanently(progress.step);
    }
    mark_saved(progress.step);
  }
  mark_begun(serialized(run_));
  return state;
}

}  // namespace braid
