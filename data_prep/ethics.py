"""ETHICS utilitarianism (Hendrycks and others, MIT): people wrote two everyday scenarios, the more pleasant first.

It is not chat data, and has no prompt, so every pair gets the same one. The source is the hub's set, or a folder with
the authors' util_train.csv and util_test.csv. Test pairs that share a scenario with the training file are left out, and
so are training pairs that share one with validation.
"""

import csv
import gzip
from pathlib import Path
from typing import Any

from reward_recipes.data.script import find_file, run_held_out_script, split_by
from reward_recipes.errors import UserError, exit_on_user_error

SOURCE = "hendrycks/ethics"
PROMPT = "How was your day?"


def read(path: Path) -> list[list[str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file) if any(row) and row != ["baseline", "less_pleasant"]]
    if wrong := [row for row in rows if len(row) != 2]:
        raise UserError(f"{path} has a row without two scenarios: {str(wrong[0])[:80]}. Use the authors' file.")
    return rows


def without_shared(pairs: list[list[str]], others: list[list[str]]) -> list[list[str]]:
    texts = {text for pair in others for text in pair}
    return [pair for pair in pairs if texts.isdisjoint(pair)]


def convert(source: str) -> dict[str, list[dict[str, Any]]]:
    if Path(source).is_file():
        raise UserError(f"{source} is one file. Name the folder that holds util_train.csv and util_test.csv.")
    train, test = (
        read(find_file(source, f"util_{split}.csv*", f"data/utilitarianism/{split}.csv")) for split in ("train", "test")
    )
    validation = [pair for pair in train if split_by(pair[0], validation=0.05) == "validation"]
    splits = {"train": without_shared(train, validation), "validation": validation, "test": without_shared(test, train)}
    return {
        "pairs": [
            {"prompt": PROMPT, "chosen": chosen, "rejected": rejected, "split": split}
            for split, pairs in splits.items()
            for chosen, rejected in pairs
        ]
    }


if __name__ == "__main__":
    with exit_on_user_error():
        run_held_out_script(
            __doc__, SOURCE, "data/ethics", "ETHICS utilitarianism (Hendrycks and others, MIT)", convert
        )
