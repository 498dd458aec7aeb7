# One node. Weights, gradients and optimiser state are sharded.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
machine_rank: 0
mixed_precision: "no"  # the recipe's `bf16` decides
use_cpu: false
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
