# The four steps, with your own model behind vLLM and the others at a provider. Not run: change the names to yours.
#   reward-recipes collect collect_configs/hosted.yaml --dry-run
#   reward-recipes collect collect_configs/hosted.yaml
# `reward-recipes docs collecting` has every key. The thresholds are ours: we did not find those of arXiv 2406.16486.

input: collect_configs/prompts.jsonl  # a model-written sample. Yours needs `prompt`, and may have `category`
output_dir: outputs/collect_hosted
max_calls: 5000  # new calls in one run

models:
  current:
    model: meta-llama/Llama-3.1-8B-Instruct
    url: http://localhost:8000/v1
    api_key_env: VLLM_API_KEY
    temperature: 0.7
    max_tokens: 2048
  # These reason before they answer, so they take no temperature, and `max_tokens` has to hold their reasoning too.
  strong:
    model: gpt-6.2-sol
    url: https://api.openai.com/v1
    api_key_env: OPENAI_API_KEY
    max_tokens: 16384
  smaller:
    model: gpt-6-luna
    url: https://api.openai.com/v1
    max_tokens: 16384
  judge:
    model: gpt-6.1-terra
    url: https://api.openai.com/v1
    max_tokens: 8192
    extra: {reasoning_effort: low}

prompts:
  sample: 1000
  current: current
  strong: strong
  reward_model: outputs/llama8b_bt_lora  # or the address of `reward-recipes serve`
  epsilon: 0

responses:
  models: [strong, smaller, current]
  samples: 2
  pairs: 1
  max_similarity: 0.9

filter:
  judge: judge
  rubric: collect_configs/rubric.md
  keep:  # a grade, and those beside which it is kept: gaps of 1 to 3
    1: [2, 3, 4]
    2: [3, 4, 5]
    3: [4, 5]
    4: [5]

label:
  votes: 3
