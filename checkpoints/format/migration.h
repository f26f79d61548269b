// Backward compatibility: upgrades the manifest of an older checkpoint to the current form, as it is read.
//
// A change to the format adds a step here, and a folder beside tests/checkpoints/format-1/. The one thing
// that a manifest alone cannot supply is a missing run id: see storage/legacy_runs.h.
#pragma once

#include "support/json.h"

namespace braid::checkpoints {

/// Returns the manifest with every key that the current release reads. A key that was added after the
/// checkpoint was saved, or that the writer omits at its default, gets the value that its absence stands for.
/// `stored` must not be of a newer format. Errors are bad input, and do not name the file.
JsonValue upgrade_manifest(const JsonValue& stored);

}  // namespace braid::checkpoints
