# One node, with the whole model on each GPU. Set --num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
main_process_ip: 127.0.0.1
rdzv_backend: static
