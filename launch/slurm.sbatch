#!/bin/bash
# Submit with: sbatch slurm.sbatch
#SBATCH --job-name=allreduce
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=00:10:00
# Every rank should see all of its node's GPUs, and picks its own. --gpus-per-task hides the
# others, which on many clusters rules out peer access.
#SBATCH --gpus-per-node=4

set -euo pipefail

# Load the cluster's MPI here, and activate the environment in which allreduce is installed.

# `srun --mpi=list` shows the choices; MPICH and Intel MPI usually want pmi2.
srun --mpi=pmix --kill-on-bad-exit python train_data_parallel.py
