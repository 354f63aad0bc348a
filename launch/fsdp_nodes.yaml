# Several nodes that share a file system. On each, pass its --machine_rank and the first one's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16  # over all nodes
main_process_port: 29500
same_network: true
rdzv_backend: static
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false  # that would load the whole model on the first rank
