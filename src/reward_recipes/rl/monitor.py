"""Signs of reward hacking, measured while RL runs: metrics for the trainer's log, one warning, and saved rollouts."""

import math
import random
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from reward_recipes.chat.messages import Conversation, Tools, length_of, text_of
from reward_recipes.errors import printable, warn
from reward_recipes.scoring.protocols import Scorer
from reward_recipes.storage.outputs import move_aside, write_lines

# A step here is one call of the reward function.
WINDOW_STEPS = 5
"""The mean of the latest steps is compared with the mean of the first ones."""
SIMILARITY_RISE = 0.10
SIMILARITY_LIMIT = 0.60
REPETITION_RISE = 0.15
REPETITION_LIMIT = 0.50
"""A policy has collapsed if a measure has risen by that much since the first steps, or lies above its limit."""
REFEREE_WINDOW_STEPS = 10
REFEREE_STANDARD_ERRORS = 2.0
"""The referee has turned down if it lies this far below its best window, beyond what the best of many gains by luck."""

SAMPLE = 32  # completions of each step whose text is measured
COMPARED_WITH = 16  # completions of other prompts
REFEREE_SAMPLE = 8  # completions of each step that the referee scores, and that are saved
SAVED_ROLLOUTS = 512
MAX_WORDS = 1000

# Chinese, Japanese and Thai put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u0e00-\u0eff\u2e80-\u9fff]|[^\W\u0e00-\u0eff\u2e80-\u9fff]+|[^\w\s]")
Trigram = tuple[str, str, str]


@dataclass(frozen=True)
class Rollout:
    prompt: Conversation
    response: Conversation
    tools: Tools
    group: str  # equal for the samples of one prompt
    reward: float
    is_valid: bool

    @property
    def text(self) -> str:
        """What the policy wrote, without the results of its tool calls."""
        turns = [message for message in self.response if message["role"] == "assistant"]
        return text_of(turns, readable=True)


@dataclass(frozen=True)
class _Measured:
    rollout: Rollout
    trigrams: set[Trigram]
    repetition: float  # the share of its word trigrams that have occurred earlier in it


class Monitor:
    """Give it every step's rollouts, from all ranks. One rank runs it."""

    def __init__(self, name: str, referee: Scorer | None = None, rollouts_file: Path | None = None) -> None:
        self.name = name
        self.referee = referee
        self.rollouts_file = rollouts_file
        self.rng = random.Random(0)  # its own, so that watching a run does not change it
        self.recent: deque[_Measured] = deque(maxlen=4 * SAMPLE)
        self.saved: deque[dict[str, Any]] = deque(maxlen=SAVED_ROLLOUTS)
        self.history: dict[str, list[float]] = {"similarity": [], "repetition": [], "referee": []}
        self.has_warned = False
        if rollouts_file:
            if rollouts_file.is_file() and rollouts_file.stat().st_size:
                move_aside(rollouts_file.parent, [rollouts_file])
            write_lines(rollouts_file, [])  # a path that cannot be written is found before training starts

    def observe(self, rollouts: Sequence[Rollout], step: int) -> dict[str, float]:
        """Return one step's metrics, save some of its rollouts, and warn if the policy has found a hack."""
        sample = self.rng.sample(rollouts, min(SAMPLE, len(rollouts)))
        measured = list(map(_measure, sample))
        self.recent.extend(measured)
        similarities = [self._similarity(each) for each in measured]
        refereed = self._referee_rewards(sample[:REFEREE_SAMPLE])
        values: dict[str, Sequence[float]] = {
            "length": [length_of(rollout.response) for rollout in rollouts],
            "length_correlation": _length_correlation(rollouts),
            "repetition": [each.repetition for each in measured],
            "similarity": [value for value in similarities if value is not None],
            "referee": [reward for reward, _ in refereed],
        }
        metrics = {name: fmean(each) for name, each in values.items() if each}
        for name in self.history.keys() & metrics.keys():
            self.history[name].append(metrics[name])
        if self.rollouts_file:
            self.saved.extend(_row(rollout, step) for rollout in sample[:REFEREE_SAMPLE])
            write_lines(self.rollouts_file, self.saved)
        if self.has_warned:
            return metrics

        if change := _collapse(self.history["similarity"], SIMILARITY_RISE, SIMILARITY_LIMIT):
            example = sample[np.argmax([value or 0 for value in similarities])]
            self._warn(step, f"The policy gives much the same answer to different prompts ({change})", example)
        elif change := _collapse(self.history["repetition"], REPETITION_RISE, REPETITION_LIMIT):
            example = max(measured, key=lambda each: each.repetition).rollout
            self._warn(step, f"The policy repeats itself within its answers ({change})", example)
        elif refereed and (change := _downturn(self.history["referee"])):
            _, example = min(refereed, key=lambda pair: pair[0])
            self._warn(step, f"The referee finds the policy's answers worse than they were ({change})", example)
        return metrics

    def _similarity(self, completion: _Measured) -> float | None:
        """Return its mean overlap in word trigrams (Dice's coefficient) with recent completions of other prompts."""
        others = [each.trigrams for each in self.recent if each.rollout.prompt != completion.rollout.prompt]
        if not others:
            return None
        trigrams = completion.trigrams
        compared = self.rng.sample(others, min(COMPARED_WITH, len(others)))
        return fmean(2 * len(trigrams & other) / (len(trigrams) + len(other)) for other in compared)

    def _referee_rewards(self, sample: Sequence[Rollout]) -> list[tuple[float, Rollout]]:
        if not self.referee:
            return []
        conversations = [[*rollout.prompt, *rollout.response] for rollout in sample]
        scores = self.referee.score_in_detail(conversations, [rollout.tools for rollout in sample])
        return [(score.reward, rollout) for score, rollout in zip(scores, sample, strict=True) if score.is_valid]

    def _warn(self, step: int, finding: str, example: Rollout) -> None:
        self.has_warned = True
        if self.rollouts_file:
            advice = f"Read {self.rollouts_file}, and give the hacks in it to `reward-recipes harden --junk`."
        else:
            advice = "Save such answers with `rollouts=FILE`, and give them to `reward-recipes harden --junk`."
        warn(
            f"At step {step}, the policy may be hacking the reward model `{self.name}`. {finding}.\n"
            f"  Prompt: {printable(text_of(example.prompt[-1:], readable=True)[:300])}\n"
            f"  Answer, with a reward of {example.reward:.2f}: {printable(example.text[:300])}\n"
            f"{advice}"
        )


def _measure(rollout: Rollout) -> _Measured:
    # The padding gives even an empty answer a trigram.
    words = ["", "", *_WORD.findall(rollout.text.lower())[-MAX_WORDS:], ""]
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    distinct = set(trigrams)
    return _Measured(rollout, distinct, 1 - len(distinct) / len(trigrams))


def _length_correlation(rollouts: Sequence[Rollout]) -> list[float]:
    """Correlate length with reward among the samples of each prompt, since only those are compared with each other."""
    groups: dict[str, list[tuple[int, float]]] = {}
    for rollout in rollouts:
        if rollout.is_valid:
            groups.setdefault(rollout.group, []).append((length_of(rollout.response), rollout.reward))
    if not groups:
        return []
    lengths, rewards = np.concatenate([group - np.mean(group, axis=0) for group in groups.values()]).T
    if min(lengths.std(), rewards.std()) < 1e-9:
        return []
    return [float(np.corrcoef(lengths, rewards)[0, 1])]


def _collapse(history: list[float], rise: float, limit: float) -> str | None:
    """Describe the measure's level if it shows a collapse."""
    if len(history) < WINDOW_STEPS:
        return None
    first = fmean(history[:WINDOW_STEPS])
    latest = fmean(history[-WINDOW_STEPS:])
    if latest > min(first + rise, limit):
        return f"{latest:.0%} of three-word phrases recur, against {first:.0%} at the start"
    return None


def _downturn(history: list[float]) -> str | None:
    """At the end of each window, describe the referee's fall from its best window, if that is more than noise."""
    if len(history) % REFEREE_WINDOW_STEPS or len(history) < 2 * REFEREE_WINDOW_STEPS:
        return None
    *earlier, latest = np.reshape(history, (-1, REFEREE_WINDOW_STEPS)).mean(axis=1)
    # The differences between neighbouring steps hold the noise without the trend.
    standard_error = np.diff(history).std() / math.sqrt(REFEREE_WINDOW_STEPS)
    luck = math.sqrt(2 * math.log(len(earlier) + 1))
    if max(earlier) - latest > (REFEREE_STANDARD_ERRORS + luck) * standard_error + 1e-6:
        return f"its mean reward fell from {max(earlier):.2f} to {latest:.2f}"
    return None


def _row(rollout: Rollout, step: int) -> dict[str, Any]:
    is_text = list(rollout.response) == [{"role": "assistant", "content": rollout.text}]
    row = {"prompt": rollout.prompt, "response": rollout.text if is_text else rollout.response}
    if rollout.tools:
        row["tools"] = rollout.tools
    return row | {"step": step, "reward": rollout.reward}
