"""The compact optimiser against torch's AdamW on fp32 weights: alone, on one device, and under real ZeRO-3."""

import json
import shutil

import pytest
import torch
from grids import exhaustive
from ranks import forked
from runs import ROOT, assert_same_weights, launcher, with_preamble, write_rows
from tiny import tiny_model

from reward_recipes import prepare
from reward_recipes.backends import compact_adamw
from reward_recipes.backends.compact_adamw import CompactAdamW

SETTINGS = {"lr": 1e-6, "betas": (0.9, 0.98), "weight_decay": 0.1}
SHAPE = (50, 200)  # no multiple of the block


def dense(step):
    return torch.randn(SHAPE) + 0.3 * torch.linspace(-1, 1, SHAPE[1])


GRADIENTS = {
    "dense": dense,
    "sparse rows": lambda step: dense(step) * (torch.rand(SHAPE[0], 1) < 0.05),
    "one step, then zero": lambda step: dense(step) * (step == 0),
    "tiny": lambda step: dense(step) * 1e-9,
    "uneven columns": lambda step: dense(step) * 10 ** -(3 * torch.linspace(0, 97, SHAPE[1]).frac()),
    "spiking": lambda step: dense(step) * (1000 if step % 50 == 20 else 1),
    "spiking elements": lambda step: dense(step) * (1 + 999 * (torch.rand(SHAPE) < 0.001)),
}


def updates(gradient_at, steps=200, fused=False, **settings):
    """The total update by the compact optimiser on bf16 weights, and by AdamW on float64 weights."""
    torch.manual_seed(0)
    start = (0.02 * torch.randn(SHAPE)).bfloat16()
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.double())
    compact = CompactAdamW([ours], fused=fused, **SETTINGS | settings)
    adamw = torch.optim.AdamW([theirs], **SETTINGS | settings)
    for step in range(steps):
        ours.grad = gradient_at(step).bfloat16()
        theirs.grad = ours.grad.double()
        compact.step()
        adamw.step()
    return (compact.exact_weight(ours) - start.double()).flatten(), (theirs.detach() - start.double()).flatten()


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_total_update_is_adamws(name, monkeypatch):
    monkeypatch.setattr(compact_adamw, "CHUNK", 4096)
    ours, theirs = updates(GRADIENTS[name])
    assert torch.cosine_similarity(ours, theirs, dim=0, eps=1e-30) > 0.995
    assert ours.norm() / theirs.norm() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("settings", [{"lr": 1e-3}, {"betas": (0.9, 0.999)}, {"betas": (0.0, 0.98), "lr": 1e-5}])
def test_other_rates_and_betas(settings):
    assert torch.cosine_similarity(*updates(dense, **settings), dim=0, eps=1e-30) > 0.995


def test_without_a_gradient_or_a_rate_nothing_moves():
    assert not updates(lambda _: torch.zeros(SHAPE), 5, weight_decay=0)[0].any()
    assert not updates(dense, 5, lr=0)[0].any()


@pytest.mark.exhaustive
def test_the_fused_step_keeps_the_update(capsys):
    assert torch.cosine_similarity(*updates(dense, fused=True), dim=0, eps=1e-30) > 0.995
    assert "uncompiled" not in capsys.readouterr().err


RECORD_STATE = """
import gc, os, torch
from reward_recipes.training.saving.schedule import Schedule
def record(state, folder, name):
    zero = next(each for each in gc.get_objects() if type(each).__name__ == "DeepSpeedZeroOptimizer_Stage3")
    inner, masters = zero.optimizer, zero.fp32_partitioned_groups_flat
    exact = [inner.exact_weight(p) if hasattr(inner, "exact_weight") else p.detach().double() for p in masters]
    held = [*zero.fp16_partitioned_groups_flat, *masters, *zero.grad_partitions_flat_buffers.values()]
    held += [value for values in inner.state.values() for value in values.values() if torch.is_tensor(value)]
    size = sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in held}.values())
    exact = torch.cat(exact)
    torch.save((exact, size / len(exact)), f"{folder}.{name}{os.environ['RANK']}")
begin, step = Schedule.on_train_begin, Schedule.on_step_end
def on_train_begin(self, args, state, *more, **others):
    begin(self, args, state, *more, **others)
    state.global_step or record(state, args.output_dir, "start")
def on_step_end(self, args, state, *more, **others):
    if state.global_step == int(os.environ.get("STOP_AT", -1)):
        os.kill(os.getpid(), 15) if os.environ["RANK"] == "1" else None
    step(self, args, state, *more, **others)
    state.global_step < state.max_steps or record(state, args.output_dir, "end")
Schedule.on_train_begin, Schedule.on_step_end = on_train_begin, on_step_end
"""


@pytest.mark.slow
@pytest.mark.parametrize("steps", [12, exhaustive(200)])
def test_under_zero3_it_holds_7_bytes_follows_fp32_adamw_and_resumes_exactly_after_sigterm(
    tmp_path, recipe, monkeypatch, steps
):
    base = tiny_model(
        tmp_path / "base",
        hidden_size=64,
        intermediate_size=128,
        head_dim=16,
        initializer_range=0.02,
        dtype=torch.bfloat16,
    )
    rows = [
        {"prompt": f"Day {n}?", "chosen": f"It is good {n % 7}", "rejected": f"It is not {n % 5}"} for n in range(200)
    ]
    prepare(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "pairs")
    keys = {
        "model_name_or_path": base,
        "dataset": tmp_path / "pairs",
        "bf16": True,
        "max_steps": steps,
        "max_grad_norm": 1,
    }
    keys |= {
        "learning_rate": 1e-6,
        "adam_beta2": 0.98,
        "weight_decay": 0.1,
        "global_batch_size": 4,
        "eval_strategy": "no",
    }
    keys |= {"accelerate_config": ROOT / "accelerate_configs/zero3.yaml"}

    def launch(name, optim):
        path = with_preamble(recipe(name, **keys, optim=optim), RECORD_STATE)
        return forked(*launcher("--multi_gpu", "--num_processes", 2), path)

    def update(name):
        start, end = ([torch.load(tmp_path / f"{name}.{when}{rank}") for rank in (0, 1)] for when in ("start", "end"))
        return torch.cat([after[0] - before[0] for before, after in zip(start, end, strict=True)]), end[0][1]

    launch("fp32", "adamw_torch")
    launch("straight", "compact_adamw")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "7")
        assert "Saved and stopped at step 7" in launch("run", "compact_adamw")
    assert "Resuming" in launch("run", "compact_adamw")

    (resumed, held), (straight, _), (reference, reference_held) = map(update, ("run", "straight", "fp32"))
    cosine = torch.cosine_similarity(resumed, reference, dim=0, eps=1e-30)
    print(f"{held:.3f} bytes a parameter after the resume, and a cosine of {cosine:.4f}")
    assert held <= 7.1 < 15.9 < reference_held
    assert torch.equal(resumed, straight)
    assert cosine > 0.995


def test_on_one_device_it_trains_bf16_weights_and_resumes_as_it_began(tmp_path, cli, recipe, train):
    keys = {"optim": "compact_adamw", "bf16": True, "learning_rate": 1e-4, "global_batch_size": 3}
    straight = train("straight", **keys)
    assert "and the compact optimiser" in cli("train", recipe(**keys), "--time_limit", 0)
    state = torch.load(tmp_path / "run/checkpoint-1/optimizer.pt")["state"]
    assert {each["remainder"].dtype for each in state.values()} == {torch.int8}
    cli("train", recipe(**keys | {"optim": None, "bf16": None}))  # as if the plan had chosen both
    assert_same_weights(tmp_path / "run", straight, tolerance=0)


def test_bf16_masters_never_meet_another_optimiser(tmp_path, cli, recipe):
    from reward_recipes.backends.sharding import given_backend
    from reward_recipes.hardware import Hardware
    from reward_recipes.methods import read_recipe

    masters = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    own = {"zero_optimization": {"stage": 3}, "bf16": masters, "bfloat16": masters, "optimizer": {"type": "AdamW"}}
    (tmp_path / "ds.json").write_text(json.dumps(own))
    config = shutil.copy(ROOT / "accelerate_configs/zero3.yaml", tmp_path)
    with open(config, "a") as file:  # noqa: PTH123
        file.write(f"  deepspeed_config_file: {tmp_path / 'ds.json'}\n")
    settings = read_recipe(recipe(accelerate_config=config, optim="adamw_torch", bf16=True))
    assert "master" not in json.dumps(given_backend(settings).deepspeed_config(settings, Hardware(2, 2, 1e9, None), 32))
    for other in (config, ROOT / "accelerate_configs/zero2.yaml", ROOT / "accelerate_configs/zero3_offload.yaml"):
        assert "`accelerate_config: auto`" in cli(
            "train", recipe(accelerate_config=other, optim="compact_adamw"), status=2
        )
    assert "would lose every update" in cli("train", recipe(optim="adamw_torch", dtype="bfloat16"), status=2)
