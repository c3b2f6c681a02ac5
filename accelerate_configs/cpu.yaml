# One CPU process, even on a machine with a GPU.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
use_cpu: true
num_processes: 1
num_machines: 1
mixed_precision: 'no'  # Which leaves the choice to the recipe.
