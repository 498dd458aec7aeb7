"""The 95% intervals hold the truth at least 93 times in 100, however the rows share prompts and responses."""

from itertools import combinations

import numpy as np
import pytest
from grids import grid
from scipy.stats import binom

from reward_recipes.stats.intervals import (
    _groupings,
    _sum_over_linked_pairs,
    estimate,
    key_of,
    key_table,
    paired_difference,
    plain,
)

KEYS = [key_of(str(number)) for number in range(5000)]


def rankings(prompts, size):
    """Return (prompt, response, response) for every pair of each prompt's responses."""
    return [(p, p * size + a, p * size + b) for p in range(prompts) for a, b in combinations(range(size), 2)]


def one_prompt(responses, pairs):
    random = np.random.default_rng(1)
    return [(0, *random.choice(responses, 2, replace=False)) for _ in range(pairs)]


DESIGNS = {
    "pairs": rankings(200, 2),
    "rankings of 4": rankings(50, 4),
    "rankings of 8": rankings(30, 8),
    "rankings of 16": rankings(12, 16),
    "uneven rankings": rankings(5, 12) + [(5 + n, 60 + 2 * n, 61 + 2 * n) for n in range(100)],
    "one prompt, separate pairs": [(0, 2 * n, 2 * n + 1) for n in range(200)],
    "one prompt, shared responses": one_prompt(60, 600),
    "one ranking": rankings(1, 24),
}


def outcomes(random, design, noise, quality):
    """A model sees each response's quality with an error, whose size depends on the prompt if there are several."""
    prompts, first, second = design.T
    spread = np.exp(random.normal(0, 0.5 if prompts.any() else 0, prompts.max() + 1))[prompts]
    error = random.normal(0, noise, len(quality))
    lead = quality[first] - quality[second]
    return lead * (lead + spread * (error[first] - error[second])) > 0


@pytest.mark.parametrize(("name", "noise"), grid(DESIGNS, [0.3, 1.5]))
def test_coverage_of_an_accuracy_and_of_the_difference_between_equal_models(name, noise):
    design, random = np.array(DESIGNS[name]), np.random.default_rng(0)
    (template,) = plain(np.zeros(len(design)), [(KEYS[-1 - p], KEYS[a], KEYS[b]) for p, a, b in design])
    scores, differences = [], []
    for _ in range(600):
        quality = random.normal(size=design[:, 1:].max() + 1)
        one, other = (
            [type(template)(1.0, outcomes(random, design, noise, quality).astype(float), template.keys)] for _ in "ab"
        )
        scores.append(estimate(one))
        differences.append(paired_difference(one, other))
    truth = np.mean([score.value for score in scores])
    covered = np.mean([score.low <= truth <= score.high for score in scores])
    assert covered >= 0.93
    assert np.mean([not difference.excludes_zero for difference in differences]) >= 0.93
    # Nor is the interval needlessly wide.
    radius = np.mean([score.high - score.low for score in scores]) / 2
    ratio = radius / (1.96 * np.std([score.value for score in scores]))
    assert ratio < 1.5


@pytest.mark.parametrize("share", [0.6, 0.9])
@pytest.mark.parametrize(("prompts", "size"), [(6, 4), (15, 8), (40, 4)])
def test_coverage_where_a_prompts_pairs_are_all_right_or_all_wrong(prompts, size, share):
    design = np.array(rankings(prompts, size))
    keys = [(KEYS[-1 - p], KEYS[a], KEYS[b]) for p, a, b in design]
    scores = [estimate(plain((np.arange(prompts) < right)[design[:, 0]], keys)) for right in range(prompts + 1)]
    covers = [score.low <= share <= score.high for score in scores]
    assert binom.pmf(range(prompts + 1), prompts, share) @ covers >= 0.93


def test_inclusion_and_exclusion_equals_the_sum_over_all_pairs():
    random = np.random.default_rng(0)
    rows = [tuple(KEYS[n] for n in random.integers(12, size=random.integers(4))) for _ in range(40)]
    values = random.normal(size=40)
    linked = [[i == j or bool(set(one) & set(other)) for j, other in enumerate(rows)] for i, one in enumerate(rows)]
    assert _sum_over_linked_pairs(values, _groupings(key_table(rows))) == pytest.approx(values @ linked @ values)


def test_rows_that_share_only_the_one_prompt_get_the_interval_of_independent_rows():
    credits = [n % 3 > 0 for n in range(30)]
    assert estimate(plain(credits, [(KEYS[0], KEYS[1 + n]) for n in range(30)])) == estimate(plain(credits))
