# Several GPUs of one machine. Give their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
gpu_ids: all
num_processes: 2
num_machines: 1
mixed_precision: 'no'  # Which leaves the choice to the recipe.
