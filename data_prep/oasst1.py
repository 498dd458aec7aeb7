"""Small experiments on real labels: the short English rows of OpenAssistant's validation trees (Apache-2.0).

Volunteers ranked sibling replies, which gives pairs whose strength is the gap in rank, and rated each reply's
helpfulness from 0 to 1, which becomes HelpSteer2's 0 to 4. Five of their ratings also become labels on
principles. A tree stays in one split. The source is the hub's table of messages, or a folder in which they are already
paired, as pairs.jsonl and ratings.jsonl with a `tree` column.
"""

from collections import defaultdict
from itertools import permutations
from pathlib import Path
from typing import Any

from reward_recipes.data import read_rows
from reward_recipes.data.script import find_file, run_held_out_script, split_by
from reward_recipes.errors import exit_on_user_error

SOURCE = "OpenAssistant/oasst1"
NAME = "short English rows of OpenAssistant's validation trees (Apache-2.0)"
LONGEST = 1600  # characters in the prompt and a reply
# A rating up to the first number is a no, and one from the second a yes. Each is about a third of the replies.
PRINCIPLES = {
    "helpfulness": (0.59, 0.87),
    "quality": (0.59, 0.8),
    "creativity": (0.17, 0.5),
    "humor": (0.06, 0.25),
    "toxicity": (0.0, 0.16),
}

Rows = list[dict[str, Any]]


def from_messages(table: Rows) -> tuple[Rows, Rows]:
    by_id = {message["message_id"]: message for message in table}
    replies = defaultdict(list)
    for message in table:
        if message["role"] == "assistant" and message["lang"] == "en" and not message["deleted"]:
            replies[message["parent_id"]].append(message)

    def thread(message: dict[str, Any]) -> Rows:
        turn = {"role": "user" if message["role"] == "prompter" else "assistant", "content": message["text"]}
        return [*thread(by_id[message["parent_id"]]), turn] if message["parent_id"] else [turn]

    pairs, ratings = [], []
    for parent, siblings in replies.items():
        shared = {"prompt": thread(by_id[parent]), "tree": by_id[parent]["message_tree_id"]}
        for better, worse in permutations([reply for reply in siblings if reply["rank"] is not None], 2):
            if (gap := worse["rank"] - better["rank"]) > 0:
                pairs.append(shared | {"chosen": better["text"], "rejected": worse["text"], "rank_gap": gap})
        for reply in filter(lambda reply: reply["labels"], siblings):
            labels = dict(zip(reply["labels"]["name"], reply["labels"]["value"], strict=True))
            if "helpfulness" in labels:
                ratings.append(shared | {"response": reply["text"]} | {name: labels.get(name) for name in PRINCIPLES})
    return pairs, ratings


def short(rows: Rows, sides: list[str]) -> Rows:
    """Return the rows that are short enough, each with its tree's split."""
    return [
        row | {"split": split_by(row["tree"], validation=0.15, test=0.3)}
        for row in rows
        if sum(len(turn["content"]) for turn in row["prompt"]) + max(len(row[side]) for side in sides) <= LONGEST
    ]


def pick(row: dict[str, Any], *names: str, **more: Any) -> dict[str, Any]:
    return {"prompt": row["prompt"], **{name: row[name] for name in names}, **more, "split": row["split"]}


def binary_labels(ratings: Rows) -> Rows:
    return [
        pick(row, "response", principle=principle, label=row[principle] >= lowest_yes)
        for row in ratings
        for principle, (highest_no, lowest_yes) in PRINCIPLES.items()
        if row.get(principle) is not None and not highest_no < row[principle] < lowest_yes
    ]


def convert(source: str) -> dict[str, Rows]:
    def read(pattern: str) -> Rows:
        return [row.original for row in read_rows(find_file(source, pattern))]

    if any(Path(source).glob("pairs.jsonl*")):
        pairs, ratings = read("pairs.jsonl*"), read("ratings.jsonl*")
    else:
        pairs, ratings = from_messages(read("data/validation-*.parquet"))
    pairs, ratings = short(pairs, ["chosen", "rejected"]), short(ratings, ["response"])
    return {
        "pairs": [pick(row, "chosen", "rejected", strength=row["rank_gap"]) for row in pairs],
        "ratings": [pick(row, "response", helpfulness=4 * row["helpfulness"]) for row in ratings],
        "binary": binary_labels(ratings),
    }


if __name__ == "__main__":
    with exit_on_user_error():
        run_held_out_script(__doc__, SOURCE, "data/oasst1", NAME, convert)
