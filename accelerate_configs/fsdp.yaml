# Several GPUs of one machine, with the weights and optimiser state sharded by FSDP2. Experimental:
# it has not run on a GPU. Give their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  # A transformers model names its own blocks. For another, add
  # `fsdp_transformer_layer_cls_to_wrap: MyBlock`, or it is gathered whole for each step.
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
use_cpu: false
gpu_ids: all
num_processes: 2
num_machines: 1
mixed_precision: 'no'  # Which leaves the choice to the recipe.
