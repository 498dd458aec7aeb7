launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
dataset: tied_pairs
global_batch_size: 4
harden: true
learning_rate: 0.01
logging_steps: 1
lora_alpha: 8
lora_r: 4
max_grad_norm: 1.0
max_length: 512
model_name_or_path: base
optim: adamw_torch
output_dir: hardened
ties: true
use_peft: true
# settings go above this line """
