"""`score` on pairs and prepared folders, interrupted, and on two ranks."""

import csv

import pytest
from ranks import forked
from runs import read_lines, write_rows
from safetensors.torch import load_file, save_file
from tiny import chat, plain_rewards, tiny_model, tiny_tokenizer

from reward_recipes import RewardModel
from reward_recipes.data.prepared import load_split
from reward_recipes.evaluation import evaluate_scored

ROWS = [{"prompt": f"Question {n // 3}", "response": f"{n} {'is not ' * (n % 7)}", "mine": n} for n in range(200)]


def rewards_of(path, column="reward"):
    return pytest.approx([row[column] for row in read_lines(path)], abs=1e-4)


@pytest.mark.slow
def test_pairs_get_both_rewards_and_prepare_again(tmp_path, cli, reward_model, prepared):
    out, splits = tmp_path / "scored.jsonl", ("train", "validation")
    cli("score", reward_model, prepared / "pairs", "--out", out)
    pairs = [pair for split in splits for pair in load_split(prepared / "pairs", split)]
    for side in ("chosen", "rejected"):
        assert plain_rewards(reward_model, [pair["prompt"] + pair[side] for pair in pairs]) == rewards_of(
            out, f"{side}_reward"
        )
    cli("prep", out, "--out", tmp_path / "again")
    share = sum(row["chosen_reward"] > row["rejected_reward"] for row in read_lines(out)) / 18
    assert evaluate_scored(out, tmp_path / "eval")["accuracy"] == share
    assert [load_split(tmp_path / "again", split) for split in splits] == [pairs[:9], pairs[9:]]
    cli("score", reward_model, prepared / "ratings", "--split", "validation", "--out", out, "--overwrite")
    ratings = load_split(prepared / "ratings", "validation")
    assert plain_rewards(reward_model, [row["prompt"] + row["response"] for row in ratings]) == rewards_of(out)
    assert "would replace" in cli(
        "score", reward_model, prepared / "pairs", "--out", prepared / "pairs" / "train.jsonl", "--overwrite", status=2
    )


def test_a_file_of_pairs_keeps_its_columns_and_a_winner_decides_the_sides(tmp_path, cli, reward_model):
    good, bad = plain_rewards(reward_model, [chat("Why?", "It is good"), chat("Why?", "no")])
    added = {
        "chosen_reward": pytest.approx(good, abs=1e-4),
        "rejected_reward": pytest.approx(bad, abs=1e-4),
        "truncated": False,
    }
    row, out = {"Prompt": "Why?", "Chosen": "It is good", "Rejected": "no", "mine": 3}, tmp_path / "out.jsonl"
    cli("score", reward_model, write_rows(tmp_path / "pairs.jsonl", [row]), "--out", out)
    assert read_lines(out) == [row | added]

    with (votes := tmp_path / "votes.csv").open("w") as file:
        header = ["prompt", "response_a", "response_b", "winner"]
        csv.writer(file).writerows([header, ["Why?", "no", "It is good", "b"], ["Why?", "x", "y", "tie"]])
    assert "Left out 1 rows" in cli("score", reward_model, votes, "--out", out, "--overwrite")
    assert read_lines(out) == [
        {"prompt": chat("Why?", "")[:1], "chosen": chat("", "It is good")[1:], "rejected": chat("", "no")[1:]}
        | added
        | {"source_row": dict(zip(header, ["Why?", "no", "It is good", "b"], strict=True))}
    ]

    both = write_rows(
        tmp_path / "both.jsonl",
        [
            {"messages": chat("Why?", "no"), "prompt": "Why?", "response": "no"}
            | {"chosen": "It is good", "rejected": "no"}
        ],
    )
    cli("score", reward_model, both, "--out", out, "--overwrite")
    assert [bad] == rewards_of(out)
    cli("score", reward_model, both, "--out", out, "--overwrite", "--pairs")
    assert [good] == rewards_of(out, "chosen_reward")


@pytest.mark.slow
def test_a_rerun_scores_only_what_is_missing(tmp_path, cli, reward_model, monkeypatch):
    file, out, real, sizes = (
        write_rows(tmp_path / "rows.jsonl", ROWS),
        tmp_path / "out.jsonl",
        RewardModel.score_in_detail,
        [],
    )

    def score_in_detail(self, conversations, tools=None, **more):
        sizes.append(len(conversations))
        if len(sizes) == 4:
            raise RuntimeError("killed")
        return real(self, conversations, tools, **more)

    monkeypatch.setattr(RewardModel, "score_in_detail", score_in_detail)
    with pytest.raises(RuntimeError, match="killed"):
        cli("score", reward_model, file, "--out", out)
    assert not out.exists()
    assert "another `max_length`" in cli("score", reward_model, file, "--out", out, "--max-length", 99, status=2)
    assert "another `data`" in cli(
        "score", reward_model, write_rows(tmp_path / "other.jsonl", ROWS[1:]), "--out", out, status=2
    )
    (tmp_path / ".out.jsonl.unfinished" / "rows-64.json").write_text("")
    assert "128 of 200 rows are already scored" in cli("score", reward_model, file, "--out", out)
    assert sizes[4:] == [64, 8] and [row["mine"] for row in read_lines(out)] == list(range(200))
    assert plain_rewards(reward_model, [chat(row["prompt"], row["response"]) for row in ROWS]) == rewards_of(out)
    assert not list(tmp_path.glob(".out*"))


@pytest.mark.parametrize(
    "columns", [{"response_1": "It is good", "response_2": "no"}, {"responses": ["It is good", "no"]}]
)
def test_unlabelled_responses_get_a_reward_each(tmp_path, cli, reward_model, columns):
    row, out = {"prompt": "Why?"} | columns, tmp_path / "out.jsonl"
    assert "prefers" not in cli("score", reward_model, write_rows(tmp_path / "rows.jsonl", [row]), "--out", out)
    rewards = pytest.approx(plain_rewards(reward_model, [chat("Why?", "It is good"), chat("Why?", "no")]), abs=1e-4)
    assert read_lines(out) == [row | {"rewards": rewards, "truncated": False}]


def test_a_rows_rubric_gives_its_reward_and_criteria(tmp_path, cli, train, prepared, language_model):
    run = train(method="binary", dataset=prepared / "binary", model_name_or_path=language_model, max_steps=1)
    rubric = [{"criterion": "It is polite", "weight": 2}, {"criterion": "It is short", "weight": 1}]
    rows = [ROWS[0], ROWS[1] | {"rubric": rubric}]
    cli("score", run, write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "out.jsonl")
    conversations = [chat(row["prompt"], row["response"]) for row in rows]
    plain, graded = RewardModel.load(run).score_in_detail(conversations, rubrics=[None, rubric])
    assert [plain.reward, graded.reward] == rewards_of(tmp_path / "out.jsonl")
    first, second = read_lines(tmp_path / "out.jsonl")
    assert "criteria" not in first and second["criteria"] == pytest.approx(graded.criteria, abs=1e-4)


def test_a_file_that_changes_meanwhile_is_refused(tmp_path, cli, reward_model, monkeypatch):
    file, real = write_rows(tmp_path / "rows.jsonl", ROWS[:2]), RewardModel.score_in_detail
    monkeypatch.setattr(
        RewardModel, "score_in_detail", lambda *inputs, **more: write_rows(file, ROWS[1:4]) and real(*inputs, **more)
    )
    assert "changed while" in cli("score", reward_model, file, "--out", tmp_path / "out.jsonl", status=2)
    assert not (tmp_path / "out.jsonl").exists()


def test_an_output_named_like_another_format_is_said_to_be_json_lines(tmp_path, cli, reward_model):
    file = write_rows(tmp_path / "rows.jsonl", ROWS[:2])
    assert "plain JSON Lines" in cli("score", reward_model, file, "--out", tmp_path / "out.CSV")
    assert "plain JSON Lines" not in cli("score", reward_model, file, "--out", tmp_path / "out.jsonl")
    assert read_lines(tmp_path / "out.CSV") == read_lines(tmp_path / "out.jsonl")


def test_a_reward_that_is_not_finite_names_its_row(tmp_path, cli):
    weights = load_file(path := tiny_model(tmp_path / "model", head=True) / "model.safetensors")
    weights["model.embed_tokens.weight"][tiny_tokenizer().convert_tokens_to_ids("~")] = float("nan")
    save_file(weights, path, {"format": "pt"})
    file = write_rows(tmp_path / "rows.jsonl", [*ROWS[:5], {"prompt": "Why?", "response": "~"}, *ROWS[5:9]])
    assert "rows.jsonl, row 6" in cli("score", path.parent, file, "--out", tmp_path / "out.jsonl", status=2)


@pytest.mark.slow
def test_two_ranks_write_the_same_file_as_one(tmp_path, cli, reward_model):
    file = write_rows(tmp_path / "rows.jsonl", ROWS)
    cli("score", reward_model, file, "--out", tmp_path / "one.jsonl")
    two = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "-m", "reward_recipes"]
    printed = forked(*two, "score", reward_model, file, "--out", tmp_path / "two.jsonl")
    assert (tmp_path / "two.jsonl").read_text() == (tmp_path / "one.jsonl").read_text()
    assert printed.count("Scored 200 rows") == 1
