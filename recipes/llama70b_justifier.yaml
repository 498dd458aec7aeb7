launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# Llama-3.1-70B-Instruct, every parameter, as the Pairwise Justifier on HelpSteer2: it explains, then gives a verdict.
#   python data_prep/helpsteer2.py
#   accelerate launch recipes/llama70b_justifier.yaml
# Hardware: one node of 8 × 80 GB with 1.5 TB of host memory and 2.4 TB of free disk.
# Values: those of llama70b_bt, untuned. We did not find the settings of HelpSteer2-Preference (arXiv 2410.01257).
# Run at this size: no, only in miniature.

# Model
model_name_or_path: meta-llama/Llama-3.1-70B-Instruct

# Data and method
dataset: data/helpsteer2/pairs
method: justifier
verdict_only: false
max_length: 4096  # for the prompt, both responses and the justification

# Optimisation
global_batch_size: 64
num_train_epochs: 1
learning_rate: 1e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
adam_beta1: 0.9
adam_beta2: 0.98
weight_decay: 0.1
max_grad_norm: 1.0

# Hardware
accelerate_config: accelerate_configs/zero3_offload.yaml
bf16: true

# Output
output_dir: outputs/llama70b_justifier
eval_steps: 25
save_steps: 25
save_state_steps: 50  # optimiser state, 0.8 TB, is saved this often, and only the newest is kept
save_total_limit: 2
load_best_model_at_end: true  # by validation loss
logging_steps: 1
report_to: none
# settings go above this line """
