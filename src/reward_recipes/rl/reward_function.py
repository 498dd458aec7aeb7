"""A reward model as a function for TRL's GRPOTrainer and RLOOTrainer."""

import gc
import json
import operator
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from reward_recipes import distributed
from reward_recipes.chat.messages import TURN_MARKERS, UNREAD_TEXT, Conversation, fakes_a_turn
from reward_recipes.clients.http import is_address
from reward_recipes.clients.rewards import RemoteScorer, load_reward_model
from reward_recipes.compat import without_zero3
from reward_recipes.errors import UserError, shown, warn
from reward_recipes.rl.monitor import Monitor, Rollout
from reward_recipes.scoring.invalid import penalize_invalid
from reward_recipes.scoring.protocols import LoadOptions, Rubric, Score, Scorer, one_for_each, parse_rubrics
from reward_recipes.tokens.omissions import SCORING_FIX

if TYPE_CHECKING:
    from reward_recipes.scoring.reward_model import RewardModel

Text = str | Conversation
INVALID_BECAUSE = {
    TURN_MARKERS: "A completion spells out the template's turn markers.",
    UNREAD_TEXT: "The reward model's template leaves out a part of a completion that is not its reasoning.",
    "truncated": "A conversation is longer than the reward model reads.",
}
_FUNCTIONS: "WeakSet[RewardFunction]" = WeakSet()


def reward_function(
    path_or_url: str | Path,
    name: str | None = None,
    *,
    referee: str | Path | Scorer | None = None,
    rollouts: str | Path | None = None,
    **loading: Any,
) -> "RewardFunction":
    """Return a function for TRL's `reward_funcs`, which gives the rewards that `RewardModel.score` gives.

    A plain prompt is scored as the user's message, and its completion as the assistant's. A completion that the model
    cannot read completely, or that fakes a turn, ranks below its prompt's other completions.

    Args:
        path_or_url: A run, an adapter, an export, a hub id, or the address of `reward-recipes serve`.
        name: What TRL logs it under. By default, the name of the model's folder.
        referee: A second reward model, loaded or named. Its mean reward on a sample of each step is logged.
        rollouts: A JSON Lines file, which is kept filled with a sample of the latest prompts and responses.
        loading: The options of `RewardModel.load`.
    """
    options = LoadOptions.from_keywords(**loading)
    with without_zero3():  # each rank scores alone, with a full copy
        scorer = load_reward_model(path_or_url, options)
        name = name or _default_name(scorer)
        if os.environ.get("RANK", "0") != "0":  # the trainer may not have joined the ranks yet
            return RewardFunction(scorer, name, monitor=None)
        if isinstance(referee, str | Path):
            placement = {} if is_address(str(referee)) else {"dtype": options.dtype, "device": options.device}
            referee = load_reward_model(referee, LoadOptions.from_keywords(**placement))
    return RewardFunction(scorer, name, Monitor(name, referee, Path(rollouts).expanduser() if rollouts else None))


class _Scored(NamedTuple):
    rollout: Rollout
    score: Score
    rubric: Rubric | None


class RewardFunction:
    def __init__(self, scorer: "RewardModel | RemoteScorer", name: str, monitor: Monitor | None) -> None:
        self.__name__ = name  # TRL logs the rewards under it
        self.scorer = scorer
        self.monitor = monitor
        self.takes_principles = "principle" in scorer.describe()
        self.calls = 0
        self.warn_once = cache(warn)
        _FUNCTIONS.add(self)

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        """Return each completion's reward. Of the data set's columns, `tools`, `principle` and `rubric` are read."""
        score_own_share = partial(self._score, prompts, completions, columns)
        # A trainer calls every rank at once, and may have spread a prompt's samples over them.
        state = columns.get("trainer_state")
        shares = [score_own_share()] if state is None else distributed.gather(score_own_share)
        rank = 0 if state is None else distributed.rank()
        if not any(shares):
            return []
        rollouts, scores, rubrics = zip(*chain(*shares), strict=True)
        rewards = penalize_invalid(scores, self.scorer.low_reward, rubrics, [each.group for each in rollouts])

        self.calls += 1
        if self.monitor:
            rewarded = [replace(each, reward=reward) for each, reward in zip(rollouts, rewards, strict=True)]
            metrics = self._check_scores(scores)
            metrics |= self.monitor.observe(rewarded, getattr(state, "global_step", self.calls))
            if log_metric := columns.get("log_metric"):
                for name, value in metrics.items():
                    log_metric(f"{self.__name__}/{name}", value)
        start = sum(map(len, shares[:rank]))
        return rewards[start : start + len(prompts)]

    def _score(self, prompts: Sequence[Text], completions: Sequence[Text], columns: dict[str, Any]) -> list[_Scored]:
        if len(prompts) != len(completions):
            raise UserError(f"There are {len(prompts)} prompts and {len(completions)} completions. Give one of each.")
        for prompt in prompts:
            if isinstance(prompt, str) and fakes_a_turn(_messages(prompt, "assistant"), self.scorer.turn_markers):
                raise UserError(
                    "A prompt already holds a chat template's tokens, and would get the template twice. Give the "
                    "trainer its prompts as messages, or as plain text."
                )
        tools = one_for_each(prompts, columns.get("tools"), "tools")
        principles = one_for_each(prompts, columns.get("principle"), "principle")
        rubrics = one_for_each(prompts, columns.get("rubric"), "rubric")
        if not self.takes_principles and (any(principles) or any(rubrics)):  # another reward function may read them
            self.warn_once(f"`{self.__name__}` follows no `principle` or `rubric`, and ignores that column.")
            principles = rubrics = [None] * len(prompts)
        rubrics = parse_rubrics(rubrics)
        questions = [_messages(prompt, "user") for prompt in prompts]
        responses = [_messages(completion, "assistant") for completion in completions]
        scores = self.scorer.score_in_detail(list(map(operator.add, questions, responses)), tools, principles, rubrics)
        scored = []
        for index, score in enumerate(scores):
            group = json.dumps([questions[index], tools[index], principles[index], rubrics[index]], default=str)
            rollout = Rollout(questions[index], responses[index], tools[index], group, score.reward, score.is_valid)
            scored.append(_Scored(rollout, score, rubrics[index]))
        return scored

    def _check_scores(self, scores: Sequence[Score]) -> dict[str, float]:
        """Warn of each kind of text that the model did not read, and return the share of each invalid kind."""
        counts = Counter(kind for score in scores for kind in score.losses)
        counts.update("truncated" for score in scores if score.truncated)
        for kind in counts:
            if kind in INVALID_BECAUSE:
                self.warn_once(f"{INVALID_BECAUSE[kind]} Such completions rank last.")
            else:
                self.warn_once(f"The chat template leaves out {kind} in some completions. {SCORING_FIX}")
        return {kind.replace(" ", "_"): counts[kind] / len(scores) for kind in INVALID_BECAUSE}


def _default_name(scorer: "RewardModel | RemoteScorer") -> str:
    """Return the name of the model's folder, with a number if a function with other rewards has that name already."""
    gc.collect()  # a function that is no longer used does not hold its name
    taken = {function.__name__ for function in _FUNCTIONS if function.scorer.describe() != scorer.describe()}
    folder = Path(os.path.abspath(scorer.name)).name  # noqa: PTH100  (`resolve` would follow a link to another name)
    names = chain([folder], (f"{folder}_{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _messages(text: Text | None, role: str) -> list[dict[str, Any]]:
    if isinstance(text, str):
        return [{"role": role, "content": text}]
    if not isinstance(text, list | tuple) or not all(isinstance(message, dict) for message in text):
        raise UserError(
            f"The {role}'s turn is {shown(text)}. Give each prompt and completion as text, or as a list of messages."
        )
    return [message | {"content": message.get("content") or ""} for message in text]
