launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# SmolLM2-135M-Instruct with LoRA learns to compare two responses and say why, on the synthetic, model-labelled sample.
#   python data_prep/helpsteer2.py sample --out data/sample
#   accelerate launch recipes/demo_justifier.yaml
# Hardware: 2 CPU cores. Values: ours. Run at this size: yes (`reward-recipes docs results`).

# Model
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_alpha: 32

# Data and method
dataset: data/sample/pairs
method: justifier
max_length: 1024

# Optimisation
global_batch_size: 4
num_train_epochs: 2
learning_rate: 1e-3
lr_scheduler_type: linear
warmup_steps: 0.05

# Output
output_dir: outputs/demo_justifier
logging_steps: 10
report_to: none
# settings go above this line """
