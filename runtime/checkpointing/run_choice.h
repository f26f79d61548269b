// Which run a start belongs to.
#pragma once

#include "checkpoints/catalog.h"
#include "runtime/config/job.h"
#include "runtime/history/journal.h"

namespace braid {

/// What `read` makes of each node's output folder, the latest first. Collective. `nodes` is by rank.
std::vector<LoggedStep> logged_on_nodes(const std::function<LoggedStep()>& read,
                                        const std::vector<std::string>& nodes, Communicator& group);

/// The run that the job goes on with, or that `--restart` gives up. Empty if there is none. It is bad input
/// if there are several, and neither the metrics nor the settings tell which is meant. `saves` are the nodes'
/// `last_saved_step`s, the latest first.
std::optional<Run> earlier_run(const Job& job, const Catalog& catalog, const std::vector<LoggedStep>& saves);

/// Both halves of a cut cluster get the same. Collective.
Run new_run(const Generation& generation, Communicator& group);

}  // namespace braid
