"""Several people's votes on one pair to a winner, a strength and the winner's share of the votes.

A vote is negative for the first response, positive for the second, and 0 for a tie.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

NEITHER = -100  # the vote "neither response is valid"
TIE = "tie"
NEITHER_IS_VALID = "neither response is valid"
VOTES_DISAGREE = "votes disagree"

MAX_SPREAD = 2
MAX_VOTES_FOR_THREE_CLOSEST = 5  # HelpSteer2-Preference has three to five votes on a pair


@dataclass(frozen=True)
class Outcome:
    strength: int  # negative if the first response wins, positive if the second does, and otherwise 0
    probability: float = 0.5  # the winner's share of the votes, where a vote for a tie counts half
    dropped: str | None = None  # why there is no winner


def combine_votes(votes: Sequence[float], graded: bool = True) -> Outcome:
    """Return the outcome of a pair's votes. If they are `graded`, the size of a vote says how much better a side is.

    Up to five graded votes follow HelpSteer2-Preference's three-closest rule. Otherwise the majority wins, and the
    strength is the mean vote. By either rule, the winner has more votes than the loser.
    """
    if not votes or (graded and len(votes) <= MAX_VOTES_FOR_THREE_CLOSEST):
        outcome = three_closest(votes)
    else:
        outcome = _by_majority(votes, graded)
    if outcome.dropped:
        return outcome
    valid = [vote for vote in votes if vote != NEITHER]
    share = fmean(0.5 if vote == 0 else float(vote * outcome.strength > 0) for vote in valid)
    if share <= 0.5:
        return Outcome(0, dropped=VOTES_DISAGREE)
    return Outcome(outcome.strength, round(share, 6))


def _by_majority(votes: Sequence[float], graded: bool) -> Outcome:
    valid = [vote for vote in votes if vote != NEITHER]
    if 2 * len(valid) < len(votes):
        return Outcome(0, dropped=NEITHER_IS_VALID)
    balance = sum(_sign(vote) for vote in valid)
    if balance == 0 or 2 * valid.count(0) > len(valid):
        return Outcome(0, dropped=TIE)
    if not graded:
        return Outcome(_sign(balance))
    mean = fmean(valid)
    if mean * balance < 0:
        return Outcome(0, dropped=VOTES_DISAGREE)
    return Outcome(_rounded(mean) or _sign(balance))


def three_closest(votes: Sequence[float]) -> Outcome:
    """Take the three closest votes (all, if fewer), drop the pair if they spread by more than 2, round their mean.

    The rule leaves two cases open. Equally close triples are averaged, and a half rounds towards zero, so that
    neither the order of the votes nor the order of the responses changes the result.
    """
    if not votes:
        return Outcome(0, dropped="no votes")
    closest = [[votes[index] for index in triple] for triple in closest_triples(votes)]
    if closest[0][-1] - closest[0][0] > MAX_SPREAD:
        return Outcome(0, dropped=VOTES_DISAGREE)
    if any(NEITHER in triple for triple in closest):
        return Outcome(0, dropped=NEITHER_IS_VALID)
    strength = _rounded(fmean(vote for triple in closest for vote in triple))
    return Outcome(strength, dropped=None if strength else TIE)


def closest_triples(votes: Sequence[float]) -> list[list[int]]:
    """Return the indices of each three votes that have the least spread, lowest vote first."""
    order = sorted(range(len(votes)), key=votes.__getitem__)
    triples = [order[start : start + 3] for start in range(max(len(order) - 2, 1))]
    spreads = [votes[triple[-1]] - votes[triple[0]] for triple in triples]
    return [triple for triple, spread in zip(triples, spreads, strict=True) if spread == min(spreads)]


def agreement(ballots: Iterable[Sequence[float]]) -> float | None:
    """Return how often two votes on the same pair point the same way, or None where no pair has two."""
    agreeing = compared = 0
    for votes in ballots:
        directions = Counter(vote if vote == NEITHER else _sign(vote) for vote in votes)
        agreeing += sum(math.comb(count, 2) for count in directions.values())
        compared += math.comb(len(votes), 2)
    return agreeing / compared if compared else None


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)


def _rounded(mean: float) -> int:
    """Round to the nearest whole number, and a half towards zero."""
    return _sign(mean) * math.ceil(abs(mean) - 0.5)
