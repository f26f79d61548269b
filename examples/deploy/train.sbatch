#!/bin/bash
# Trains on as many nodes as Slurm grants, continues if some fail, and requeues at the time limit.
#
#   sbatch --gpus-per-node=8 train.sbatch job.toml
#
# The next allocation's nodes must be able to read the job's checkpoints too.
# IMAGE names a container for Pyxis to run it in, such as one made from the Dockerfile here.
#SBATCH --job-name=train
#SBATCH --nodes=1-4
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@180
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

container=(${IMAGE:+"--container-image=$IMAGE" --container-mount-home "--container-mounts=$PWD" "--container-workdir=$PWD"})
# srun returns its tasks' highest exit status, which may be a lost node's, so each task records its own here.
statuses=$PWD/.statuses-$SLURM_JOB_ID
mkdir -p "$statuses"
noting_status=(sh -c 'trap : USR1 TERM; "$@"; status=$?; touch "$0/$status"; exit $status' "$statuses")

# One task per node runs the agent, which starts one rank per GPU. The task count is set here because
# giving it to sbatch would make Slurm grant the minimum number of nodes.
srun --ntasks-per-node=1 --no-kill --kill-on-bad-exit=0 --wait=0 "${container[@]}" "${noting_status[@]}" \
  braid launch --min-nodes 1 --max-nodes "$SLURM_JOB_NUM_NODES" train "$@"
status=$?
saved=$((128 + $(kill -l USR1)))
for good in "$saved" 0; do
  if [ -e "$statuses/$good" ]; then status=$good; fi
done
rm -r "$statuses"

if [ "$status" -eq "$saved" ]; then exec scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
