launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The first and last lines let `accelerate launch` run this YAML file.
#
# Llama-3.1-8B-Instruct with LoRA and the scaled Bradley-Terry loss on HelpSteer2.
#   python data_prep/helpsteer2.py
#   accelerate launch recipes/llama8b_bt_lora.yaml
# Hardware: one GPU of 24 GB or more.
# Values: ours, untuned. The optimiser settings are those of HelpSteer2-Preference (arXiv 2410.01257).
# Run at this size: no, only in miniature.

# Model
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
use_peft: true

# Data and method
dataset: data/helpsteer2/pairs
method: bt
loss: scaled  # or margin, or regular

# Optimisation
learning_rate: 1e-4
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
adam_beta2: 0.98
weight_decay: 0.1

# Output
output_dir: outputs/llama8b_bt_lora
eval_steps: 25
load_best_model_at_end: true  # by validation loss
# settings go above this line """
