import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from reward_recipes.stats.agreement import calibrate
from reward_recipes.stats.intervals import estimate, paired_difference, plain, unpaired_difference, weighted


def outcomes(right, count):
    return plain([1] * right + [0] * (count - right))


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 28), (28, 28), (81, 263), (2900, 2985)])
def test_a_share_gets_wilsons_interval(right, count):
    figure = estimate(outcomes(right, count))
    assert (figure.low, figure.high) == pytest.approx(binomtest(right, count).proportion_ci(method="wilson"))


def test_an_unpaired_difference_matches_newcombes_example():
    figure = unpaired_difference(estimate(outcomes(48, 80)), estimate(outcomes(56, 70)))
    assert (figure.low, figure.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_a_paired_difference_follows_bonett_and_price():
    figure = paired_difference(plain([1] * 40 + [0] * 10), plain([1] * 38 + [0] * 2 + [1] * 9 + [0]))
    gained, lost = (9 + 1) / 52, (2 + 1) / 52
    radius = 1.959964 * ((gained + lost - (gained - lost) ** 2) / 52) ** 0.5
    assert (figure.value, figure.low, figure.high) == pytest.approx((0.14, 7 / 52 - radius, 7 / 52 + radius))


@pytest.mark.parametrize("lead", range(1, 9))
def test_a_few_disagreements_are_noise_where_the_exact_sign_test_says_so(lead):
    figure = paired_difference(outcomes(900, 1000), outcomes(900 + lead, 1000))
    assert figure.excludes_zero == (binomtest(lead, lead).pvalue < 0.05)


def test_weighted_intervals_cover_the_truth_95_times_in_100():
    random = np.random.default_rng(0)
    strata = [(1, 28, 0.99), (2, 100, 0.9), (1, 46, 0.6), (4, 447, 0.8)]
    truth = sum(weight * share for weight, _, share in strata) / 8
    covered = []
    for _ in range(1000):
        draws = [(weight, random.random(count), share) for weight, count, share in strata]
        first, second = (weighted((w, plain(u < p - drop)) for w, u, p in draws) for drop in (0, 0.05))
        score, change = estimate(first), paired_difference(first, second)
        covered.append([score.low <= truth <= score.high, change.low <= -0.05 <= change.high])
    assert np.mean(covered, axis=0) == pytest.approx([0.955, 0.955], abs=0.025)


def test_calibration_by_hand():
    # Four rows claim 75% and two of them are right; one claims 95% and is right.
    gaps = [np.log(3), np.log(3), -np.log(3), -np.log(3), np.log(19)]
    result = calibrate([[gap] for gap in gaps], [()] * 5)
    assert [(each.start, each.accuracy.value, each.accuracy.count) for each in result.bins] == [
        (0.7, 0.5, 4),
        (0.9, 1, 1),
    ]
    assert result.expected_error.value == pytest.approx((4 * 0.25 + 0.05) / 5)
    assert result.log_loss.value == pytest.approx(-np.log([0.75, 0.75, 0.25, 0.25, 0.95]).mean())


@pytest.mark.parametrize(("scale", "calibrated"), [(1, True), (4, False)])
def test_the_calibration_interval_reaches_zero_only_for_a_calibrated_model(scale, calibrated):
    random = np.random.default_rng(0)
    d = random.normal(0, 1.5, 800)
    gaps = np.where(random.random(800) < expit(d), d, -d) * scale
    error = calibrate(gaps[:, None], [()] * 800).expected_error
    assert (error.low == 0) == calibrated
