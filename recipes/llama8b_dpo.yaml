launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# Llama-3.1-8B-Instruct as a policy, every parameter, with the scaled DPO loss on HelpSteer2.
#   python data_prep/helpsteer2.py
#   accelerate launch recipes/llama8b_dpo.yaml
# Hardware: 8 × 40 GB, or 4 × 80 GB.
# Values: ours, untuned. We found none for the DPO runs of HelpSteer2-Preference (arXiv 2410.01257).
# Run at this size: no, only in miniature.

# Model
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct

# Data and method
dataset: data/helpsteer2/pairs
method: dpo
loss: scaled  # or margin, or regular
beta: 0.1
max_length: 4096

# Optimisation
global_batch_size: 64
num_train_epochs: 1
learning_rate: 5e-7
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
adam_beta1: 0.9
adam_beta2: 0.98
weight_decay: 0.1
max_grad_norm: 1.0

# Hardware
accelerate_config: accelerate_configs/zero3.yaml
bf16: true

# Output
output_dir: outputs/llama8b_dpo
eval_steps: 25
save_steps: 25
save_total_limit: 2
load_best_model_at_end: true  # by validation loss
logging_steps: 1
report_to: none
# settings go above this line """
