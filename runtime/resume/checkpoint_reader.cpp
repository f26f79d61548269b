#include "runtime/resume/checkpoint_reader.h"

#include "parallel/comm/agreement.h"

namespace braid::runtime {
namespace {

constexpr int most_read_attempts = 20;

std::optional<checkpoints::Run> run_to_read(const checkpoints::Catalog& catalog,
                                            const checkpoints::RunEvidence& evidence, const Session& session,
                                            const std::string& folder) {
  try {
    return checkpoints::earlier_run(catalog, evidence, session.start, folder, session.world());
  } catch (const AgreedError&) {
    if (session.start.run) {
      throw;
    }
    throw AgreedError(
        ExitStatus::bad_input,
        fmt::format("cannot tell which run in {} is this job's:{}\n  Choose one with --run ID, or name a "
                    "checkpoint with --model.",
                    folder, describe_runs(catalog.runs)));
  }
}

}  // namespace

CheckpointReader::CheckpointReader(const Session& session, const checkpoints::RunEvidence& evidence) {
  const std::optional<checkpoints::CheckpointConfig>& config = session.job.checkpoint;
  if (!config) {
    if (session.start.run) {
      throw AgreedError(ExitStatus::bad_input, "--run needs checkpoints, but checkpoint.enabled is false");
    }
    return;
  }
  // To tell whether nodes share a folder would take a write, and a site for each node suits a reader either
  // way.
  storages_ = {checkpoints::StorageView::on_nodes(config->dir, session.resources.nodes, session.world())};
  if (config->shared_dir) {
    storages_.push_back(checkpoints::StorageView::shared(*config->shared_dir, session.world()));
  }
  const auto run = run_to_read(checkpoints::Catalog::of(storages()), evidence, session, config->dir);
  for (checkpoints::StorageView& storage : storages_) {
    storage = storage.of_run(run.value_or(checkpoints::Run()));
  }
  find_newest();
  if (const int64_t saved = evidence.logged.saves.front().step; !search_.found && saved > 0) {
    throw AgreedError(
        ExitStatus::bad_input,
        fmt::format("the metrics in {} say that step {} was saved, but there is no checkpoint in {}; correct "
                    "checkpoint.dir, or name the weights with --model",
                    session.job.output_dir.string(), saved, config->dir.string()));
  }
}

CheckpointReader::CheckpointReader(const Session& session, const std::filesystem::path& path) {
  const bool is_output_dir = on_any_rank(session.world(), !is_absent(path / "checkpoints"));
  const checkpoints::Location location(is_output_dir ? path / "checkpoints" : path, session.start.run,
                                       session.resources.nodes, session.world());
  location.require_one_run();
  storages_ = {location.storage};
  name_ = location.name;
  find_newest();
  if (!search_.found) {
    throw AgreedError(
        ExitStatus::bad_input,
        fmt::format("--model is {}, which has no checkpoint, config.json or adapter_config.json; name a "
                    "checkpoint, a Hugging Face folder or a PEFT adapter",
                    path.string()));
  }
}

std::filesystem::path CheckpointReader::folder() const {
  return search_.found ? search_.found->folder_in(*search_.storage) : std::filesystem::path();
}

std::vector<const checkpoints::StorageView*> CheckpointReader::storages() const {
  std::vector<const checkpoints::StorageView*> all;
  all.reserve(storages_.size());
  for (const checkpoints::StorageView& storage : storages_) {
    all.push_back(&storage);
  }
  return all;
}

std::vector<std::vector<int64_t>> CheckpointReader::steps() const {
  std::vector<std::vector<int64_t>> all;
  all.reserve(storages_.size());
  for (const checkpoints::StorageView& storage : storages_) {
    all.push_back(storage.steps());
  }
  return all;
}

// A checkpoint that is pruned while it is checked looks damaged.
void CheckpointReader::find_newest() {
  for (int attempt = 1; attempt <= most_read_attempts; ++attempt) {
    steps_ = steps();
    search_ = checkpoints::newest_intact(storages(), name_, checkpoints::VerifyLevel::one_copy);
    if ((search_.found && search_.skipped.empty()) || steps() == steps_) {
      break;
    }
  }
  if (search_.found || search_.skipped.empty()) {
    return;
  }
  const std::string message =
      fmt::format("no checkpoint in {} can be used:{}", storages_.front().path().string(), search_.skipped);
  if (search_.may_be_elsewhere) {
    throw checkpoints::OnOtherNodes(message);
  }
  throw AgreedError(ExitStatus::bad_input, message);
}

void CheckpointReader::read(
    const std::function<void(const checkpoints::CheckpointInfo&, const checkpoints::StorageView&)>& use) {
  for (int attempt = 1; search_.found; ++attempt) {
    try {
      return use(*search_.found, *search_.storage);
    } catch (const AgreedError&) {
      if (attempt == most_read_attempts || steps() == steps_) {
        throw;
      }
    }
    find_newest();
  }
  throw AgreedError(ExitStatus::failed,
                    fmt::format("the checkpoint in {} was deleted while it was read; name another",
                                storages_.front().path().string()));
}

}  // namespace braid::runtime
