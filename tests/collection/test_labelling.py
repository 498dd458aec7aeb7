"""The page's server and the export, without a browser."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
from runs import read_lines
from servers import in_process, in_thread

from reward_recipes.collection.ballots import Vote
from reward_recipes.collection.page import build_app
from reward_recipes.data.prepared import load_split, open_ties


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(ballots, token=None):
            url = stack.enter_context(in_thread(build_app(ballots, "127.0.0.1", token)))
            return stack.enter_context(httpx2.Client(base_url=url, trust_env=False, timeout=60))

        yield start


def act(client, action, name, **fields):
    return client.post(f"/api/{action}", json={"name": name, **fields}).raise_for_status().json()


def vote(client, name, pair, strength, **fields):
    """`strength` is for the good answer, wherever it is shown."""
    good = 1 if pair["responses"][0]["text"].startswith("good") else 2
    fields = {
        "strength": strength if good == 2 or strength == -100 else -strength,
        "justification": f"Response {good} is good. And @response {3 - good} is not.",
        "ratings": [{"helpfulness": 4}, {"helpfulness": 1, "verbosity": 0}][:: 1 if good == 1 else -1],
    } | fields
    return act(client, "vote", name, pair=pair["id"], **fields)


def test_concurrent_labellers_lose_no_vote_and_every_sign_maps_back(tmp_path, cli, offer, serve):
    client, cast, sides = serve(offer(30, votes=2)), [], set()

    def label(name):
        view = act(client, "next", name)
        while pair := view["pair"]:
            assert "hidden-model" not in str(view) and "grade" not in str(view)
            sides.add((pair["id"], pair["responses"][0]["text"][:4]))
            view = vote(client, name, pair, 2)
            cast.append((pair["id"], name))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(label, ["one", "two", "three"]))
    assert len(cast) == len(set(cast)) == 60 and len(sides) > 30  # some pairs were seen both ways round
    printed = cli(
        "label", tmp_path, "--export", tmp_path / "votes.jsonl", "--export-ratings", tmp_path / "ratings.jsonl"
    )
    assert "the same way in 100.0%" in printed and "judge agrees on 100.0% of the 30" in printed
    rows = read_lines(tmp_path / "votes.jsonl")
    assert len(rows) == 30 and {row["preference_strength"] for row in rows} == {-2, 2}
    for row in rows:
        good = 1 if row["response_1"].startswith("good") else 2
        assert [each["strength"] for each in row["all_preferences_unprocessed"]] == [-2 if good == 1 else 2] * 2
        assert (row["preference_statement"], row["preference_elaboration"]) == (
            f"Response {good} is good.",
            f"And @response {3 - good} is not.",
        )
        for each in row["all_preferences_unprocessed"]:
            assert each["as_typed"].startswith(f"Response {3 - good if each['shown_swapped'] else good} is good")
    cli("prep", tmp_path / "ratings.jsonl", "--out", tmp_path / "ratings")
    rated = {
        (row["response"][0]["content"][:4], row["helpfulness"], row["verbosity"])
        for row in load_split(tmp_path / "ratings", "train")
    }
    assert rated == {("good", 4, None), ("poor", 1, 0)}


def test_votes_are_combined_by_the_three_closest(tmp_path, cli, offer, serve):
    polls = [[3, 3, 2, -3], [-1, -2, -2, 3], [1, -1, 1, -1], [3, -3, 3, -3], [-100, -100, -100, 1], [2, 2]]
    client = serve(offer(6, votes=4))
    assert "Label more" in cli("label", tmp_path, "--export", tmp_path / "votes.jsonl", status=2)
    for person in range(4):
        view = act(client, "next", f"person {person}")
        for poll in polls:
            view = vote(client, f"person {person}", view["pair"], poll[person]) if person < len(poll) else None
    offer(0, votes=4)  # a new filter withdraws them all, and the votes still count
    assert "6 withdrawn pairs have votes, and --export writes 3 of them" in cli("label", tmp_path, "--status")
    printed = cli("label", tmp_path, "--export", tmp_path / "votes.jsonl")
    assert all(
        f"{reason}: 1" in printed for reason in ("votes disagree", "neither response is valid", "fewer than 4 votes")
    )
    assert "50.0% of the 2 pairs" in printed and f"in {(3 + 3 + 2 + 2 + 3 + 1) / 31:.1%}" in printed
    exported = {}
    for row in read_lines(tmp_path / "votes.jsonl"):
        sign = -1 if row["response_1"].startswith("good") else 1
        exported[row["prompt"]] = (
            sign * row["preference_strength"],
            sorted(sign * each["strength"] for each in row["three_most_similar_preferences"]),
        )
    assert (exported["Question 0"], exported["Question 1"], exported["Question 2"][0], len(exported)) == (
        (3, [2, 3, 3]),
        (-2, [-2, -2, -1]),
        0,
        3,
    )
    assert "Wrote 4 pairs" in cli(
        "label", tmp_path, "--export", tmp_path / "votes.jsonl", "--min-votes", 2, "--overwrite"
    )


def test_shares_and_ties_reach_the_prepared_data(tmp_path, cli, offer, serve):
    polls = [[2, 2, 2], [1, 1, 1, -1, -1], [-2, -2, -100, -2, 1], [1, -1, 1, -1], [2, 2, 2, 2, 2, 2, -1, -1, -1]]
    client = serve(offer(len(polls), votes=9))
    for person in range(9):
        view = act(client, "next", name := f"person {person}")
        for poll in polls:
            pair = view["pair"]
            view = (
                vote(client, name, pair, poll[person])
                if person < len(poll)
                else act(client, "skip", name, pair=pair["id"])
            )
    cli("label", tmp_path, "--export", tmp_path / "votes.jsonl", "--min-votes", 3)
    cli("prep", tmp_path / "votes.jsonl", "--out", tmp_path / "pairs")
    splits = ("train", "validation")
    shares = {
        row["chosen"][0]["content"]: row["probability"]
        for name in splits
        for row in load_split(tmp_path / "pairs", name)
    }
    assert shares == pytest.approx({"good 0": 1, "good 1": 3 / 5, "poor 2": 3 / 4, "good 4": 6 / 9})
    ties = [row for name in splits for row in open_ties(tmp_path / "pairs", name)]
    assert [(row["prompt"][0]["content"], row["probability"]) for row in ties] == [("Question 3", 0.5)]


def test_undo_skip_and_a_pair_left_open(offer, serve, monkeypatch):
    client = serve(ballots := offer(3, votes=1))
    first = act(client, "next", "One")["pair"]
    theirs = act(client, "next", "two")["pair"]
    assert act(client, "next", " one ")["pair"] == first != theirs
    for _ in range(2):  # as when a reply is lost
        view = vote(client, "one", first, 3, justification="Response 1!")
    assert (view["progress"]["votes"], view["last"]["id"]) == (1, first["id"])
    assert act(client, "skip", "one", pair=view["pair"]["id"])["pair"] is None
    assert act(client, "skipped", "one")["pair"] == view["pair"]
    undone = act(client, "undo", "one", pair=first["id"])["pair"]
    assert (undone["responses"], undone["vote"]["justification"], ballots.voted()) == (
        first["responses"],
        "Response 1!",
        [],
    )

    monkeypatch.setattr("reward_recipes.collection.ballots.HELD_SECONDS", 0)
    view = act(client, "next", "three")
    while view["pair"]:
        view = vote(client, "three", view["pair"], 1)
    vote(client, "two", theirs, 2)  # late, and still kept
    assert [list(votes) for _, votes in ballots.voted()] == [["three"], ["three", "two"], ["three"]]


@pytest.mark.parametrize("late", ["vote", "skip", "undo"])
def test_an_action_on_what_is_no_longer_stored_changes_nothing(offer, serve, late):
    client = serve(ballots := offer(3, votes=1))
    view = vote(client, "one", act(client, "next", "one")["pair"], 1)
    seen = {pair["id"]: pair["revision"] for pair in (view["pair"], view["last"])}
    for _ in range(2):  # the same vote again is no conflict
        vote(client, "one", view["pair"], 3, seen=seen)
    before = ballots.voted()
    fields = {"pair": view["last" if late == "undo" else "pair"]["id"]} | ({"strength": 2} if late == "vote" else {})
    assert client.post(f"/api/{late}", json={"name": "one", "seen": seen, **fields}).status_code == 409
    assert ballots.voted() == before and [abs(votes["one"].strength) for _, votes in before] == [1, 3]


def test_requests_that_are_refused_store_nothing(cli, tmp_path, offer, serve):
    client = serve(ballots := offer(1, votes=1))
    good = {"name": "one", "pair": act(client, "next", "one")["pair"]["id"], "strength": 1}
    for change in (
        {"strength": 0},
        {"strength": True},
        {"name": " "},
        {"ratings": [{"helpfulness": 5}, {}]},
        {"ratings": [{"x": 1}, {}]},
    ):
        reply = client.post("/api/vote", json=good | change)
        assert reply.status_code == 422 and f"`{next(iter(change))}" in reply.text
    assert client.post("/api/vote", json=good | {"name": "two"}).status_code == 404
    assert client.post("/api/vote", json=good | {"justification": "x" * 70_000}).status_code == 413
    for headers in (
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example"},
    ):
        assert client.post("/api/vote", json=good, headers=headers).status_code == 403
    assert serve(ballots, "0123456789abcdef").post("/api/vote", json=good).status_code == 401
    assert ballots.voted() == []
    assert "needs a token" in cli("label", tmp_path, "--host", "0.0.0.0", status=2)
    assert "no pairs to label" in cli("label", tmp_path / "absent", status=2)


def test_a_newer_or_damaged_file_is_refused(cli, tmp_path, offer):
    with offer(1, votes=1).database.transaction() as sql:
        sql.execute("PRAGMA user_version = 99")
    assert "format version 99" in cli("label", tmp_path, "--export", tmp_path / "votes.jsonl", status=2)
    (tmp_path / "labels.sqlite").write_text("damaged " * 99)
    assert "restore it from a copy" in cli("label", tmp_path, "--export", tmp_path / "votes.jsonl", status=2)


@pytest.mark.slow
def test_an_acknowledged_vote_survives_a_kill(tmp_path, offer):
    ballots = offer(2, votes=1)
    with in_process("label", tmp_path) as (url, _, process), httpx2.Client(base_url=url, trust_env=False) as client:
        vote(client, "one", act(client, "next", "one")["pair"], 3)
        process.kill()
    assert [abs(votes["one"].strength) for _, votes in ballots.voted()] == [3]


@pytest.mark.parametrize(
    ("words", "renumbers"),
    [("Response {good} is better than {poor}", False), ("Response {good} beats Response {poor}", True)],
)
def test_a_justification_is_never_half_renumbered(tmp_path, cli, offer, serve, words, renumbers):
    client = serve(offer(24, votes=2))
    for name, more in (("one", ", by far"), ("two", "")):
        view = act(client, "next", name)
        while pair := view["pair"]:
            good = 1 if pair["responses"][0]["text"].startswith("good") else 2
            view = vote(client, name, pair, 2, justification=words.format(good=good, poor=3 - good) + more)
    printed = cli("label", tmp_path, "--export", tmp_path / "votes.jsonl")
    assert ("cannot be renumbered" in printed) != renumbers
    for row in read_lines(tmp_path / "votes.jsonl"):
        good = 1 if row["response_1"].startswith("good") else 2
        right = words.format(good=good, poor=3 - good)
        assert (row["preference_strength"], row["grades"][good - 1]) == (-2 if good == 1 else 2, 4)
        assert row["preference_statement"] == f"{right}, by far"
        second = row["all_preferences_unprocessed"][1]
        flagged = second["shown_swapped"] and not renumbers
        assert (second["justification"], "problem" in second) == ("" if flagged else right, flagged)


@pytest.mark.parametrize(
    "words", ["Response 1 is clearly better, since", "I prefer Response 1.", "Response 2 is worse."]
)
def test_words_against_their_own_vote_are_flagged(tmp_path, cli, offer, serve, words):
    client = serve(offer(1, votes=1))
    act(
        client,
        "vote",
        "one",
        pair=act(client, "next", "one")["pair"]["id"],
        strength=2,
        justification=words,
    )
    assert "contradicts its vote: 1" in cli("label", tmp_path, "--export", tmp_path / "votes.jsonl")
    (row,) = read_lines(tmp_path / "votes.jsonl")
    assert (row["preference_statement"], row["all_preferences_unprocessed"][0]["as_typed"]) == (
        "",
        words,
    )


@pytest.mark.parametrize(
    ("statement", "elaboration"),
    [
        ("Response 1 is better formatted, but Response 2 has the correct sum", ""),
        ("Response 1 is better written.", "Response 2 is right."),
        ("Response 1 is more helpful in tone.", "However, Response 2 is right."),
        ("Response 2 names cases, e.g. Paris vs. Rome, i.e. more.", "It is 3.5 times as long."),
    ],
)
def test_words_that_weigh_both_sides_are_kept_and_split_at_a_sentences_end(
    tmp_path, cli, offer, serve, monkeypatch, statement, elaboration
):
    monkeypatch.setattr("reward_recipes.collection.ballots.Ballots.is_swapped", lambda *_: False)
    client = serve(offer(1, votes=1))
    pair = act(client, "next", "one")["pair"]["id"]
    act(client, "vote", "one", pair=pair, strength=2, justification=f"{statement} {elaboration}")
    cli("label", tmp_path, "--export", tmp_path / "votes.jsonl")
    (row,) = read_lines(tmp_path / "votes.jsonl")
    assert (row["preference_statement"], row["preference_elaboration"]) == (statement, elaboration)


def test_the_status_counts_pairs_and_labellers_and_holds_nothing(tmp_path, cli, offer, serve):
    client = serve(ballots := offer(5, votes=2))
    assert "0 of 10 votes" in cli("label", tmp_path, "--status")
    for name, strengths in (("ann", [2, 2, 1, -100]), ("bo", [3, -1, 1])):
        view = act(client, "next", name)
        for strength in strengths:
            view = vote(client, name, view["pair"], strength)
        act(client, "skip", name, pair=view["pair"]["id"])
    before = list(ballots.database.connection.iterdump())
    printed = " ".join(cli("label", tmp_path, "--status").split())
    assert "7 of 10 votes" in printed and "3 done, 2 left. Of those left, 1 have a vote and 2 were skipped" in printed
    assert "ann 4 1 1 66.7% of 3 bo 3 0 1 66.7% of 3" in printed
    assert list(ballots.database.connection.iterdump()) == before


def test_the_running_tally_is_what_a_recount_of_the_file_gives(tmp_path, offer):
    ballots, rng, names = offer(12, votes=2), random.Random(0), ["one", "two", "three"]
    for step in range(150):
        name, action = rng.choice(names), rng.choice(["voted"] * 4 + ["skipped", "undo", "back"])
        if step == 70:
            offer(9, votes=2)  # as `collect` does from another process
        if action == "back":
            ballots.reopen(name, "skipped")
        elif action == "undo":
            if last := ballots.last(name):
                ballots.mark(last.pair, name, "open")
        elif taken := ballots.take(name):
            ballots.mark(taken[0].id, name, action, Vote(1) if action == "voted" else None)
        with ballots.database.transaction() as sql:
            offered = [row[0] for row in sql.execute("SELECT id FROM pairs WHERE place IS NOT NULL")]
            marks = [tuple(row) for row in sql.execute("SELECT pair, name, state FROM marks WHERE state != 'open'")]
        counts = {pair: sum(mark[::2] == (pair, "voted") for mark in marks) for pair in offered}
        for person in names:
            left = [pair for pair in offered if counts[pair] < 2 and all(mark[:2] != (pair, person) for mark in marks)]
            progress = ballots.progress(person)
            assert (progress["left"], progress["votes"]) == (len(left), sum(min(n, 2) for n in counts.values()))
