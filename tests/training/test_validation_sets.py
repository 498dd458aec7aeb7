"""`validation_sets` measures other prepared folders as their own runs would, and changes nothing else."""

import json

import pytest
from runs import ADAM, assert_same_weights, logged, write_rows

import reward_recipes
from reward_recipes.data.prepared import load_split

METHODS = {
    "bt": ("pairs", {}),
    "dpo": ("pairs", {}),
    "justifier": ("pairs", {}),
    "regression": ("ratings", {"attributes": ["helpfulness"]}),
    "binary": ("binary", {}),
}


def prepared_with(folder, train, validation):
    rows = [row | {"split": "train"} for row in train] + [row | {"split": "validation"} for row in validation]
    return reward_recipes.prepare(write_rows(folder.with_suffix(".jsonl"), rows), folder)


@pytest.mark.parametrize("method", METHODS)
def test_a_set_gets_the_figures_of_a_run_that_validates_on_it(tmp_path, recipe, language_model, prepared, method):
    kind, keys = METHODS[method]
    train, held_out = (load_split(prepared / kind, name) for name in ("train", "validation"))
    third = len(held_out) // 3
    new = prepared_with(tmp_path / "new", train, held_out[:third])
    old = prepared_with(tmp_path / "old", train, held_out[third:])
    keys = keys | {"method": method, "model_name_or_path": language_model, "max_steps": 1, "learning_rate": 0.1}
    watching = reward_recipes.train(recipe("watching", **keys), dataset=new, validation_sets={"old": old})
    plain = reward_recipes.train(recipe("plain", **keys), dataset=old)

    assert_same_weights(watching.output_dir, plain.output_dir, 0)
    for name in ("loss", "accuracy"):
        assert watching.metrics[f"{name}_set_old"] == pytest.approx(plain.metrics[name], abs=1e-4)
    main, other = (json.loads((run.output_dir / "validation.json").read_text()) for run in (watching, plain))
    for name in ("digests", "correct", "lengths", "held_out"):
        assert main["sets"]["old"][name] == other[name]
    assert not set(main["digests"]) & set(other["digests"])


def test_a_set_that_is_trained_on_is_marked_and_a_changed_set_does_not_resume(tmp_path, cli, recipe, prepared):
    train, held_out = (load_split(prepared / "pairs", name) for name in ("train", "validation"))
    prepared_with(tmp_path / "seen", held_out, train)
    path = recipe(**ADAM, validation_sets={"seen": str(tmp_path / "seen")})
    cli("train", path, "--time_limit", 0)
    assert "differs in validation_sets" in cli("train", path, "--validation_sets", "null", status=2)
    assert "set seen" in cli("train", path)
    record = json.loads((tmp_path / "run/validation.json").read_text())
    assert (record["held_out"], record["sets"]["seen"]["held_out"]) == (True, False)
    assert len(logged(tmp_path / "run", "eval_accuracy_set_seen")) == 1

    other_kind = f"{{rated: {prepared / 'ratings'}}}"
    assert "`validation_sets` needs pairs" in cli("train", recipe("other"), "--validation_sets", other_kind, status=2)
