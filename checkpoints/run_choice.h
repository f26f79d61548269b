// Which run a start belongs to.
#pragma once

#include "checkpoints/storage/catalog.h"
#include "config/job.h"
#include "runtime/metrics/metrics_log.h"

namespace braid {

std::string settings_digest(const Job& job);

/// What `read` makes of each node's output folder, the latest first. Collective. `nodes` is by rank.
std::vector<LoggedStep> logged_on_nodes(const std::function<LoggedStep()>& read,
                                        const std::vector<std::string>& nodes, Communicator& group);

/// The run that the job goes on with, or that `--restart` gives up. Empty if there is none. It is bad input
/// if there are some, and the metrics, the settings and the output folder do not point to just one.
/// Collective.
std::optional<Run> earlier_run(const Job& job, const Catalog& catalog, const std::vector<std::string>& nodes,
                               Communicator& group);

/// Both halves of a cut cluster get the same. Collective.
Run new_run(const Generation& generation, Communicator& group);

}  // namespace braid
