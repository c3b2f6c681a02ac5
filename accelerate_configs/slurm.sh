#!/usr/bin/env bash
# Runs a recipe under SLURM, and requeues it until it finishes. From the project's folder, with its
# environment active:
#
#   sbatch --nodes 2 --gpus-per-node 8 accelerate_configs/slurm.sh recipes/ftr.py -c zits --data photos/
#
#SBATCH --job-name=steadyloop
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

SECONDS_TO_SAVE=${SECONDS_TO_SAVE:-240}
per_node=${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
processes=$((SLURM_JOB_NUM_NODES * per_node))
if ((processes > 1)); then
    options=(
        --config_file accelerate_configs/multi_node.yaml
        --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$processes"
        --main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
        --main_process_port $((20000 + SLURM_JOB_ID % 10000))
    )
else
    options=(--config_file accelerate_configs/gpu.yaml)
fi

# Pre-emption sends every process SIGTERM, and SLURM requeues the job itself. The launchers must
# give the workers time to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=$SECONDS_TO_SAVE
trap 'wait; exit 143' TERM

# The time limit sends only this shell SIGUSR1. The workers take it as a request to save and stop.
requeue() {
    scancel --signal=USR1 "$SLURM_JOB_ID"
    while ((SECONDS_TO_SAVE-- > 0)) && kill -0 "$launch" 2>/dev/null; do sleep 1; done
    scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap requeue USR1

# The launchers ignore SIGUSR1, which would kill them.
srun --kill-on-bad-exit bash -c \
    'trap "" USR1; exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' \
    launch "${options[@]}" "$@" &
launch=$!
wait "$launch"
