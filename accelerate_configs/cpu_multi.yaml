# Several cooperating CPU processes on one machine:
#   accelerate launch --config_file accelerate_configs/cpu_multi.yaml --num_processes 3 recipes/ftr.py
#
# MULTI_GPU is deliberate: Accelerate then starts the processes itself, and the toolkit picks the CPU
# when it sees no GPU. On a machine that has one, put CUDA_VISIBLE_DEVICES= before the command.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
num_processes: 2
num_machines: 1
machine_rank: 0
main_process_ip: 127.0.0.1
rdzv_backend: static
same_network: true
mixed_precision: 'no'
