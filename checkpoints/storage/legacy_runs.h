// Backward compatibility: finds the run of checkpoints that were saved before manifests had a run id.
//
// It depends on the other checkpoints in the folders, so it cannot be part of format/migration.h. A run that
// resumes such checkpoints records their save ids in `Run::adopted`.
#pragma once

#include "checkpoints/storage/entries.h"

namespace braid::checkpoints {

/// Sets the entry's `derived_run` and `lineage`. Its `settings` and `output_dir` must be set.
void derive_legacy_ids(StoredEntry& entry, const Manifest& manifest);

/// Gives a run id to each entry that lacks one, and to the rewind marks beside those entries. Returns those
/// run ids, by save id.
std::map<std::string, std::string> assign_legacy_runs(std::vector<SiteListing>& listings);

}  // namespace braid::checkpoints
