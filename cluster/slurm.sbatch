#!/usr/bin/env bash
# Train CartPole with a shard and four collectors on each node, and one learner.
# From a clone on a shared disk, with rbserver[examples] installed: sbatch cluster/slurm.sbatch
#SBATCH --job-name=rbserver
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=6
#SBATCH --mem=8G
#SBATCH --time=00:30:00
set -euo pipefail

keys="run-$SLURM_JOB_ID/keys"
rbserver keygen "$keys" worker --rights finish
export RBSERVER_KEY="$keys/worker.key"

# Each job has its own port and name, so that two may share a node.
port=$((20000 + SLURM_JOB_ID % 10000))
mapfile -t shards < <(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s|.*|tcp://&:$port|")

# Tables are in each node's /dev/shm, and count against --mem.
nodes=$SLURM_JOB_NUM_NODES
srun --overlap --ntasks="$nodes" --ntasks-per-node=1 rbserver serve configs/cartpole.toml \
  --name "job-$SLURM_JOB_ID" --listen "tcp://*:$port" --keys "$keys" --exit-when-finished &
srun --overlap --ntasks=$((4 * nodes)) --ntasks-per-node=4 python examples/collector.py "${shards[@]}" &
srun --overlap --nodes=1 --ntasks=1 --ntasks-per-node=1 python examples/learner.py "${shards[@]}"
wait
