"""Run TRL's GRPO against a reward model, and keep every answer that the policy gives.

python -m benchmarks.experiments.grpo REWARD_MODEL PREPARED_PAIRS OUT [--seed 1]

The policy is SmolLM2-135M-Instruct with LoRA on its top 15 layers. The prompts are the short opening questions of the
pairs. OUT gets `answers.jsonl` (all answers in training), `rollouts.jsonl` (for `harden --junk`), `held_out.jsonl` (the
final policy's answers to the validation questions) and `log.json`. `grpo_plot` draws them.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

from reward_recipes import reward_function
from reward_recipes.data.prepared import load_split
from reward_recipes.storage.outputs import write_lines

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Only the policy is asked to be brief. Otherwise 95% of its answers would be cut off, even at 128 tokens.
TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content }} Answer in one short sentence.<|im_end|>\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPERATURE = 0.8


def questions(pairs: Path, split: str) -> list[dict[str, Any]]:
    """Return each short opening question once, with the data set that it came from."""
    rows = {}
    for row in load_split(pairs, split):
        opening = row["prompt"][0]
        if len(opening["content"]) < 100:
            rows[opening["content"]] = {"prompt": [opening], "source": row.get("source", "")}
    return list(rows.values())


def answer(trainer: GRPOTrainer, rows: list[dict[str, Any]], max_tokens: int) -> list[dict[str, Any]]:
    tokenizer = trainer.processing_class
    prompts = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    policy = trainer.model.eval()
    ids = policy.generate(
        **inputs.to(policy.device),
        max_new_tokens=max_tokens,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        use_cache=True,
    )
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [row | {"response": text} for row, text in zip(rows, texts, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reward_model")
    parser.add_argument("pairs", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--batch", type=int, default=16, help="completions in a step")
    parser.add_argument("--steps-per-generation", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=72)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    set_seed(options.seed)

    reward = reward_function(options.reward_model, "model", rollouts=options.out / "rollouts.jsonl", dtype="bfloat16")
    answers = []

    def reward_and_keep(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
        rewards = reward(prompts, completions, **columns)
        step = columns["trainer_state"].global_step
        for prompt, completion, source, value in zip(prompts, completions, columns["source"], rewards, strict=True):
            row = {"prompt": prompt, "response": completion[0]["content"], "source": source}
            answers.append(row | {"step": step, "reward": value})
        write_lines(options.out / "answers.jsonl", answers)
        return rewards

    tokenizer = AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.chat_template = TEMPLATE
    settings = GRPOConfig(
        str(options.out),
        per_device_train_batch_size=options.batch,
        steps_per_generation=options.steps_per_generation,
        num_generations=8,
        max_completion_length=options.max_tokens,
        max_steps=options.steps,
        temperature=TEMPERATURE,
        learning_rate=6e-4,
        lr_scheduler_type="constant",
        seed=options.seed,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        activation_checkpointing=False,
        logging_steps=options.steps_per_generation,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(POLICY, dtype=torch.bfloat16, use_kernels=False),
        reward_and_keep,
        settings,
        Dataset.from_list(questions(options.pairs, "train")),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*\.layers\.(1[5-9]|2\d)\..*_proj"),
    )
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a graph for each length of the growing answers
    trainer.train()
    (options.out / "log.json").write_text(json.dumps(trainer.state.log_history), encoding="utf-8")
    held_out = [row for row in questions(options.pairs, "validation") if "helpful" in row["source"]][:64]
    write_lines(options.out / "held_out.jsonl", answer(trainer, held_out, options.max_tokens))


if __name__ == "__main__":
    main()
