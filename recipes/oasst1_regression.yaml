launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# Stage 1 of `reward-recipes stages`: SmolLM2-135M-Instruct learns OpenAssistant's helpfulness ratings.
#   python data_prep/oasst1.py
#   accelerate launch recipes/oasst1_regression.yaml
# Hardware: 2 CPU cores. Values: ours. Run at this size: yes (`reward-recipes docs results`).

# Model
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_alpha: 32
head_init_std: 0

# Data and method
dataset: data/oasst1/ratings
method: regression
attributes: [helpfulness]
validation_pairs: data/oasst1/pairs
max_length: 1024

# Optimisation
global_batch_size: 16
num_train_epochs: 1
learning_rate: 3e-4
lr_scheduler_type: linear
warmup_steps: 0.05

# Output
output_dir: outputs/oasst1_regression
logging_steps: 20
report_to: none
# settings go above this line """
