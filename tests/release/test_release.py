"""What a release stored still opens."""

import json
import re
import shutil
from pathlib import Path

import pytest
from freeze import RUNS, STOPPED, WORKSPACE
from ranks import forked
from runs import CONVERSATIONS, assert_same_weights, launcher, logged, read_lines

from reward_recipes import RewardModel, UserError, prepare
from reward_recipes.data.prepared import load_split, read_manifest
from reward_recipes.evaluation.report import EVALUATION
from reward_recipes.models.source import find_model

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def samples(release, tmp_path, monkeypatch):
    """Work in a copy, whose finished runs are told where their base has moved."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "samples"))
    for path in [*Path().glob("*/adapter_config.json"), *Path().glob("*/reward_model.json")]:
        path.write_text(path.read_text().replace(str(WORKSPACE), str(Path.cwd())))
    # An evaluation records the times of its model's files, which Git does not keep.
    for path in [*Path().glob("*_eval/results.json"), *Path().glob("stopped_eval/**/*.json")]:
        path.write_text(re.sub(r'"weight_files": "\w+",?', "", path.read_text()))
    for manifest in Path().glob("*_eval/.written.json"):
        EVALUATION.record(manifest.parent)
    if "files" in (expo := read("expo/expo.json")).get("asked", {}):
        expo["asked"]["files"] = [find_model(expo[side]).stamp() for side in ("weak", "strong")]
        Path("expo/expo.json").write_text(json.dumps(expo))


def read(path):
    return json.loads(Path(path).read_text())


def needs(sample):
    if not Path(sample).exists():
        pytest.skip(f"this release froze no {sample}")


def rounding(name):
    """Runs with the compact optimiser are in bf16, whose matrix products differ from one CPU to the next."""
    return 0.05 if "compact_adamw" in Path(f"{name}.yaml").read_text() else 1e-4


def assert_same_scores(folder, released_folder):
    rows, released_rows = (read_lines(Path(each) / "scores.jsonl") for each in (folder, released_folder))
    rows = [{key: row[key] for key in old} for row, old in zip(rows, released_rows, strict=True)]
    assert [row.pop("text", None) for row in rows] == [row.pop("text", None) for row in released_rows]
    assert rows == [pytest.approx(row, abs=1e-4) for row in released_rows]
    results, released = (read(Path(each) / "results.json") for each in (folder, released_folder))
    assert results.keys() >= released.keys()
    for key in ("benchmark", "rows", "accuracy", "length_bias", "data"):
        assert results[key] == released[key]
    for key in released["model"].keys() - {"reference", "max_length"}:  # a path, and a default that has grown
        assert results["model"][key] == released["model"][key]


def test_the_samples_are_small(release):
    assert sum(path.stat().st_size for path in release.rglob("*") if path.is_file()) < 3_000_000


@pytest.mark.parametrize("kind", ["pairs", "ratings", "tied_pairs", "binary"])
def test_prepared_data_opens_and_its_source_gives_the_same_rows(cli, kind):
    needs(kind)
    assert load_split(Path(kind), "train") == read_lines(Path(kind) / "train.jsonl") != []
    released = read_manifest(Path(kind))["fingerprint"]
    prepare(f"{kind}.jsonl", kind, reuse=True, **{"kind": kind} if kind == "binary" else {})
    with pytest.raises(UserError, match="already holds"):
        prepare(read_lines(Path(f"{kind}.jsonl"))[1:], kind, reuse=True)
    cli("prep", f"{kind}.jsonl", "--out", "again")
    assert read_manifest(Path("again"))["fingerprint"] == read_manifest(Path(kind))["fingerprint"] == released


def test_models_give_the_same_rewards():
    for name, rewards in read("expected.json")["rewards"].items():
        assert RewardModel.load(name).score(CONVERSATIONS) == pytest.approx(rewards, abs=1e-5), name


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_finished_run_is_recognised_and_its_recipe_repeats_it(cli, name):
    needs(name)
    assert "already holds this run" in cli("train", f"{name}.yaml")
    if name == "hardened":  # hardening has become a stage of its own
        return
    cli("train", f"{name}/recipe.yaml", "--output_dir", "again")
    assert logged(Path("again"), "loss") == pytest.approx(read("expected.json")["losses"][name], abs=rounding(name))


@pytest.mark.parametrize("name", sorted(set(STOPPED) - {"hardened"}))
def test_a_stopped_run_resumes_to_the_weights_of_an_unbroken_one(cli, name):
    needs(name)
    assert "checkpoint-1" in cli("train", f"{name}.yaml", "--output_dir", f"{name}_stopped")
    assert logged(Path(f"{name}_stopped"), "loss") == pytest.approx(
        read("expected.json")["losses"][name], abs=rounding(name)
    )
    assert_same_weights(Path(f"{name}_stopped"), Path(name), tolerance=max(rounding(name), 1e-3))


def test_a_run_that_was_stopped_with_junk_pairs_goes_on_without_them_and_is_then_hardened(cli):
    needs("hardened")
    printed = cli("train", "hardened.yaml", "--output_dir", "hardened_stopped")
    assert all(words in printed for words in ("began with junk", "checkpoint-1.", "before hardening"))
    assert logged(Path("hardened_stopped"), "loss")[0] == read("expected.json")["losses"]["hardened"][0]
    assert read("hardened_stopped/run.json")["finished"]


def test_export_and_expo_are_recognised_as_ours(cli):
    assert "already holds" in cli("expo", "regression", "full", "--factor", 1.5, "--out", "expo", "--reuse")
    cli("export", "lora", "--out", "export", "--overwrite")
    expected = read("expected.json")["rewards"]["export"]
    assert RewardModel.load("export").score(CONVERSATIONS) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_finished_evaluations_are_reused_compared_and_repeated(cli):
    assert "Already evaluated" in cli("eval", "full", "--data", "test.jsonl", "--out", "full_eval", "--reuse")
    cli("compare", "full_eval", "dpo_eval", "--out", "again")
    now, released = (read(f"{folder}/comparison.json")["evaluations"] for folder in ("again", "comparison"))
    assert [{key: new[key] for key in old} for new, old in zip(now, released, strict=True)] == released
    cli("eval", "dpo", "--data", "test.jsonl", "--out", "dpo_again")
    assert_same_scores("dpo_again", "dpo_eval")


@pytest.mark.parametrize("model", ["full", "export", "expo"])
def test_what_a_released_model_was_trained_on_is_found(cli, model):
    assert "trained on 9 of the 18 rows" in cli("eval", model, "--data", "pairs.jsonl", "--out", "seen")


def test_released_runs_are_compared_as_they_are(cli):
    assert "use_peft: A False, B True" in cli("compare", "full", "lora")


def test_probe_results_and_evaluations_of_binary_labels_open(cli):
    needs("lora_probes")
    before = read("lora_probes/probes.json")
    assert all(name in cli("compare", "lora_probes", "hardened_probes") for name in ("lora", "hardened", "padded"))
    assert read("lora_probes/probes.json") == before
    cli("eval", "principles", "--data", "binary", "--out", "again")
    now, released = (read_lines(Path(folder, "scores.jsonl")) for folder in ("again", "principles_eval"))
    assert [row["reward"] for row in now] == pytest.approx([row["reward"] for row in released], abs=1e-4)


def test_an_unfinished_evaluation_resumes(cli):
    assert "64 of 70 rows" in cli("eval", "full", "--data", "test.jsonl", "--out", "stopped_eval")
    assert_same_scores("stopped_eval", "full_eval")


def test_no_stored_call_is_paid_for_again(release, cli, monkeypatch):
    monkeypatch.setattr("reward_recipes.clients.http.Client.request", lambda *_, **__: pytest.fail("A call was made."))
    cli("collect", "collect.yaml", "--export", "graded_again.jsonl")
    released = read_lines(Path("graded.jsonl"))
    for origin in (origin for row in released for origin in row["origins"]):
        for never_sent in ("temperature", "top_p", "max_tokens"):
            origin.pop(never_sent, None)
    assert read_lines(Path("graded_again.jsonl")) == released
    sampling = "--generator", "m4", "--url", read("collect.yaml")["models"]["m4"]["url"], "-n", 3
    cli("best-of-n", "full", "prompts.jsonl", "--out", "best_of_n", *sampling)
    winners = [pytest.approx(row, abs=1e-5) for row in read_lines(release / "best_of_n/winners.jsonl")]
    assert read_lines(Path("best_of_n/winners.jsonl")) == winners


def test_stored_calls_do_not_answer_for_another_server(cli, endpoint):
    sampling = "--generator", "m4", "--url", endpoint.url, "-n", 3
    cli("best-of-n", "full", "prompts.jsonl", "--out", "best_of_n", *sampling, "--overwrite")
    assert {row["response"] for row in read_lines(Path("best_of_n/pool.jsonl"))} <= {
        text for _, text in endpoint.answered
    }


def test_votes_export_as_they_did(cli):
    cli("label", "collection", "--export", "votes_again.jsonl", "--export-ratings", "voted_ratings_again.jsonl")
    assert read_lines(Path("voted_ratings_again.jsonl")) == read_lines(Path("voted_ratings.jsonl")) != []
    assert (
        read_lines(Path("votes_again.jsonl"))
        == [row | {"probability": 1} for row in read_lines(Path("votes.jsonl"))]
        != []
    )


@pytest.mark.slow
def test_a_run_under_zero3_resumes_under_auto_and_is_recognised():
    needs("zero3")
    start = [*launcher("--multi_gpu", "--num_processes", 2), "zero3.yaml", "--accelerate_config", "auto"]
    assert "already holds this run" in forked(*start)
    assert "Resuming from" in forked(*start, "--output_dir", "zero3_stopped")
    assert logged(Path("zero3_stopped"), "loss") == pytest.approx(logged(Path("zero3"), "loss"), abs=rounding("zero3"))
    assert_same_weights(Path("zero3_stopped"), Path("zero3"), tolerance=rounding("zero3"))
