# One node, with the weights sharded over its GPUs. Set --num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
main_process_ip: 127.0.0.1
rdzv_backend: static
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false  # that would load the whole model on the first rank
