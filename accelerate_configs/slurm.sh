#!/usr/bin/env bash
# Runs a recipe under SLURM, and requeues it until it finishes. From the project's folder, with its
# environment active:
#
#   sbatch --nodes 2 --gpus-per-node 8 accelerate_configs/slurm.sh recipes/ftr.py -c zits --data photos/
#
#SBATCH --job-name=steadyloop
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

SECONDS_TO_SAVE=${SECONDS_TO_SAVE:-240}

# One node's task. SLURM signals only this shell, not what it starts, so it passes signals on.
run_node() {
    local main_host=$1 gpus options
    shift
    # Counted here, as --exclusive gives the job all of a node's GPUs, and its step only those asked for.
    IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"
    local per_node=${PROCESSES_PER_NODE:-$((${#gpus[@]} ? ${#gpus[@]} : 1))}
    local processes=$((SLURM_JOB_NUM_NODES * per_node))
    if ((processes > 1)); then
        options=(
            --config_file accelerate_configs/multi_node.yaml --machine_rank "$SLURM_NODEID"
            --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$processes"
            --main_process_ip "$main_host" --main_process_port $((20000 + SLURM_JOB_ID % 10000))
        )
    else
        options=(--config_file accelerate_configs/gpu.yaml)
    fi

    # The workers take SIGUSR1 as a request to save and stop. It would kill their launcher.
    trap '' USR1
    accelerate launch "${options[@]}" "$@" &
    local launcher=$! status terminated=
    trap 'pkill -USR1 -P "$launcher"' USR1
    # A launcher that got SIGTERM would soon kill its workers, so they get SIGUSR1 instead.
    trap 'terminated=143; pkill -USR1 -P "$launcher"' TERM
    while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
    wait "$launcher"
    status=$?
    return "${terminated:-$status}"
}

# Pre-emption sends SIGTERM, and SLURM requeues the job itself. Where that reaches the launchers too,
# this gives their workers time to save, with a torch that reads it. An older one allows 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=$SECONDS_TO_SAVE
trap 'wait; exit 143' TERM

# The time limit sends only this shell SIGUSR1.
requeue() {
    scancel --signal=USR1 "$SLURM_JOB_ID"
    while ((SECONDS_TO_SAVE-- > 0)) && kill -0 "$launch" 2>/dev/null; do sleep 1; done
    scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap requeue USR1

main_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit bash -c "$(declare -f run_node)"'; run_node "$@"' node "$main_host" "$@" &
launch=$!
wait "$launch"
