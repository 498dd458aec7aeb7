import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from grids import grid
from runs import ADAM, LORA, ROOT, plan_of
from tiny import tiny_model, tiny_tokenizer
from transformers import LlamaConfig

from benchmarks.contenders import trainer_of
from benchmarks.synthetic import write_config, write_pairs
from reward_recipes.backends.sharding import given_backend
from reward_recipes.hardware import GIB, Hardware
from reward_recipes.methods import method_for, read_recipe
from reward_recipes.packing.row import head_outputs
from reward_recipes.planning.duration import compiles
from reward_recipes.training import preflight, run
from reward_recipes.training.speedups import checkpoint_as_needed

PARAMETERS_70B = 69_503_041_536


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Llama 3.1's shapes, without weights."""
    folder = tmp_path_factory.mktemp("configs")
    for name, (width, mlp, layers, heads) in {"70b": (8192, 28672, 80, 64), "8b": (4096, 14336, 32, 32)}.items():
        sizes = {
            "hidden_size": width,
            "intermediate_size": mlp,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
        }
        config = LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=131072)
        config.save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    return folder


@pytest.fixture
def plan(cli, configs):
    def run(name, gpus, memory, *arguments, status=0):
        model = configs / ("70b" if "70b" in name else "8b")
        hardware = "--gpus", gpus, "--gpu-memory", memory, "--dataset", "/nowhere"
        return cli(
            "plan",
            ROOT / "recipes" / f"{name}.yaml",
            *hardware,
            "--model_name_or_path",
            model,
            *arguments,
            status=status,
        )

    return run


def term(printed, table, name):
    return float(re.search(rf"{table}\n.*?  {name} +([\d,.]+) GiB", printed, re.DOTALL)[1].replace(",", "")) * GIB


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "offload"), [(8, True), (32, False)])
def test_the_70b_states_are_what_deepspeeds_own_estimator_gives(plan, gpus, offload):
    estimate = pytest.importorskip("deepspeed.runtime.zero.stage3").estimate_zero3_model_states_mem_needs
    host, gpu, _ = estimate(PARAMETERS_70B, 0, 8, gpus // 8, offload, False, additional_buffer_factor=1)
    config = ROOT / "accelerate_configs" / ("zero3_offload.yaml" if offload else "zero3.yaml")
    printed = plan("llama70b_bt", gpus, 80, "--accelerate_config", config)
    states = sum(term(printed, "Each GPU", name) for name in ("weights", "gradients", "optimiser"))
    assert states == pytest.approx(gpu, rel=0.01)
    if offload:  # DeepSpeed's figure leaves out the bf16 copy of the gradients
        offloaded = term(printed, "Each host", "optimiser") + term(printed, "Each host", "gradients")
        assert offloaded == pytest.approx(host + 2 * PARAMETERS_70B, rel=0.01)


def test_the_planned_checkpoint_is_the_size_of_a_real_one(tmp_path, recipe, train):
    keys = {"model_name_or_path": tiny_model(tmp_path / "base", hidden_size=128, intermediate_size=512), **ADAM}
    planned = plan_of(recipe(**keys)).memory.checkpoint
    written = sum(path.stat().st_size for path in train(**keys).glob("checkpoint-3/*"))
    assert planned == pytest.approx(written, rel=0.02)


def test_four_bit_weights_are_counted_whole_while_loading(plan):
    printed = plan("llama70b_bt_lora", 8, 80, "--load_in_4bit", "--accelerate_config", "accelerate_configs/zero3.yaml")
    assert (
        term(printed, "Each GPU", "weights")
        < PARAMETERS_70B / 8
        < PARAMETERS_70B / 2
        < term(printed, "Each GPU", "loading peak")
    )


def test_checkpointing_is_left_off_where_there_is_room(plan):
    assert "checkpointing off" in plan("llama8b_bt_lora", 1, 141)
    counts = [
        int(re.search(r"checkpointing on for up to (\d+) of 32 layers", plan("llama8b_bt_lora", 1, memory))[1])
        for memory in (48, 32, 24)
    ]
    assert 0 < counts[0] < counts[1] < counts[2]


@pytest.mark.parametrize(
    ("keys", "card", "expected"),
    [
        ({}, 79 * GIB, True),
        ({"num_train_epochs": 1}, 79 * GIB, False),
        ({}, None, False),
        ({"load_in_4bit": True}, 79 * GIB, False),
        ({"accelerate_config": "accelerate_configs/zero3.yaml"}, 79 * GIB, True),
        ({"torch_compile": False}, 79 * GIB, False),
        ({"torch_compile": True, "num_train_epochs": 1}, None, True),
    ],
)
def test_auto_compiles_only_a_long_plain_run_on_a_gpu(tmp_path, recipe, keys, card, expected):
    """An epoch of these pairs is about 3e15 operations for 8B."""
    write_config(tmp_path / "model", "8B")
    run = {"model_name_or_path": tmp_path / "model", "dataset": write_pairs(tmp_path / "pairs", 128), "use_peft": True}
    run |= {"max_length": 4096, "torch_compile": "auto", "num_train_epochs": 100}
    planned = plan_of(recipe(**run | keys), Hardware(1, 1, card, None))
    assert compiles(planned) == expected
    assert any("torch_compile" in line for line in preflight.notices(method_for(planned.recipe), planned)) == (
        expected and "torch_compile" not in keys
    )


def test_given_the_data_it_counts_steps_and_over_length_pairs(cli, recipe):
    printed = cli("plan", recipe(max_length=60, global_batch_size=2, num_train_epochs=3))
    kept = int(re.search(r"train: (\d) of 9 rows kept; dropped \d over max_length \(\d+\.\d%\)", printed)[1])
    assert f"{3 * ((kept + 1) // 2)} steps of 2" in printed


@pytest.mark.parametrize(
    ("keys", "checkpointed"),
    grid([{}, LORA, {"bf16": True}, LORA | {"bf16": True}, LORA | {"lora_dropout": 0.1}], [0, 4]),
)
@pytest.mark.slow
def test_planned_activations_are_close_to_what_autograd_keeps(tmp_path, recipe, keys, checkpointed):
    base = tiny_model(tmp_path / "base", num_hidden_layers=12, hidden_size=64, head_dim=16, intermediate_size=224)
    plan = plan_of(recipe(model_name_or_path=base, **keys))
    model = trainer_of(plan).model
    model.train().set_attn_implementation("packed")
    if checkpointed:
        model.activation_checkpointing_enable()
        checkpoint_as_needed(model, lambda _: checkpointed)
    kept, ids = {}, torch.randint(4, 384, (1000,), dtype=torch.int32).numpy()

    def note(tensor):
        if tensor.numel() >= 1000 and not set(tensor.shape) <= {4, 32, 64, 224}:  # not a weight
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        torch.autocast("cpu", enabled="bf16" in keys),
    ):
        head_outputs(model, [ids], packed=True, pad_id=3, device=torch.device("cpu"))
    planned = plan.activations.total(1000, checkpointed)
    assert planned == pytest.approx(sum(kept.values()), rel=0.1 if "lora_dropout" in keys else 0.05)


def test_a_launch_that_does_not_fit_stops_with_every_fault_and_what_would_fit(
    tmp_path, cli, configs, prepared, monkeypatch
):
    monkeypatch.setattr(run, "this_hardware", lambda _: Hardware(2, 2, 24 * GIB, 64 * GIB))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * GIB))
    paths = "--model_name_or_path", configs / "70b", "--dataset", prepared / "pairs", "--output_dir", tmp_path / "out"
    command = "train", ROOT / "recipes" / "llama70b_bt.yaml", *paths, "--report_to", "clearml"
    printed = cli(*command, status=2)
    for words in ("2 problems", "`clearml`", "does not fit 2 × 24 GiB", "GiB GPUs, with", "107 GB free", "--skip_plan"):
        assert words in printed
    assert "does not fit" not in cli(*command, "--skip_plan", status=2)
    assert not (tmp_path / "out").exists()


def test_optimisers_and_modules_that_are_saved_in_full_are_counted_as_they_are_held(tmp_path, recipe):
    base = tiny_model(tmp_path / "base", hidden_size=256, intermediate_size=512)
    for keys in (
        {"optim": "sgd"},
        {"optim": "compact_adamw", "bf16": True},
        ADAM | LORA | {"lora_modules_to_save": ["embed_tokens"]},
    ):
        plan = plan_of(recipe(model_name_or_path=base, eval_strategy="no", save_strategy="no", max_steps=1, **keys))
        (trainer := trainer_of(plan)).train()
        state = [
            value for each in trainer.optimizer.state.values() for value in each.values() if torch.is_tensor(value)
        ]
        assert plan.memory.host["optimiser"] == pytest.approx(sum(value.nbytes for value in state), rel=0.01)


def test_what_the_plan_cannot_count_or_the_launch_would_refuse_is_named(cli, recipe):
    assert "Not checked: the state of `optim: adafactor`" in cli("plan", recipe(optim="adafactor"))
    assert "`report_to` names `clearml`" in cli("plan", recipe(report_to="clearml"), status=2)
    assert "LoRA learns little" in cli("plan", recipe(**LORA, learning_rate=1e-6))


def test_a_config_without_a_tokenizer_is_planned_without_data(tmp_path, cli, recipe, configs):
    (tmp_path / "bare").mkdir()
    shutil.copy(configs / "70b/config.json", tmp_path / "bare")
    path = recipe(model_name_or_path=tmp_path / "bare", dataset="absent", use_peft=True)
    printed = cli("plan", path, "--gpus", 8, "--gpu", "h100")
    assert term(printed, "Each GPU", "weights") == pytest.approx(2 * PARAMETERS_70B / 8, rel=0.01)


def test_a_hub_model_is_planned_without_its_weights_and_a_gate_stops_the_launch(cli, recipe, hub, language_model):
    for name in ("open", "gated"):
        shutil.copytree(language_model, hub.root / "publisher" / name)
    hub.gated.add("publisher/gated")
    assert "is gated. Accept its terms" in cli("train", recipe(model_name_or_path="publisher/gated"), status=2)
    assert "Check the name" in cli("train", recipe(model_name_or_path="publisher/absent"), status=2)
    assert "It fits" in cli("plan", recipe(model_name_or_path="publisher/open"))
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


def test_the_launchers_deepspeed_settings_win_unless_they_compete(recipe, reward_model, monkeypatch, cli):
    settings = read_recipe(recipe(accelerate_config="accelerate_configs/zero3_offload.yaml"))
    monkeypatch.chdir(reward_model)  # no accelerate_configs here: the packaged copy serves
    assert str(given_backend(settings)) == "ZeRO-3 with optimiser offload"
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")
    assert str(given_backend(settings)) == "ZeRO-2"
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    assert "use `global_batch_size`" in cli("train", recipe(), status=2)


def test_a_run_of_very_few_steps_is_pointed_out(cli, recipe):
    assert "Lower `global_batch_size` from 64" in cli("plan", recipe(global_batch_size=64, max_steps=-1))
    assert "learn little" not in cli("plan", recipe(global_batch_size=1, num_train_epochs=10, max_steps=-1))
    assert "learn little" not in cli("plan", recipe(global_batch_size=64, max_steps=2))
