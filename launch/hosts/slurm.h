// Reads a job's hosts, ranks and port from Slurm's environment variables.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/hosts/hostfile.h"

namespace braid::launch {

/// "gpu[08-10,12],login" has five names.
std::vector<std::string> expand_node_list(const std::string& list);

bool is_in_slurm_allocation();

/// Whether srun has started this process, as opposed to sbatch, salloc or a user's shell.
bool is_slurm_task();

/// Whether it was started from the shell of `srun --pty`, and so has a task's variables without being one.
bool is_in_slurm_shell();

/// Whether no script or launcher lies between srun and this process.
bool is_started_by_slurm();

/// The step's hosts in a task, and otherwise the allocation's, with all components of a heterogeneous job.
/// Each has a slot for each GPU, or else for each task.
std::vector<Host> slurm_hosts();

/// The index of this task's node in `names`, the step's nodes. Empty if Slurm does not provide it.
std::optional<int64_t> own_slurm_node(const std::vector<std::string>& names);

/// Jobs and steps may share a node, so the port depends on their numbers.
int slurm_port();

/// Derived from the job's id and a secret in the home folder, which a cluster's nodes share.
std::string slurm_token();

}  // namespace braid::launch
