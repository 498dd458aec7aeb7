launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# Stage 2 of `reward-recipes stages`: scaled Bradley-Terry from the regression model, on the synthetic, model-labelled sample.
#   accelerate launch recipes/demo_regression.yaml
#   accelerate launch recipes/demo_bt_from_regression.yaml
# Hardware: 2 CPU cores. Values: ours. Run at this size: yes (`reward-recipes docs results`).

# Model
model_name_or_path: outputs/demo_regression
use_peft: true
lora_r: 16
lora_alpha: 32

# Data and method
dataset: data/sample/pairs
method: bt
loss: scaled  # or margin, or regular
max_length: 1024

# Optimisation
global_batch_size: 8
num_train_epochs: 1
learning_rate: 2e-4
lr_scheduler_type: linear
warmup_steps: 3

# Output
output_dir: outputs/demo_bt_from_regression
logging_steps: 5
report_to: none
# settings go above this line """
