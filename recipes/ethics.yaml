launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# SmolLM2-135M-Instruct with LoRA learns which of two everyday scenarios people find more pleasant. It is not chat data.
#   python data_prep/ethics.py
#   accelerate launch recipes/ethics.yaml
# Hardware: 2 CPU cores. Values: ours. Run at this size: yes (`reward-recipes docs results`).

# Model
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_alpha: 32

# Data and method
dataset: data/ethics/pairs
method: bt
loss: regular
max_length: 1024

# Optimisation
global_batch_size: 16
num_train_epochs: 1
learning_rate: 3e-4
lr_scheduler_type: linear
warmup_steps: 0.05

# Output
output_dir: outputs/ethics
eval_steps: 200
save_steps: 200
logging_steps: 20
report_to: none
# settings go above this line """
