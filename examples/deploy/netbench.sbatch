#!/bin/bash
# Tests the network of two nodes: first all-reduce over a range of sizes, then each link alone.
#
#   sbatch --gpus-per-node=8 --ntasks-per-node=8 netbench.sbatch
#
# IMAGE names a container for Pyxis to run it in, such as one made from the Dockerfile here.
#SBATCH --job-name=netbench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=10
set -euo pipefail

container=(${IMAGE:+"--container-image=$IMAGE" --container-mount-home})
srun "${container[@]}" braid doctor
srun "${container[@]}" braid netbench -b 8 -e "${LARGEST:-1G}" -f 2 -g 1
srun "${container[@]}" braid netbench --pairs
