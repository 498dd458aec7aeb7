# The four steps on two CPU cores, with small local models and the demo's reward model.
#   python data_prep/helpsteer2.py sample --out data/sample && accelerate launch recipes/demo.yaml
#   reward-recipes collect collect_configs/local.yaml
#   reward-recipes label outputs/collect_local
# It shows the pipeline working. A judge this small says little about quality: see `reward-recipes docs results`.

input: collect_configs/prompts.jsonl  # model-written
output_dir: outputs/collect_local

models:
  current: {model: HuggingFaceTB/SmolLM2-135M-Instruct, system: Answer in one short sentence., max_tokens: 64}
  strong: {model: HuggingFaceTB/SmolLM2-360M-Instruct, system: Answer in one short sentence., max_tokens: 64, temperature: 0.7}
  judge: {model: HuggingFaceTB/SmolLM2-360M-Instruct, max_tokens: 12}

prompts:
  sample: 24
  current: current
  strong: strong
  reward_model: outputs/demo
  epsilon: 0

responses:
  models: [strong, current]
  samples: 2
  pairs: 2

filter:
  judge: judge
  rubric: collect_configs/rubric_short.md

label:
  votes: 1
  validation_share: 0.2
