"""`prep` gives the true winners at once, or after the one command that it prints, or it refuses."""

import csv
import json
import random
import re

import pytest
from grids import exhaustive
from runs import write_rows

from reward_recipes.data.prepared import load_split, open_ties, read_manifest


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


class Truth:
    """One prompt, with a good and a bad response in a random order."""

    def __init__(self, number, side):
        self.number, self.side = number, side  # the index of the good response
        self.prompt, self.good, self.bad = f"Question {number}?", f"GOOD {number}", f"Poor answer {number}"
        self.texts = self.of(self.good, self.bad)

    def of(self, for_good, for_bad):
        """Return the two values in the order of the responses."""
        return [for_bad, for_good] if self.side else [for_good, for_bad]

    def two(self, first="response_a", second="response_b", prompt="prompt"):
        return {prompt: self.prompt, first: self.texts[0], second: self.texts[1]}

    def each(self, name, for_good, for_bad):
        marks = zip(self.texts, self.of(for_good, for_bad), strict=True)
        return [{"prompt": self.prompt, "response": text, name: mark} for text, mark in marks]

    def pick(self, *labels):
        return labels[self.side]


def argilla(t, value):
    return t.two("reply_1", "reply_2") | {"reply-ranking": [{"user_id": "u", "status": "submitted", "value": value}]}


# These are read with no advice.
KNOWN = {
    "winner": lambda t: t.two() | {"winner": t.pick("A", "B")},
    "winner counted from 0": lambda t: t.two("response_0", "response_1") | {"winner": f"response_{t.side}"},
    "the winner's text": lambda t: t.two() | {"winner": t.good},
    "the winner's model": lambda t: t.two() | {"model_a": "ann", "model_b": "bo", "winner": t.pick("ann", "bo")},
    "a strength of 100": lambda t: t.two() | {"winner": t.pick("A", "B"), "strength": 100},
    "HelpSteer": lambda t: t.two("response1", "response2") | {"overall_preference": t.pick(-2, 1)},
    "scores": lambda t: t.two() | dict(zip(("score_a", "score_b"), t.of(4, 1), strict=True)),
    "ranks": lambda t: t.two() | dict(zip(("rank_a", "rank_b"), t.of(1, 2), strict=True)),
    "ranked list": lambda t: {"prompt": t.prompt, "responses": t.texts, "ranks": t.of(1, 2)},
    "two of three": lambda t: t.two() | {"votes": t.pick(["A", "B", "A"], ["A", "B", "B"])},
    "six of ten in rows": lambda t: [t.two() | {"rater": n, "winner": "AB"[t.side ^ (n < 4)]} for n in range(10)],
    "a row for each rank": lambda t: t.each("rank", 1, 2),
    "a row for each rank, from 0": lambda t: t.each("Final Rank", 0, 1),
    "a row for each score": lambda t: t.each("score", 2, 1),
    "true and false": lambda t: t.each("liked", True, False),
    "up and down": lambda t: t.each("x", "up", "down"),
    "yes and no": lambda t: t.each("Daumen", "Yes", "No"),
    "thumbs beside a time": lambda t: [row | {"ms": 90 + t.number} for row in t.each("feedback", "👍", "👎")],
    "KTO": lambda t: [{"messages": [user(t.prompt), bot(text)], "kto_tag": text == t.good} for text in t.texts],
    "OpenAI": lambda t: {
        "input": {"messages": [user(t.prompt)], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [bot(t.good)],
        "non_preferred_output": [bot(t.bad)],
    },
    "ms-swift": lambda t: {"messages": [user(t.prompt), bot(t.good) | {"loss": True}], "rejected_response": t.bad},
    "ms-swift, a list": lambda t: {"messages": [user(t.prompt), bot(t.good)], "rejected_response": [bot(t.bad)]},
    "ms-swift, both whole": lambda t: {
        "messages": [user(t.prompt), bot(t.good)],
        "rejected_messages": [user(t.prompt), bot(t.bad)],
    },
    "ms-swift 2": lambda t: {"system": "", "query": t.prompt, "response": t.good, "rejected_response": t.bad},
    "LLaMA-Factory, old": lambda t: {"instruction": t.prompt, "input": "", "output": [t.good, t.bad]},
    "LLaMA-Factory, ShareGPT": lambda t: {
        "conversations": [{"from": "human", "value": t.prompt}],
        "chosen": {"from": "gpt", "value": t.good},
        "rejected": {"from": "gpt", "value": t.bad},
    },
    "LLaMA-Factory v1": lambda t: {
        f"{side}_messages": [
            {"role": role, "content": [{"type": "text", "value": text}], "loss_divisor": weight}
            for role, text, weight in (("user", t.prompt, 0.0), ("assistant", response, 1.0))
        ]
        for side, response in (("chosen", t.good), ("rejected", t.bad))
    },
    "NeMo-Aligner": lambda t: {
        "prompt": f"<extra_id_0>System\n\n<extra_id_1>User\n{t.prompt}\n<extra_id_1>Assistant\n",
        "chosen_response": f"{t.good}\n<extra_id_1>",
        "rejected_response": f"{t.bad}\n<extra_id_1>",
    },
    "NeMo-RL": lambda t: {
        "context": [user(t.prompt)],
        "completions": [{"rank": int(text != t.good), "completion": [bot(text)]} for text in t.texts],
    },
    "AlpacaEval": lambda t: (
        t.two("output_1", "output_2", "instruction")
        | {"annotator": "judge", "preference": t.pick(1.0 + t.number / 100, 1.9)}
    ),
    "Argilla": lambda t: argilla(t, [{"value": f"reply_{n}", "rank": r} for n, r in enumerate(t.of(1, 2), 1)]),
    "Argilla, from datasets": lambda t: argilla(t, {"rank": [1, 2], "value": t.of("Reply 1", "Reply 2")}),
    "Argilla 2": lambda t: t.two("reply_1", "reply_2") | {"ranking.responses": [t.of("reply_1", "reply_2")]},
    "PaddleNLP": lambda t: {"src": ["Hi", t.prompt], "tgt": ["Hello"], "response": t.texts, "sort": t.of(1, 0)},
    "counts of votes": lambda t: t.two() | dict(zip(("votes_a", "votes_b"), t.of(4, 1), strict=True)),
    "objects with a score": lambda t: {
        "question": t.prompt,
        "answers": [{"text": text, "pm_score": 3 if text == t.good else -1} for text in t.texts],
        "metadata": ["http://one", "http://two"],
    },
    "whole requests": lambda t: {
        side: json.dumps({"messages": [user(t.prompt), bot(text)]})
        for side, text in (("chosen", t.good), ("rejected", t.bad))
    },
}
# These need one command, of which the user chooses the true one where there are several.
ADVISED = {
    "a letter beside a strength": lambda t: t.two() | {"preferred": t.pick("a", "b"), "strength": 1 + t.number % 3},
    "a list with a choice": lambda t: {"prompt": t.prompt, "responses": t.texts, "choice": t.side},
    "a list in order": lambda t: {"prompt": t.prompt, "responses": [t.bad, t.good]},
    "a list with its own names": lambda t: {"q": t.prompt, "generations": t.texts, "rm_scores": t.of(0.7, 0.2)},
    "letters as chosen": lambda t: t.two() | {"chosen": t.pick("A", "B"), "rejected": t.pick("B", "A")},
    "a flag beside chosen": lambda t: t.two("chosen", "rejected") | {"label": t.side},
    "1 for the first": lambda t: t.two() | {"label": 1 - t.side},
    "true for the first": lambda t: t.two() | {"a_is_better": not t.side},
    "own words": lambda t: t.two() | {"winner": t.pick("links", "rechts")},
    "graded words": lambda t: (
        t.two() | {"winner": f"{t.pick('A', 'B')} is {('much', 'slightly')[t.number % 2]} better"}
    ),
    "the loser in words": lambda t: t.two() | {"label": t.pick("B is worse", "A is worse")},
    "comparisons": lambda t: t.two() | {"label": t.pick("A>B", "B>>A")},
    "a scale": lambda t: t.two() | {"preference": t.pick(7 - t.number % 3, 1 + t.number % 3)},
    "signed": lambda t: t.two() | {"strength": t.pick(2, -1)},
    "a share": lambda t: t.two() | {"preference": t.pick(0.6 + t.number / 100, 0.1 + t.number / 100)},
    "nine votes": lambda t: t.two() | {"votes": [v * t.pick(-1, 1) for v in (-1, -1, -1, 1, 1, 2, 2, 3, 3)]},
    "a column for each winner": lambda t: t.two() | {"a_won": 1 - t.side, "b_won": t.side, "tie": 0},
    "a column for each winner, and its name": lambda t: (
        t.two() | {"winner_a": not t.side, "winner_b": bool(t.side), "winner_tie": False}
    ),
    "errors for each side": lambda t: t.two() | dict(zip(("errors_a", "errors_b"), t.of(0, 3), strict=True)),
    "unknown names": lambda t: t.two("answer1", "answer2", "question_text") | {"BetterAnswer": t.pick("A", "B")},
    "another language": lambda t: t.two("Alt", "Neu", "Frage") | {"Urteil": t.pick("x", "y")},
    "good and bad by name": lambda t: {"input": t.prompt, "bad_output": t.bad, "good_output": t.good},
    "two texts and no label": lambda t: {"question": t.prompt, "response_k": t.bad, "response_j": t.good},
    "nested": lambda t: {"item": {"question": t.prompt}, "outs": [{"text": x} for x in t.texts], "pick": t.side},
    "a prompt under another name": lambda t: {"Frage": t.prompt, "chosen": t.good, "rejected": t.bad},
    "a column for each annotator": lambda t: t.two() | {"annotator1": t.side, "annotator2": t.side, "annotator3": 0},
    "a preferred answer and where it was shown": lambda t: (
        {"question": t.prompt, "other_answer": t.bad}
        | {"preferred_answer": t.good, "preference": t.pick("left", "right")}
    ),
    "a form": lambda t: (
        t.two("Answer from Model A", "Answer from Model B", "Your question")
        | {"Which answer is better?": t.pick("Model A", "Model B"), "Why?": f"Because {t.number}"}
    ),
    "SHP": lambda t: (
        t.two("human_ref_A", "human_ref_B", "history")
        | {"score_A": 5 - t.side, "score_B": 4 + t.side, "labels": 1 - t.side}
    ),
    "two scores for each side": lambda t: (
        t.two() | {f"score_{side}": {"brevity": -n, "overall": n} for side, n in zip("ab", t.of(2, 1), strict=True)}
    ),
    "places": lambda t: t.each("Platz", 1, 2),
    "points that look like places": lambda t: t.each("Punkte", 2, 1),
    "a high rank is good": lambda t: t.each("rank", 90, 10),
    "errors": lambda t: t.each("num_errors", 0, 4),
    "flagged": lambda t: t.each("flagged", False, True),
    "verdicts in own words": lambda t: t.each("Urteil", "gut", "schlecht"),
    "thumbs under other names": lambda t: [
        {"user_message": t.prompt, "bot_reply": text, "thumb": "up" if text == t.good else "down"} for text in t.texts
    ],
    "Chatbot Arena": lambda t: (
        {name: json.dumps([text]) for name, text in t.two().items()}
        | {"winner_model_a": 1 - t.side, "winner_model_b": t.side, "winner_tie": 0}
    ),
    "MT-Bench": lambda t: (
        {"question_id": t.number, "turn": 1, "winner": t.pick("model_a", "model_b")}
        | {
            f"conversation_{side}": [user(t.prompt), bot(text), user("And?"), bot("x")]
            for side, text in zip("ab", t.texts, strict=True)
        }
    ),
    "WebGPT": lambda t: (
        t.two("answer_0", "answer_1", "question")
        | {
            "question": {"id": 1, "full_text": t.prompt},
            "quotes_0": {},
            "score_0": 0.5 - t.side,
            "score_1": t.side - 0.5,
        }
    ),
    "summaries": lambda t: {"info": {"post": t.prompt}, "summaries": [{"text": x} for x in t.texts], "choice": t.side},
    "Label Studio": lambda t: {
        "id": t.number,
        "data": t.two("answer1", "answer2"),
        "annotations": [{"result": [{"type": "pairwise", "value": {"selected": t.pick("left", "right")}}]}],
    },
}


def save(path, rows):
    """Write JSON Lines, or CSV where the path says so and the rows are flat."""
    if path.suffix == ".csv" and all(isinstance(cell, str | int | float) for row in rows for cell in row.values()):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        return path
    return write_rows(path, rows)


def everything(folder):
    return load_split(folder, "train") + load_split(folder, "validation")


def preferred(folder):
    """Return the response that each prompt's rows favour, whatever their kind."""
    manifest, rows = read_manifest(folder), everything(folder)
    if manifest["kind"] == "pairs":
        return sorted(row["chosen"][0]["content"] for row in rows)
    (label,) = manifest.get("attributes", ["label"])
    best = {row["prompt"][-1]["content"]: row for row in sorted(rows, key=lambda row: row[label])}
    assert len({row[label] for row in rows}) > 1
    return sorted(row["response"][0]["content"] for row in best.values())


@pytest.mark.parametrize("seed", [0, 1, *map(exhaustive, range(2, 12))])
@pytest.mark.parametrize("layout", KNOWN | ADVISED)
def test_every_layout_gives_the_true_winners_within_one_command(tmp_path, follow, out, layout, seed):
    draw = random.Random(f"{layout}{seed}")
    sides = [0, 1] * 3 + [draw.randrange(2) for _ in range(6)]
    truths = [Truth(number, side) for number, side in zip([0, 3, 1, 4, 2, 5, *range(6, 12)], sides, strict=True)]
    made = [(KNOWN | ADVISED)[layout](truth) for truth in truths]
    rows = [row for rows in made for row in (rows if isinstance(rows, list) else [rows])]
    draw.shuffle(rows)
    refusal = follow(save(tmp_path / ("rows.jsonl", "my rows.csv")[seed % 2], rows))
    assert out.exists(), refusal
    assert preferred(out) == sorted(truth.good for truth in truths), refusal
    assert bool(refusal) == (layout in ADVISED), refusal
    assert all(row["prompt"][-1]["content"].endswith("?") for row in everything(out))


FERRY = ["preferred_letter_and_strength", "openai_dpo", "swift_rejected_response", "webgpt", "summarize"]
SHARED_CASES = {
    **{f"files/{name}.jsonl": ("About forty", 6) for name in [*FERRY, "a_beats_b_label"]},
    "files/label_studio.json": ("About forty", 6),
    "files/list_with_choice.jsonl": ("good", 6),
    "files/zero_based.csv": ("GOOD", 6),
    "files/one_hot_winner.csv": ("About forty", 4),
    **{
        f"layouts/{name}": ("GOOD", 6)
        for name in (
            *("argilla_ranking.jsonl", "fractional_preference.jsonl", "short_rows.csv", "swift_agent.jsonl"),
            *("swift_query.jsonl", "swift_tool_then_answer.jsonl", "templated_prompt.jsonl", "two_of_three.jsonl"),
            *("typed_value_blocks.jsonl", "unnamed_winner.csv", "thumbs_messages.jsonl"),
        )
    },
    "layouts/graded_words.csv": ("GOOD", 8),
    "layouts/one_hot.csv": ("GOOD", 4),
    "layouts/one_prompt.jsonl": ("GOOD", 40),
    "layouts/nine_votes.jsonl": ("MAJORITY", 2),
}


@pytest.mark.parametrize("name", SHARED_CASES)
def test_files_from_other_projects(real_data, follow, out, name):
    good, count = SHARED_CASES[name]
    follow(real_data.parent / "cases" / name, good=(good,))
    rows = everything(out)
    winners = [row.get("chosen") or row["response"] for row in rows if row.get("label", True)]
    assert len(rows) == count and all(side[0]["content"].startswith(good) for side in winners)


def test_graded_words_keep_their_strengths_and_ties(tmp_path, follow, out):
    words = ["a-much-better", "a-a-bit-better", "tie", "b-a-bit-better", "b-much-better"]
    rows = [Truth(n, n % 5 > 2).two() | {"preference": words[n % 5]} for n in range(10)]
    assert "--skip-invalid" not in follow(save(tmp_path / "rows.csv", rows))
    strengths = {row["chosen"][0]["content"]: row["strength"] for row in everything(out)}
    assert strengths == {f"GOOD {n}": abs(n % 5 - 2) for n in range(10) if n % 5 != 2}
    assert sum(len(open_ties(out, split)) for split in ("train", "validation")) == 2


@pytest.mark.parametrize("tie", [0, 1, 2])
def test_with_three_numbers_the_user_says_which_is_the_tie(tmp_path, follow, out, tie):
    labels = [n for n in (2, 1, 0) if n != tie]
    rows = [Truth(n, n % 2).two() | {"label": labels[n % 2] if n < 8 else tie} for n in range(10)]
    follow(write_rows(tmp_path / "rows.jsonl", rows), also=f"'{tie}' is a tie")
    assert preferred(out) == [f"GOOD {n}" for n in range(8)]


@pytest.mark.parametrize("first", [0, 1, "A"])
@pytest.mark.parametrize("as_list", [False, True])
def test_the_best_of_four_beats_each_of_the_others(tmp_path, follow, out, first, as_list):
    rows = []
    for n in range(8):
        texts = [f"GOOD {n}" if place == n % 4 else f"Poor {n}.{place}" for place in range(4)]
        responses = {"responses": texts} if as_list else {f"sample{place}": text for place, text in enumerate(texts)}
        rows.append({"query": f"Q{n}", **responses, "best": "ABCD"[n % 4] if first == "A" else first + n % 4})
    follow(write_rows(tmp_path / "rows.jsonl", rows))
    assert preferred(out) == [f"GOOD {n}" for n in range(8) for _ in range(3)]


def test_responses_that_begin_with_the_prompt_are_told_from_a_prompt_under_another_name(tmp_path, follow, out):
    rows = [{"topic": f"Topic {n}", "chosen": f"Q{n}? GOOD", "rejected": f"Q{n}? Poor"} for n in range(6)]
    follow(write_rows(tmp_path / "rows.jsonl", rows), also="both responses begin with the prompt")
    assert preferred(out) == ["GOOD"] * 6


def test_labels_that_only_a_later_part_of_a_sorted_file_has_are_in_the_advice(tmp_path, follow, out):
    words = ["A much better", "A slightly better", "B slightly better", "B much better"]
    rows = [Truth(n, n >= 600).two() | {"winner": words[n // 300]} for n in range(1200)]
    follow(write_rows(tmp_path / "rows.jsonl", rows))
    assert read_manifest(out)["by_strength"] == {"1": 600, "2": 600}


@pytest.mark.parametrize(("bad_rows", "is_advised"), [(1, True), (6, False)])
def test_skipping_is_advised_only_for_a_few_rows(tmp_path, follow, out, bad_rows, is_advised):
    rows = [{"prompt": f"Q{n}", "chosen": None if n < bad_rows else "GOOD", "rejected": "bad"} for n in range(12)]
    refusal = follow(write_rows(tmp_path / "rows.jsonl", rows[::-1]))
    assert ("--skip-invalid" in refusal) == out.exists() == is_advised


def test_unlabelled_responses_get_no_command(tmp_path, follow, out):
    refusal = follow(write_rows(tmp_path / "rows.jsonl", [Truth(n, n % 2).two() for n in range(6)]))
    assert "expected a column that says which response is better" in refusal and not out.exists()


def test_where_no_flag_will_do_the_printed_script_runs_once_its_gap_is_filled(tmp_path, follow, out):
    truths = [Truth(n, n % 2) for n in range(20)]
    rows = [t.two("left text", "right text", "Ask") | {"log": f"at 9:{t.number} she took {t.side}"} for t in truths]
    script = follow(write_rows(tmp_path / "rows.jsonl", rows)).partition("run it:\n")[2]
    assert script.count("...,") == 1
    exec(re.sub(r"\.\.\.,", "['first', 'second'][int(row['log'][-1])],", script), {})
    assert preferred(out) == sorted(truth.good for truth in truths)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Run `git lfs pull`"),
        (json.dumps({"prompt": "Q", "chosen": "a", "rejected": "b", "images": ["a.png"]}), "Images are not supported"),
    ],
)
def test_what_no_option_can_mend_gets_none(tmp_path, follow, content, message):
    (tmp_path / "rows.jsonl").write_text(content)
    refusal = follow(tmp_path / "rows.jsonl")
    assert message in refusal and " --" not in refusal
