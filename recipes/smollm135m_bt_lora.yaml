launch: 0; import reward_recipes.launch as recipe; recipe.main(__name__); r"""
# The line above and the last one make this YAML file a Python program too, so that `accelerate launch` can run it.
#
# SmolLM2-135M-Instruct with LoRA and the scaled Bradley-Terry loss, on HelpSteer2: real data without a GPU.
#   python data_prep/helpsteer2.py
#   accelerate launch recipes/smollm135m_bt_lora.yaml
# Hardware: a CPU with 16 GiB. Values: ours. Run at this size: on 485 of the pairs (`reward-recipes docs results`).

# Model
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_alpha: 32

# Data and method
dataset: data/helpsteer2/pairs
method: bt
loss: scaled
max_length: 4096

# Optimisation
global_batch_size: 8
num_train_epochs: 1
learning_rate: 2e-4
lr_scheduler_type: linear
warmup_steps: 5

# Output
output_dir: outputs/smollm135m_bt_lora
save_steps: 10
logging_steps: 5
report_to: none
# settings go above this line """
