launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The first and last lines let `accelerate launch` run this YAML file.
#
# Llama-3.3-70B-Instruct, every parameter, learns whether a response meets a principle, on HelpSteer3's verdicts.
#   python data_prep/helpsteer3_principles.py
#   accelerate launch recipes/llama70b_binary.yaml
# Hardware: one node of 8 × 80 GB with 512 GiB of host memory and 1.5 TB of free disk, or more nodes.
# Values: ours, untuned. We found no settings for NVIDIA's model (arXiv 2509.21319), so these are those of llama70b_bt.
# Published by NVIDIA for this base, data and method, and not reproduced here: RM-Bench 83.6, JudgeBench 76.3.
# Run at this size: no, only in miniature.

# Model
model_name_or_path: meta-llama/Llama-3.3-70B-Instruct

# Data and method
dataset: data/helpsteer3_principles
method: binary
max_length: 8192

# Optimisation
global_batch_size: 128
learning_rate: 1e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
adam_beta2: 0.98
weight_decay: 0.1

# Output
output_dir: outputs/llama70b_binary
eval_steps: 100
save_state_steps: 0  # optimiser state is saved only by the clock and on a stop, and only the newest is kept
load_best_model_at_end: true  # by validation loss
# settings go above this line """
