import json

import numpy as np
import pytest
import torch
from grids import grid
from runs import ADAM, CONVERSATIONS, LORA, Reference, logged, write_rows
from scipy.stats import pearsonr
from tiny import chat, plain_outputs, plain_rewards

from reward_recipes import RewardModel
from reward_recipes.data.prepared import load_split
from reward_recipes.methods.pairwise import RIDGE

NAMES = ["helpfulness", "verbosity"]
WEIGHTS = {"helpfulness": 0.8, "verbosity": -0.4}


@pytest.fixture
def regression(language_model, prepared):
    keys = {"model_name_or_path": language_model, "dataset": prepared / "ratings"}
    return keys | {"method": "regression", "attribute_weights": WEIGHTS}


def ratings(prepared, split):
    rows = load_split(prepared / "ratings", split)
    return [row["prompt"] + row["response"] for row in rows], np.array(
        [[row[name] for name in NAMES] for row in rows], float
    )


@pytest.mark.parametrize(("packing", "budget"), [(True, 1), (True, 200), (True, 10_000), (False, 200)])
@pytest.mark.slow
def test_loss_and_gradient_match_the_formula_with_missing_ratings_and_an_uneven_last_step(
    train, regression, prepared, packing, budget
):
    reference = Reference(train("start", **regression, learning_rate=0))
    keys = {"packing": packing, "micro_batch_tokens": budget, "global_batch_size": 17, "learning_rate": 0.1}
    run = train(**regression, **keys, train_sampling_strategy="sequential")
    conversations, targets = ratings(prepared, "train")
    centred, expected = targets - np.nanmean(targets, axis=0), []
    assert np.isnan(centred).any()
    for step in (range(17), [17]):
        errors = [
            [
                (output - target) ** 2
                for output, target in zip(reference.outputs(conversations[n]), centred[n], strict=True)
                if not np.isnan(target)
            ]
            for n in step
        ]
        loss = sum(sum(row) / len(row) for row in errors) / len(errors)
        expected.append(loss.item())
        reference.step(0.1 * loss)
    assert logged(run, "loss") == pytest.approx(expected, abs=1e-4)
    reference.assert_equals(run)


def test_validation_score_and_export_agree_with_the_heads_outputs(tmp_path, train, cli, regression, prepared):
    run = train(**regression, **ADAM)
    means = np.nanmean(ratings(prepared, "train")[1], axis=0)
    conversations, targets = ratings(prepared, "validation")
    predicted = plain_outputs(run, conversations).numpy() + means
    for name, found, wanted in zip(NAMES, predicted.T, targets.T, strict=True):
        assert logged(run, f"eval_mse_{name}") == pytest.approx([np.mean((found - wanted) ** 2)], abs=1e-4)
        assert logged(run, f"eval_correlation_{name}") == pytest.approx([pearsonr(found, wanted)[0]], abs=1e-4)
    leads = [(values[0::2] - values[1::2]) @ [0.8, -0.4] for values in (predicted, targets)]
    assert logged(run, "eval_accuracy") == pytest.approx([np.mean((leads[0] * leads[1] > 0)[abs(leads[1]) > 1e-9])])

    cli(
        "score",
        run,
        write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "response": "b"}]),
        "--out",
        tmp_path / "out.jsonl",
    )
    row, (outputs,) = json.loads((tmp_path / "out.jsonl").read_text()), plain_outputs(run, [chat("a", "b")]).numpy()
    assert row["attributes"] == pytest.approx(dict(zip(NAMES, outputs + means, strict=True)), abs=1e-4)
    assert row["reward"] == pytest.approx(0.8 * outputs[0] - 0.4 * outputs[1], abs=1e-4)
    cli("export", run, "--out", tmp_path / "export")
    assert plain_outputs(tmp_path / "export", [chat("a", "b")]).tolist() == [[pytest.approx(row["reward"], abs=1e-4)]]


def test_fitted_weights_are_the_optimum_on_the_validation_pairs(train, regression, prepared):
    run = train(**regression | {"attribute_weights": "fit", "validation_pairs": prepared / "pairs"}, **ADAM)
    pairs = load_split(prepared / "pairs", "validation")
    chosen, rejected = (
        plain_outputs(run, [row["prompt"] + row[side] for row in pairs]) for side in ("chosen", "rejected")
    )
    fitted = torch.tensor(json.loads((run / "reward_model.json").read_text())["weights"], requires_grad=True)
    differences = (chosen - rejected) @ fitted
    (-differences.sigmoid().log().mean() + RIDGE / 2 * fitted @ fitted).backward()
    assert fitted.grad.abs().max() < 1e-4 < fitted.abs().min()
    assert logged(run, "eval_accuracy") == pytest.approx([(differences > 0).float().mean().item()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"), grid([{}, LORA, {"attributes": ["helpfulness"], "attribute_weights": None}], [LORA, {}])
)
def test_bradley_terry_starts_from_the_regression_reward(tmp_path, train, cli, regression, prepared, first, second):
    stage = train("stage", **regression | first, **ADAM)
    cli("export", stage, "--out", tmp_path / "export")
    still = train("still", model_name_or_path=stage, learning_rate=0, **second)
    expected = plain_rewards(tmp_path / "export", CONVERSATIONS)
    assert RewardModel.load(still).score(CONVERSATIONS) == pytest.approx(expected, abs=1e-4)
    differences, _ = Reference(tmp_path / "export").pairs(prepared / "pairs", "train")
    losses = logged(train(model_name_or_path=stage, learning_rate=0.01, max_steps=2, **second), "loss")
    assert losses[0] == pytest.approx(-differences.sigmoid().log().mean().item(), abs=1e-4)
    assert losses[1] < losses[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attribute_weights": None}, "need `attribute_weights`"),
        ({"attributes": ["helpfulnes"]}, "Did you mean `helpfulness`"),
        ({"attribute_weights": "fit"}, "needs `validation_pairs`"),
        ({"loss": "scaled"}, "only with `method: bt`"),
        ({"method": "bt", "attribute_weights": None}, "holds ratings"),
    ],
)
def test_regression_settings_that_cannot_work_are_named(cli, recipe, regression, keys, message):
    assert message in cli("train", recipe(**regression | keys), status=2)


def test_every_checkpoint_has_fitted_weights(tmp_path, cli, recipe, train, regression, prepared):
    keys = regression | ADAM | {"attribute_weights": "fit", "validation_pairs": prepared / "pairs"}
    cli("train", recipe(**keys), "--time_limit", 0)
    folders = tmp_path / "run/checkpoint-1", train("one_step", **keys, max_steps=1)
    stopped, finished = (json.loads((folder / "reward_model.json").read_text())["weights"] for folder in folders)
    assert stopped == pytest.approx(finished)


def test_a_trained_head_is_not_dropped_for_other_attributes(train, cli, recipe, regression):
    keys = regression | {"model_name_or_path": train("first", **regression), "attributes": NAMES[::-1]}
    assert "Give those `attributes`" in cli("train", recipe(**keys), status=2)


def test_nothing_is_tuned_on_a_benchmark(tmp_path, cli, recipe, regression, reward_model):
    rows = [{"prompt": f"q{n}", "chosen": "yes", "rejected": "no", "subset": "hep-go"} for n in range(4)]
    cli("prep", write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "bench")
    keys = regression | {"attribute_weights": "fit", "validation_pairs": tmp_path / "bench"}
    assert "RewardBench rows" in cli("train", recipe(**keys), status=2)
    search = "--search", tmp_path / "bench", "--out", tmp_path / "out"
    assert "RewardBench rows" in cli("expo", reward_model, reward_model, *search, status=2)
