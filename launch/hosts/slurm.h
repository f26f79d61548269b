// What Slurm says in the environment.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/hosts/hostfile.h"

namespace braid {

/// "gpu[08-10,12],login" has five names.
std::vector<std::string> expand_node_list(const std::string& list);

bool is_in_slurm_allocation();

/// Whether srun has started this process, as opposed to sbatch or salloc.
bool is_slurm_task();

/// The step's hosts in a task, and otherwise the allocation's. Each has a slot for each GPU, or else for each
/// task.
std::vector<Host> slurm_hosts();

/// Jobs and steps may share a node, so the port depends on their numbers.
int slurm_port();

/// From the job's number and a secret in the home folder, which a cluster's nodes share.
std::string slurm_token();

}  // namespace braid
