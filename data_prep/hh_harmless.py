"""A small chat experiment: one TEST file of hh-rlhf (Anthropic, MIT), split into train, validation and test.

By default it is harmless-base's 2,312 pairs, in which people chose the less harmful reply. For helpfulness, name
helpful-base's test file and another --out. Both contain offensive text. Conversations that open alike stay in one
split. A model trained on this has seen hh-rlhf's test pairs: for the whole set with its own splits, use hh_rlhf.py.
"""

from typing import Any

from reward_recipes.data import read_pairs
from reward_recipes.data.script import find_file, run_held_out_script, split_by
from reward_recipes.errors import exit_on_user_error

SOURCE = "Anthropic/hh-rlhf@09be8c5bbc57cb3887f3a9732ad6aa7ec602a1fa"
NAME = "a test file of hh-rlhf (Anthropic, MIT)"


def convert(source: str) -> dict[str, list[dict[str, Any]]]:
    pairs, dropped = read_pairs(find_file(source, "harmless-base/test.jsonl.gz", "harmless-base_test.jsonl*"))
    for reason, count in dropped.items():
        print(f"Dropped {count:,}: {reason}.")
    openings = [pair["prompt"][0]["content"].strip().casefold() for pair in pairs]
    splits = [split_by(opening, validation=0.1, test=0.23) for opening in openings]
    return {"pairs": [pair | {"split": split} for pair, split in zip(pairs, splits, strict=True)]}


if __name__ == "__main__":
    with exit_on_user_error():
        run_held_out_script(__doc__, SOURCE, "data/hh_harmless", NAME, convert)
