#include "runtime/resume/base_weights.h"

#include <fmt/ranges.h>

#include <numeric>

#include "config/resume_check.h"
#include "parallel/comm/agreement.h"
#include "support/checksum.h"
#include "support/text.h"

namespace braid::runtime {
namespace {

struct BaseWeights {
  std::string key;
  std::string path;

  bool operator==(const BaseWeights&) const = default;
};

std::optional<BaseWeights> base_named_in(const config::Job& job) {
  const auto path = job.initial_weights ? job.initial_weights : job.model_folder;
  if (!path) {
    return std::nullopt;
  }
  return BaseWeights{job.initial_weights ? "model.weights" : "model.from", absolute_path(*path)};
}

std::optional<BaseWeights> base_named_in(const checkpoints::Manifest& saved) {
  for (const char* key : {"model.weights", "model.from"}) {
    if (saved.job.contains(key)) {
      return BaseWeights{key, saved.job.at(key)};
    }
  }
  return std::nullopt;
}

std::string identity_at(const BaseWeights& base, const config::Job& job, const ModelSpec& spec,
                        const std::vector<std::string>& nodes, parallel::Communicator& world) {
  if (base.key == "model.weights") {
    return SourceCheckpoint(base.path, nodes, world).identity();
  }
  std::optional<models::HuggingFaceWeights> weights;
  with_synced_errors(world, [&] {
    if (job.hub_model && base == base_named_in(job)) {
      models::fetch_hub_weights(*job.hub_model);
    }
    weights.emplace(base.path, job.model, spec);
  });
  return weights ? identity_of(*weights, spec, world) : "";
}

// A job that `model.weights` names by its whole folder may well have trained on since.
bool is_expected_to_change(const BaseWeights& base) {
  const std::filesystem::path path = base.path;
  const std::string name = (path.has_filename() ? path : path.parent_path()).filename();
  return base.key == "model.weights" && !checkpoints::step_named(checkpoints::split_off_run(name).first);
}

}  // namespace

SourceCheckpoint::SourceCheckpoint(const std::filesystem::path& path, const std::vector<std::string>& nodes,
                                   parallel::Communicator& world) try
    : location(path, std::nullopt, nodes, world) {
  location.require_one_run("Name one step-… folder in it.");
  found = checkpoints::require_intact(location);
} catch (const AgreedError& error) {
  throw AgreedError(error.status(),
                    fmt::format("model.weights must name a checkpoint, but {}", error.what()));
}

std::string identity_of(const models::HuggingFaceWeights& weights, const ModelSpec& spec,
                        parallel::Communicator& world) {
  std::vector<int> all(world.size());
  std::iota(all.begin(), all.end(), 0);
  return identity_of(&weights, spec, all, world);
}

std::string identity_of(const models::HuggingFaceWeights* weights, const ModelSpec& spec,
                        const std::vector<int>& readers, parallel::Communicator& world) {
  const int64_t turn = std::ranges::find(readers, world.rank()) - readers.begin();
  std::string mine;
  with_synced_errors(world, [&] {
    for (int index = 0; index < std::ssize(spec.parameters); ++index) {
      if (index % std::ssize(readers) == turn && !spec.parameters[index].is_adapter) {
        mine += fmt::format("{} {}\n", spec.parameters[index].name, weights->checksum(index));
      }
    }
  });
  const std::vector<std::string> parts = gather_text(world, mine);
  std::string text;
  for (const int reader : readers) {
    text += parts[reader];
  }
  std::vector<std::string> lines = split_at(text, "\n");
  std::ranges::sort(lines);
  return checksum_of(fmt::to_string(fmt::join(lines, "\n")));
}

std::string require_same_base(const config::Job& job, const checkpoints::Manifest& saved,
                              const std::filesystem::path& path, const ModelSpec& spec,
                              const std::vector<std::string>& nodes, parallel::Communicator& world) {
  const std::optional<BaseWeights> named = base_named_in(job);
  const std::optional<BaseWeights> original = base_named_in(saved);
  if (!named) {
    return saved.base_weights;
  }
  const bool has_moved = broadcast_text(world, 0, named == original ? "" : "moved") == "moved";
  if (!has_moved && (on_any_rank(world, is_expected_to_change(*named)) || saved.base_weights.empty())) {
    return saved.base_weights;
  }

  // Unless some are frozen, a resume has no need of the weights, so they may have been deleted.
  const auto identity_if_usable = [&](const BaseWeights& base) {
    try {
      return identity_at(base, job, spec, nodes, world);
    } catch (const AgreedError&) {
      return std::string();
    }
  };
  const bool must_be_usable = has_moved && on_any_rank(world, !is_absent(named->path));
  std::string now =
      must_be_usable ? identity_at(*named, job, spec, nodes, world) : identity_if_usable(*named);
  std::string before = saved.base_weights;
  if (before.empty() && original) {
    before = identity_if_usable(*original);
  }
  if (now.empty()) {
    return before;
  }
  if (now == before || (before.empty() && original)) {
    return now;
  }
  std::string then = original ? "what was then in " + original->path : "other weights";
  for (const checkpoints::FrozenSource& source : saved.frozen) {
    if (source.fingerprint == before && !source.hub_name.empty()) {
      then = source.hub_name;
    }
  }
  throw AgreedError(
      ExitStatus::bad_input,
      fmt::format("{} names other weights than the checkpoint {} was trained from:\n"
                  "  it began with {}, and {} is now {}\n"
                  "  A resume would not use them. Undo the change to resume. To train from them, {}.",
                  named->key, path.string(), then, named->key, named->path, config::ways_to_start_afresh));
}

}  // namespace braid::runtime
