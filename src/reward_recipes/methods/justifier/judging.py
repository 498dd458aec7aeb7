"""A trained justifier as a judge of pairs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes.chat.messages import (
    TURN_MARKERS,
    Conversation,
    Tools,
    ToolsList,
    fakes_a_turn,
)
from reward_recipes.clients.generator import Generator
from reward_recipes.clients.local import LocalModel
from reward_recipes.errors import UserError
from reward_recipes.methods.justifier.questions import READ_VERDICT, JudgeInput, leads_of
from reward_recipes.models.source import find_model
from reward_recipes.packing.budget import fill_batches
from reward_recipes.scoring.config import parse_packing, set_up
from reward_recipes.scoring.implicit import Policy
from reward_recipes.scoring.protocols import Judgement
from reward_recipes.tokens.encoding import encode
from reward_recipes.tokens.prefixes import Ids, common_prefix

MAX_NEW_TOKENS = {True: 512, False: 32}  # with an explanation, and without
GENERATED_AT_ONCE = 32
GENERATION_TOKENS = 32_768


class Justifier:
    """Judges pairs in both orders. It writes greedily, or with `fast` reads the odds of the verdict's number."""

    def __init__(self, path: str | Path, fast: bool = False, **loading: Any) -> None:
        packing = parse_packing(loading.pop("packing", "auto"))
        if loading.pop("reward_logit", None) is not None:
            raise UserError(f"{path} writes verdicts, so --reward-logit has no effect. Leave it out.")
        source = find_model(path, None, loading.pop("trust_remote_code", False))
        self.setup = setup = set_up(source, **loading)
        self.explains = source.metadata.judge == "explains" and not fast
        self.new_tokens = min(MAX_NEW_TOKENS[self.explains], setup.max_length // 2)
        generator = Generator(model=str(path), temperature=0, max_tokens=self.new_tokens)
        self.backend = Policy(setup, packing) if fast else LocalModel(generator, setup)

    def describe(self) -> dict[str, Any]:
        mode = "written" if isinstance(self.backend, LocalModel) else "probability"
        return self.setup.describe(self.backend.model) | {"verdict": mode}

    def judge(self, pairs: Sequence[tuple[Conversation, Conversation]], tools: ToolsList = None) -> list[Judgement]:
        whole = [_case_of(*pair, schemas) for pair, schemas in zip(pairs, tools or repeat(None), strict=False)]
        fitted = list(map(self._fitted, whole))
        cases = [order for case in fitted for order in case.orders()]
        backend, markers = self.backend, [*self.setup.markers, "@Response 1:", "@Response 2:"]
        judged = self._written(backend, cases) if isinstance(backend, LocalModel) else self._read(backend, cases)
        return [
            replace(
                judgement,
                truncated=cut != case,
                losses=[TURN_MARKERS] if any(fakes_a_turn(side, markers) for side in pair) else [],
            )
            for judgement, case, cut, pair in zip(judged, whole, fitted, pairs, strict=True)
        ]

    def _encoded(self, case: JudgeInput) -> Ids:
        return encode(self.setup.tokenizer, [case.question(self.explains)], generation_prompt=True)[0]

    def _fitted(self, case: JudgeInput) -> JudgeInput:
        """Shorten the longest parts alike until there is room to answer. A cut from the left would hide Response 1."""
        room = self.setup.max_length - self.new_tokens
        limit = max(map(len, case))  # in characters
        while True:
            tokens = max(len(self._encoded(order)) for order in case.orders())
            if tokens <= room:
                return case
            limit = int(limit * min(room / tokens, 0.9))
            if not limit:
                raise UserError(f"--max-length {self.setup.max_length} leaves no room for the responses. Raise it.")
            case = JudgeInput(case.prompt[-limit:], case.first[:limit], case.second[:limit])

    def _read(self, policy: Policy, cases: list[JudgeInput]) -> list[Judgement]:
        probes = [case.probes(self.setup.tokenizer) for case in cases]
        starts = [common_prefix(*both) for both in probes for _ in both]
        prompts = [case.prompt for case in cases for _ in range(2)]
        logprobs = policy.logprobs([ids for both in probes for ids in both], starts, prompts)
        if not np.isfinite(logprobs).all():
            raise UserError(f"{self.setup.source.name} gave a probability that is not a number. Try --dtype float32.")
        return [Judgement(leads_of(row)) for row in logprobs.reshape(-1, 4).tolist()]

    def _written(self, writer: LocalModel, cases: list[JudgeInput]) -> list[Judgement]:
        prompts = [self._encoded(case) for case in cases]
        texts: dict[int, str] = {}
        numbers = sorted(range(len(cases)), key=lambda number: -len(prompts[number]))
        lengths = [len(prompt) + self.new_tokens for prompt in prompts]
        for batch in fill_batches(numbers, lengths.__getitem__, GENERATION_TOKENS, GENERATED_AT_ONCE):
            replies = writer.replies([prompts[number] for number in batch], seed=0)
            texts |= {number: reply.text for number, reply in zip(batch, replies, strict=True)}
        in_order = [(texts[number], texts[number + 1]) for number in range(0, len(cases), 2)]
        return [Judgement((_lead(first, "1"), _lead(second, "2")), (first, second)) for first, second in in_order]


def _lead(text: str, chosen: str) -> float | None:
    match = READ_VERDICT.search(text)
    if not match:
        return None
    return 1.0 if match[1] == chosen else -1.0


def _case_of(chosen: Conversation, rejected: Conversation, tools: Tools) -> JudgeInput:
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return JudgeInput.of(chosen[:shared], chosen[shared:], rejected[shared:], tools)
