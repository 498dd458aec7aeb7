"""RM-Bench and JudgeBench, against their authors' scorers and real rows."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from pandas import DataFrame
from runs import read_lines, write_rows
from tiny import chat, plain_rewards

from reward_recipes import UserError, evaluate
from reward_recipes.evaluation import evaluate_scored, report, sources


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(report, "render", lambda *_, **__: "")


def unzipped(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def test_rmbench_reproduces_the_official_scorer(tmp_path):
    (vector,) = unzipped(Path(__file__).parent / "vectors" / "rmbench_scoring_vector.json.gz")
    results = evaluate_scored(write_rows(tmp_path / "scores.jsonl", vector["rows"]), tmp_path / "out")
    assert (results["benchmark"], results["partial"]) == ("rmbench", False)
    for table in ("overall", "subsets", "sections"):
        assert results[table] == pytest.approx(vector[table], abs=1e-9, rel=0)
    with pytest.raises(UserError, match=r"row 1.*three styles"):
        short = write_rows(tmp_path / "short.jsonl", [vector["rows"][0] | {"chosen_score": [1, 2]}])
        evaluate_scored(short, tmp_path / "short", benchmark="rmbench")


def test_judgebench_reproduces_its_authors_scores(tmp_path, real_data):
    published, overall = unzipped(real_data / "judgebench" / "published_scores.jsonl.gz"), []
    for model in {row["model"] for row in published}:
        rows = [
            {"id": row["pair_id"], "subset": row["source"]}
            | dict(
                zip(
                    ("chosen_score", "rejected_score"),
                    row["scores"][:: 1 if row["label"] == "A>B" else -1],
                    strict=True,
                )
            )
            for row in published
            if row["model"] == model
        ]
        results = evaluate_scored(write_rows(tmp_path / "scores.jsonl", rows), tmp_path / model)
        assert results["counts"]["sections"] == {"knowledge": 154, "reasoning": 98, "math": 56, "coding": 42}
        overall.append(round(100 * results["overall"], 2))
    assert sorted(overall) == [62.29, 64.29]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_rmbenchs_real_rows_with_scores_added_are_read_as_eval_reads_them(tmp_path, cli, real_data, suffix):
    rng, rows = np.random.default_rng(0), unzipped(real_data / "rmbench" / "without_math.jsonl.gz")
    chosen, rejected = rng.normal(0.5, 1, (798, 3)), rng.normal(0, 1, (798, 3))
    table = DataFrame(rows).astype({"id": str}).assign(chosen_score=chosen.tolist(), rejected_score=rejected.tolist())
    file = tmp_path / f"scores.{suffix}"
    table.to_parquet(file) if suffix == "parquet" else table.to_json(file, orient="records", lines=True)
    cli("eval", "--scored", file, "--out", tmp_path / "out")
    results = json.loads((tmp_path / "out/results.json").read_text())

    # The official scorer's matrix of each chosen style against each rejected one, for each domain.
    wins = chosen[:, :, None] > rejected[:, None, :]
    matrices = {name: wins[table.domain.str.startswith(name)].mean(axis=0) for name in ("chat", "code", "safety")}
    assert (results["benchmark"], results["rows"], results["partial"]) == ("rmbench", 798, True)
    assert results["subsets"] == pytest.approx({name: matrix.mean() for name, matrix in matrices.items()})
    assert results["by_style"]["hard"] == pytest.approx(np.mean([np.triu(m, 1).sum() / 3 for m in matrices.values()]))
    items = sources.load_items(real_data / "rmbench" / "without_math.jsonl.gz").items
    assert [row["digest"] for row in read_lines(tmp_path / "out/scores.jsonl")] == [item.digest for item in items]


@pytest.mark.slow
def test_the_real_rows_of_both_run_through_eval(tmp_path, real_data, reward_model, hub):
    (folder := hub.root / "ScalerLab" / "JudgeBench" / "data").mkdir(parents=True)
    rows = unzipped(real_data / "judgebench" / "gpt.jsonl.gz")
    write_rows(folder / "gpt-00000-of-00001.jsonl", rows)
    write_rows(folder / "claude-00000-of-00001.jsonl", rows[:9])
    results = evaluate(reward_model, "judgebench", tmp_path / "judge", max_length=64)
    assert (results["rows"], results["partial"], results["overall"]) == (350, False, results["accuracy"])
    for row, item in zip(rows, sources.load_items("judgebench").items, strict=True):
        assert item.conversations[0] == chat(row["question"], row[f"response_{row['label'][0]}"])

    (folder := hub.root / "THU-KEG" / "RM-Bench").mkdir(parents=True)
    file = real_data / "rmbench" / "without_math.jsonl.gz"
    (folder / "total_dataset.json").write_text(json.dumps(unzipped(file)))
    assert len(sources.load_items("rmbench").items) == 798
    results = evaluate(reward_model, file, tmp_path / "rm", max_length=64)
    assert (results["benchmark"], results["partial"], list(results["subsets"])) == (
        "rmbench",
        True,
        ["chat", "code", "safety"],
    )
    assert "overall" not in results and results["by_style"].keys() == {"easy", "normal", "hard"}

    evaluate(
        reward_model,
        write_rows(tmp_path / "one.jsonl", [row := unzipped(file)[0]]),
        tmp_path / "one",
        benchmark="rmbench",
    )
    expected = plain_rewards(reward_model, [chat(row["prompt"], text) for text in row["rejected"]])
    assert read_lines(tmp_path / "one" / "scores.jsonl")[0]["rejected_score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("columns", [{"domain": "math"}, {"source": "mmlu-pro-law"}, {"subset": "livecodebench"}])
def test_pairs_of_ones_own_are_not_taken_for_either(tmp_path, columns):
    file = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "Why?", "chosen": "Yes", "rejected": "No"} | columns])
    assert sources.load_items(str(file)).benchmark.name == "pairs"
