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
#include "runtime/resume/token_rows.h"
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

// Whether a job can count on finding it again, on whichever of its nodes are left.
bool is_lasting(const SourceCheckpoint& source) {
  return source.found.is_kept_permanently && !source.found.manifest.is_node_local &&
         std::ssize(source.found.manifest_sites) == source.location.storage.site_count();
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
  const ModelSpec& spec = session_.model->spec();
  const std::vector<std::string>& nodes = session_.resources.nodes;
  if (const checkpoints::Search& search = earlier_.resume.search; search.found) {
    check_resume(search.found->manifest, now);
    require_same_frozen(search.found->manifest);
    saved_weights_.emplace(*search.found, *search.storage, job_.model, spec, nodes, job_);
    return;
  }
  point_.progress = {.cursors = std::vector<int64_t>(now.sources.size()), .seed = job_.train.seed};
  point_.steps = config::step_count(job_.train, session_.data.train.size(), point_.progress);
  if (source_checkpoint_) {
    config::require_same_model(source_checkpoint_->found.manifest, now, source_checkpoint_->folder());
    if (const auto own = inherited_.tokenizer(job_.initial_weights.value_or(""))) {
      data::require_models_tokenizer(job_.data, *own, "model.weights");
    }
    saved_weights_.emplace(source_checkpoint_->found, source_checkpoint_->location.storage, job_.model, spec,
                           nodes, job_);
  } else if (job_.model_folder) {
    if (job_.hub_model) {
      models::fetch_hub_weights(*job_.hub_model);
    }
    pretrained_fingerprint_ = pretrained_.emplace(*job_.model_folder, job_.model, spec).fingerprint();
  }
  if (job_.adapter_folder) {
    adapter_.emplace(*job_.adapter_folder, job_.model, spec);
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

void StateLoader::require_same_frozen(const checkpoints::Manifest& saved) const {
  for (const ParameterSpec& parameter : session_.model->spec().parameters) {
    if (parameter.is_frozen == (saved.frozen_source_of(parameter.name) != nullptr)) {
      continue;
    }
    throw bad_input(
        "{} is {} in the job, but not in the checkpoint {}. Undo the change to resume. To start a new job "
        "from its weights, set model.weights to it, and give the job folders of its own.",
        parameter.name, parameter.is_frozen ? "frozen" : "trained", earlier_.resume.folder.string());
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

void StateLoader::describe_base(checkpoints::Manifest& manifest) const {
  const std::vector<checkpoints::FrozenSource> found =
      saved_weights_ ? saved_weights_->frozen_sources() : std::vector<checkpoints::FrozenSource>();
  manifest.base_weights = base_identity(found);
  manifest.frozen =
      earlier_.resume.manifest() != nullptr ? found : first_frozen_sources(found, manifest.base_weights);
}

// The sources in `found` have been read and checked already.
std::string StateLoader::base_identity(const std::vector<checkpoints::FrozenSource>& found) const {
  const ModelSpec& spec = session_.model->spec();
  if (const checkpoints::Manifest* saved = earlier_.resume.manifest()) {
    const auto is_jobs_base = [&](const checkpoints::FrozenSource& source) {
      return source.fingerprint == saved->base_weights && job_.model_folder && !job_.initial_weights &&
             source.path == recorded_path(*job_.model_folder);
    };
    if (session_.start.generation.job_has_begun ||
        !on_any_rank(session_.world(), std::ranges::none_of(found, is_jobs_base))) {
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

bool StateLoader::is_in_base(const ParameterSpec& parameter) const {
  return source_checkpoint_ ? source_checkpoint_->found.manifest.shapes.contains(parameter.name)
                            : pretrained_ && !parameter.is_adapter;
}

// Where a new run's checkpoints will find a frozen parameter. If the base checkpoint only refers to it too,
// they go straight to that source.
checkpoints::FrozenSource StateLoader::first_source_of(
    int index, const std::vector<checkpoints::FrozenSource>& inherited, const std::string& identity) const {
  using Kind = checkpoints::FrozenSource::Kind;
  const ParameterSpec& parameter = session_.model->spec().parameters[index];
  if (adapter_ && (parameter.is_adapter || adapter_->has({index}))) {
    return {.kind = Kind::shards};
  }
  if (!is_in_base(parameter)) {
    return {.kind = Kind::seed, .seed = point_.progress.seed};
  }
  if (!source_checkpoint_) {
    return {.kind = Kind::model_folder,
            .path = recorded_path(job_.model_folder.value_or("")),
            .hub_name = job_.hub_model ? job_.hub_model->pinned_name() : "",
            .fingerprint = identity};
  }
  for (checkpoints::FrozenSource source : inherited) {
    if (source.kind != Kind::shards && std::exchange(source.parameters, {}).contains(parameter.name)) {
      return source;
    }
  }
  if (!is_lasting(*source_checkpoint_)) {
    return {.kind = Kind::shards};
  }
  return {
      .kind = Kind::checkpoint, .path = recorded_path(source_checkpoint_->folder()), .fingerprint = identity};
}

std::vector<checkpoints::FrozenSource> StateLoader::first_frozen_sources(
    const std::vector<checkpoints::FrozenSource>& inherited, const std::string& identity) const {
  using checkpoints::FrozenSource;
  const ModelSpec& spec = session_.model->spec();
  const auto key_of = [](const FrozenSource& source) {
    return std::tie(source.kind, source.seed, source.fingerprint);
  };
  std::vector<FrozenSource> sources;
  for (int index = 0; index < std::ssize(spec.parameters); ++index) {
    const ParameterSpec& parameter = spec.parameters[index];
    if (!parameter.is_frozen) {
      continue;
    }
    const FrozenSource own = first_source_of(index, inherited, identity);
    const auto known = std::ranges::find(sources, key_of(own), key_of);
    (known != sources.end() ? *known : sources.emplace_back(own)).parameters.insert(parameter.name);
  }
  for (FrozenSource& source : sources) {
    if (source.kind == FrozenSource::Kind::seed) {
      source.fingerprint = initializers_fingerprint(spec, source.parameters);
    }
    if (source.kind == FrozenSource::Kind::shards && source_checkpoint_ && !is_lasting(*source_checkpoint_)) {
      reporter_.emit(
          Note{fmt::format("each checkpoint will hold a copy of the frozen weights, as {} is not permanent, "
                           "or not whole on every node",
                           source_checkpoint_->folder().string())});
    }
  }
  return sources;
}

FileSet StateLoader::resumed_files() const {
  const checkpoints::Search& search = earlier_.resume.search;
  return search.found ? checkpoints::load_files(*search.found, *search.storage) : FileSet();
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
  const int rank = session_.world().rank();
  const int moments = moment_count(job_.optimizer);
  const at::Device device = session_.placement.device->id();
  if (earlier_.resume.manifest() != nullptr && saved_weights_) {
    parallel::TrainState state = parallel::unwritten_state(layout, rank, moments, device);
    saved_weights_->load(state.slots, layout);
    return state;
  }
  parallel::TrainState state = parallel::blank_state(layout, rank, moments, device);
  read_first_weights(state, layout);
  return state;
}

void StateLoader::read_first_weights(parallel::TrainState& state, const parallel::Layout& layout) const {
  parallel::Communicator& world = session_.world();
  const auto is_new = [&](const ParameterSpec& parameter) { return !is_in_base(parameter); };
  parallel::initialize_weights(state.weights(), layout.restricted_to(is_new), world.rank(),
                               point_.progress.seed);
  const parallel::Layout of_base = layout.restricted_to(std::not_fn(is_new));
  if (source_checkpoint_ && saved_weights_) {
    saved_weights_->load(std::span(state.slots).first(1), of_base);
    reporter_.emit(Note{"starting from the weights of " + source_checkpoint_->folder().string()});
  } else if (pretrained_) {
    with_synced_errors(world,
                       [&, &source = *pretrained_] { source.load(state.weights(), of_base, world.rank()); });
    reporter_.emit(
        Note{fmt::format("starting from the weights in {}{}", job_.model_folder.value_or("").string(),
                         leaving_out(pretrained_->unused()))});
  }
  for (const TokenRowsSpec& token_rows : layout.spec().token_rows) {
    if (is_new(layout.spec().parameters[token_rows.rows.first])) {
      start_from_table(token_rows, state.weights(), layout, world);
    }
  }
  if (adapter_) {
    with_synced_errors(world,
                       [&, &adapter = *adapter_] { adapter.load(state.weights(), layout, world.rank()); });
    reporter_.emit(Note{"starting from the adapter in " + job_.adapter_folder.value_or("").string()});
  }
}

void StateLoader::report_start(double seconds) const {
  const checkpoints::StartOptions& start = session_.start;
  const bool resumes = earlier_.resume.manifest() != nullptr;
  if (start.restarts) {
    reporter_.emit(Restarted{});
    reporter_.try_to_save_history();  // Or it would still end with saves that are now set aside.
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
