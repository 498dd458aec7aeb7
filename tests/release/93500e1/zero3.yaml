launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
accelerate_config: zero3_config.yaml
bf16: true
dataset: pairs
global_batch_size: 4
learning_rate: 0.01
logging_steps: 1
loss: scaled
max_grad_norm: 1.0
max_length: 512
model_name_or_path: base
optim: compact_adamw
output_dir: zero3
# settings go above this line """
