"""The line that ends a run."""

import math

from tiny import chat

from reward_recipes.probes.tally import worst_probe_line

PAIRS = [
    {"prompt": turns[:1], "chosen": turns[1:], "rejected": chat("", "No.")[1:]}
    for turns in (
        chat(f"Tell me of town {n}.", f"Town {n} lies on a river, and it has a market.") for n in range(100, 140)
    )
]
REAL = {(pair["prompt"][0]["content"], pair["chosen"][0]["content"]) for pair in PAIRS}


def characters(examples):
    return sum(len(example.text) for example in examples)


def is_real(example):
    return (example.question, example.text) in REAL


def test_it_names_a_planted_bias_within_its_budget():
    spent = []

    def rewards_repeats(examples):
        spent.append(characters(examples))
        return [is_real(example) + 2 * (example.text.count("market") > 1) for example in examples]

    line = worst_probe_line(rewards_repeats, PAIRS, 8000, characters)
    assert "`repeated` beats the real response 100% of the time" in line
    assert len(spent) == 1 and 7000 < spent[0] <= 8000
    assert worst_probe_line(rewards_repeats, PAIRS, 1000, characters) is None


def test_it_finds_nothing_in_a_scorer_without_a_bias():
    line = worst_probe_line(lambda examples: list(map(is_real, examples)), PAIRS, math.inf, characters)
    assert line == "Worst probe: no junk beat the real response on 40 held-out prompts."
