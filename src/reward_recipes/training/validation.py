"""Which validation rows a model got right: the figures that are logged, and the record that `compare` reads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reward_recipes.stats.intervals import Keys, estimate, key_of, plain
from reward_recipes.stats.length import AgainstLength
from reward_recipes.tokens.examples import TokenizedExample

OUTCOMES, OUTCOMES_VERSION = "validation.json", 1
MAX_GROUPS = 32  # the largest sources and subsets; a subset for each row would flood the logs
_LENGTH_METRICS = ("length_longer_wins", "length_shorter_wins", "length_lead_low", "length_lead_high")


@dataclass(frozen=True)
class Outcomes:
    """Whether the model got each of some pairs, or of some responses with binary labels, right."""

    examples: Sequence[TokenizedExample]
    correct: Sequence[bool]
    labels: Sequence[bool] | None = None  # None for pairs

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.correct))

    def accuracy_by_group(self, limit: int = MAX_GROUPS) -> dict[str, float]:
        """Return the accuracy of the sources, and then of the largest subsets and principles."""
        sizes = Counter(group for example in self.examples for group in example.groups)
        groups = sorted(sizes, key=lambda group: (not group.startswith("source"), -sizes[group]))[:limit]
        members = {group: [group in example.groups for example in self.examples] for group in sorted(groups)}
        return {f"accuracy_{group}": float(np.mean(self.correct, where=where)) for group, where in members.items()}

    def pair_metrics(self) -> dict[str, float]:
        """Return the accuracy in all and by group, its interval, and the comparison with picking by length."""
        chosen, rejected = np.array([pair.lengths for pair in self.examples]).T
        longer_wins = (np.sign(chosen - rejected) + 1) / 2  # equal lengths earn half
        keys = self._cluster_keys()
        accuracy = estimate(plain(self.correct, keys))
        length = AgainstLength.of(plain(self.correct, keys), plain(longer_wins, keys), plain(1 - longer_wins, keys))
        against_length = length.longer_wins, length.shorter_wins, length.low, length.high
        metrics = {"accuracy": self.accuracy, **self.accuracy_by_group()}
        metrics |= {"interval_low": accuracy.low, "interval_high": accuracy.high}
        return metrics | dict(zip(_LENGTH_METRICS, against_length, strict=True))

    def record(self, is_held_out: bool) -> dict[str, Any]:
        """Return what is stored beside the model, so that `compare` can pair two runs row by row."""
        record = {
            "held_out": is_held_out,
            "correct": [float(is_correct) for is_correct in self.correct],
            "keys": self._cluster_keys(),
            "digests": [example.digest for example in self.examples],
            "lengths": [example.lengths for example in self.examples],
            "groups": [example.groups for example in self.examples],
        }
        return record if self.labels is None else record | {"labels": self.labels}

    def _cluster_keys(self) -> list[Keys]:
        """Return what makes rows dependent on each other: their prompt and their responses."""
        return [
            (key_of(f"prompt {example.prompt}"), *(key_of(ids.tobytes()) for ids in example.sequences[:2]))
            for example in self.examples
        ]


def conclusion(metrics: Mapping[str, float]) -> str | None:
    if _LENGTH_METRICS[0] not in metrics:
        return None
    longer_wins, shorter_wins, low, high = (metrics[name] for name in _LENGTH_METRICS)
    return AgainstLength(metrics["accuracy"], longer_wins, shorter_wins, low, high).sentence("On validation, the model")
