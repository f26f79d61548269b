// DPO's reference model, which is the one that the job starts from. Training its weights loses it, so its
// log-probabilities are computed before the first step and kept in the checkpoints. Under LoRA it is the
// model without its adapters, and the engine computes them as it goes.
#pragma once

#include "runtime/resume/state_loader.h"

namespace braid::runtime {

/// Adds to the session's references what its validation data and the steps after `point` still need. For that
/// it loads the job's starting weights under `layout`, and frees them again. It is bad input if the
/// references came from other weights. `description` is the job's. Collective.
void complete_references(const Session& session, const StartingPoint& point,
                         const checkpoints::Manifest& description, const parallel::Layout& layout,
                         Reporter& reporter);

/// If a training job needs them, restores its references, completes them and embeds them in `manifest`.
/// Collective.
void prepare_references(const Session& session, const StateLoader& loader, const parallel::Layout& layout,
                        checkpoints::Manifest& manifest, Reporter& reporter);

}  // namespace braid::runtime
