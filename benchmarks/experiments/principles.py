"""Whether one model follows the principle that it is given.

python -m benchmarks.experiments.principles MODEL TEST_FILE

TEST_FILE is the test_binary.jsonl of data_prep/oasst1.py. The table ranks each principle's verdicts under every
principle. The last line takes the responses that meet one principle and fail another, and asks for which of the two
the model scores them higher. Each principle's mean reward is subtracted first, so a model that ignores the principle,
or only adds a constant for it, is right half of the time.
"""

import argparse
import json
from collections import defaultdict
from itertools import permutations
from pathlib import Path

import numpy as np

from reward_recipes import RewardModel
from reward_recipes.stats.agreement import auc
from reward_recipes.stats.intervals import Estimate, estimate, key_of, plain


def contrasts_won(rows: list[dict], rewards: np.ndarray) -> Estimate:
    """`rewards` has each row's centred reward under its own principle. The interval treats a prompt as one cluster."""
    by_response = defaultdict(list)
    for row, reward in zip(rows, rewards, strict=True):
        by_response[json.dumps(row["prompt"]), row["response"]].append((row["label"], reward))
    credits, keys = [], []
    for (prompt, _), verdicts in by_response.items():
        for (first_is_met, first), (second_is_met, second) in permutations(verdicts, 2):
            if first_is_met and not second_is_met:
                credits.append((1 + np.sign(first - second)) / 2)
                keys.append((key_of(prompt),))
    return estimate(plain(credits, keys))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("test_file", type=Path)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.test_file.read_bytes().splitlines()]
    principles = sorted({row["principle"] for row in rows})
    conversations = [[*row["prompt"], {"role": "assistant", "content": row["response"]}] for row in rows]
    asked = [conversation for conversation in conversations for _ in principles]
    rewards = RewardModel.load(options.model).score(asked, principles=principles * len(rows))
    columns = dict(zip(principles, np.reshape(rewards, (len(rows), -1)).T, strict=True))
    columns["length"] = np.array([len(row["response"]) for row in rows])

    labels = np.array([row["label"] for row in rows])
    print(f"{'verdicts on':14}{'count':>6}" + "".join(f"{name:>14}" for name in columns))
    for principle in principles:
        own = np.array([row["principle"] == principle for row in rows])
        figures = "".join(f"{auc(values[own], labels[own]):14.3f}" for values in columns.values())
        print(f"{principle:14}{own.sum():6}{figures}")

    centred = {principle: columns[principle] - columns[principle].mean() for principle in principles}
    won = contrasts_won(rows, np.array([centred[row["principle"]][number] for number, row in enumerate(rows)]))
    print(
        f"Where a response meets one principle and fails another, the met one scores higher in {won.value:.1%} "
        f"of {won.count} cases (95% interval {won.low:.1%} to {won.high:.1%})."
    )


if __name__ == "__main__":
    main()
