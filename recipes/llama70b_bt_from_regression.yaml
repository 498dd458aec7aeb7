launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The first and last lines let `accelerate launch` run this YAML file.
#
# Stage 2 of `reward-recipes stages`: scaled Bradley-Terry from the regression model, with its head.
#   accelerate launch recipes/llama70b_regression.yaml
#   accelerate launch recipes/llama70b_bt_from_regression.yaml
# Hardware: one node of 8 × 80 GB with 512 GiB of host memory and 1.5 TB of free disk, or more nodes.
# Values: the published commands of HelpSteer2-Preference (arXiv 2410.01257), which ran on 32 GPUs.
# The chat template is the backbone's, where the authors used their own.
# Run at this size: no, only in miniature.

# Model
model_name_or_path: outputs/llama70b_regression

# Data and method
dataset: data/helpsteer2/pairs
method: bt
loss: scaled  # or margin, or regular

# Optimisation
learning_rate: 1e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
adam_beta2: 0.98
weight_decay: 0.1

# Output
output_dir: outputs/llama70b_bt_from_regression
eval_steps: 36
save_state_steps: 0  # optimiser state is saved only by the clock and on a stop, and only the newest is kept
load_best_model_at_end: true  # by validation loss
# settings go above this line """
