# Several machines that share the run folder. Launch once on each, with its own --machine_rank and
# the first one's address as --main_process_ip. Without GPUs, the processes use the CPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
gpu_ids: all
num_processes: 16  # Over all the machines.
num_machines: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'  # Which leaves the choice to the recipe.
