// DPO's reference model, which is the one that the job starts from. Training its weights loses it, so its
// log-probabilities are computed before the first step and kept in the checkpoints. Under LoRA it is the
// model without its adapters, and the engine computes them as it goes.
#pragma once

#include "runtime/resume/state_loader.h"

namespace braid::runtime {

/// If the job needs it, gives the session the references of its validation data and of its remaining steps,
/// and embeds them in `manifest`. For any that the resumed checkpoint lacks, it loads the job's starting
/// weights under `layout`, and frees them again. Collective.
void prepare_references(const Session& session, const StateLoader& loader, const parallel::Layout& layout,
                        checkpoints::Manifest& manifest, Reporter& reporter);

}  // namespace braid::runtime
