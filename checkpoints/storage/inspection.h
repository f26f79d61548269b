// Verifies a checkpoint: finds which sites hold intact copies of its manifest and shards. It changes nothing,
// and needs no lease.
#pragma once

#include <set>

#include "checkpoints/format/manifest.h"
#include "checkpoints/storage/retention.h"
#include "checkpoints/storage/validation_loss.h"

namespace braid::checkpoints {

/// One save, as it was found. It is identical on every rank.
struct CheckpointInfo {
  struct Fault {
    int site = 0;
    std::string file;
    std::string message;
    bool is_unreadable = false;  ///< An I/O error, so the file may be intact.
  };

  std::string name;
  std::vector<std::string> entries;  ///< The name of its folder on each site. Empty where it has none.
  Manifest manifest;                 ///< Without shards, if no site has an intact one.
  std::set<int> manifest_sites;
  std::set<int> rival_sites;                ///< Sites that hold a different save of this step.
  std::vector<std::vector<int>> holders;    ///< For each shard, the sites that have an intact copy.
  std::vector<Fault> faults;                ///< Damaged files, and missing manifests.
  std::optional<std::string> newer_format;  ///< The message, if that is why there is no manifest.
  bool is_kept_permanently = false;
  std::optional<ValidationLoss> validation;

  /// Its folder on this rank's site.
  std::filesystem::path folder_in(const StorageView& storage) const;
  /// Its `keep_mark` and validation loss, as files.
  FileSet annotations() const;
  /// Whether its missing shards may just be on nodes that are not in the group.
  bool may_be_elsewhere() const;

  bool has_manifest() const { return !manifest.shards.empty(); }
  /// The number of intact copies of the shard that has the fewest.
  int copies() const;
  bool is_intact() const { return copies() > 0; }
};

/// All but `every_byte` take a bucket's word that an object is the one that was uploaded, as a load verifies
/// what it fetches.
enum class VerifyLevel {
  sizes,
  one_copy,  ///< Reads copies of each shard until one has the right checksum, which is then its only holder.
  every_copy,
  every_byte,
};

/// There is one result for each save that has this name on some site, with the intact ones first, and always
/// at least one. Collective.
std::vector<CheckpointInfo> inspect(const StorageView& storage, const std::string& name,
                                    VerifyLevel verify_level);

/// Makes the files that this process will write in `destination` no more readable than the checkpoint.
/// Collective.
void inherit_privacy(const CheckpointInfo& found, const StorageView& storage,
                     const std::filesystem::path& destination);

/// One line for each damaged or missing file, up to a few lines.
std::vector<std::string> describe_problems(const CheckpointInfo& found, const StorageView& storage);

}  // namespace braid::checkpoints
