"""`prep` gives the true winners at once, or after the one command that it prints, or it refuses."""

import csv
import gzip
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
    "a list of one on each side": lambda t: {"prompt": t.prompt, "chosen": [t.good], "rejected": [t.bad]},
    "a score and its rank": lambda t: {
        "prompt": t.prompt,
        "responses": [{"text": x, "score": int(x == t.good), "rank": int(x != t.good)} for x in t.texts],
    },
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
# For these the user picks the true one among whole commands.
ASKED = {
    "a letter beside a strength": lambda t: t.two() | {"preferred": t.pick("a", "b"), "strength": 1 + t.number % 3},
    "a list with a choice": lambda t: {"prompt": t.prompt, "responses": t.texts, "choice": t.side},
    "a list in order": lambda t: {"prompt": t.prompt, "responses": [t.bad, t.good]},
    "letters as chosen": lambda t: t.two() | {"chosen": t.pick("A", "B"), "rejected": t.pick("B", "A")},
    "1 for the first": lambda t: t.two() | {"label": 1 - t.side},
    "own words": lambda t: t.two() | {"winner": t.pick("links", "rechts")},
    "the loser in words": lambda t: t.two() | {"label": t.pick("B is worse", "A is worse")},
    "comparisons": lambda t: t.two() | {"label": t.pick("A>B", "B>>A")},
    "signed": lambda t: t.two() | {"strength": t.pick(2, -1)},
    "a share": lambda t: t.two() | {"preference": t.pick(0.6 + t.number / 100, 0.1 + t.number / 100)},
    "nine votes": lambda t: t.two() | {"votes": [v * t.pick(-1, 1) for v in (-1, -1, -1, 1, 1, 2, 2, 3, 3)]},
    "a flag beside chosen": lambda t: t.two("chosen", "rejected") | {"label": t.side},
    "places": lambda t: t.each("Platz", 1, 2),
    "points that look like places": lambda t: t.each("Punkte", 2, 1),
    "a high rank is good": lambda t: t.each("rank", 90, 10),
    "errors": lambda t: t.each("num_errors", 0, 4),
    "flagged": lambda t: t.each("flagged", False, True),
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
WINNER, SCORES, CHOSEN, LIST = "names the better", "has a score", "always holds the better", "a list holds"
# For these the user picks a case, and fills in its blanks.
FILLED = {
    "true for the first": (lambda t: t.two() | {"a_is_better": not t.side}, WINNER, "a_is_better", "true", "false"),
    "a list with its own names": (
        lambda t: {"q": t.prompt, "generations": t.texts, "rm_scores": t.of(0.7, 0.2)},
        *(LIST, "q", "generations", "rm_scores"),
    ),
    "a list of objects": (
        lambda t: {"query": t.prompt, "outs": [{"gen": text, "rm": {"v": text == t.good}} for text in t.texts]},
        *(LIST, "outs.*.gen", "outs.*.rm.v"),
    ),
    "a scale": (
        lambda t: t.two() | {"preference": t.pick(7 - t.number % 3, 1 + t.number % 3)},
        *("Replace each N", 3, 2, 1, -1, -2, -3),
    ),
    "a column for each winner": (
        lambda t: t.two() | {"winner_a": not t.side, "winner_b": bool(t.side), "winner_tie": False},
        *(SCORES, "winner_a", "winner_b"),
    ),
    "another language": (
        lambda t: t.two("Alt", "Neu", "Frage\x1b[2J") | {"Urteil": t.pick("x", "y")},
        *(WINNER, r"Frage\x1b[2J", "Alt", "Neu", "Urteil", "x", "y"),
    ),
    "good and bad by name": (
        lambda t: {"input": t.prompt, "bad_output": t.bad, "good_output": t.good},
        *(CHOSEN, "good_output", "bad_output"),
    ),
    "a reference beside the responses": (
        lambda t: {"question": t.prompt, "answer": "42", "k": t.bad, "j": t.good},
        *(CHOSEN, "j", "k"),
    ),
    "nested": (
        lambda t: {"item": {"question": t.prompt}, "outs": [{"text": x} for x in t.texts], "pick": t.side},
        *(WINNER, "item.question", "outs.0.text", "outs.1.text", "pick", 0, 1),
    ),
    "a prompt under another name": (
        lambda t: {"Frage": t.prompt, "chosen": t.good, "rejected": t.bad},
        CHOSEN,
        "Frage",
    ),
    "a column for each annotator": (
        lambda t: t.two() | {"annotator1": t.side, "annotator2": t.side},
        *("votes", "annotator1", "annotator2", 0, 1),
    ),
    "a preferred answer and where it was shown": (
        lambda t: {"question": t.prompt, "other": t.bad, "best": t.good, "preference": t.pick("left", "right")},
        *(CHOSEN, "best", "other"),
    ),
    "SHP": (
        lambda t: (
            t.two("human_ref_A", "human_ref_B", "history")
            | {"score_A": 5 - t.side, "score_B": 4 + t.side, "labels": 1 - t.side}
        ),
        *(WINNER, "history", "human_ref_A", "human_ref_B", "labels", 1, 0),
    ),
    "two scores for each side": (
        lambda t: t.two() | {f"score_{x}": {"brevity": -n, "all": n} for x, n in zip("ab", t.of(2, 1), strict=True)},
        *(SCORES, "score_a.all", "score_b.all"),
    ),
    "binary labels in own words": (lambda t: t.each("Urteil", "gut", "mies"), "good or bad", "Urteil", "gut", "mies"),
    "a nested rating": (lambda t: t.each("meta", {"stars": 5}, {"stars": 1}), "want the ratings", "meta.stars"),
    "a score beside a setting": (
        lambda t: [row | {"top_k": 10 * (t.number % 2 + n)} for n, row in enumerate(t.each("score", 5, 1))],
        *("want pairs", "score"),
    ),
    "a rating beside the prompt's number": (
        lambda t: [row | {"sample": t.number} for row in t.each("tone", 5, 1)],
        *("want the ratings", "tone"),
    ),
    "a rating beside the response's place": (
        lambda t: [row | {"slot": n} for n, row in enumerate(t.each("tone", 5, 1))],
        *("want the ratings", "tone"),
    ),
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


@pytest.mark.parametrize("seed", [0, 1, *map(exhaustive, range(2, 6))])
@pytest.mark.parametrize("layout", KNOWN | ASKED | FILLED)
def test_every_layout_gives_the_true_winners_within_one_command(tmp_path, follow, out, layout, seed):
    draw = random.Random(f"{layout}{seed}")
    sides = [0, 1] * 3 + [draw.randrange(2) for _ in range(6)]
    truths = [Truth(number, side) for number, side in zip([0, 3, 1, 4, 2, 5, *range(6, 12)], sides, strict=True)]
    make, case, *fill = FILLED.get(layout) or ((KNOWN | ASKED)[layout], "")
    made = [make(truth) for truth in truths]
    rows = [row for rows in made for row in (rows if isinstance(rows, list) else [rows])]
    draw.shuffle(rows)
    refusal = follow(save(tmp_path / ("rows.jsonl", "my rows.csv")[seed % 2], rows), case=case, fill=fill)
    assert out.exists(), refusal
    assert preferred(out) == sorted(truth.good for truth in truths), refusal
    assert bool(refusal) == (layout not in KNOWN) and "\x1b" not in refusal, refusal
    assert all(row["prompt"][-1]["content"].endswith("?") for row in everything(out))


FERRY = ["openai_dpo", "swift_rejected_response", "webgpt", "summarize"]
SHARED_CASES = {
    **{f"files/{name}.jsonl": ("About forty", 6) for name in [*FERRY, "a_beats_b_label"]},
    "files/label_studio.json": ("About forty", 6),
    "files/list_with_choice.jsonl": ("good", 6),
    "files/zero_based.csv": ("GOOD", 6),
    "files/preferred_letter_and_strength.jsonl": ("About forty", 6),
    "misread/nested_scores.jsonl": (
        *("GOOD", 12, SCORES, "input_text.Prompt", "input_text.Response A", "input_text.Response B"),
        *("label_annotations.score_a", "label_annotations.score_b"),
    ),
    "misread/accepted_index.csv": ("GOOD", 12, WINNER, "prefix", "acceptedIndex", 0, 1),
    "misread/two_scores_nested.jsonl": ("GOOD", 12, "fine-grained_score"),
    "misread/webui_chats.json": (
        *("GOOD", 12, "good or bad", "chat.messages.0.content", "chat.messages.1.content"),
        *("chat.messages.1.annotation.rating", 1, -1),
    ),
    "layouts/short_rows.csv": ("GOOD", 6, WINNER, "Input.prompt", "Input.a", "Input.b", "Answer.choice", "A", "B"),
    "layouts/graded_words.csv": ("GOOD", 8, "Replace each N", -1, -2, 1, 2),
    "layouts/one_hot.csv": ("GOOD", 4),
    "files/one_hot_winner.csv": ("About forty", 4),
    "misread/three_styles.jsonl": ("GOOD", 108),
    "misread/lists_both.jsonl": ("GOOD", 48),
    **{
        f"layouts/{name}": ("GOOD", 6)
        for name in (
            *("argilla_ranking.jsonl", "fractional_preference.jsonl", "swift_agent.jsonl"),
            *("swift_query.jsonl", "swift_tool_then_answer.jsonl", "templated_prompt.jsonl", "two_of_three.jsonl"),
            *("typed_value_blocks.jsonl", "thumbs_messages.jsonl"),
        )
    },
    "layouts/one_prompt.jsonl": ("GOOD", 40),
    "layouts/nine_votes.jsonl": ("MAJORITY", 2),
}


@pytest.mark.parametrize("name", SHARED_CASES)
def test_files_from_other_projects(real_data, follow, out, name):
    good, count, *blanks = SHARED_CASES[name]
    case, *fill = blanks or [""]
    follow(real_data.parent / "cases" / name, good=(good,), case=case, fill=fill)
    rows = everything(out)
    winners = [row.get("chosen") or row["response"] for row in rows if row.get("label", True)]
    assert len(rows) == count and all(side[0]["content"].startswith(good) for side in winners)


def test_graded_words_keep_their_strengths_and_ties(tmp_path, follow, out):
    words = ["a-much-better", "a-a-bit-better", "tie", "b-a-bit-better", "b-much-better"]
    rows = [Truth(n, n % 5 > 2).two() | {"preference": words[n % 5]} for n in range(10)]
    assert "--skip-invalid" not in follow(save(tmp_path / "rows.csv", rows), fill=[-1, -2, 1, 2])
    strengths = {row["chosen"][0]["content"]: row["strength"] for row in everything(out)}
    assert strengths == {f"GOOD {n}": abs(n % 5 - 2) for n in range(10) if n % 5 != 2}
    assert sum(len(open_ties(out, split)) for split in ("train", "validation")) == 2


@pytest.mark.parametrize("tie", [0, 1, 2])
def test_with_three_numbers_the_user_says_which_is_the_tie(tmp_path, follow, out, tie):
    labels = [n for n in (2, 1, 0) if n != tie]
    rows = [Truth(n, n % 2).two() | {"label": labels[n % 2] if n < 8 else tie} for n in range(10)]
    follow(write_rows(tmp_path / "rows.jsonl", rows), fill=[{tie: 0, labels[0]: -1, labels[1]: 1}[n] for n in range(3)])
    assert preferred(out) == [f"GOOD {n}" for n in range(8)]


@pytest.mark.parametrize("first", [0, 1, "A"])
@pytest.mark.parametrize("as_list", [False, True])
def test_the_best_of_four_beats_each_of_the_others(tmp_path, follow, out, first, as_list):
    rows = []
    for n in range(8):
        texts = [f"GOOD {n}" if place == n % 4 else f"Poor {n}.{place}" for place in range(4)]
        responses = (
            {"responses": texts} if as_list else {f"response_{place + 1}": text for place, text in enumerate(texts)}
        )
        rows.append({"query": f"Q{n}", **responses, "winner": "ABCD"[n % 4] if first == "A" else first + n % 4})
    follow(write_rows(tmp_path / "rows.jsonl", rows))
    assert preferred(out) == [f"GOOD {n}" for n in range(8) for _ in range(3)]


def test_responses_that_begin_with_the_prompt_are_told_from_a_prompt_under_another_name(tmp_path, follow, out):
    rows = [{"topic": f"Topic {n}", "chosen": f"Q{n}? GOOD", "rejected": f"Q{n}? Poor"} for n in range(6)]
    follow(write_rows(tmp_path / "rows.jsonl", rows), case="both responses begin with the prompt")
    assert preferred(out) == ["GOOD"] * 6


def test_labels_that_only_a_later_part_of_a_sorted_file_has_are_in_the_advice(tmp_path, follow, out):
    words = ["A much better", "A slightly better", "B slightly better", "B much better"]
    rows = [Truth(n, n >= 600).two() | {"winner": words[n // 300]} for n in range(1200)]
    follow(write_rows(tmp_path / "rows.jsonl", rows), fill=[-2, -1, 2, 1])
    assert read_manifest(out)["by_strength"] == {"1": 600, "2": 600}


@pytest.mark.parametrize(("bad_rows", "is_advised"), [(1, True), (6, False)])
def test_skipping_is_advised_only_for_a_few_rows(tmp_path, follow, out, bad_rows, is_advised):
    rows = [{"prompt": f"Q{n}", "chosen": None if n < bad_rows else "GOOD", "rejected": "bad"} for n in range(12)]
    refusal = follow(write_rows(tmp_path / "rows.jsonl", rows[::-1]))
    assert ("--skip-invalid" in refusal) == out.exists() == is_advised


def test_a_refusal_shows_the_fields_and_names_none_in_its_commands(tmp_path, cli, out):
    rows = [Truth(n, n % 2).two() | {"meta": {"batch": 0, "judges": [{"pick": n % 2}]}} for n in range(12)]
    lines = cli("prep", write_rows(tmp_path / "rows.jsonl", rows), "--out", out, status=2).splitlines()
    assert [" ".join(line.split()) for line in lines[2:9]] == [
        "prompt 'Question 0?', ...",
        "response_a 'GOOD 0', ...",
        "response_b 'Poor answer 0', ...",
        "meta",
        "meta.batch always 0",
        "meta.judges a list of 1",
        "meta.judges.*.pick 0, 1",
    ]
    assert "Missing: the label." in lines
    assert set(re.findall(r"--column \w+=(\S+)", "\n".join(lines))) == {"FIELD"}


def test_the_printed_script_runs_once_its_gaps_are_filled(tmp_path, follow, out):
    truths = [Truth(n, n % 2) for n in range(20)]
    rows = [{"log": f"{t.prompt}|{t.good}|{t.bad}"} for t in truths]
    script = follow(write_rows(tmp_path / "rows.jsonl", rows), case="none of them").partition("this script:\n")[2]
    for place in range(3):
        script = script.replace("...", f"row['log'].split('|')[{place}]", 1)
    exec(script, {})
    assert preferred(out) == sorted(truth.good for truth in truths)


def test_a_refusal_reads_only_the_beginning_of_a_large_file(tmp_path, cli, out, monkeypatch):
    monkeypatch.setattr("reward_recipes.storage.settings.SAMPLE_BYTES", 100)
    rows = (json.dumps({"q": f"Question {n}", "a": str(n**5)}) for n in range(50_000))
    (tmp_path / "rows.gz").write_bytes(gzip.compress("\n".join(rows).encode(), 1)[:-9])  # Its end cannot be read.
    assert "Missing: the prompt" in cli("prep", tmp_path / "rows.gz", "--out", out, status=2)


@pytest.mark.parametrize("key", ["overall_score", "reward"])
def test_between_two_scores_the_user_chooses(tmp_path, follow, out, key):
    def scored(text, winner):
        return {"response": text, "overall_score": 1, "reward": 1, winner: 2, "score_reason": "Why not."}

    other = "reward" if key == "overall_score" else "overall_score"
    rows = [{"prompt": f"Q{n}", "completions": [scored("Poor", other), scored("GOOD", key)]} for n in range(6)]
    follow(write_rows(tmp_path / "rows.jsonl", rows))
    assert preferred(out) == ["GOOD"] * 6
    assert read_manifest(out)["read_as"][f"completions.*.{key}"] == "scores"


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
