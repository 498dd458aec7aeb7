"""Whether a model beats length: the better of always picking the longer response, and always picking the shorter."""

from dataclasses import dataclass
from typing import Any

from reward_recipes.stats.intervals import Estimate, Strata, estimate, mean_of, paired_difference

_RULES = {
    "longer": "always picking the longer response",
    "shorter": "always picking the shorter response",
    "chance": "guessing, which does better here than either rule of length",
    "fitted": "a rule that is fitted to length alone",
    "principle": "a rule that knows only the length and the principle",
}


@dataclass(frozen=True)
class AgainstLength:
    score: float
    longer_wins: float  # responses of equal length earn either rule half
    shorter_wins: float
    low: float  # the paired interval of the score minus the baseline
    high: float
    third_wins: float = 0.0  # the score of a further rule, for rows on which both of those may be too weak
    third_rule: str = "chance"
    baseline_estimate: Estimate | None = None

    @classmethod
    def of(cls, model: Strata, longer: Strata, shorter: Strata, third: Strata | None = None) -> "AgainstLength":
        """Each argument holds the row scores that one way of choosing earns on the same rows."""
        best = max(longer, shorter, third or longer, key=lambda strata: round(mean_of(strata), 9))
        difference = paired_difference(best, model)
        return cls(
            score=mean_of(model),
            longer_wins=mean_of(longer),
            shorter_wins=mean_of(shorter),
            low=difference.low,
            high=difference.high,
            third_wins=mean_of(third or []),
            baseline_estimate=estimate(best),
        )

    @property
    def baseline(self) -> float:
        return max(self.longer_wins, self.shorter_wins, self.third_wins)

    @property
    def rule(self) -> str:
        scores = {"longer": self.longer_wins, "shorter": self.shorter_wins, self.third_rule: self.third_wins}
        return max(scores, key=lambda rule: round(scores[rule], 9))

    @property
    def verb(self) -> str:
        if self.low > 0:
            return "beats"
        return "is behind" if self.high < 0 else "is not shown to beat"

    def sentence(self, subject: str = "The model") -> str:
        return (
            f"{subject} {self.verb} length: {self.score:.1%} against {self.baseline:.1%} for "
            f"{_RULES[self.rule]}, a difference of {100 * (self.score - self.baseline):+.1f} points "
            f"(95% interval {100 * self.low:+.1f} to {100 * self.high:+.1f})."
        )

    def as_results(self, subject: str = "The model") -> dict[str, Any]:
        return {
            "baseline": self.baseline,
            "difference": self.score - self.baseline,
            "interval": [self.low, self.high],
            "rule": self.rule,
            "verdict": self.sentence(subject),
        }
