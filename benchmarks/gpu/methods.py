"""Steps of QLoRA, ZeRO-3, FSDP, DPO and RLOO, and a run that is stopped and resumed."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.contenders import (
    LOSS_TOLERANCE,
    ON_GPU,
    Job,
    check_agreement,
    check_norms,
    isolated,
    ours,
    recipe_for,
    stock,
)
from benchmarks.gpu.speed import memory_columns
from reward_recipes import RewardModel, train
from reward_recipes.data.prepared import load_split
from reward_recipes.storage.settings import write_yaml

ZERO3 = {"accelerate_config": "accelerate_configs/zero3.yaml"}


def quantised_and_sharded(job: Job) -> str:
    job = replace(job, warm_up=False)
    plain = ours(job)
    variants: dict[str, dict[str, Any]] = {
        "QLoRA": {"use_peft": True, "load_in_4bit": True, "use_bnb_nested_quant": True},
        "ZeRO-3": ZERO3,
        "ZeRO-3, LoRA": ZERO3 | {"use_peft": True},
    }
    print(f"{'':26}first loss  allocated  reserved  planned")
    print(f"{'unsharded':26}{plain.losses[0]:10.4f}{memory_columns(plain)}")
    for name, keys in variants.items():
        result = ours(job, **keys) if name == "QLoRA" else isolated(ours, job, **keys)
        # Four bits change a random model's rewards too much for a close comparison.
        check_agreement(name, result.losses[:1], plain.losses[:1], 1.0 if name == "QLoRA" else LOSS_TOLERANCE)
        print(f"{name:26}{result.losses[0]:10.4f}{memory_columns(result)}", flush=True)
    return "QLoRA, ZeRO-3, and ZeRO-3 with LoRA start from the unsharded loss"


def resume(job: Job, folder: Path) -> str:
    """The headline's set-up on one GPU: it stops on its time limit, saves weights in the background, and publishes."""
    keys = ZERO3 | {"optim": "compact_adamw", "bf16": True, "torch_compile": ON_GPU, "num_train_epochs": 3}
    keys |= {"save_strategy": "steps", "save_steps": 2, "save_state_steps": 0, "eval_strategy": "epoch"}
    keys |= {"activation_checkpointing_kwargs": {"offload": True}}
    settings = {name: recipe_for(job, str(folder / name), **keys).flat() for name in ("straight", "stopped")}
    train(settings["straight"])
    if train(settings["stopped"], time_limit=0).finished or not train(settings["stopped"]).finished:
        raise SystemExit("The run did not stop on its time limit and then finish.")
    straight, stopped = (_losses(folder / name) for name in settings)
    distance = check_agreement("The resumed run", stopped, straight, LOSS_TOLERANCE)
    _check_scale_is_the_scorers(folder / "stopped", job)
    return f"stopped, resumed and scored; its {len(stopped)} losses are within {distance:.1e} of an unbroken run's"


def fsdp(job: Job, folder: Path) -> str:
    """Accelerate's own FSDP config, on one rank."""
    job = replace(job, warm_up=False)
    recipe = recipe_for(job, str(folder / "run"), eval_strategy="epoch")
    write_yaml(folder / "recipe.yaml", recipe.flat())
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", "--use_fsdp"]
    launcher += ["--fsdp_version", "2", "--fsdp_reshard_after_forward", "true"]
    launcher += ["--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", "--fsdp_state_dict_type", "FULL_STATE_DICT"]
    subprocess.run([*launcher, "-m", "reward_recipes", "train", str(folder / "recipe.yaml")], check=True)
    distance = check_agreement("FSDP", _losses(folder / "run"), ours(job).losses, LOSS_TOLERANCE)
    _check_scale_is_the_scorers(folder / "run", job)
    return f"its losses are within {distance:.1e} of the unsharded run's"


def _losses(run: Path) -> list[float]:
    history = json.loads((run / "trainer_state.json").read_bytes())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def _check_scale_is_the_scorers(run: Path, job: Job) -> None:
    """The published weights must give the mean reward that the last validation found."""
    rows = load_split(job.pairs, "validation")
    rewards = RewardModel.load(run).score(
        [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
    )
    validated = json.loads((run / "reward_model.json").read_bytes())["reward_mean"]
    check_agreement("The published model", [sum(rewards) / len(rewards)], [validated], 0.2)


def dpo(job: Job) -> str:
    """The first loss is log 2 whatever the model, so the gradients' norms are compared too."""
    result = ours(job)
    peer = stock(replace(job, checkpointing=True))
    check_agreement("Stock DPO", peer.losses, result.losses, LOSS_TOLERANCE)
    check_norms("stock DPO", peer, result)
    return f"an epoch: ours {result.seconds:.1f} s, stock's default {peer.seconds:.1f} s"


def rloo(job: Job, reward_model: str) -> str:
    job = replace(job, global_batch_size=job.global_batch_size // 4, warm_up=False)
    result = ours(job, reward_model=reward_model, max_steps=1, max_completion_length=128 if ON_GPU else 8)
    if not result.gradient_norms[0] > 0:
        raise SystemExit("RLOO's step has no gradient.")
    return f"a step: {result.seconds:.1f} s, gradient norm {result.gradient_norms[0]:.3g}"
