"""A reward model as a function for TRL's GRPOTrainer and RLOOTrainer."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from reward_recipes.chat.messages import TURN_MARKERS, Conversation, fakes_a_turn
from reward_recipes.clients.rewards import Rewards
from reward_recipes.errors import UserError, shown, warn
from reward_recipes.models.loading import without_zero3
from reward_recipes.scoring.invalid import penalize_invalid
from reward_recipes.scoring.protocols import Score
from reward_recipes.tokens.omissions import describe_losses

Text = str | Conversation


class RewardFunction:
    def __init__(self, rewards: Rewards, name: str) -> None:
        self.__name__ = name  # TRL logs the rewards under it
        with without_zero3():  # each rank scores alone, with a full copy
            self.scorer = rewards.load()
        self.markers = rewards.turn_markers()
        self.takes_principles = "principle" in self.scorer.describe()
        self.warned: set[str] = set()

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        """Return what each completion is paid. Of the data set's other columns, `tools` and `principle` are read."""
        if len(prompts) != len(completions):
            raise UserError(f"There are {len(prompts)} prompts and {len(completions)} completions. Give one of each.")
        if any(isinstance(text, str) and fakes_a_turn(_messages(text, "assistant"), self.markers) for text in prompts):
            raise UserError(
                "A prompt already holds a chat template's tokens, and would get the template twice. Give the trainer "
                "its prompts as messages, or as plain text."
            )
        pairs = zip(prompts, completions, strict=True)
        conversations = [_messages(prompt, "user") + _messages(completion, "assistant") for prompt, completion in pairs]
        principles = columns.get("principle") if self.takes_principles else None
        scores = self.scorer.score_in_detail(conversations, columns.get("tools"), principles)
        self._warn_once(scores)
        if log_metric := columns.get("log_metric"):
            for score in scores:
                log_metric(f"{self.__name__}/truncated", float(score.truncated))
                log_metric(f"{self.__name__}/turn_markers", float(TURN_MARKERS in score.losses))
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            return penalize_invalid(scores)  # TRL may have given a prompt's other samples to another rank
        return penalize_invalid(scores, groups=[json.dumps(prompt, default=str) for prompt in prompts])

    def _warn_once(self, scores: list[Score]) -> None:
        dropped = Counter(kind for score in scores for kind in score.losses if kind != TURN_MARKERS)
        lines = {kind: next(describe_losses({kind: count}, "completions")) for kind, count in dropped.items()}
        if any(TURN_MARKERS in score.losses for score in scores):
            lines[TURN_MARKERS] = "A completion spells out the template's turn markers. Such completions rank last."
        if any(score.truncated for score in scores):
            lines["truncated"] = "A conversation is longer than the reward model reads. Such completions rank last."
        for kind in lines.keys() - self.warned:
            self.warned.add(kind)
            warn(lines[kind])


def reward_function(path_or_url: str | Path, name: str = "reward_model", **loading: Any) -> RewardFunction:
    """Return a function for `reward_funcs`, which gives the rewards that `score` gives.

    It takes a run, an adapter, an export, a hub id, or the address of `reward-recipes serve`. `loading` goes to
    `RewardModel.load`. A plain prompt is scored as the user's message, and its completion as the assistant's.
    A completion that fakes a turn, or is too long to be read whole, ranks below its prompt's other completions.
    """
    rewards = Rewards(str(path_or_url), loading)
    if rewards.remote and loading:
        raise UserError(
            f"A server has loaded its model already, so `{min(loading)}` has no effect. Give it to `serve`."
        )
    return RewardFunction(rewards, name)


def _messages(text: Text | None, role: str) -> list[dict[str, Any]]:
    if isinstance(text, str):
        return [{"role": role, "content": text}]
    if not isinstance(text, list | tuple) or not all(isinstance(message, dict) for message in text):
        raise UserError(
            f"The {role}'s turn is {shown(text)}. Give each prompt and completion as text, or as a list of messages."
        )
    return [message | {"content": message.get("content") or ""} for message in text]
