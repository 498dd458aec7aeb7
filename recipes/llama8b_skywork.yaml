launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# Llama-3.1-8B-Instruct, every parameter, with the regular Bradley-Terry loss on Skywork v0.2.
#   python data_prep/skywork.py
#   accelerate launch recipes/llama8b_skywork.yaml
# Hardware: one node of 8 × 40 GB, or 4 × 80 GB.
# Values: those of llama8b_skywork_tulu3, not Skywork's own.
# Published for Skywork's model of this base and data, and not reproduced here: RewardBench 93.1, RewardBench 2 71.8,
# RM-Bench 72.1, JudgeBench 62.9.
# Run at this size: no, only in miniature.

# Model
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct

# Data and method
dataset: data/skywork
method: bt
loss: regular
max_length: 4096

# Optimisation
global_batch_size: 256
num_train_epochs: 1
learning_rate: 3e-6
lr_scheduler_type: linear
warmup_steps: 0.03
max_grad_norm: 1.0

# Hardware
accelerate_config: accelerate_configs/zero3.yaml
bf16: true

# Output
output_dir: outputs/llama8b_skywork
eval_steps: 100
save_steps: 100
save_total_limit: 2
load_best_model_at_end: true  # by validation loss
logging_steps: 1
report_to: none
# settings go above this line """
