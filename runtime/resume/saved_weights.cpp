#include "runtime/resume/saved_weights.h"

#include <algorithm>

#include "checkpoints/storage/load.h"
#include "parallel/comm/agreement.h"
#include "runtime/resume/base_weights.h"
#include "support/checksum.h"

namespace braid::runtime {
namespace {

using checkpoints::FrozenSource;

std::vector<int> ranks_on(const std::string& node, const std::vector<std::string>& nodes) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(nodes); ++rank) {
    if (nodes[rank] == node) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

std::filesystem::path download(const std::string& hub_name) try {
  const models::HubModel model = models::fetch_hub_model(hub_name);
  models::fetch_hub_weights(model);
  return model.folder;
} catch (const Error& error) {
  throw Error(error.status(), fmt::format("{}: {}", hub_name, error.what()));
}

// A model of the same parameters, of which only these are in buckets: one each, and none frozen.
ModelSpec with_only(const ModelSpec& spec, const std::vector<int>& parameters) {
  ModelSpec part{.precision = spec.precision, .parameters = spec.parameters, .blocks = {{}}};
  for (const int parameter : parameters) {
    part.blocks[0].buckets.push_back(part.bucket_count());
    part.buckets.push_back({.parameters = {parameter}});
  }
  return part;
}

bool has_any(const parallel::Layout& layout, const FrozenSource& source) {
  const ModelSpec& spec = layout.spec();
  return std::ranges::any_of(spec.buckets, [&](const BucketSpec& bucket) {
    return std::ranges::any_of(bucket.parameters, [&](int parameter) {
      return source.parameters.contains(spec.parameters[parameter].name);
    });
  });
}

}  // namespace

std::string recorded_path(const std::filesystem::path& path) {
  const std::filesystem::path normal = absolute_path(path);
  return normal.has_filename() ? normal : normal.parent_path();
}

std::string initializers_fingerprint(const ModelSpec& spec, const std::set<std::string>& parameters) {
  std::string text;
  for (const ParameterSpec& parameter : spec.parameters) {
    if (parameters.contains(parameter.name)) {
      const auto [mean, deviation, bound] = parameter.initializer;
      text += fmt::format("{} {:.5e} {:.5e} {:.5e}\n", parameter.name, mean, deviation, bound);
    }
  }
  return checksum_of(text);
}

SavedWeights::SavedWeights(const checkpoints::CheckpointInfo& found, const checkpoints::StorageView& storage,
                           const models::ModelConfig& config, const ModelSpec& spec,
                           std::vector<std::string> nodes, const std::optional<std::filesystem::path>& base)
    : found_(found),
      storage_(storage),
      config_(config),
      spec_(spec),
      world_(storage.group()),
      nodes_(std::move(nodes)),
      is_for_job_(false) {
  if (base) {
    named_folder_ = named_checkpoint_ = Place{.path = *base};
  }
}

SavedWeights::SavedWeights(const checkpoints::CheckpointInfo& found, const checkpoints::StorageView& storage,
                           const models::ModelConfig& config, const ModelSpec& spec,
                           std::vector<std::string> nodes, const config::Job& job)
    : SavedWeights(found, storage, config, spec, std::move(nodes), std::nullopt) {
  is_for_job_ = true;
  if (job.model_folder) {
    named_folder_ =
        job.hub_model ? Place{.hub_name = job.hub_model->pinned_name()} : Place{.path = *job.model_folder};
  }
  if (job.initial_weights) {
    named_checkpoint_ = Place{.path = *job.initial_weights};
  }
}

std::vector<FrozenSource> SavedWeights::frozen_sources() const {
  std::vector<FrozenSource> sources;
  sources.reserve(found_.manifest.frozen.size());
  for (size_t index = 0; index < found_.manifest.frozen.size(); ++index) {
    sources.push_back(base(index).source);
  }
  return sources;
}

const SavedWeights::Base& SavedWeights::base(size_t index) const {
  if (!bases_.contains(index)) {
    auto opened = std::make_unique<Base>();
    opened->source = found_.manifest.frozen[index];
    find(*opened);
    bases_[index] = std::move(opened);
  }
  return *bases_.at(index);
}

void SavedWeights::find(Base& base) const {
  const FrozenSource& source = base.source;
  const std::string checkpoint = found_.folder_in(storage_);
  if (source.kind == FrozenSource::Kind::seed &&
      source.fingerprint != initializers_fingerprint(spec_, source.parameters)) {
    throw AgreedError(
        ExitStatus::bad_input,
        fmt::format("the frozen weights of {} come from its seed, but the model now initializes "
                    "them differently. Undo the change to the model.",
                    checkpoint));
  }
  if (source.kind == FrozenSource::Kind::seed || source.kind == FrozenSource::Kind::shards) {
    return;
  }
  const bool is_folder = source.kind == FrozenSource::Kind::model_folder;
  std::string causes;
  for (const Place& place : places_of(source)) {
    try {
      return is_folder ? open_folder(base, place) : open_checkpoint(base, place);
    } catch (const AgreedError& error) {
      if (error.status() != ExitStatus::bad_input) {
        throw;
      }
      if (const std::string cause = fmt::format("\n  {}", error.what());
          causes.find(cause) == std::string::npos) {
        causes += cause;
      }
    }
  }
  const char* key = is_folder ? "model.from" : "model.weights";
  throw AgreedError(
      ExitStatus::bad_input,
      fmt::format("the checkpoint {} needs its base model for the frozen weights, but that is missing or has "
                  "changed:{}\n  Restore it, or name a copy of it with {}.",
                  checkpoint, causes, is_for_job_ ? key : "--base"));
}

// Ranks may have other paths, but all have as many places.
std::vector<SavedWeights::Place> SavedWeights::places_of(const FrozenSource& source) const {
  const bool is_folder = source.kind == FrozenSource::Kind::model_folder;
  std::vector<Place> places{{.path = source.path}};
  if (is_folder && models::is_hub_name(source.hub_name)) {
    places.push_back({.hub_name = source.hub_name});
  }
  std::optional<Place> named = is_folder ? named_folder_ : named_checkpoint_;
  if (!named) {
    return places;
  }
  // It comes last, as a branch that has moved on has weights that are not worth downloading.
  if (!named->hub_name.empty()) {
    places.push_back(*named);
    return places;
  }
  const std::filesystem::path step = named->path / std::filesystem::path(source.path).filename();
  bool has_step = false;
  with_synced_errors(world_, [&] { has_step = !is_folder && !is_absent(step); });
  if (on_any_rank(world_, has_step)) {
    named->path = step;
  }
  if (on_any_rank(world_, recorded_path(named->path) != source.path)) {
    places.insert(places.begin(), *named);
  }
  return places;
}

void SavedWeights::open_folder(Base& base, Place place) const {
  const bool reads = is_for_job_ || world_.rank() == 0;
  with_synced_errors(world_, [&] {
    if (reads && !place.hub_name.empty()) {
      place.path = download(place.hub_name);
    }
    if (reads && is_absent(place.path)) {
      throw bad_input("there is no folder {}", place.path.string());
    }
    if (reads) {
      base.pretrained.emplace(place.path, config_, spec_);
    }
  });
  // Each node's copy is read in full.
  const std::vector<int> readers = is_for_job_ ? ranks_on(nodes_[world_.rank()], nodes_) : std::vector{0};
  const std::string identity =
      identity_of(base.pretrained ? &*base.pretrained : nullptr, spec_, readers, world_);
  with_synced_errors(world_, [&] {
    if (identity != base.source.fingerprint) {
      throw bad_input("the weights in {} have the fingerprint {:.12}, and not {:.12}", place.path.string(),
                      identity, base.source.fingerprint);
    }
  });
  base.source.path = recorded_path(place.path);
}

void SavedWeights::open_checkpoint(Base& base, const Place& place) const {
  const checkpoints::Location& location = base.location.emplace(place.path, std::nullopt, nodes_, world_);
  location.require_one_run("Name one step-… folder in it.");
  base.checkpoint = checkpoints::require_intact(location);
  if (base.checkpoint.manifest.id != base.source.fingerprint) {
    throw AgreedError(
        ExitStatus::bad_input,
        fmt::format("{} has the id {}, and not {}", base.checkpoint.folder_in(location.storage).string(),
                    base.checkpoint.manifest.id, base.source.fingerprint));
  }
  base.source.path = recorded_path(place.path);
}

void SavedWeights::load(std::span<parallel::Shards> slots, const parallel::Layout& layout) const {
  const checkpoints::Manifest& manifest = found_.manifest;
  const auto is_stored = [&](const ParameterSpec& parameter) {
    return manifest.stored_fields(parameter.name) > 0;
  };
  checkpoints::load_slots(slots, layout.restricted_to(is_stored), found_, storage_);
  for (size_t index = 0; index < manifest.frozen.size(); ++index) {
    const FrozenSource& source = manifest.frozen[index];
    if (source.kind == FrozenSource::Kind::shards || !has_any(layout, source)) {
      continue;
    }
    const auto is_from_it = [&](const ParameterSpec& parameter) {
      return source.parameters.contains(parameter.name);
    };
    load_frozen(base(index), slots.first(1), layout.restricted_to(is_from_it));
  }
}

void SavedWeights::load_frozen(const Base& base, std::span<parallel::Shards> weights,
                               const parallel::Layout& layout) const {
  if (base.source.kind == FrozenSource::Kind::checkpoint && base.location) {
    return checkpoints::load_slots(weights, layout, base.checkpoint, base.location->storage);
  }
  with_synced_errors(world_, [&] {
    if (base.source.kind == FrozenSource::Kind::seed) {
      parallel::initialize_weights(weights.front(), layout, world_.rank(), base.source.seed);
    } else if (base.pretrained) {
      base.pretrained->load(weights.front(), layout, world_.rank());
    }
  });
}

std::vector<at::Tensor> SavedWeights::read(const std::vector<int>& parameters) const {
  std::vector<at::Tensor> tensors = read_stored(parameters);
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (const TokenRowsSpec* token_rows = spec_.token_rows_of(parameters[index])) {
      for (const at::Tensor& rows : read_stored({token_rows->rows.first})) {
        tensors[index].narrow(0, token_rows->first, rows.size(0)).copy_(rows);
      }
    }
  }
  return tensors;
}

// They are loaded as a model of their own, under a plan that leaves all other ranks idle.
std::vector<at::Tensor> SavedWeights::read_stored(const std::vector<int>& parameters) const {
  const ModelSpec part = with_only(spec_, parameters);
  const parallel::Layout layout(part, {.stage_blocks = {1}});
  parallel::TrainState state = parallel::unwritten_state(layout, world_.rank(), 0);
  load(state.slots, layout);
  std::vector<at::Tensor> tensors;
  for (int bucket = 0; world_.rank() == 0 && bucket < part.bucket_count(); ++bucket) {
    const Shape& shape = part.parameters[parameters[bucket]].shape;
    tensors.push_back(state.weights()[bucket].narrow(0, 0, element_count(shape)).view(shape));
  }
  return tensors;
}

}  // namespace braid::runtime
