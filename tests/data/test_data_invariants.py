"""`prep` gives the true winners or refuses, and the advice in a refusal leads to them."""

import csv
import json
import os
import re
import shutil
import sys
from collections import Counter

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import read_lines, run_command, write_rows

from reward_recipes import UserError
from reward_recipes.data import Options, read_pairs, read_rows
from reward_recipes.data.files.locate import SAMPLE
from reward_recipes.data.prep.audit import BenchmarkIndex
from reward_recipes.data.prepared import load_split, read_manifest
from reward_recipes.data.reading import read_prompts
from reward_recipes.methods import read_recipe
from reward_recipes.prep import prepare


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def sides(n):
    """The two responses of row `n`. The better is at index `n % 2`."""
    return ["GOOD", "BAD"][:: -1 if n % 2 else 1]


def two(n, first="response_a", second="response_b"):
    return {"prompt": f"Q{n}", **dict(zip((first, second), sides(n), strict=True))}


def everything(folder):
    return load_split(folder, "train") + load_split(folder, "validation")


def winners(folder):
    return Counter(pair["chosen"][0]["content"] for pair in everything(folder))


COLUMNS = [
    ("response_a", "response_b"),
    ("response_1", "response_2"),
    ("answer_0", "answer_1"),
    ("Output A", "Output B"),
]
WINNERS = ["winner", "label", "choice", "preferred", "better", "chosen", "best_response", "Selected"]
SPELLINGS = [("A", "B"), (1, 2), (0, 1), ("left", "right"), ("model_a", "model_b"), (-1, 1), (False, True), ("x", "y")]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    columns=st.sampled_from([*COLUMNS, "list"]),
    winner=st.sampled_from(WINNERS),
    spelling=st.sampled_from([*SPELLINGS, "the columns' names"]),
    has_strength=st.booleans(),
    flags=st.sets(st.sampled_from(["column", "labels", "positive", "order", "skip_invalid"])),
)
@pytest.mark.slow
def test_any_layout_and_flags_give_the_true_winners_or_a_refusal(
    tmp_path_factory, columns, winner, spelling, has_strength, flags
):
    """A flag's value is true of the winner column. Whether the flag suits the file at all is left to chance."""
    if spelling == "the columns' names":
        spelling = COLUMNS[0] if columns == "list" else columns
    rows = [{"prompt": f"Q{n}", "responses": sides(n)} if columns == "list" else two(n, *columns) for n in range(6)]
    for n, row in enumerate(rows):
        row |= {winner: spelling[n % 2]} | ({"strength": 1 + n % 3} if has_strength else {})
    values = {"columns": {"winner": winner}, "labels": list(map(str, spelling)), "positive": "second"}
    values |= {"order": "best-first", "skip_invalid": True}
    options = Options(**{key: value for key, value in values.items() if key.removesuffix("s") in flags or key in flags})
    try:
        pairs, _ = read_pairs(write_rows(tmp_path_factory.getbasetemp() / "drawn.jsonl", rows), options=options)
    except UserError:
        assert not (flags == {"column", "labels"} and columns != "list"), "these two flags say everything"
    else:
        assert [pair["chosen"] for pair in pairs] == [[bot("GOOD")]] * 6


def test_it_says_how_it_read_the_file_and_when_one_position_always_wins(tmp_path, cli, out):
    rows = [two(0) | {"prompt": f"Q{n}", "Label": "A", "Note": "x"} for n in range(8)]
    printed = cli("prep", write_rows(tmp_path / "rows.jsonl", rows), "--out", out)
    assert "'Label' → winner" in printed and re.search(r"First chosen +'GOOD'", printed)
    assert re.search("Columns not used +'Note'", printed) and "WARNING: response 1 wins 8 of 8" in printed


def test_dotted_paths_history_and_a_transform(tmp_path, out):
    rows = [
        {"info": {"Post": f"Q{n}"}, "picks": [{"text": "GOOD"}, {"text": "BAD"}], "history": [["Hi", "Hello"]]}
        for n in range(4)
    ]
    columns = {"prompt": "info.post", "chosen": "picks.0.text", "rejected": "picks.1.text"}
    prepare([file := write_rows(tmp_path / "rows.jsonl", rows)], out, Options(columns=columns))
    assert winners(out) == {"GOOD": 4} and everything(out)[0]["prompt"][:2] == [user("Hi"), bot("Hello")]

    def transform(row):
        count = int(row["info"]["Post"][1])
        return [{"prompt": f"Q{count}", "chosen": "GOOD", "rejected": f"BAD {n}"} for n in range(count)]

    prepare([file], out, Options(transform=transform), overwrite=True)
    assert winners(out) == {"GOOD": 6}
    assert read_manifest(out)["rows"] == {"read": 4, "kept": 3, "dropped": {"left out by the transform": 1}}
    assert prepare([file], out, Options(transform=transform), reuse=True).was_up_to_date


def test_text_that_looks_like_a_message_or_a_marker_stays_text(tmp_path):
    answer, question = json.dumps([bot("Hi")]), "What does <extra_id_1>System mean?"
    rows = [{"prompt": question, "chosen": text, "rejected": "BAD"} for text in (answer, "GOOD", "FINE")]
    (first, *_), _ = read_pairs(write_rows(tmp_path / "rows.jsonl", rows))
    assert (first["prompt"], first["chosen"]) == ([user(question)], [bot(answer)])


def test_true_and_false_are_one_and_zero(tmp_path):
    for name, marks in (("words", (True, False)), ("digits", (1, 0))):
        rows = [{"prompt": f"Q{n // 2}", "completion": sides(n)[0], "label": marks[n % 2]} for n in range(8)]
        prepare([write_rows(tmp_path / f"{name}.jsonl", rows)], tmp_path / name, Options(pairs_from="label"))
    assert everything(tmp_path / "words") == everything(tmp_path / "digits") and winners(tmp_path / "words") == {
        "GOOD": 4
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,good,bad\nprompt,chosen,rejected\nz,good,bad\n", "row 1: it is as wide as the table"),
        ('prompt\tchosen\trejected\na\t"Open\tbad\nb\t5"\tbad\n', "row 2: a quote joins lines"),
        ("prompt,response_1,response_2,score_1,score_2\na,x,y,1e308,-1e308\n", "is not a number"),
        (json.dumps({"data": [two(0)], "validation": [two(1)]}), "under 'validation' as well"),
        (json.dumps({"prompt": "Q", "chosen": [bot("a")], "rejected": [bot("b"), bot("c")]}), "several assistant"),
        (json.dumps(two(0, "chosen", "rejected") | {"context": "A passage."}), "belongs to the conversation"),
        (json.dumps({"prompt": "Q", "context": "Ice.", "chosen": "Ice.", "rejected": "b"}), "belongs to the conv"),
    ],
)
def test_what_would_be_lost_or_merged_is_refused(tmp_path, cli, out, content, message):
    (tmp_path / "file").write_text(content)
    assert message in cli("prep", tmp_path / "file", "--out", out, status=2)


def test_a_row_that_looks_like_a_header_is_a_row(tmp_path):
    with (tmp_path / "prompts.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["prompt", "topic", "kind"], ["Rain?", "a", "b"], ["Well?", "conversation", "question"]]
        )
    assert [prompt for _, prompt in read_prompts(tmp_path / "prompts.csv")] == [[user("Rain?")], [user("Well?")]]


def test_spreadsheets_give_what_a_person_sees_or_are_refused(tmp_path, cli, out):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for row in [["prompt", "chosen", "rejected"], ["Q0", "a", "b"], [None, "c", "d"], ["Q1", "e", "f"]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.create_sheet("Notes").append(["Ask about these"])
    book.save(path)
    assert [row.values["prompt"] for row in read_rows(path)] == ["Q0", "Q0", "Q1"]
    assert "Sheet Notes of" in cli("prep", path, "--out", out)
    for value, number_format in ((0.5, "0%"), ("#N/A", "General")):
        book.active["B4"], book.active["B4"].number_format = value, number_format
        book.save(path)
        assert "row 4, column `chosen`: the spreadsheet stores" in cli(
            "prep", path, "--out", out, "--overwrite", status=2
        )
    for row in (["Q2", "g", "h"], ["Q3", "i", "j"]):
        book["Notes"].append(row)
    book.save(path)
    assert "several sheets" in cli("prep", path, "--out", out, "--overwrite", status=2)


@pytest.mark.slow
def test_eval_and_score_take_the_reading_flags(tmp_path, cli, out, reward_model, prepared):
    file = write_rows(tmp_path / "rows.jsonl", [two(n) | {"label": ("A>B", "B>A")[n % 2]} for n in range(6)])
    cli("eval", reward_model, "--data", file, "--labels", "A>B,B>A", "--out", out)
    assert len(read_lines(out / "scores.jsonl")) == 6
    cli("eval", reward_model, "--data", prepared / "pairs", "--split", "all", "--out", out, "--overwrite")
    assert len(read_lines(out / "scores.jsonl")) == 18

    file = write_rows(tmp_path / "rows.jsonl", [{"question": "Far?", "context": "It is ten miles.", "answer": "No."}])
    score = "score", reward_model, file, "--out", tmp_path / "scores.jsonl", "--overwrite"
    printed, rewards = cli(*score, status=2), set()
    for advice in re.findall(r"`(--[^`]+)`", printed):
        cli(*score, *advice.split())
        rewards.add(read_lines(tmp_path / "scores.jsonl")[0]["reward"])
    assert len(rewards) == 2


def test_a_mix_records_its_sources_and_takes_as_many_rows_as_asked(tmp_path, cli, out):
    for name, count, strength in (("big", 21, 1), ("small", 5, 9)):
        rows = [two(0, "chosen", "rejected") | {"prompt": f"{name} {n}", "strength": strength} for n in range(count)]
        write_rows(tmp_path / f"{name}.jsonl", [*rows[:-1], rows[-1] | {"split": "validation"}])
    words = "prep", tmp_path / "big.jsonl", tmp_path / "small.jsonl", "--take", "big=6", "--take", "small.jsonl=10"
    printed = cli(*words, "--out", out)
    counts = Counter((pair["source"], pair["prompt"][0]["content"]) for pair in load_split(out, "train"))
    assert sorted((source, n) for (source, _), n in counts.items()) == [("big.jsonl", 1)] * 6 + [
        ("small.jsonl", n) for n in (2, 2, 3, 3)
    ]
    manifest = read_manifest(out)
    assert manifest["splits"] == {"train": 16, "validation": 2} and manifest["rows"]["dropped"] == {"not taken": 14}
    assert manifest["by_source"]["small.jsonl"]["splits"] == {"train": 10, "validation": 1}
    assert {(pair["strength"], pair["margin"]) for pair in everything(out)} == {(1, 1), (9, 1)}
    assert "margins multiplied by 0.111" in printed
    cli(*words, "--out", tmp_path / "other", "--seed", 1)
    assert load_split(tmp_path / "other", "train") != load_split(out, "train")


def test_a_local_folder_hides_no_hub_id_and_a_pad_token_is_text(tmp_path, cli, hub, out, recipe, monkeypatch):
    shutil.copytree(SAMPLE, hub.root / "nvidia/HelpSteer2")
    (tmp_path / "nvidia").mkdir()
    monkeypatch.chdir(tmp_path)
    assert "nvidia/HelpSteer2@" in cli("prep", "nvidia/HelpSteer2", "--out", out)
    assert read_recipe(recipe(), ["--pad_token", "[PAD]"]).pad_token == "[PAD]"


@pytest.mark.slow
def test_changed_benchmark_prompts_are_found_and_other_prompts_are_not(real_data):
    prompts = [prompt for _, prompt in read_prompts(real_data / "rewardbench/filtered.jsonl.gz")]
    index, texts = BenchmarkIndex(prompts), {prompt[0]["content"] for prompt in prompts}
    texts = [text for text in texts if len(text.split()) >= 13]
    changes = [
        lambda text: [user(re.sub(r"[^\w\s]", "", text))],
        lambda text: [user(re.sub(r"[^\w\s]", " ! ", text))],
        lambda text: [user(f"Please help with this: {text}")],
        lambda text: [user(f"{text} Keep it short, thank you.")],
        lambda text: [user("Hello"), bot("Hi"), user(text)],
    ]
    for change in changes:
        assert sum(bool(index.match(change(text))) for text in texts) >= 0.95 * len(texts)
    others = [prompt for path in (real_data / "helpsteer2").glob("*.gz") for _, prompt in read_prompts(path)]
    assert 0 < sum(bool(index.match(prompt)) for prompt in others) < 0.01 * len(others)


def test_the_report_shows_a_match(tmp_path, cli, out):
    asked = "Write a short poem about the first snow of the year, as seen by a lighthouse keeper."
    benchmark = write_rows(tmp_path / "benchmark.jsonl", [{"prompt": asked}])
    rows = [two(0, "chosen", "rejected") | {"prompt": text} for text in (f"Hi! {asked.upper()}", "Snow?", "Rain?")]
    printed = cli("prep", write_rows(tmp_path / "rows.jsonl", rows), "--out", out, "--benchmark", benchmark)
    assert read_manifest(out)["audit"]["benchmark"]["examples"] == 1 and asked in printed


def test_the_report_prints_on_a_terminal_that_takes_only_ascii(tmp_path, out):
    file = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"Café {n}", "chosen": "a", "rejected": "b"} for n in (1, 2)]
    )
    command = sys.executable, "-m", "reward_recipes", "prep", file, "--out", out
    assert r"Caf\xe9 1" in run_command(*command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
