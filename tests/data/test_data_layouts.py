"""Every layout of preferences, through `prep`."""

import json
from itertools import permutations

import pytest

from reward_recipes.data.layouts.cells import as_messages
from reward_recipes.data.layouts.votes import NEITHER, agreement, three_closest
from reward_recipes.data.prepared import load_split, read_manifest


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def prep(cli, tmp_path):
    """Prepare `rows`, with one other pair held out, and give back the pairs that they made, or the error."""

    def run(rows, *flags, status=0):
        held_out = {"split": "val", "prompt": "v", "chosen": "x", "rejected": "y", "strength": 1}
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*rows, held_out]))
        flags += ("--default-strength", 9, "--overwrite")
        printed = cli("prep", tmp_path / "in.jsonl", "--out", tmp_path / "out", *flags, status=status)
        return printed if status else load_split(tmp_path / "out", "train")

    return run


TWO = {"prompt": "Q", "response_a": "bad", "response_b": "good"}
WHOLE = {"chosen": [user("Q"), bot("good")], "rejected": [user("Q"), bot("bad")]}
NONE = 9  # the default strength above
LAYOUTS = {
    "TRL text": ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, NONE),
    "TRL text, implicit": ({"chosen": "Q good", "rejected": "Q bad"}, NONE),
    "TRL messages": ({"prompt": [user("Q")], "chosen": [bot("good")], "rejected": [bot("bad")]}, NONE),
    "TRL messages, implicit": (WHOLE, NONE),
    "TRL margin": (WHOLE | {"margin": 0.5}, 0.5),
    "hh-rlhf": ({"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"}, NONE),
    "UltraFeedback": (
        WHOLE | {"prompt": "Q", "messages": WHOLE["chosen"], "score_chosen": 8.5, "score_rejected": 6},
        2.5,
    ),
    "HelpSteer3": ({"context": [user("Q")], "response1": "good", "response2": "bad", "overall_preference": -3}, 3),
    "ShareGPT": (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        NONE,
    ),
    "winner B": (TWO | {"winner": "B"}, NONE),
    "winner 2, with a strength": (TWO | {"winner": "2.0", "strength": "+2"}, 2),
    "arena": ({"conversation_a": WHOLE["rejected"], "conversation_b": WHOLE["chosen"], "winner": "model_b"}, NONE),
    "winner 0/1": (TWO | {"label": 1}, NONE, "--labels", "0,1"),
    "winner 1/0": (TWO | {"label": 0}, NONE, "--labels", "1,0"),
    "signed": (TWO | {"strength": -2}, 2, "--positive", "first"),
    "scores": (TWO | {"score_a": 0.1, "score_b": 0.3}, 0.2),
    "scored list": ({"prompt": "Q", "responses": ["bad", "good"], "scores": "1; 4"}, 3),
    "scored objects": ({"prompt": "Q", "completions": [{"text": "bad", "score": 1}, {"text": "good", "score": 3}]}, 2),
    "ranked list": ({"prompt": "Q", "responses": ["bad", "good"], "ranks": [2, 1]}, NONE),
    "ordered list": ({"prompt": "Q", "responses": ["bad", "good"]}, NONE, "--order", "worst-first"),
    "signed votes": (TWO | {"votes": [2, 3, 2, -3]}, 2, "--positive", "second"),
    "vote columns": (TWO | {"vote_1": "B", "vote_2": "b", "vote_3": "A", "vote_4": "B"}, NONE),
    "HelpSteer2 votes": (TWO | {"all_preferences_unprocessed": [{"strength": s} for s in (1, 1, -100, 2)]}, 1),
    "other names": (
        {"Frage": "Q", "Gut": "good", "Schlecht": "bad"},
        NONE,
        *("--column", "prompt=Frage", "--column", "chosen=gut", "--column", "rejected=Schlecht"),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(prep, layout):
    row, strength, *flags = LAYOUTS[layout]
    pair = {"prompt": [user("Q")], "chosen": [bot("good")], "rejected": [bot("bad")]}
    if layout in ("signed votes", "vote columns"):
        pair["probability"] = 3 / 4
    assert prep([row], *flags) == [pair | {"strength": strength, "margin": strength}]


QUESTIONS = {
    "0 does not say which response won": [TWO | {"winner": 1}, TWO | {"winner": 0}],
    "every winner is 1": [TWO | {"winner": 1}],
    "the sign can be read two ways": [TWO | {"strength": 2}],
    "numbers as votes can be read two ways": [TWO | {"votes": [1, 1, 2]}],
    "--order best-first": [{"prompt": "Q", "responses": ["a", "b"]}],
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_an_ambiguous_direction_is_asked_for_even_when_skipping(prep, question):
    assert question in prep(QUESTIONS[question], "--skip-invalid", status=2)


FAULTS = {
    "column `winner`: 'C' is not A, B": TWO | {"winner": "C"},
    "column `chosen`: the value is missing": {"prompt": "Q", "chosen": None, "rejected": "b"},
    "column `prompt`: unknown role 'robot'": {
        "prompt": [{"role": "robot", "content": "Q"}],
        "chosen": "a",
        "rejected": "b",
    },
    "column `prompt`: it ends with the assistant": {"prompt": WHOLE["chosen"], "chosen": "a", "rejected": "b"},
    "the responses hold a different prompt": WHOLE | {"prompt": "Another"},
    "the conversations begin differently": WHOLE | {"rejected": [user("Another"), bot("bad")]},
    "column `strength`: -1 is negative": WHOLE | {"strength": -1},
    "it has 1 values for 2 responses": {"prompt": "Q", "responses": ["a", "b"], "scores": [1]},
    "found 'frage', 'chosen', 'rejected'": {"frage": "Q", "chosen": "It is good", "rejected": "It is bad"},
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_rows(prep, message):
    printed = prep([FAULTS[message]], status=2)
    assert message in printed
    assert "in.jsonl, row 1" in printed


def test_positive_leaves_other_conventions_alone(prep):
    pairs = prep([TWO | {"strength": -1}, TWO | {"preference_strength": 1}], "--positive", "first")
    assert [pair["chosen"] for pair in pairs] == [[bot("good")]] * 2
    assert "no value is negative" in prep([TWO | {"winner": 1}, TWO | {"winner": 2}], "--positive", "first", status=2)


def test_a_list_gives_every_pair_and_its_ties(prep, tmp_path):
    pairs = prep([{"prompt": "Q", "responses": list("abc"), "scores": [1, 4, 1]}])
    assert [(p["chosen"], p["rejected"], p["strength"]) for p in pairs] == [([bot("b")], [bot(x)], 3) for x in "ac"]
    manifest = read_manifest(tmp_path / "out")
    assert (manifest["rows"], manifest["ties"]["train"]) == ({"read": 2, "kept": 2, "dropped": {}}, 1)


def test_votes_in_rows_of_their_own_whichever_way_round(prep, tmp_path):
    flipped = {"prompt": "Q", "response_a": "good", "response_b": "bad"}
    cast = [(TWO, "ann", 3), (flipped, "bo", -3), (TWO, "cy", 2), (TWO, "di", -1), (TWO, "di", -1)]
    (pair,) = prep([row | {"annotator": name, "preference_strength": vote} for row, name, vote in cast])
    assert (pair["chosen"], pair["strength"]) == ([bot("good")], 3)
    manifest = read_manifest(tmp_path / "out")
    assert manifest["rows"] == {"read": 6, "kept": 5, "dropped": {"second vote by one annotator": 1}}
    assert manifest["audit"]["votes"] == {"pairs": 1, "agreement": 3 / 6}


@pytest.mark.parametrize(
    ("votes", "strength", "dropped"),
    [
        ([1, 2, 2], 2, None),
        ([-3, 1, 1, 2, 3], 1, None),
        ([1, 1, 2, 2], 1, None),
        ([3], 3, None),
        ([2, 3, 3, NEITHER], 3, None),
        ([-1, 1, 1], 0, "tie"),
        ([-1, 1, 2], 0, "votes disagree"),
        ([NEITHER, NEITHER, NEITHER, 1], 0, "neither response is valid"),
        ([], 0, "no votes"),
    ],
)
def test_three_closest(votes, strength, dropped):
    for order in permutations(votes):
        outcome = three_closest(order)
        assert (outcome.strength, outcome.dropped) == (strength, dropped)
    assert three_closest([vote if vote == NEITHER else -vote for vote in votes]).strength == -strength


def test_agreement():
    assert agreement([[1, 3, -1], [-2, -1], [2]]) == 2 / 4
    assert agreement([[2]]) is None


def test_turn_markers_with_stray_white_space():
    text = "One \n \n<extra_id_1>Assistant\nTwo\n<extra_id_1>User\n\n Three"
    assert as_messages(text, "user", "here") == [user("One"), bot("Two"), user("Three")]


@pytest.mark.parametrize("text", ['[{"role": "admin"}]', '{"name": "x"', "[1, 2]", " spaced "])
def test_other_json_stays_text(text):
    assert as_messages(text, "assistant", "here") == [bot(text)]


def test_system_messages_and_tool_calls_are_kept(prep):
    call = {"name": "add", "arguments": {"a": 1}}
    turns = [("human", "Q"), ("function_call", json.dumps(call)), ("observation", "2")]
    row = {"system": "S", "conversations": [{"from": who, "value": text} for who, text in turns]}
    (pair,) = prep([row | {"tools": '[{"name": "add"}]', "chosen": "2", "rejected": "3", "id": 7}])
    assert pair["prompt"] == [
        {"role": "system", "content": "S"},
        user("Q"),
        bot("") | {"tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "2"},
    ]
    assert (pair["tools"], pair["id"]) == ([{"name": "add"}], "7")
