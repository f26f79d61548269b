#include "runtime/evaluator.h"

#include <algorithm>

#include "checkpoints/storage/load.h"
#include "config/schema/model_table.h"
#include "config/schema/new_tokens.h"
#include "models/common/pretrained.h"
#include "models/families.h"
#include "models/hugging_face/peft_config.h"
#include "models/imported/imported_model.h"
#include "models/new_tokens.h"
#include "parallel/comm/agreement.h"
#include "runtime/resume/reference_model.h"
#include "runtime/resume/saved_config.h"
#include "runtime/startup.h"

namespace braid::runtime {
namespace {

void require_length_in_range(int64_t sequence, const models::Graph& graph,
                             const std::filesystem::path& path) {
  const int64_t nearest = std::clamp(sequence, graph.min_positions, graph.max_positions);
  if (nearest != sequence) {
    throw bad_input(
        "model.sequence is {}, but the model in {} takes {} to {} positions; add --set model.sequence={}",
        sequence, path.string(), graph.min_positions, graph.max_positions, nearest);
  }
}

// The job still decides the samples, and so their length.
void replace_model(config::Job& job, const models::ModelConfig& other, const std::filesystem::path& path) {
  const models::ModelConfig own = models::completed(job.model);
  const models::Family& family = models::family_of(other);
  if (family.task != models::task_of(own)) {
    throw bad_input(
        "--model is {}, whose family {} does not learn from the same samples as the job's {}; name another "
        "model",
        path.string(), models::model_name(other), models::model_name(own));
  }
  job.model = models::completed(other);
  job.data.new_tokens = other.new_tokens;
  if (other.imported && other.positions > 0) {
    require_length_in_range(own.sequence, other.imported->graph, path);
  } else if (!family.is_transformer()) {
    return;
  }
  if (family.has_position_table && own.sequence > job.model.positions) {
    throw bad_input(
        "model.sequence is {0}, but the model in {1} has learnt only {2} positions; add --set "
        "model.sequence={2}",
        own.sequence, path.string(), job.model.positions);
  }
  job.model.sequence = own.sequence;
  job.model.target_sequence = own.target_sequence;
}

void use_model_folder(config::Job& job, const std::filesystem::path& folder) {
  // Only the folder's own tokenizer can tell whether that model has the job's added tokens.
  const bool keeps_tokenizer = job.data.is_tokenizer_given && job.model.new_tokens.empty();
  replace_model(job, models::read_pretrained(folder, folder, "give OUT to --model"), folder);
  job.model_folder = folder;
  job.hub_model.reset();
  job.initial_weights.reset();
  job.adapter_folder.reset();
  const auto is_there = [&](const char* name) { return !is_absent(folder / name); };
  if (!keeps_tokenizer && std::ranges::any_of(data::tokenizer_file_names, is_there)) {
    job.data.tokenizer = folder;
  }
}

void use_adapter(config::Job& job, const std::filesystem::path& folder) {
  if (!job.model_folder && !job.initial_weights) {
    throw bad_input("--model is the adapter in {}, but the job has no base model for it; set model.from",
                    folder.string());
  }
  job.model.lora.reset();
  job.model.freeze.clear();
  const models::AdapterSummary adapter = models::inspect_adapter(folder, job.model);
  job.model.lora = adapter.lora;
  models::add_tokens(job.model, adapter.new_tokens);
  job.data.new_tokens = adapter.new_tokens;
  job.adapter_folder = folder;
}

EvaluatedModel starting_model(const config::Job& job) {
  const std::filesystem::path base = job.initial_weights.value_or(job.model_folder.value_or(""));
  std::string description = base.empty() ? "random weights" : "the weights in " + base.string();
  if (job.adapter_folder) {
    description += " with the adapter in " + job.adapter_folder->string();
  }
  return {.description = description, .path = job.adapter_folder.value_or(base)};
}

models::ModelFiles files_of(CheckpointReader& checkpoint) {
  models::ModelFiles files;
  checkpoint.read([&](const checkpoints::CheckpointInfo& found, const checkpoints::StorageView& storage) {
    files = models::ModelFiles(checkpoints::load_files(found, storage));
  });
  return files;
}

// Whether the checkpoint's weights would mean something else in the job's model.
bool has_model_changed(const checkpoints::Manifest& saved, const checkpoints::Manifest& now) {
  const auto differs = [&](const char* key) {
    return saved.job.contains(key) != now.job.contains(key) ||
           (now.job.contains(key) && saved.job.at(key) != now.job.at(key));
  };
  return config::fixed_model_keys_differ(saved.job, now.job) || differs("lora.alpha") ||
         differs("lora.rslora") || differs(config::add_tokens_key) || differs(config::graph_checksum_key) ||
         differs(config::constants_checksum_key);
}

}  // namespace

Evaluator::Evaluator(const config::Job& job, const EvaluatorOptions& options, parallel::Communicator& host)
    : session_(place_job(job, {.run = options.run}, host)) {
  choose_model(options.model);
  const bool is_reference = !options.model && (job.model.lora || !checkpoint_);
  if (job.train.is_dpo() && !is_reference) {
    find_references(job);
  }
  parallel::Communicator& world = session_->world();
  const checkpoints::Manifest now = open_model_and_data(
      *session_, checkpoint_ ? checkpoint_->manifest() : nullptr, parallel::Purpose::evaluate);

  Reporter silent;
  std::optional<StateLoader> first_state;
  if (checkpoint_) {
    require_usable_checkpoint(now, /*is_jobs_own=*/!options.model);
  } else {
    StateLoader& loader = first_state.emplace(*session_, EarlierRun(), nullptr, silent);
    with_synced_errors(world, [&] { loader.check(now); });
  }

  AppliedDecision applied = choose_plan();
  const parallel::Layout layout(session_->model->spec(), applied.decision.choice.plan);
  if (first_state) {
    state_ = first_state->load(layout);
  } else {
    load_checkpoint(layout);
    model_.description =
        (options.model ? "the checkpoint " : "the job's latest checkpoint, ") + model_.path.string();
  }
  state_.progress.seed = job.train.seed;
  engine_ = std::make_unique<Engine>(*session_->model,
                                     EngineConfig{.train = job.train,
                                                  .optimizer = job.optimizer,
                                                  .references = session_->references.get(),
                                                  .is_reference = is_reference},
                                     layout, state_, std::move(applied.groups), world);
}

// They are the checkpoint's, or else come from the job's start, which is never in memory with the evaluated
// model.
void Evaluator::find_references(const config::Job& original) {
  config::Job evaluated = std::exchange(session_->job, original);
  const checkpoints::Manifest start = open_model_and_data(
      *session_, checkpoint_ ? checkpoint_->manifest() : nullptr, parallel::Purpose::evaluate);
  References& references = *session_->references;
  if (checkpoint_) {
    checkpoint_->read([&](const checkpoints::CheckpointInfo& found, const checkpoints::StorageView& storage) {
      references.restore(checkpoints::load_files(found, storage));
    });
  }
  const parallel::Plan plan = choose_plan().decision.choice.plan;
  Reporter silent;
  complete_references(*session_, {}, start, parallel::Layout(session_->model->spec(), plan), silent);

  // The data is about to be opened again.
  const FileSet files = references.files();
  references.forget_pairs();
  references.restore(files);
  notes_.clear();
  session_->job = std::move(evaluated);
}

// It changes the session's job to describe that model.
void Evaluator::choose_model(const std::optional<std::filesystem::path>& path) {
  config::Job& job = session_->job;
  parallel::Communicator& world = session_->world();
  if (!path) {
    checkpoint_ =
        std::make_unique<CheckpointReader>(*session_, run_evidence(job, session_->resources.nodes, world));
    if (checkpoint_->manifest() == nullptr) {
      checkpoint_.reset();
      model_ = starting_model(job);
      model_.description = "the job's start, as it has no checkpoint: " + model_.description;
    }
    return;
  }
  const auto has = [&](const char* name) { return on_any_rank(world, !is_absent(*path / name)); };
  const bool is_adapter = has(models::adapter_config_file);
  if (!has(checkpoints::manifest_name) && (is_adapter || has("config.json") || has(models::graph_file))) {
    with_synced_errors(world, [&] { (is_adapter ? use_adapter : use_model_folder)(job, *path); });
    model_ = starting_model(job);
    return;
  }
  checkpoint_ = std::make_unique<CheckpointReader>(*session_, *path);
  const models::ModelFiles files = files_of(*checkpoint_);
  with_synced_errors(world, [&] {
    const NamedBase base{.folder = job.model_folder, .option = "model.from"};
    replace_model(job, saved_config(*checkpoint_->manifest(), files, checkpoint_->folder(), base), *path);
  });
}

void Evaluator::require_usable_checkpoint(const checkpoints::Manifest& now, bool is_jobs_own) {
  const models::ModelFiles files = files_of(*checkpoint_);
  const checkpoints::Manifest& saved = *checkpoint_->manifest();
  const std::string folder = checkpoint_->folder();
  with_synced_errors(session_->world(), [&] {
    if (is_jobs_own && (saved.shapes != now.shapes || has_model_changed(saved, now))) {
      throw bad_input(
          "the job's latest checkpoint, {}, is of another model than the job now describes; undo the change, "
          "or name the checkpoint with --model",
          folder);
    }
    if (saved.shapes != now.shapes) {
      throw bad_input("the tensors in {} are not those of the model that it describes", folder);
    }
    const data::DataConfig& data = session_->job.data;
    if (saved.job.contains("data.tokenizer_checksum") && !data.tokenizer &&
        std::ranges::any_of(data.sources, &data::SourceConfig::has_text)) {
      throw bad_input(
          "{} was trained with a tokenizer, but the job reads its text as bytes; set data.tokenizer", folder);
    }
    if (const auto own = files.tokenizer(folder)) {
      data::require_models_tokenizer(data, *own, folder.c_str());
    }
  });
}

// The job's [parallel] table may be meant for other ranks than these.
AppliedDecision Evaluator::choose_plan() {
  const Model& model = *session_->model;
  AutotuneConfig config{.constraints = session_->job.parallel, .batch = session_->job.train.batch};
  const auto apply = [&] {
    PlanController controller(model, config, session_->resources, {0, 1}, session_->world());
    const PlanSwitcher switcher(model, session_->placement, controller);
    AppliedDecision applied = switcher.prepare(controller.first_decision());
    switcher.cap_memory(applied.decision, /*strict=*/false);
    return applied;
  };
  try {
    return apply();
  } catch (const AgreedError& error) {
    if (!config.constraints.constrains()) {
      throw;
    }
    const std::string_view cause = error.what();
    notes_.push_back(fmt::format("the job's [parallel] table is not followed: {}",
                                 cause.substr(0, cause.find_first_of(";\n"))));
  }
  config.constraints = {.memory_limit = config.constraints.memory_limit};
  return apply();
}

void Evaluator::load_checkpoint(const parallel::Layout& layout) {
  const Session& session = *session_;
  state_ = parallel::unwritten_state(layout, session.world().rank(), 0, session.placement.device->id());
  checkpoint_->read([&](const checkpoints::CheckpointInfo& found, const checkpoints::StorageView& storage) {
    SavedWeights(found, storage, session.job.model, layout.spec(), session.resources.nodes, session.job)
        .load(state_.slots, layout);
  });
  model_ = {.path = checkpoint_->folder(), .step = checkpoint_->manifest()->progress.step};
  state_.progress.step = model_.step;
  if (!checkpoint_->skipped().empty()) {
    notes_.push_back("a newer checkpoint cannot be used:" + checkpoint_->skipped());
  }
}

Evaluation Evaluator::evaluate() try {
  return evaluate_sources(*engine_, *session_);
} catch (const NumericalFailure&) {
  const Precision precision = session_->model->spec().precision;
  throw NumericalFailure(
      fmt::format("the loss is not finite in {}; {}", name_of(precision),
                  precision == Precision::fp16 ? "add --set train.precision=fp32" : "check the weights"));
}

}  // namespace braid::runtime
