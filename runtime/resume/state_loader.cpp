#include "runtime/resume/state_loader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "checkpoints/storage/load.h"
#include "config/resume_check.h"
#include "config/schema/resolved.h"
#include "parallel/comm/agreement.h"
#include "runtime/optimizer/lr_schedule.h"
#include "runtime/optimizer/optimizer.h"
#include "support/heartbeat.h"

namespace braid::runtime {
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

// A sentence, if the next step's learning rate is not what the checkpoint's job would have used.
std::optional<std::string> learning_rate_jump(const checkpoints::Manifest& saved, const config::Job& job,
                                              int64_t steps) {
  constexpr double least_jump = 0.01;  // Of the peak.
  const config::TrainingSettings old = config::training_from_settings(saved.job);
  const double before =
      next_hyperparameters(old.optimizer, old.lr_schedule, saved.progress, config::saved_length(saved)).lr;
  const double after = next_hyperparameters(job.optimizer, job.lr_schedule, saved.progress, steps).lr;
  if (job.optimizer.lr == 0 || std::abs(after - before) <= least_jump * job.optimizer.lr) {
    return std::nullopt;
  }
  return fmt::format("the learning rate jumps from {:.3g} to {:.3g}, which is {:.0f}% of its peak", before,
                     after, 100 * after / job.optimizer.lr);
}

}  // namespace

StateLoader::StateLoader(const Session& session, EarlierRun earlier, checkpoints::CheckpointManager* manager,
                         Reporter& reporter)
    : session_(session),
      job_(session.job),
      earlier_(std::move(earlier)),
      manager_(manager),
      reporter_(reporter) {
  if (const checkpoints::Search& search = earlier_.resume.search; search.found) {
    checkpoints::inherit_privacy(*search.found, *search.storage, search.storage->path());
    if (job_.initial_weights) {
      inherited_ = models::ModelFiles(checkpoints::load_files(*search.found, *search.storage));
    }
  } else if (job_.initial_weights) {
    const SourceCheckpoint& source =
        source_checkpoint_.emplace(*job_.initial_weights, session.resources.nodes, session.world());
    inherited_ = models::ModelFiles(checkpoints::load_files(source.found, source.location.storage));
  }
}

void StateLoader::check(const checkpoints::Manifest& now) {
  if (const checkpoints::Manifest* saved = earlier_.resume.manifest()) {
    return check_resume(*saved, now);
  }
  point_.progress = {.cursors = std::vector<int64_t>(now.sources.size()), .seed = job_.train.seed};
  point_.steps = config::step_count(job_.train, session_.data.train.size(), point_.progress);
  if (source_checkpoint_) {
    config::require_same_model(source_checkpoint_->found.manifest, now, source_checkpoint_->folder());
    if (const auto own = inherited_.tokenizer(job_.initial_weights.value_or(""))) {
      data::require_models_tokenizer(job_.data, *own, "model.weights");
    }
  } else if (job_.model_folder) {
    if (job_.hub_model) {
      models::fetch_hub_weights(*job_.hub_model);
    }
    pretrained_fingerprint_ =
        pretrained_.emplace(*job_.model_folder, job_.model, session_.model->spec()).fingerprint();
  }
}

void StateLoader::check_resume(checkpoints::Manifest saved, const checkpoints::Manifest& now) {
  const std::filesystem::path& folder = earlier_.resume.folder;
  is_read_differently_ = config::is_read_differently(saved, now, session_.data);
  if (is_read_differently_) {
    saved.sources = now.sources;
  }
  point_.progress = config::carry_over(saved, now, job_.train.seed, session_.start, folder);
  point_.steps = config::step_count(job_.train, session_.data.train.size(), point_.progress);
  if (point_.progress.cursors == saved.progress.cursors) {
    point_.loss_trend = saved.loss_trend;
  }
  differences_ = config::differences_between(saved, now);
  // Later generations stay on the branch that the first has taken.
  if (session_.start.generation.run.empty()) {
    earlier_.run.branches = saved.run.branches;
    const std::vector<std::string> changes = config::training_differences(saved, now);
    if (!changes.empty() || point_.steps != config::saved_length(saved)) {
      earlier_.run.branch_off(point_.progress.step, fmt::format("{} {}", point_.steps, changes));
    }
  }
  if (point_.progress.step >= point_.steps) {
    return config::require_same_result(saved, now, point_.steps, folder);
  }
  if (auto jump = learning_rate_jump(saved, job_, point_.steps)) {
    differences_.push_back(std::move(*jump));
  }
}

bool StateLoader::is_evaluated(const std::string& validation_data) const {
  const std::optional<checkpoints::CheckpointInfo>& found = earlier_.resume.search.found;
  if (!found) {
    return true;
  }
  const std::optional<checkpoints::ValidationLoss>& validation = found->validation;
  return validation ? validation->data == validation_data : !found->manifest.evaluation_is_pending;
}

std::string StateLoader::base_weights() const {
  const ModelSpec& spec = session_.model->spec();
  if (const checkpoints::Manifest* saved = earlier_.resume.manifest()) {
    if (session_.start.generation.job_has_begun) {
      return saved->base_weights;
    }
    return require_same_base(job_, *saved, earlier_.resume.folder, spec, session_.resources.nodes,
                             session_.world());
  }
  if (source_checkpoint_) {
    return source_checkpoint_->identity();
  }
  return pretrained_ ? identity_of(*pretrained_, spec, session_.world()) : "";
}

parallel::TrainState StateLoader::load(const parallel::Layout& layout) {
  const Stopwatch loading;
  parallel::TrainState state = read_state(layout);
  state.progress = point_.progress;
  const double seconds = earlier_.resume.search_seconds + loading.seconds();

  if (earlier_.resume.warning) {
    reporter_.emit(Warning{*earlier_.resume.warning});
  }
  if (is_read_differently_) {
    reporter_.emit(
        Warning{"the samples are now read differently than by the release that saved this checkpoint; see "
                "the changelog. Training goes on from the same place in the data, which `braid prepare "
                "--show 3 --decode` prints"});
  }
  if (manager_ != nullptr) {
    manager_->rewind_to(earlier_.resume.search, earlier_.run, session_.start.restarts || session_.start.step);
  }
  report_start(seconds);
  if (const checkpoints::Manifest* saved = earlier_.resume.manifest()) {
    // Only a manifest that names no run can be the end of a run without saying so.
    if (saved->run.id.empty() && config::saved_length(*saved) == state.progress.step) {
      manager_->keep_permanently(state.progress.step);
    }
    mark_saved(state.progress.step);
  }
  mark_begun(serialized(earlier_.run));
  return state;
}

parallel::TrainState StateLoader::read_state(const parallel::Layout& layout) const {
  parallel::Communicator& world = session_.world();
  const int moments = moment_count(job_.optimizer);
  const at::Device device = session_.placement.device->id();
  if (const checkpoints::Search& search = earlier_.resume.search; search.found) {
    parallel::TrainState state = parallel::unwritten_state(layout, world.rank(), moments, device);
    checkpoints::load_slots(state.slots, layout, *search.found, *search.storage);
    return state;
  }
  if (source_checkpoint_) {
    parallel::TrainState state = parallel::blank_state(layout, world.rank(), moments, device);
    checkpoints::load_slots(std::span(state.slots).first(1), layout, source_checkpoint_->found,
                            source_checkpoint_->location.storage);
    reporter_.emit(Note{"starting from the weights of " + source_checkpoint_->folder().string()});
    return state;
  }
  if (pretrained_) {
    parallel::TrainState state = parallel::blank_state(layout, world.rank(), moments, device);
    with_synced_errors(world,
                       [&, &source = *pretrained_] { source.load(state.weights(), layout, world.rank()); });
    reporter_.emit(
        Note{fmt::format("starting from the weights in {}{}", job_.model_folder.value_or("").string(),
                         leaving_out(pretrained_->unused()))});
    return state;
  }
  return parallel::initial_state(layout, world.rank(), moments, point_.progress.seed, device);
}

void StateLoader::report_start(double seconds) const {
  const checkpoints::StartOptions& start = session_.start;
  const bool resumes = earlier_.resume.manifest() != nullptr;
  if (start.restarts) {
    reporter_.emit(Restarted{});
  }
  if (!resumes && !start.generation.job_has_begun) {
    if (!start.restarts && earlier_.step_of_any_run > 0) {
      reporter_.emit(Note{
          fmt::format("an earlier run reached step {} but left no checkpoint, so training starts from step 0",
                      earlier_.step_of_any_run)});
    }
    return;
  }
  // Steps that the user has given up are not lost.
  const int64_t step = point_.progress.step;
  const int64_t lost_steps = start.step ? 0 : std::max<int64_t>(0, earlier_.trained_step - step);
  if (resumes || lost_steps > 0) {
    reporter_.emit(Resumed{.step = step,
                           .ranks = session_.world().size(),
                           .checkpoint = earlier_.resume.folder,
                           .seconds = seconds,
                           .lost_steps = lost_steps,
                           .differences = differences_,
                           .branch = earlier_.run.branch_at(step)});
  }
}

}  // namespace braid::runtime
