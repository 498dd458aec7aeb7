launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The first and last lines let `accelerate launch` run this YAML file.
#
# Llama-3.3-70B-Instruct, every parameter, with the scaled Bradley-Terry loss on HelpSteer3 in English.
#   python data_prep/helpsteer3_english.py
#   accelerate launch recipes/llama70b_helpsteer3.yaml
# Hardware: one node of 8 × 80 GB with 512 GiB of host memory and 1.5 TB of free disk, or more nodes.
# Values: ours, untuned. We found no rate or batch size for NVIDIA's model, so these are those of llama70b_bt.
# Published by NVIDIA for this base, data and loss, and not reproduced here: RM-Bench 79.9, JudgeBench 73.7.
# Run at this size: no, only in miniature.

# Model
model_name_or_path: meta-llama/Llama-3.3-70B-Instruct

# Data and method
dataset: data/helpsteer3_english
method: bt
loss: scaled  # or margin, or regular
max_length: 8192

# Optimisation
learning_rate: 1e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
adam_beta2: 0.98
weight_decay: 0.1

# Output
output_dir: outputs/llama70b_helpsteer3
eval_steps: 100
save_state_steps: 0  # optimiser state is saved only by the clock and on a stop, and only the newest is kept
load_best_model_at_end: true  # by validation loss
# settings go above this line """
