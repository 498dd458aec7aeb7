"""Ties, shares of votes, weights and binary labels in a prepared folder, and rows that must not be trained on."""

import json
import os
import random
from collections import Counter
from statistics import fmean

import pytest
from runs import read_lines, write_rows

import reward_recipes
from reward_recipes import UserError
from reward_recipes.data import read_pairs
from reward_recipes.data.layouts.votes import NEITHER, combine_votes
from reward_recipes.data.prepared import SPLITS, load_split, open_ties, read_manifest
from reward_recipes.data.reading import ItemReader


def everything(folder):
    return load_split(folder, "train") + load_split(folder, "validation")


def ties(folder):
    return [tie for split in SPLITS for tie in open_ties(folder, split)]


def text(messages):
    return messages[-1]["content"]


def two(number, **more):
    return {"prompt": f"Q{number}", "response_1": f"one {number}", "response_2": f"two {number}", **more}


@pytest.fixture
def prep(cli, tmp_path, out):
    def run(rows, *flags, status=0):
        return cli("prep", write_rows(tmp_path / "in.jsonl", rows), "--out", out, "--overwrite", *flags, status=status)

    return run


@pytest.fixture
def pairs_of(tmp_path):
    return lambda rows: read_pairs(write_rows(tmp_path / "in.jsonl", rows))[0]


def test_ties_have_files_of_their_own_and_change_nothing_else(prep, out, cli, tmp_path):
    import datasets

    decided = [two(n, preference_strength=(-2, 1)[n % 2]) for n in range(40)]
    prep(decided)
    without_ties = read_manifest(out)["fingerprint"]
    tied = [two(n, preference_strength=0) | {"response_2": "three"} for n in range(80)]
    prep(decided + tied)
    assert read_manifest(out)["fingerprint"] == without_ties
    assert {(tie["probability"], tie["strength"], tie["margin"]) for tie in ties(out)} == {(0.5, 0, 0)}
    prompts = [{text(row["prompt"]) for row in [*load_split(out, split), *open_ties(out, split)]} for split in SPLITS]
    assert list(map(len, prompts)) == [76, 4] and len(ties(out)) == 80
    assert datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache")).num_rows == {"train": 38, "validation": 2}

    cli("prep", out, "--out", tmp_path / "again")
    assert read_manifest(tmp_path / "again")["sha256"] == read_manifest(out)["sha256"]
    (out / "train_ties.jsonl").write_text("")
    with pytest.raises(UserError, match="was edited"):
        open_ties(out, "train")


def test_a_folder_without_ties_loses_those_that_it_had(prep, out):
    rows = [two(n, winner="AB"[n % 2]) for n in range(4)]
    prep([*rows, two(9, winner="tie")])
    prep(rows)
    assert ties(out) == [] and not list(out.glob("*_ties.jsonl"))


def test_the_majority_wins_with_its_share(prep, out):
    ballots = ["AAB", "BBBBBBAAAA", "AAABB", "BBBBB", "AAAA=", "AB", "A==", "AABB="]
    prep([two(n, votes=list(ballot)) for n, ballot in enumerate(ballots)])
    shares = {text(pair["chosen"]): pair["probability"] for pair in everything(out)}
    assert shares == pytest.approx({"one 0": 2 / 3, "two 1": 0.6, "one 2": 0.6, "two 3": 1, "one 4": 0.9}, abs=1e-6)
    assert sorted(text(tie["prompt"]) for tie in ties(out)) == ["Q5", "Q6", "Q7"]


def test_the_winner_of_any_ballot_has_the_majority_and_mirrored_votes_mirror_it():
    draw = random.Random(0)
    decided = 0
    for _ in range(5000):
        votes = draw.choices([-3, -2, -1, 0, 1, 2, 3, NEITHER], k=draw.randint(1, 11))
        outcome, valid = combine_votes(votes), [vote for vote in votes if vote != NEITHER]
        mirrored = combine_votes([vote if vote == NEITHER else -vote for vote in reversed(votes)])
        assert (mirrored.strength, mirrored.probability) == (-outcome.strength, outcome.probability)
        if outcome.strength:
            decided += 1
            sides = Counter((vote * outcome.strength > 0) - (vote * outcome.strength < 0) for vote in valid)
            assert sides[1] > sides[-1]
            assert outcome.probability == pytest.approx((sides[1] + sides[0] / 2) / len(valid), abs=1e-6)
            assert len(votes) <= 5 or fmean(valid) * outcome.strength >= 0
    assert decided > 2500


@pytest.mark.parametrize("column", ["prompt", "response_1", "response_2"])
@pytest.mark.parametrize("copy", ["Café\xa0one", " Café  one\r\n", "Cafe\u0301 one\u200b"])
def test_differences_that_nobody_sees_do_not_split_a_vote(pairs_of, column, copy):
    pair = two(0) | {column: "Café one"}
    flipped = pair | {"response_1": pair["response_2"], "response_2": pair["response_1"]}
    rows = [pair | {"winner": "A"}, pair | {"winner": "A", column: copy}, flipped | {"winner": "A"}]
    (voted,) = pairs_of([row | {"annotator": n} for n, row in enumerate(rows)])
    assert (text(voted["chosen"]), voted["probability"]) == (pair["response_1"], 0.666667)


def test_a_list_on_a_side_is_each_against_each(pairs_of):
    said = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = [
        {"prompt": "Q", "chosen": ["A", "B"], "rejected": ["x", "y"]},
        {"messages": said, "rejected_response": ["v", "w"]},
        {"chosen": [said], "rejected": [[said[0], said[1] | {"content": text}] for text in "tu"]},
    ]
    pairs = [text(pair["chosen"]) + text(pair["rejected"]) for pair in pairs_of(rows)]
    assert pairs == ["Ax", "Ay", "Bx", "By", "Av", "Aw", "At", "Au"]


def test_a_probability_beside_a_winner_is_the_winners_or_is_refused(prep, out):
    prep([two(0, preference_strength=-1, probability=0.8), two(1, preference_strength=2, probability=None)])
    assert {text(pair["chosen"]): pair["probability"] for pair in everything(out)} == {"one 0": 0.8, "two 1": 1}
    rows = [two(0, winner="A", probability=0.2), two(1, winner="B", probability=0.9)]
    assert "--ignore probability" in prep(rows, status=2)


def test_alpacaevals_draws_are_ties_and_its_fractions_shares(prep, out):
    marks = {"generator_1": "base", "generator_2": "new", "annotator": "judge"}
    rows = [{"instruction": f"Q{n}", "output_1": "one", "output_2": "two"} | marks for n in range(5)]
    prep([row | {"preference": value} for row, value in zip(rows, (1.0, 1.25, 1.9, 0, 1.5), strict=True)])
    shares = sorted((text(pair["chosen"]), pair["probability"]) for pair in everything(out))
    assert (shares, len(ties(out))) == ([("one", 0.75), ("one", 1), ("two", 0.9)], 2)


def test_each_prompt_can_weigh_the_same(prep, out):
    sizes = {"two": 2, "three": 3, "six": 6, "held": 4}
    rows = [
        {"prompt": name, "responses": list("abcdef"[:size]), "ranks": list(range(size))}
        | {"split": "val" if name == "held" else "train"}
        for name, size in sizes.items()
    ]
    prep(rows)
    assert not any("weight" in pair for pair in everything(out))
    prep(rows, "--weigh-prompts")
    totals = Counter()
    for pair in everything(out):
        totals[text(pair["prompt"])] += pair["weight"]
    assert totals == pytest.approx({"two": 19 / 3, "three": 19 / 3, "six": 19 / 3, "held": 6})


def test_binary_labels_keep_their_principles_and_load_in_datasets(prep, out, tmp_path):
    import datasets

    rows = [
        {"context": [{"role": "user", "content": f"Q{n}"}], "response": "A", "principle": name, "fulfilment": label}
        for n in range(20)
        for name, label in (("clarity", "Yes"), ("accuracy", "No"))
    ]
    prep([*rows, rows[0] | {"fulfilment": ""}])
    manifest = read_manifest(out)
    assert (manifest["kind"], manifest["rows"]["dropped"]) == ("binary", {"no label": 1})
    assert manifest["audit"]["duplicates"]["examples"] == manifest["audit"]["contradictions"]["examples"] == 0
    assert Counter((row["principle"], row["label"]) for row in everything(out)) == {
        ("clarity", True): 20,
        ("accuracy", False): 20,
    }
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))["train"]
    assert list(loaded) == load_split(out, "train")


def test_one_and_zero_are_binary_on_request_and_true_is_a_rating_on_request(prep, out):
    rows = [{"prompt": f"Q{n}", "completion": "AB"[n % 2], "label": n % 2} for n in range(4)]
    prep(rows, "--kind", "binary")
    assert {(text(row["response"]), row["label"] is True) for row in everything(out)} == {("A", False), ("B", True)}
    prep([row | {"label": bool(row["label"])} for row in rows], "--kind", "ratings")
    assert read_manifest(out)["attributes"] == ["label"]
    assert "Every label is yes" in prep([row | {"label": True} for row in rows], status=2)


def test_a_flag_beside_a_rating_is_no_label(prep, out):
    prep([{"prompt": f"Q{n}", "response": "A", "tone": n / 2, "was_streamed": n < 2} for n in range(4)])
    assert (read_manifest(out)["attributes"], read_manifest(out)["unused_columns"]) == (["tone"], ["was_streamed"])


@pytest.mark.parametrize("flags", [[], ["--pairs-from", "rank"], ["--kind", "ratings"], ["--attributes", "rank,tone"]])
def test_rank_1_is_best_however_it_is_read(prep, out, flags):
    texts = ["BEST", "middle", "worst"]
    rows = [{"prompt": f"Q{n}", "response": texts[rank - 1], "rank": rank} for n in range(9) for rank in (2, 3, 1)]
    prep([row | {"tone": 3} for row in rows] if "--attributes" in flags else rows, *flags)
    if read_manifest(out)["kind"] == "pairs":
        assert Counter(text(pair["chosen"]) for pair in everything(out)) == {"BEST": 18, "middle": 9}
    else:
        assert {text(row["response"]): row["rank"] for row in everything(out)} == {
            "BEST": -1,
            "middle": -2,
            "worst": -3,
        }


def test_a_training_row_with_a_validation_rows_prompt_and_response_is_dropped(prep, out):
    def pair(prompt, chosen, rejected, split):
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "split": split}

    held_out = [pair("P", "a", "b", "val")]
    leaks = [pair("P", "a", "b", "train"), pair("p ", "b", "a", "train"), pair("P", "c", "b", "train")]
    others = [pair("P", "c", "d", "train"), pair("Q", "a", "b", "train")]
    assert "3 (dropped)" in prep(held_out + leaks + others)
    assert read_manifest(out)["rows"] == {"read": 6, "kept": 3, "dropped": {"also in validation": 3}}
    prep([*held_out, leaks[0], leaks[2], others[0]])  # With one prompt, only the very same pair goes.
    assert [text(row["rejected"]) for row in load_split(out, "train")] == ["b", "d"]


def test_a_set_with_one_prompt_is_split_by_rows_that_share_no_response(prep, out):
    rows = [{"prompt": "Be kind.", "chosen": f"a{n // 3}", "rejected": f"b{n}"} for n in range(120)]
    prep(rows, "--validation-share", 0.1)
    train, validation = ({text(row["chosen"]) for row in load_split(out, split)} for split in SPLITS)
    assert (len(train), len(validation), len(everything(out))) == (36, 4, 120)


def test_other_commands_read_ties_labels_and_places(prep, out, tmp_path):
    prep([two(0, winner="tie"), two(1, winner=""), two(2, winner="B"), two(3, winner="A")])
    file = tmp_path / "in.jsonl"
    items, dropped = ItemReader(file).labelled()
    assert [item.where for item in items] == [f"{file}, row {n}" for n in (3, 4, 1)]
    assert dropped == read_pairs(file)[1] == {"tie": 1, "no label": 1}
    assert [item.columns for item in ItemReader(out, "all").labelled()[0] if item.is_tie] == [items[-1].columns]
    write_rows(file, [{"prompt": "Q", "response": "A", "principle": "tact", "thumb": word} for word in ("up", "down")])
    assert [item.label for item in ItemReader(file).labelled()[0]] == [True, False]
    assert [row.principle for row in ItemReader(file)] == ["tact", "tact"]


@pytest.mark.parametrize("row", [two(0), {"prompt": "Q0", "responses": ["one 0", {"text": "two 0"}]}])
def test_responses_without_a_label_can_be_scored(tmp_path, row):
    (read,) = ItemReader(write_rows(tmp_path / "in.jsonl", [row]))
    assert (read.is_list, read.columns, list(map(text, read.conversations))) == (True, row, ["one 0", "two 0"])


def test_prepare_speaks_python(tmp_path, out):
    file = write_rows(tmp_path / "in.jsonl", [two(n, label=n % 2) for n in range(10)])
    with pytest.raises(UserError, match=r"labels=\['0', '1'\]") as error:
        reward_recipes.prepare(file, out)
    assert "--" not in str(error.value)
    result = reward_recipes.prepare(file, out, labels=[0, 1], validation_share=0.2)
    assert (result.kind, result.splits, os.fspath(result)) == ("pairs", {"train": 8, "validation": 2}, str(out))
    assert str(result).startswith(f"Prepared 10 pairs in {out}\n")
    mistakes = {
        r"already holds a result.*\(overwrite=True in Python\)": {},
        "Did you mean `seed`": {"sead": 1},
        "`validation_share` must": {"validation_share": 2},
    }
    for message, keywords in mistakes.items():
        with pytest.raises(UserError, match=message):
            reward_recipes.prepare(file, out, **keywords)


def test_a_script_never_replaces_rows_without_being_told(script, out, tmp_path, capsys):
    file = write_rows(tmp_path / "in.jsonl", [two(n, overall_preference=1) for n in range(4)])
    script("helpsteer3.py", file)
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["inputs"]["reward_recipes"] = "0.0"
    manifest["fingerprint"] = "of the rows that that release read"
    (out / "manifest.json").write_text(json.dumps(manifest))
    before = read_lines(out / "train.jsonl")
    with pytest.raises(SystemExit, match="2"):
        script("helpsteer3.py", file)
    assert "--overwrite" in capsys.readouterr().err and read_lines(out / "train.jsonl") == before
