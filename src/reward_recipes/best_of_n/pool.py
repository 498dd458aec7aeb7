"""The candidates for each prompt, sampled now or made elsewhere, and their scores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes.chat.messages import Message
from reward_recipes.clients.cache import CallCache
from reward_recipes.clients.generator import Generator
from reward_recipes.clients.judge import Judge
from reward_recipes.clients.rewards import Rewards
from reward_recipes.clients.sampling import sample
from reward_recipes.data.files.rows import numbered
from reward_recipes.data.layouts.cells import as_cell
from reward_recipes.data.reading import read_candidates
from reward_recipes.errors import UserError
from reward_recipes.evaluation.score_file import with_columns

MAX_CANDIDATES = 1024


@dataclass
class Candidate:
    response: list[Message]
    columns: dict[str, Any]  # the other columns of the row that it came from
    facts: dict[str, Any] = field(default_factory=dict)
    """`finished`, `truncated`, and the scores: `reward`, `against` and `referee`. One that is not valid is None."""


@dataclass
class Pool:
    prompt: list[Message]
    columns: dict[str, Any]
    candidates: list[Candidate] = field(default_factory=list)
    set_aside: list[Candidate] = field(default_factory=list)  # which the reward model could not read in full
    repeats: int = 0  # later rows that ask for samples of the same prompt

    def ranked(self) -> list[Candidate]:
        return sorted(self.candidates, key=lambda candidate: -candidate.facts["reward"])

    def scored_by(self, columns: Sequence[str]) -> "Pool":
        """Return the pool with only the candidates that have all these scores."""
        kept = [each for each in self.candidates if all(each.facts[column] is not None for column in columns)]
        return replace(self, candidates=kept)

    def scores(self, column: str) -> np.ndarray:
        return np.array([candidate.facts[column] for candidate in self.candidates], float)

    def row(self, candidate: Candidate) -> dict[str, Any]:
        prompt = as_cell(self.prompt, "user") if len(self.prompt) == 1 else self.prompt
        exchange = {"prompt": prompt, "response": as_cell(candidate.response, "assistant")}
        return with_columns(candidate.columns, exchange | candidate.facts)

    def best_against_worst(self) -> dict[str, Any] | None:
        ranked = self.ranked()
        if not ranked or ranked[0].facts["reward"] == ranked[-1].facts["reward"]:
            return None
        return {
            "prompt": self.prompt,
            "chosen": ranked[0].response,
            "rejected": ranked[-1].response,
            "chosen_reward": ranked[0].facts["reward"],
            "rejected_reward": ranked[-1].facts["reward"],
            "provenance": "model-labelled",
        }


def read_pools(path: Path, answered: bool) -> list[Pool]:
    """Return one pool for each prompt, with its responses if `answered`."""
    pools: dict[str, Pool] = {}
    for row, prompt, responses in read_candidates(path, answered):
        response_columns = ["response", "responses", *numbered(row, "response")] if answered else []
        taken = {row.headers.get(name) for name in ("prompt", "system", *response_columns)}
        columns = {name: value for name, value in row.original.items() if name not in taken}
        pool = pools.setdefault(json.dumps(prompt, sort_keys=True), Pool(prompt, columns))
        if not answered and pool.columns is not columns:
            pool.repeats += 1
        pool.candidates += [Candidate(response, columns) for response in responses]
        if len(pool.candidates) > MAX_CANDIDATES:
            raise UserError(f"{row.where}: this prompt has over {MAX_CANDIDATES:,} responses. Keep fewer.")
    if not pools:
        raise UserError(f"{path} has no rows. Give it rows with a `prompt`.")
    return list(pools.values())


def add_samples(pools: list[Pool], cache: CallCache, generator: Generator, n: int) -> None:
    slots = [(pool, number) for pool in pools for number in range(n)]
    replies = sample(cache, "generator", generator, [(pool.prompt, number) for pool, number in slots])
    for (pool, _), reply in zip(slots, replies, strict=True):
        if reply:
            response = [{"role": "assistant", "content": reply.text}]
            pool.candidates.append(Candidate(response, pool.columns, {"finished": reply.finished}))


def add_scores(pools: list[Pool], cache: CallCache, models: dict[str, Rewards], judge: Judge | None) -> None:
    """Score every candidate, with one model in memory at a time. One without a valid reward is set aside."""
    candidates = [candidate for pool in pools for candidate in pool.candidates]
    for candidate, score in zip(candidates, models["reward"].cached_scores(cache, _conversations(pools)), strict=True):
        assert score is not None
        candidate.facts |= {"reward": score.reward if score.is_valid else None, "truncated": score.truncated}
        if score.losses:
            candidate.facts["losses"] = score.losses
    for pool in pools:
        pool.set_aside = [candidate for candidate in pool.candidates if candidate.facts["reward"] is None]
        pool.candidates = pool.scored_by(["reward"]).candidates

    candidates = [candidate for pool in pools for candidate in pool.candidates]
    conversations = _conversations(pools)
    for column in sorted(models.keys() - {"reward"}):
        for candidate, score in zip(candidates, models[column].cached_scores(cache, conversations), strict=True):
            candidate.facts[column] = score.reward if score and score.is_valid else None
    if judge:
        for candidate, grade in zip(candidates, judge.grades(cache, conversations), strict=True):
            candidate.facts["referee"] = grade


def _conversations(pools: list[Pool]) -> list[list[Message]]:
    return [pool.prompt + candidate.response for pool in pools for candidate in pool.candidates]
