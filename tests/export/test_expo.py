import json
import sys

import pytest
import torch
from grids import exhaustive
from ranks import forked
from runs import ADAM, CONVERSATIONS, LORA, assert_same_weights, weights
from safetensors.torch import save_file
from tiny import plain_rewards, tiny_model
from transformers import AutoModelForSequenceClassification

from reward_recipes import RewardModel
from reward_recipes.export.expo import search_halves
from reward_recipes.models.source import find_model


def by_hand(weak, strong, factor):
    first, second = weights(weak), weights(strong)
    return {name: first[name].double() + factor * (second[name].double() - first[name].double()) for name in first}


@pytest.mark.parametrize("factor", [0, 1, 1.52])
def test_full_models_follow_the_formula(tmp_path, train, cli, reward_model, factor):
    strong = train(**ADAM)
    cli("expo", reward_model, strong, "--factor", factor, "--out", tmp_path / "out")
    torch.testing.assert_close(weights(tmp_path / "out"), by_hand(reward_model, strong, factor), check_dtype=False)
    if factor in (0, 1):
        assert_same_weights(tmp_path / "out", strong if factor else reward_model, tolerance=0)


@pytest.mark.parametrize("factor", [exhaustive(0), exhaustive(1), 1.52])
@pytest.mark.parametrize("first_stage", [LORA, {}])
@pytest.mark.slow
def test_adapters_extrapolate_weight_changes_from_a_folded_regression_head(
    tmp_path, train, cli, language_model, prepared, first_stage, factor
):
    regression = {"method": "regression", "attribute_weights": {"helpfulness": 0.8, "verbosity": -0.4}}
    weak = train(
        "weak", model_name_or_path=language_model, dataset=prepared / "ratings", **regression, **ADAM, **first_stage
    )
    strong = train("strong", model_name_or_path=weak, **ADAM, **LORA)
    cli("expo", weak, strong, "--factor", factor, "--out", tmp_path / "out")
    assert (tmp_path / "out" / "adapter_config.json").exists() == bool(first_stage)
    for name in ("weak", "strong", "out"):
        cli("export", tmp_path / name, "--out", tmp_path / f"{name}_merged")
    expected = by_hand(tmp_path / "weak_merged", tmp_path / "strong_merged", factor)
    torch.testing.assert_close(weights(tmp_path / "out_merged"), expected, check_dtype=False, atol=1e-5, rtol=1e-5)
    found = RewardModel.load(tmp_path / "out").score(CONVERSATIONS)
    assert found == pytest.approx(plain_rewards(tmp_path / "out_merged", CONVERSATIONS), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "absent in one"),
        ({"intermediate_size": 48}, "[32, 64] in one and [32, 48]"),
        ({"template": "{{ messages }}"}, "templates differ"),
        ({"family": "mistral"}, "`model_type` differs"),
    ],
)
def test_models_that_do_not_match_are_refused(tmp_path, cli, reward_model, change, message):
    other = tiny_model(tmp_path / "other", head=True, **change)
    assert message in cli("expo", reward_model, other, "--factor", 1.5, "--out", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()


def test_adapters_of_different_bases_are_refused(tmp_path, train, cli):
    runs = [
        train(f"run{seed}", model_name_or_path=tiny_model(tmp_path / f"{seed}", seed=seed), **LORA) for seed in (0, 1)
    ]
    assert "different bases" in cli("expo", *runs, "--factor", 1.5, "--out", tmp_path / "out", status=2)


@pytest.fixture(scope="module")
def bf16_stages(tmp_path_factory):
    """Two models whose weights are one bf16 step apart, as after a stage at a small learning rate."""
    folder = tmp_path_factory.mktemp("stages")
    weak, strong = (tiny_model(folder / name, head=True, dtype=torch.bfloat16) for name in ("weak", "strong"))
    model = AutoModelForSequenceClassification.from_pretrained(weak)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data = (parameter.data.view(torch.int16) + 1).view(torch.bfloat16)
    model.save_pretrained(strong)
    return weak, strong


@pytest.mark.parametrize("factor", [1.25, 1.52])
def test_bf16_weights_have_the_factor_that_was_asked_for(tmp_path, cli, bf16_stages, factor):
    for out in ("out", "again"):
        cli("expo", *bf16_stages, "--factor", factor, "--out", tmp_path / out)
    assert_same_weights(tmp_path / "out", tmp_path / "again", tolerance=0)
    weak, strong, result = (
        torch.cat([value.bfloat16().double().flatten() for value in weights(folder).values()])
        for folder in (*bf16_stages, tmp_path / "out")
    )
    step = strong - weak
    assert ((result - weak) @ step / (step @ step)).item() == pytest.approx(factor, rel=0.02)


def test_the_search_chooses_on_half_of_the_prompts_and_reports_on_the_rest(tmp_path, cli, prepared, bf16_stages):
    printed = cli("expo", *bf16_stages, "--search", prepared / "pairs", "--out", out := tmp_path / "out")
    record = json.loads((out / "expo.json").read_text())
    chosen = next(point for point in record["search"] if point["factor"] == record["factor"])
    assert chosen["accuracy"] == max(point["accuracy"] for point in record["search"])

    to_choose, to_report = search_halves(prepared / "pairs")
    prompts = [{pair["prompt"][0]["content"] for pair in half} for half in (to_choose, to_report)]
    assert (len(prompts[0]), len(prompts[1]), prompts[0] & prompts[1]) == (5, 4, set())
    for half, measured in ((to_choose, chosen), (to_report, record["held_out"])):
        sides = [plain_rewards(out, [pair["prompt"] + pair[side] for pair in half]) for side in ("chosen", "rejected")]
        differences = torch.tensor(sides[0]) - torch.tensor(sides[1])
        assert measured["loss"] == pytest.approx(-differences.sigmoid().log().mean().item(), abs=1e-4)
    assert f"On the other 4, accuracy is {(differences > 0).float().mean():.1%}" in printed
    assert (out / "search.png").read_bytes().startswith(b"\x89PNG")


def test_reuse_sees_an_edit_that_the_fingerprint_misses(tmp_path, cli):
    weak, strong = (tiny_model(tmp_path / f"{seed}", head=True, seed=seed) for seed in (0, 1))
    command = "expo", weak, strong, "--factor", 1, "--out", tmp_path / "out", "--reuse", "--overwrite"
    cli(*command)
    assert "already holds" in cli(*command)
    fingerprint, tensors = find_model(strong).fingerprint(), weights(strong)
    tensors["model.embed_tokens.weight"][100] += 1
    save_file({name: value.clone() for name, value in tensors.items()}, strong / "model.safetensors", {"format": "pt"})
    assert find_model(strong).fingerprint() == fingerprint
    cli(*command)
    assert_same_weights(tmp_path / "out", strong, tolerance=0)


@pytest.mark.slow
def test_peak_memory_stays_flat_as_shards_are_added(tmp_path):
    for layers in (2, 12):
        folder = tiny_model(
            tmp_path / f"{layers}", head=True, num_hidden_layers=layers, hidden_size=512, intermediate_size=4096
        )
        model = AutoModelForSequenceClassification.from_pretrained(folder)
        model.save_pretrained(folder, max_shard_size="26MB")
        (folder / "model.safetensors").unlink()
    program = (
        "import re, sys; from pathlib import Path; from reward_recipes.export.expo import expo\n"
        "from reward_recipes.export.export import export\n"
        "for name in ('2', '12'):\n"
        "    expo(name, name, Path(name + 'expo'), [1.5], None, 'auto', False, False)\n"
        "    export(name, Path(name + 'export'))\n"
        "    print('peak', re.search(r'VmHWM:\\s*(\\d+)', Path('/proc/self/status').read_text())[1])"
    )
    printed = forked(sys.executable, "-c", program, cwd=tmp_path)
    small, large = (int(line.split()[1]) * 1024 for line in printed.splitlines() if line.startswith("peak "))
    added = sum(path.stat().st_size for path in (tmp_path / "12expo").glob("*.safetensors")) * 10 / 12
    assert large - small < added / 3
