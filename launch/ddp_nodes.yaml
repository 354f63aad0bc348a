# Several nodes that share a file system. On each, pass its --machine_rank and the first one's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all nodes
main_process_port: 29500
same_network: true
rdzv_backend: static
