// A checkpoint's manifest.json: its contents, and writing and parsing it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "parallel/plan/layout.h"
#include "parallel/progress.h"
#include "support/error.h"
#include "support/files.h"
#include "support/generation.h"

namespace braid::checkpoints {

/// The newest format. A checkpoint without frozen weights needs only format 1, and is written in that.
inline constexpr int checkpoint_format = 2;
/// Increase it when a release produces different samples from the same files.
inline constexpr int64_t readers_version = 2;
inline constexpr const char* manifest_name = "manifest.json";

/// One training run, from its first start through all its resumes.
///
/// Copies of a run that are trained on with different settings keep its id, and are *branches* of it. They
/// share only the checkpoints from before they diverged.
struct Run {
  std::string id;
  std::set<std::string> adopted;  ///< The ids of its older saves, whose manifests have no run id.
  /// The id of each branch that it has taken, by the step after which a resume changed the settings.
  std::map<int64_t, std::string> branches;

  /// The id of the branch that trained a step. The first branch has the run's.
  const std::string& branch_at(int64_t step) const;
  const std::string& branch() const { return branch_at(INT64_MAX); }
  bool has_taken(const std::string& branch_id) const;
  /// `change` describes what differs from the next step on.
  void branch_off(int64_t step, const std::string& change);
};

/// Where the weights of some frozen parameters come from.
struct FrozenSource {
  enum class Kind {
    shards,        ///< The checkpoint's own, which hold no moments for them.
    seed,          ///< They still have their initial values.
    model_folder,  ///< A Hugging Face folder.
    checkpoint,    ///< Another checkpoint's shards.
  };

  Kind kind = Kind::shards;
  std::set<std::string> parameters;
  uint64_t seed = 0;
  std::string path;      ///< Absolute. Where the folder or the checkpoint was last found.
  std::string hub_name;  ///< "owner/name@commit", if the folder is a download.
  /// A checksum of the initializers or of all the folder's weights, or the checkpoint's id.
  std::string fingerprint;
};

/// What a checkpoint holds, and where. It describes tensors by global coordinates, and knows no plan.
struct Manifest {
  struct StoredPiece {
    std::string parameter;
    parallel::Rectangle area;

    /// What a shard calls the tensor that holds one field of this piece.
    std::string tensor_name(const std::string& field) const;
  };

  struct Shard {
    std::string file;
    int64_t bytes = 0;
    std::string checksum;
    std::vector<StoredPiece> pieces;
  };

  struct Source {
    std::string name;
    int64_t samples = 0;
    std::string fingerprint;
    std::string checksum;  ///< Of its files, if the fingerprint covers only a part of them.

    bool operator==(const Source&) const = default;
  };

  std::string id;      ///< Random, and repeated in each shard, so that shards of two saves never mix.
  Run run;             ///< Its id is empty if the manifest names none.
  int64_t number = 1;  ///< Which of the job's saves this is.
  int64_t time = 0;    ///< In Unix seconds.
  parallel::Progress progress;
  parallel::LossTrend loss_trend;
  bool evaluation_is_pending = false;  ///< It was saved before the validation that was due after this step.
  bool is_node_local = false;          ///< Its shards may be spread over the disks of several nodes.
  std::string base_weights;  ///< Identifies the weights that the run started from, unless they were random.
  FileLists data_files;
  int64_t readers = 1;  ///< The `readers_version` that produced its samples.
  std::string precision;
  std::map<std::string, std::string> job;  ///< Every key, with its default if it was left out.
  std::vector<Source> sources;             ///< One for each of `Progress::cursors`.
  std::vector<std::string> fields;         ///< The names of `TrainState::slots`.
  std::map<std::string, Shape> shapes;     ///< By parameter.
  std::vector<FrozenSource> frozen;        ///< Each frozen parameter is in exactly one.
  std::vector<Shard> shards;
  /// To be saved in the first shard, from which `load_files` reads them. A parsed manifest has none.
  std::shared_ptr<const FileSet> files;

  int64_t bytes() const;
  /// Null unless the parameter is frozen.
  const FrozenSource* frozen_source_of(const std::string& parameter) const;
  /// How many of the first `fields` the shards hold of one of its parameters.
  size_t stored_fields(const std::string& parameter) const;
};

inline constexpr size_t run_id_digits = 16;
bool is_run_id(std::string_view text);
/// A checksum in the form of a run id.
std::string short_checksum(std::string_view text);

std::string shard_name(int rank);

std::string to_json(const Manifest& manifest);

/// Puts a checksum of a JSON object's members in front of them, as `to_json` does.
std::string with_checksum(std::string_view object);

/// The checkpoint may be intact, but a later release wrote it.
class NewerFormat : public Error {
 public:
  explicit NewerFormat(const std::string& message) : Error(ExitStatus::bad_input, message) {}
};

/// A damaged manifest is bad input. In one that is returned, each stored element lies in exactly one piece,
/// and each file has a `shard_name`. `path` is for messages.
Manifest parse_manifest(std::string_view text, const std::filesystem::path& path);

/// The text of a manifest file, unless it is too large to be one.
std::string read_manifest_text(const std::filesystem::path& path);

}  // namespace braid::checkpoints
