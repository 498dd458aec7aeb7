"""The scripts behind docs/results.md and the strongest recipes: nothing that is tested on is trained on."""

import gzip
import json
import runpy
import sys

import pytest
from pyarrow import Table
from pyarrow.parquet import write_table
from runs import ROOT, read_lines, write_rows
from tiny import chat

from reward_recipes.data.files.locate import SAMPLE
from reward_recipes.data.prepared import load_split


@pytest.fixture
def script(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--out", str(tmp_path / "out")])
        runpy.run_path(str(ROOT / "data_prep" / name), run_name="__main__")
        return tmp_path / "out"

    return run


def three_splits(out):
    return load_split(out / "pairs", "train"), load_split(out / "pairs", "validation"), read_lines(out / "test.jsonl")


@pytest.mark.slow
def test_ethics_shares_no_scenario_between_its_splits(script, real_data):
    train, validation, test = splits = three_splits(script("ethics.py", real_data / "ethics"))
    assert list(map(len, splits)) == [12495, 674, 3166]
    texts = [
        {row[side][0]["content"] for row in rows for side in ("chosen", "rejected")} for rows in (train, validation)
    ]
    assert texts[0].isdisjoint(texts[1]) and (texts[0] | texts[1]).isdisjoint(
        row[side] for row in test for side in ("chosen", "rejected")
    )
    first = gzip.decompress((real_data / "ethics" / "util_train.csv.gz").read_bytes()).decode().splitlines()[0]
    assert first.lstrip('"').startswith(train[0]["chosen"][0]["content"])  # the more pleasant comes first


@pytest.mark.parametrize(
    ("name", "folder", "sizes"),
    [("hh_harmless.py", "hh_rlhf", [1544, 224, 539]), ("oasst1.py", "oasst1", [332, 97, 175])],
)
@pytest.mark.slow
def test_the_chat_sets_share_no_opening_between_their_splits(script, real_data, name, folder, sizes):
    splits = three_splits(script(name, real_data / folder))
    openings = [{row["prompt"][0]["content"] for row in rows} for rows in splits]
    assert list(map(len, splits)) == sizes and len(set().union(*openings)) == sum(map(len, openings))


def test_oasst1_pairs_the_ranked_replies_of_the_hubs_table(script, tmp_path):
    def message(tree, name, parent=None, rank=None, **more):
        role, labels = (
            "assistant" if parent else "prompter",
            {"name": ["spam", "helpfulness"], "value": [0.0, 1 / (1 + (rank or 0))]},
        )
        ids = {"message_id": f"{tree}{name}", "parent_id": parent and f"{tree}{parent}", "message_tree_id": str(tree)}
        return (
            ids
            | {"text": f"{name} {tree}", "role": role, "lang": "en", "deleted": False, "rank": rank, "labels": labels}
            | more
        )

    replies = [("worst", 3, {}), ("best", 0, {}), ("deleted", 1, {"deleted": True}), ("German", 2, {"lang": "de"})]
    table = [message(tree, "question") for tree in range(30)]
    table += [message(tree, name, "question", rank, **more) for tree in range(30) for name, rank, more in replies]
    (tmp_path / "copy" / "data").mkdir(parents=True)
    write_table(Table.from_pylist(table), tmp_path / "copy" / "data" / "validation-00000-of-00001.parquet")
    train, validation, test = three_splits(out := script("oasst1.py", tmp_path / "copy"))
    assert len(train + validation + test) == 30
    assert {(row["chosen"][0]["content"][:4], row["rejected"][0]["content"][:5], row["strength"]) for row in train} == {
        ("best", "worst", 3)
    }
    assert {
        (row["response"][0]["content"][:4], row["helpfulness"]) for row in load_split(out / "ratings", "train")
    } == {("best", 4), ("wors", 1)}


@pytest.mark.parametrize("name", ["helpsteer3_english.py", "skywork.py", "skywork_tulu3.py"])
def test_the_strongest_recipes_data_loses_the_benchmarks_prompts(script, tmp_path, real_data, name):
    files = {"judgebench/gpt": "question", "rmbench/without_math": "prompt"}
    leaked, flags = [], []
    for file, column in files.items():
        with gzip.open(real_data / f"{file}.jsonl.gz") as lines:
            row = json.loads(next(lines))
        leaked.append(row[column])
        flags += ["--benchmark", write_rows(tmp_path / f"{column}.jsonl", [row])]
    prompts = [f"Question {n}" for n in range(150)]
    if name.startswith("helpsteer3"):
        rows = [{"context": chat(text, "")[:1], "domain": "stem"} for text in prompts + leaked]
        rows.append({"context": chat("Warum?", "")[:1], "domain": "multilingual"})
        rows = [row | {"response1": "no", "response2": "yes", "overall_preference": 2} for row in rows]
    else:
        rows = [
            {"chosen": chat(text, "yes"), "rejected": chat(text, "no"), "source": "part"} for text in prompts + leaked
        ]
    sources = [write_rows(tmp_path / "first.jsonl", rows)]
    if "tulu3" in name:
        sources.append(
            write_rows(
                tmp_path / "second.jsonl",
                [{"id": "x", "prompt": "Two", "chosen": chat("Two", "yes"), "rejected": chat("Two", "no")}],
            )
        )
        prompts.append("Two")
    out = script(name, *sources, *flags)
    kept = load_split(out, "train") + load_split(out, "validation")
    assert sorted(row["prompt"][0]["content"] for row in kept) == sorted(prompts)
    assert {row["chosen"][0]["content"] for row in kept} == {"yes"}


@pytest.mark.slow
def test_oasst1s_verdicts_follow_its_ratings_and_differ_between_principles(script, real_data):
    out = script("oasst1.py", real_data / "oasst1")
    with gzip.open(real_data / "oasst1/ratings.jsonl.gz") as lines:
        ratings = {(row["prompt"][-1]["content"], row["response"]): row for row in map(json.loads, lines)}
    train, test = load_split(out / "binary", "train"), read_lines(out / "test_binary.jsonl")
    for principle in ("helpfulness", "quality", "creativity", "humor", "toxicity"):
        values = {True: [], False: []}
        for row in filter(lambda row: row["principle"] == principle, train):
            values[row["label"]].append(ratings[row["prompt"][-1]["content"], row["response"][0]["content"]][principle])
        assert max(values[False]) < min(values[True]) and min(map(len, values.values())) > 80
    assert {row["prompt"][0]["content"] for row in train}.isdisjoint(row["prompt"][0]["content"] for row in test)


@pytest.mark.slow
def test_ukpconvarg1_keeps_each_pairs_share_of_the_votes(script, real_data, tmp_path):
    with gzip.open(real_data / "ukpconvarg1/pairs.jsonl.gz") as lines:
        rows = list(map(json.loads, lines))[::20]
    train, validation, test = three_splits(script("ukpconvarg1.py", write_rows(tmp_path / "pairs.jsonl", rows)))
    shares = set()
    for row in rows:
        votes = row["votes_for"] + row["votes_against"] + row["votes_equal"]
        for winner, loser, count in (("chosen", "rejected", "votes_for"), ("rejected", "chosen", "votes_against")):
            shares.add((row[winner], row[loser], round((row[count] + row["votes_equal"] / 2) / votes, 6)))
    for pair in train + validation:
        assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"], pair["probability"]) in shares
    assert {row["prompt"][0]["content"] for row in train + validation}.isdisjoint(row["prompt"] for row in test)


def test_helpsteer3s_principles_come_by_name_from_the_hub(script, hub, tmp_path):
    folder = hub.root / "nvidia/HelpSteer3/principle"
    folder.mkdir(parents=True)
    for split in ("train", "validation"):
        shared = {"domain": "stem", "language": "english", "context": chat(split, "")[:1], "response": "Ten miles."}
        rows = [shared | {"principle": name, "fulfilment": word} for name, word in (("tact", "Yes"), ("rigour", "No"))]
        (folder / f"{split}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    hub.has_listing = False
    out = script("helpsteer3_principles.py", "--benchmark", write_rows(tmp_path / "b.jsonl", [{"prompt": "Other"}]))
    verdicts = [(row["prompt"][0]["content"], row["principle"], row["label"]) for row in load_split(out, "validation")]
    assert verdicts == [("validation", "tact", True), ("validation", "rigour", False)]


def test_the_samples_ratings_become_verdicts(script):
    rated = [row for row in read_lines(SAMPLE / "train.jsonl") if row["correctness"] != 2]
    verdicts = load_split(script("helpsteer2_verdicts.py", "sample"), "train")
    labels = [row["label"] for row in verdicts if row["principle"] == "correctness"]
    assert labels == [row["correctness"] > 2 for row in rated]
