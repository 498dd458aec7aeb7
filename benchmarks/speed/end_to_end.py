"""From launch to saved model: `recipes/ethics.yaml` beside TRL's own script, on the same pairs, then both tested."""

import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.contenders import ON_GPU, ROOT
from benchmarks.synthetic import write_prepared
from reward_recipes import RewardModel
from reward_recipes.data import read_pairs
from reward_recipes.data.prepared import load_split
from reward_recipes.methods import read_recipe

RECIPE = ROOT / "recipes" / "ethics.yaml"
SAME_KEYS = "learning_rate lr_scheduler_type warmup_steps num_train_epochs max_length lora_r lora_alpha lora_dropout"
STOCK_BATCH = 8  # its default


def compare(model: str, source: str | None, folder: Path, pairs: int = 2000, test_pairs: int = 400) -> None:
    _run(ROOT / "data_prep" / "ethics.py", *([source] if source else []), "--out", folder)
    draw = random.Random(0).sample
    rows = [row | {"split": "train"} for row in draw(load_split(folder / "pairs", "train"), pairs)]
    rows.append(load_split(folder / "pairs", "validation")[0] | {"split": "validation"})
    columns = ("prompt", "chosen", "rejected", "split")
    data = write_prepared(folder / "drawn", [{name: row[name] for name in columns} for row in rows])
    test = draw(read_pairs(str(folder / "test.jsonl"))[0], test_pairs)
    conversations = [row["prompt"] + row[side] for row in test for side in ("chosen", "rejected")]

    seconds, correct, steps = {}, {}, math.ceil(pairs / read_recipe(RECIPE).global_batch_size)
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")  # so that stock tokenises the pairs
    for name, command in _commands(model, data).items():
        seconds[name] = _run(*command, "--output_dir", folder / name)
        if not (folder / name / f"checkpoint-{steps}").is_dir():
            sys.exit(f"{name} did not take {steps} steps. The speeds cannot be compared.")
        rewards = np.reshape(RewardModel.load(folder / name).score(conversations), (-1, 2))
        correct[name] = rewards[:, 0] > rewards[:, 1]
        print(f"{name}: {seconds[name]:.0f} s, {correct[name].mean():.1%} of {len(test)} test pairs", flush=True)
    differing = (correct["ours"] != correct["stock"]).sum()
    print(f"Speed-up: {seconds['stock'] / seconds['ours']:.2f}. The two models differ on {differing} test pairs.")


def _commands(model: str, data: Path) -> dict[str, list[object]]:
    """Stock keeps its defaults, apart from the recipe's optimisation and adapter. Neither validates."""
    recipe = read_recipe(RECIPE)
    shared = ["--model_name_or_path", model, "--eval_strategy", "no"]
    stock = {key: getattr(recipe, key) for key in SAME_KEYS.split()}
    stock |= {"gradient_accumulation_steps": recipe.global_batch_size // STOCK_BATCH, "dataset_name": data}
    stock |= {"use_peft": True, "lora_task_type": "SEQ_CLS", "lora_target_modules": "all-linear"}
    stock |= {"bf16": ON_GPU, "use_cpu": not ON_GPU}
    return {
        "ours": ["-m", "reward_recipes", "train", RECIPE, *shared, "--dataset", data],
        "stock": ["-m", "trl.scripts.reward", *shared, *(f"--{key}={value}" for key, value in stock.items())],
    }


def _run(*words: object) -> float:
    """Run Python with these arguments, and return the seconds that it took."""
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return time.perf_counter() - start
