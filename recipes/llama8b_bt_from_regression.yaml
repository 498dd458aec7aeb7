launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# Stage 2 of `reward-recipes stages`: scaled Bradley-Terry from the regression model, with its head.
#   accelerate launch recipes/llama8b_regression.yaml
#   accelerate launch recipes/llama8b_bt_from_regression.yaml
# Hardware: one node of 8 × 40 GB, or 4 × 80 GB.
# Values: ours, untuned. The optimiser settings are those of HelpSteer2-Preference (arXiv 2410.01257).
# Run at this size: no, only in miniature.

# Model
model_name_or_path: outputs/llama8b_regression

# Data and method
dataset: data/helpsteer2/pairs
method: bt
loss: scaled  # or margin, or regular
max_length: 4096

# Optimisation
global_batch_size: 64
num_train_epochs: 1
learning_rate: 2e-6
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
output_dir: outputs/llama8b_bt_from_regression
eval_steps: 25
save_steps: 25
save_total_limit: 2
load_best_model_at_end: true  # by validation loss
logging_steps: 1
report_to: none
# settings go above this line """
