// A checkpoint's weights, with the frozen ones that it only refers to.
#pragma once

#include <span>

#include "checkpoints/storage/search.h"
#include "config/schema/job.h"
#include "models/hugging_face/weights.h"

namespace braid::runtime {

/// Loads an intact checkpoint. It finds the base model of any frozen weights when they are first needed, and
/// checks all of its content. A base that is missing or has changed is bad input. Every call but the
/// constructors is collective, and their first four arguments must outlive it.
class SavedWeights {
 public:
  /// For any rank to load. The base is looked for where the job names it, and then where it last was.
  SavedWeights(const checkpoints::CheckpointInfo& found, const checkpoints::StorageView& storage,
               const models::ModelConfig& config, const ModelSpec& spec, std::vector<std::string> nodes,
               const config::Job& job);
  /// For `read`, so only the first rank needs the base. `base` is the value of --base.
  SavedWeights(const checkpoints::CheckpointInfo& found, const checkpoints::StorageView& storage,
               const models::ModelConfig& config, const ModelSpec& spec, std::vector<std::string> nodes,
               const std::optional<std::filesystem::path>& base);

  /// The manifest's, with the paths at which they are now.
  std::vector<checkpoints::FrozenSource> frozen_sources() const;

  /// Fills the first slots of a state. The checkpoint must have all that the layout includes.
  void load(std::span<parallel::Shards> slots, const parallel::Layout& layout) const;

  /// Rank 0 gets these parameters in full and in the type of master weights, and no rank holds any others.
  /// A frozen table of tokens has its trained rows in place.
  std::vector<at::Tensor> read(const std::vector<int>& parameters) const;

 private:
  // One of the manifest's sources, found and checked.
  struct Base {
    checkpoints::FrozenSource source;
    std::optional<models::HuggingFaceWeights> pretrained;  // On the ranks that read.
    std::optional<checkpoints::Location> location;
    checkpoints::CheckpointInfo checkpoint;
  };

  // Where a base may be: at a path, or else on the Hub, from which it is downloaded if need be.
  struct Place {
    std::filesystem::path path;
    std::string hub_name;
  };

  std::vector<at::Tensor> read_stored(const std::vector<int>& parameters) const;
  const Base& base(size_t index) const;
  void find(Base& base) const;
  std::vector<Place> places_of(const checkpoints::FrozenSource& source) const;
  void open_folder(Base& base, Place place) const;
  void open_checkpoint(Base& base, const Place& place) const;
  void load_frozen(const Base& base, std::span<parallel::Shards> weights,
                   const parallel::Layout& layout) const;

  const checkpoints::CheckpointInfo& found_;
  const checkpoints::StorageView& storage_;
  const models::ModelConfig& config_;
  const ModelSpec& spec_;
  parallel::Communicator& world_;
  std::vector<std::string> nodes_;
  bool is_for_job_;
  std::optional<Place> named_folder_;
  std::optional<Place> named_checkpoint_;
  mutable std::map<size_t, std::unique_ptr<Base>> bases_;  // By their index in the manifest.
};

/// A base's path as a manifest records it.
std::string recorded_path(const std::filesystem::path& path);

/// Identifies how the seed gives these parameters their values.
std::string initializers_fingerprint(const ModelSpec& spec, const std::set<std::string>& parameters);

}  // namespace braid::runtime
