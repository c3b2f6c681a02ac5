# One GPU: the first, or the one that --gpu_ids names.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
use_cpu: false
gpu_ids: all
num_processes: 1
num_machines: 1
mixed_precision: 'no'  # Which leaves the choice to the recipe.
