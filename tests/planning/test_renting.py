"""What a renter asks of `plan`, and what a launch finds wrong with a machine."""

import re
import runpy
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from grids import exhaustive
from pyarrow import Table
from pyarrow.parquet import write_table
from ranks import forked
from runs import ROOT, plan_of
from tiny import tiny_tokenizer
from transformers import AutoConfig, LlamaConfig

from reward_recipes import hardware
from reward_recipes.data.files.locate import SAMPLE
from reward_recipes.evaluation.benchmarks.rewardbench import PRIOR_SETS
from reward_recipes.hardware import GIB, Hardware
from reward_recipes.methods import method_for
from reward_recipes.planning import duration
from reward_recipes.training import preflight
from reward_recipes.training.steps import Steps, cut_step

SIZES = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
]
SHAPES = {
    "70b": (8192, 28672, 80, 64, 8, 128256),
    "8b": (4096, 14336, 32, 32, 8, 128256),
    "135m": (576, 1536, 30, 9, 3, 49152),
}
NODE = "--gpus", 8, "--gpu", "h100", "--host-memory", "512GiB"


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Real models' configs, without weights."""
    folder = tmp_path_factory.mktemp("shapes")
    configs = {name: LlamaConfig(**dict(zip(SIZES, sizes, strict=True))) for name, sizes in SHAPES.items()}
    for name, config in (configs | {"modernbert": AutoConfig.for_model("modernbert")}).items():
        config.update({"dtype": "bfloat16", "max_position_embeddings": 131072})
        config.save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    return folder


@pytest.fixture
def plan(cli, shapes):
    def run(name, *arguments, status=0):
        model = shapes / next(size for size in (*SHAPES, "modernbert") if size in name)
        words = ["--model_name_or_path", model] + ([] if "--dataset" in arguments else ["--dataset", "/nowhere"])
        return cli("plan", ROOT / f"recipes/{name}.yaml", *words, *arguments, status=status)

    return run


def advised(printed):
    """Each piece of advice that is a set of keys, as overrides."""
    lines = re.findall(r"\* (`.*)", printed)
    return [[f"--{key}={value}" for key, value in re.findall(r"`(\w+): (\S+)`", line)] for line in lines]


@pytest.mark.parametrize("name", ["bt", "regression", "bt_from_regression", "helpsteer3", "binary"])
def test_the_full_70b_recipes_fit_an_ordinary_node_without_offload(plan, name):
    printed = plan(f"llama70b_{name}", *NODE, "--disk", "1.5TB")
    assert "ZeRO-3 and the compact optimiser" in printed.splitlines()[1]
    assert "with ZeRO-3, each GPU needs" in printed.splitlines()[2]
    verdict, launch = printed.splitlines()[-2:]
    assert verdict.startswith("It fits 8 × 79 GiB GPUs. Not checked: the data; the driver")
    assert launch.startswith(f"accelerate launch --num_processes 8 {ROOT}/recipes/llama70b_{name}.yaml")


def test_a_policy_that_does_not_fit_is_pointed_to_a_shipped_recipe(plan):
    assert "* the recipe recipes/llama8b_dpo.yaml" in plan("llama70b_dpo", *NODE, status=1)


@pytest.mark.parametrize(
    ("name", "hardware", "expected"),
    [
        ("llama8b_bt_lora", "--gpus 8 --gpu h100", "no sharding, "),
        ("llama8b_bt", "--gpus 8 --gpu h100", "ZeRO-3, "),
        ("llama8b_bt", "--gpus 1 --gpu h100", "no sharding and the compact optimiser"),
        ("llama8b_bt", "--gpus 1 --gpu a100-40", "ZeRO-3 with optimiser offload"),
        ("llama70b_bt", "--nodes 2 --gpu H100-80GB", "ZeRO-3 and the compact optimiser"),
        ("llama70b_bt", "--nodes 4 --gpu a100-80", "ZeRO-3, "),
        ("llama70b_bt", "--gpus 8 --gpu h100 --optim adamw_torch", "ZeRO-3 with optimiser offload"),
        ("llama70b_bt", "--gpus 8 --gpu h200 --optim adamw_bnb_8bit", "ZeRO-3, "),
        (
            "llama70b_bt",
            "--nodes 4 --gpu h100 --accelerate_config accelerate_configs/zero3_offload.yaml",
            "ZeRO-3 with",
        ),
    ],
)
def test_auto_takes_the_first_that_fits_and_explicit_keys_win(plan, name, hardware, expected):
    printed = plan(name, *hardware.split())
    assert printed.splitlines()[1].partition(", ")[2].startswith(expected)
    assert printed.splitlines()[-1].startswith("sbatch --nodes=" if "--nodes" in hardware else "accelerate launch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hardware", "first"),
    [
        ("llama70b_bt", "--gpus 4 --gpu h100 --host-memory 1TB", "the recipe recipes/llama70b_bt_lora.yaml"),
        exhaustive(
            "llama70b_bt", "--gpus 4 --gpu a100-40 --host-memory 256", "the recipe recipes/llama70b_bt_qlora.yaml"
        ),
        exhaustive("llama70b_bt", "--gpu RTX4090 --host-memory 64", "the recipe recipes/llama8b_bt_lora.yaml"),
        (
            "llama70b_bt",
            "--nodes 2 --gpu h100 --accelerate_config accelerate_configs/zero3.yaml",
            "`accelerate_config: auto`",
        ),
    ],
)
def test_the_largest_thing_that_fits_comes_first_and_all_advice_works(plan, name, hardware, first):
    words = hardware.split()
    printed = plan(name, *words, status=1)
    remedies = re.findall(r"\* (.*)", printed)
    assert remedies[0] == first
    for overrides in advised(printed):
        replaced = any("accelerate_config" in override for override in overrides)
        assert "It fits" in plan(name, *words[: 4 if replaced else None], *overrides)
        assert ("--use_peft=true" in overrides) == ("--learning_rate=0.0001" in overrides)
    for other in re.findall(r"the recipe recipes/((?:llama)\w+)\.yaml", printed):
        assert "It fits" in plan(other, *words[: 4 if "--nodes" in words else None])
    larger = re.findall(r"\* (\d+) × (\d+) GiB GPUs, with ([\d,.]+) GiB", printed)
    assert larger
    for gpus, memory, host in larger:
        sizes = "--gpus", gpus, "--gpu-memory", memory, "--host-memory", float(host.replace(",", "")) + 0.1
        assert "It fits" in plan(name, *sizes, *words[4:] * ("--nodes" in words))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama70b_bt", exhaustive("llama70b_helpsteer3")])
def test_the_plan_is_at_most_a_tenth_above_the_scale_models_peak(name):
    code = f"from benchmarks.memory.scale_model import planned_and_measured; print(*planned_and_measured({name!r}))"
    planned, measured = map(float, forked("python", "-c", code, cwd=ROOT).split()[-2:])
    assert 7 * 69.5e9 / 8 < measured < planned < 1.1 * measured


@pytest.fixture
def headline(cli, hub, real_data, tmp_path):
    """The arguments that plan the headline for 106 steps of real HelpSteer2 pairs, without access to Llama."""
    (hub.root / "meta-llama/Llama-3.1-70B-Instruct").mkdir(parents=True)
    hub.gated.add("meta-llama/Llama-3.1-70B-Instruct")
    cli("prep", real_data / "helpsteer2/preference_690.jsonl.gz", "--out", tmp_path / "pairs")
    return ROOT / "recipes/llama70b_bt.yaml", f"--dataset={tmp_path / 'pairs'}", "--max_steps=106"


def hours(printed):
    rows = re.findall(r"  (\S.*?) +([\d.]+) to ([\d.]+)", printed.partition("Hours (an estimate")[2])
    return {name: (float(least), float(most)) for name, least, most in rows}


def test_a_gated_recipe_gets_hours_from_the_length_of_its_text_and_pcie_adds_its_traffic(cli, headline):
    printed = cli("plan", *headline, *NODE)
    assert "69,503,041,536 parameters" in printed and "estimates from the text's length" in printed
    # SmolLM2's tokenizer gives the text of these pairs 770 tokens each, with the prompt counted once.
    pairs, tokens = re.search(r"train: ([\d,]+) of.*?([\d,]+) tokens of data", printed, re.S).groups()
    assert int(tokens.replace(",", "")) / int(pairs) == pytest.approx(770, rel=0.1)
    # 414 GB in each of 106 micro-batches, at 20 to 10 GB/s.
    on_pcie = hours(cli("plan", *headline, "--gpus", 8, "--gpu", "h100-pcie"))
    assert on_pcie["traffic between GPUs"] == pytest.approx((0.61, 1.22), abs=0.02)


def test_the_headline_takes_one_micro_batch_a_step_and_saves_for_under_a_quarter_of_the_run(headline):
    recipe, *overrides = headline
    plan = plan_of(recipe, hardware.supposed_hardware(8, 8, "h100", None, 512 * GIB), overrides)
    assert not plan.shortfalls
    groups = plan.inputs.splits["train"].response_groups
    steps = [step["examples"] for epoch in range(5) for step in Steps(groups, 64, seed=0, epoch=epoch)]
    assert {len(cut_step(step, plan.micro_batching.token_budget, 8, packed=True)) for step in steps} == {1}
    terms = duration.seconds(plan, plan.inputs, plan.hardware.flops)
    fastest_training = terms["compute"][0] + terms["traffic between GPUs"][0]
    saving = duration.saving_seconds(plan, fastest_training, disk_rate=1e9)
    assert 139 < saving < (fastest_training + saving) / 4


def test_more_than_an_ordinary_host_has_does_not_fit_unless_the_user_has_it(plan):
    long_rows = "llama70b_bt", "--gpus", 8, "--gpu", "h100", "--max_length", 32768
    assert "unless --host-memory says more, has at most 1,862.6 GiB" in plan(*long_rows, status=1)
    assert "It fits" in plan(*long_rows, "--host-memory", "4TB")


@pytest.mark.slow
def test_the_70b_stages_fit_2_tb_and_a_pipeline_is_checked_before_its_first_stage(
    tmp_path, cli, shapes, prepared, monkeypatch
):
    first, second = (shutil.copy(ROOT / f"recipes/llama70b_{name}.yaml", tmp_path) for name in ("regression", "bt"))
    (tmp_path / "meta-llama").mkdir()
    (tmp_path / "meta-llama/Llama-3.1-70B-Instruct").symlink_to(shapes / "70b")
    monkeypatch.chdir(tmp_path)
    assert "It fits" in cli("plan", first, "--then", second, *NODE, "--disk", "2TB")
    assert "are needed at the peak" in cli("plan", first, "--then", second, *NODE, "--disk", 1500, status=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.4e12))  # enough for stage 1
    assert "are needed at the peak" in cli("stages", first, second, "--data", prepared, "--out", "out", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "disk", "count"), [("llama8b_bt", 300, 3), ("llama70b_bt", 500, 1)])
def test_each_advised_change_makes_the_disk_fit(plan, name, disk, count):
    changes = advised(plan(name, *NODE, "--disk", disk, status=1))
    assert len(changes) == count
    assert all("It fits" in plan(name, *NODE, "--disk", disk, *overrides) for overrides in changes)


def test_sizes_in_mib_and_unknown_cards_are_refused_and_what_is_unchecked_is_named(plan):
    assert "Give 24.0" in plan("llama8b_bt_lora", "--gpu-memory", 24564, status=2)
    assert "not a size" in plan("llama8b_bt_lora", "--host-memory", "lots", status=2)
    assert "divide evenly" in plan("llama8b_bt_lora", "--gpu", "h100", "--gpus", 12, status=2)
    assert "h200" in plan("llama8b_bt_lora", "--gpu", "voodoo", status=2)
    assert re.search(
        r"It fits .*, if each host has .*--host-memory.*--disk", plan("llama8b_bt_lora", "--gpu-memory", 24.0)
    )


def test_the_cost_is_the_hours_of_all_gpus_at_the_price(plan, prepared):
    run = "--dataset", prepared / "pairs", "--max_steps", 105, "--optim", "adamw_torch"
    printed = plan("llama70b_bt", *NODE[:4], "--price", 2.5, *run)
    rows = re.findall(r"  (\S.*?) +([\d.]+) to ([\d.]+)", printed.partition("Hours (an estimate")[2])
    assert [row[0] for row in rows[:4]] == ["compute", "traffic between GPUs", "offloaded optimiser step", "saving"]
    *terms, total, cost = (torch.tensor([float(low), float(high)]) for _, low, high in rows)
    torch.testing.assert_close((total, cost), (sum(terms), 8 * 2.5 * total), atol=0.11, rtol=0)


def test_the_time_out_suits_the_checkpoint(plan, shapes):
    printed = plan("llama70b_bt", *NODE, "--ddp_timeout", 1800, status=2)
    assert "Set `ddp_timeout: null`" in printed
    assert "It fits" in plan("llama70b_bt", *NODE, "--ddp_timeout", "null")


def test_the_limit_of_a_nested_cgroup_is_read(tmp_path):
    files = {"proc/self/cgroup": "0::/slurm/job_7/step_0\n", "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max"}
    for name, text in (files | {"sys/fs/cgroup/slurm/job_7/memory.max": "123456\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.host_memory(tmp_path) == 123456


def test_an_old_driver_is_refused_until_the_cpu_is_asked_for(tmp_path, cli, recipe, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 550.54.15\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    printed = cli("train", recipe(), status=2)
    assert all(words in printed for words in ("driver 550.54.15", "needs driver 580", "cu126", "`use_cpu: true`"))
    cli("train", recipe(use_cpu=True))


def test_a_card_without_kernels_or_bf16_is_refused(recipe, monkeypatch):
    volta = plan_of(recipe(bf16=False), Hardware(1, 1, 16 * GIB, None, bf16=False))
    in_bf16 = replace(volta, recipe=replace(volta.recipe, bf16=True))
    assert "Set `bf16: false`" in next(preflight.plan_problems(method_for(in_bf16.recipe), in_bf16))
    for name, value in {
        "is_available": True,
        "get_arch_list": ["sm_75", "sm_90"],
        "get_device_capability": (7, 0),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert "no kernels for this card (sm_70)" in next(hardware.gpu_problems())


@pytest.mark.slow
def test_after_one_online_run_everything_works_offline(tmp_path, cli, recipe, hub, language_model, monkeypatch):
    shutil.copytree(SAMPLE, hub.root / "nvidia/HelpSteer2")
    shutil.copytree(language_model, hub.root / "publisher/model")
    row = {"id": 1, "prompt": "Far?", "chosen": "Ten miles.", "rejected": "No.", "subset": "alpacaeval-easy"}
    prior = row | {"prompt": [{"role": "user", "content": "Far?"}]}
    splits = {"reward-bench/data/filtered": row} | {f"preference-test-sets/data/{name}": prior for name in PRIOR_SETS}
    for name, content in splits.items():
        (path := hub.root / f"allenai/{name}-00000-of-00001.parquet").parent.mkdir(parents=True, exist_ok=True)
        write_table(Table.from_pylist([content]), path)

    def run_all(name):
        keys = {"model_name_or_path": "publisher/model", "dataset": tmp_path / f"{name}_data/pairs", "max_steps": 1}
        with monkeypatch.context() as patch:
            patch.setattr("sys.argv", ["helpsteer2.py", "--out", str(tmp_path / f"{name}_data")])
            runpy.run_path(str(ROOT / "data_prep/helpsteer2.py"), run_name="__main__")
        cli("plan", recipe(name, **keys))
        cli("train", recipe(name, **keys))
        cli("eval", tmp_path / name, "--data", "rewardbench", "--prior-sets", "--out", tmp_path / f"{name}_eval")
        return (tmp_path / f"{name}_eval/scores.jsonl").read_text()

    online = run_all("online")
    hub.go_down()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert run_all("offline") == online
    assert "name a local copy" in cli("plan", recipe(model_name_or_path="publisher/other"), status=2)
