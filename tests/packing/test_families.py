"""Every family in docs/recipes.md, from its publisher's files to an export."""

import json
import re
from collections import Counter

import httpx2
import numpy as np
import pytest
import torch
from families import FAMILIES, family_model
from grids import exhaustive, grid
from ranks import forked
from runs import ADAM, CONVERSATIONS, LORA, ROOT, assert_same_weights, launcher, logged, plan_of, weights
from safetensors.torch import save_file
from servers import in_thread
from tiny import tiny_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from reward_recipes import RewardModel
from reward_recipes.data.prepared import load_split
from reward_recipes.models.lora import text_backbone
from reward_recipes.packing.check import switch_to_packed
from reward_recipes.packing.row import head_outputs, pack
from reward_recipes.serving.app import Limits, Service, build_app
from reward_recipes.tokens.encoding import encode
from reward_recipes.tokens.prefixes import packed_length

CAUSAL = [name for name, family in FAMILIES.items() if family.packs]
EXPERT_LORA = LORA | {"lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LONG = [[*turns[:-1], {"role": "assistant", "content": "Well, " + turns[-1]["content"]}] for turns in CONVERSATIONS]
STEP = ADAM | {"max_length": 2048, "max_steps": 1, "learning_rate": 0.003}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return lambda name: folder / name if (folder / name).exists() else family_model(folder / name, name)


def plain_rewards(folder, conversations):
    """Plain Transformers, which may run the code in the folder only if there is some."""
    has_code = any(folder.glob("*.py"))
    model = AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=has_code).eval()
    assert type(model).__module__.startswith("transformers")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        rows = [tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"] for messages in conversations]
        return [model(input_ids=row, use_cache=False).logits.item() for row in rows]


def assert_exports_as_trained(cli, run, prepared):
    pairs = load_split(prepared / "pairs", "validation")
    conversations = [pair["prompt"] + pair[side] for pair in pairs for side in ("chosen", "rejected")]
    rewards = RewardModel.load(run).score(conversations)
    validated = logged(run, "eval_min_reward") + logged(run, "eval_max_reward")
    assert [min(rewards), max(rewards)] == pytest.approx(validated, abs=1e-4)
    cli("export", run, "--out", export := run.with_name(f"{run.name}_export"))
    assert plain_rewards(export, conversations[:4]) == pytest.approx(rewards[:4], abs=1e-4)
    return export


def test_the_docs_list_each_family_with_its_path():
    rows = re.findall(r"^\| (Packed|Padded) \| (.*)", (ROOT / "docs/recipes.md").read_text(), re.M)
    listed = {name: path == "Packed" for path, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed == {name: family.packs for name, family in FAMILIES.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tuning"), grid(FAMILIES, [LORA, {}]))
def test_a_family_is_planned_trained_scored_and_exported(cli, recipe, train, base, prepared, name, tuning):
    keys, packs = STEP | tuning | {"model_name_or_path": base(name)}, FAMILIES[name].packs
    assert ("It will use the packed path" if packs else "It will use padded batches") in cli("plan", recipe(**keys))
    run = train(**keys)
    assert json.loads((run / "run.json").read_text())["packed"] == packs
    assert_exports_as_trained(cli, run, prepared)


@pytest.mark.slow
@pytest.mark.parametrize("name", CAUSAL)
def test_packed_and_padded_agree_beyond_the_window_and_the_mlps_share_the_row(train, base, name):
    run, results = train(**STEP, model_name_or_path=base(name), eval_strategy="no"), {}
    for packing in (False, True):
        scorer = RewardModel.load(run, packing=packing)
        model, sequences, widths = scorer.model.train(), encode(scorer.tokenizer, LONG), set()
        model.activation_checkpointing_enable()
        for path, module in model.named_modules():
            if path.endswith((".mlp", ".feed_forward", "1.mixer")):
                module.register_forward_pre_hook(lambda _, inputs, seen=widths: seen.add(inputs[0].shape[:-1].numel()))
        # Two passes before one backward: a layout kept as shared state would be stale for the first.
        options = {"packed": packing, "pad_id": scorer.pad_id, "device": scorer.device}
        rewards = torch.cat([head_outputs(model, part, **options) for part in (sequences, sequences[3:])])
        (rewards[:, 0] * torch.linspace(-1, 2, len(rewards))).sum().backward()
        results[packing] = rewards, {path: weight.grad for path, weight in model.named_parameters()}
    assert min(map(len, sequences)) > 12
    rows, read = {packed_length(sequences), packed_length(sequences[3:])}, {len(sequences), len(sequences[3:])}
    assert rows <= widths <= rows | read  # the last layers see only the tokens that the head reads
    torch.testing.assert_close(results[True], results[False], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_only_what_the_head_reads_is_computed_and_the_plan_counts_that(train, recipe, base, name):
    """Among these sequences, one is another's prefix and two are equal."""
    keys = STEP | {"model_name_or_path": base(name), "eval_strategy": "no"}
    scorer = RewardModel.load(run := train(**keys))
    ids = np.random.default_rng(0).integers(10, 300, 200, dtype=np.int32)
    sequences = [ids, ids[:70], ids, np.r_[ids[:50], ids[100:]]]
    options = {"pad_id": scorer.pad_id, "device": scorer.device}
    expected = head_outputs(RewardModel.load(run, packing=False).model, sequences, packed=False, **options)
    products = Counter()
    for layer in text_backbone(scorer.model).modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                lambda layer, inputs: products.update({inputs[0].shape[1]: layer.weight.numel()})
            )
    torch.testing.assert_close(head_outputs(scorer.model, sequences, packed=True, **options), expected)
    shape = plan_of(recipe(**keys)).shape
    assert products == {300: shape.active - shape.pooled, 3: shape.pooled}
    assert shape.pooled > 0.3 * shape.active


def test_a_mixers_projections_share_the_row(base, monkeypatch):
    model, rows = AutoModelForCausalLM.from_pretrained(base("qwen3_5")), set()
    switch_to_packed(model)
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: rows.add(x.shape[:-1]) or linear(x, *rest))
    sequences = [np.array(ids, np.int32) for ids in ([5, 6, 7, 8, 9], [5, 6, 7, 10], [11, 12])]
    model.base_model(**pack(sequences, torch.device("cpu"))[0], use_cache=False)
    assert rows == {(1, 8)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_moe", "llama4", "mistral3", "lfm2"])
def test_a_generic_head_reads_the_publishers_own_states_and_leaves_out_the_tower(train, base, name):
    run = train(**STEP | {"learning_rate": 0}, model_name_or_path=base(name), eval_strategy="no")
    assert not [key for key in weights(run) if re.search("vis|language_model|projector", key)]
    scorer = RewardModel.load(run)
    (ids,) = encode(scorer.tokenizer, CONVERSATIONS[:1])
    auto_class = AutoModelForImageTextToText if FAMILIES[name].vision else AutoModelForCausalLM
    original = auto_class.from_pretrained(base(name))
    states = []
    original.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0, -1]))
    original(input_ids=torch.tensor(ids)[None].long())
    assert scorer.score(CONVERSATIONS[:1]) == pytest.approx(
        (weights(run)["score.weight"] @ states[0]).tolist(), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tuning"), grid(["gemma4", "qwen3_5_moe"], [LORA, {}]))
def test_a_generic_head_resumes_and_serves_eval_and_expo(tmp_path, cli, recipe, train, base, prepared, name, tuning):
    keys = STEP | tuning | {"model_name_or_path": base(name), "max_steps": 2}
    assert "stopped at step 1" in cli("train", recipe(**keys), "--time_limit", 0)
    assert_same_weights(run := train(**keys), train("straight", **keys), 1e-6)
    cli("eval", run, "--data", prepared / "pairs", "--out", tmp_path / "eval")
    assert [json.loads((tmp_path / "eval/results.json").read_text())["accuracy"]] == logged(run, "eval_accuracy")
    cli("expo", run / "checkpoint-1", run, "--factor", 1, "--out", tmp_path / "expo")
    cli("export", tmp_path / "expo", "--out", tmp_path / "export")
    with in_thread(build_app(Service(RewardModel.load(run), Limits()), "127.0.0.1", None)) as url:
        served = httpx2.post(f"{url}/score", json={"conversations": CONVERSATIONS}, trust_env=False).json()["rewards"]
    assert RewardModel.load(tmp_path / "export").score(CONVERSATIONS) == pytest.approx(served, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "llama4"])
def test_experts_are_adapted_as_advised_and_exported(tmp_path, cli, recipe, train, base, prepared, name):
    keys = STEP | LORA | {"model_name_or_path": base(name), "learning_rate": 0.03}
    printed = cli("plan", recipe(**keys))
    assert "LoRA adapts q_proj, k_proj" in printed or "LoRA adapts out_proj" in printed
    assert f"`lora_target_parameters: [{', '.join(EXPERT_LORA['lora_target_parameters'])}]`" in printed
    assert "stays frozen" not in cli("train", recipe(**keys | EXPERT_LORA))
    export = assert_exports_as_trained(cli, tmp_path / "run", prepared)
    before, after = (
        [value for key, value in sorted(weights(folder).items()) if ".experts." in key]
        for folder in (base(name), export)
    )
    assert max((one - other).abs().max() for one, other in zip(before, after, strict=True)) > 1e-3
    cli("expo", tmp_path / "run", tmp_path / "run", "--factor", 1.5, "--out", tmp_path / "expo")
    assert_same_weights(tmp_path / "expo", export, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss"])
def test_dpo_on_the_packed_path_equals_the_padded_one(train, base, name):
    keys = STEP | {"model_name_or_path": base(name), "method": "dpo", "optim": "sgd", "eval_strategy": "no"}
    assert_same_weights(train("packed", **keys, packing=True), train("padded", **keys, packing=False), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tuning"), [exhaustive("qwen3_5", LORA), ("qwen3_5_moe", {}), exhaustive("gpt_oss", EXPERT_LORA)]
)
def test_two_ranks_with_unequal_work_under_zero3_equal_one_process(tmp_path, recipe, train, base, name, tuning):
    """Steps of 4, 4 and 1 pairs: the last leaves one rank without any."""
    keys = STEP | tuning | {"model_name_or_path": base(name), "max_steps": 3, "adam_epsilon": 1e-4}
    keys |= {"micro_batch_tokens": 250, "gradient_checkpointing": True}
    sharded = recipe(**keys, accelerate_config=ROOT / "accelerate_configs/zero3.yaml")
    assert "Using the packed path" in forked(*launcher("--multi_gpu", "--num_processes", 2), sharded)
    run, alone = tmp_path / "run", train("alone", **keys)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert logged(run, key) == pytest.approx(logged(alone, key), abs=1e-4, rel=1e-3)
    expected = RewardModel.load(alone).score(CONVERSATIONS)
    assert RewardModel.load(run).score(CONVERSATIONS) == pytest.approx(expected, abs=1e-3)


def test_plan_says_that_experts_stay_unquantised(cli, recipe, base):
    keys = STEP | LORA | {"model_name_or_path": base("qwen3_moe"), "load_in_4bit": True}
    assert "stay unquantised" in cli("plan", recipe(**keys), "--gpus", 1, "--gpu-memory", 80)


@pytest.mark.slow
def test_gpt_oss_in_mxfp4_trains_on_its_dequantised_weights(tmp_path, cli, train, prepared):
    folder = family_model(tmp_path / "base", "gpt_oss")
    stored = weights(folder)
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_exports_as_trained(cli, train("full", **STEP, model_name_or_path=folder), prepared)
    run = train(**STEP | LORA, model_name_or_path=folder)
    cli("eval", run, "--data", prepared / "pairs", "--out", tmp_path / "eval")
    assert [json.loads((tmp_path / "eval/results.json").read_text())["accuracy"]] == logged(run, "eval_accuracy")
    assert "stored in mxfp4" in cli("export", run, "--out", tmp_path / "export", status=2)


@pytest.mark.slow
def test_an_exports_own_class_initialises_buffers_that_are_not_saved(tmp_path, cli, train, prepared):
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
    run = train(**STEP | LORA, model_name_or_path=tiny_model(tmp_path / "base", "falcon_h1", **mamba))
    assert_exports_as_trained(cli, run, prepared)
