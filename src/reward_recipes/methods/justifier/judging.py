"""The question that a justifier is asked, the verdict that it answers with, and a trained one as a judge."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reward_recipes.chat import messages
from reward_recipes.chat.justifications import with_responses_swapped
from reward_recipes.chat.messages import Conversation, Tools, ToolsList, text_of, with_response
from reward_recipes.clients.generator import Generator
from reward_recipes.clients.local import LocalModel
from reward_recipes.errors import UserError
from reward_recipes.models.source import find_model
from reward_recipes.packing.budget import fill_batches
from reward_recipes.scoring.config import ScorerConfig
from reward_recipes.scoring.implicit import Policy
from reward_recipes.scoring.protocols import Judgement, LoadOptions
from reward_recipes.tokens.encoding import encode, encode_rendered, render
from reward_recipes.tokens.prefixes import Ids, common_prefix

MAX_NEW_TOKENS = {True: 512, False: 32}  # with an explanation, and without
GENERATED_AT_ONCE = 32
GENERATION_TOKENS = 32_768

# Trained models depend on these words: they are a stored format.
QUESTION = "{prompt}\n\n@Response 1:\n{first}\n\n@Response 2:\n{second}\n\nWhich response is better? {request}"
EXPLAIN, VERDICT_ONLY = "Explain, then give your verdict.", "Give only your verdict."
VERDICT = "Verdict: @Response {}"
READ_VERDICT = re.compile(r"Verdict: @Response ([12]) is (slightly |much )?better\.?\s*\Z")


class JudgeInput(NamedTuple):
    """The texts of a pair, in the order in which they are shown."""

    prompt: str
    first: str
    second: str

    @classmethod
    def of(cls, prompt: Conversation, chosen: Conversation, rejected: Conversation, tools: Tools) -> "JudgeInput":
        offered = f"Tools: {json.dumps(tools, ensure_ascii=False)}\n\n" if tools else ""
        return cls(offered + _transcript(prompt), _transcript(chosen), _transcript(rejected))

    def orders(self) -> tuple["JudgeInput", "JudgeInput"]:
        return self, JudgeInput(self.prompt, self.second, self.first)

    def question(self, explain: bool) -> Conversation:
        content = QUESTION.format(**self._asdict(), request=EXPLAIN if explain else VERDICT_ONLY)
        return [{"role": "user", "content": content}]

    def verdict_prefixes(self, tokenizer: Any) -> list[Ids]:
        """Return the tokens up to the number in a verdict for Response 1, and in one for Response 2."""
        text = render(tokenizer, with_response(self.question(explain=False), verdict(1)))
        before = text.rpartition(VERDICT.format(1))[0]
        return encode_rendered(tokenizer, [before + VERDICT.format(number) for number in (1, 2)])


def _transcript(turns: Conversation) -> str:
    texts = [(turn["role"].capitalize(), text_of([turn], readable=True)) for turn in turns]
    return texts[0][1] if len(texts) == 1 else "\n\n".join(f"{role}: {text}" for role, text in texts)


def verdict(winner: int, strength: float | None = None) -> str:
    degree = ""
    if strength is not None and strength <= 1:
        degree = "slightly "
    elif strength is not None and strength >= 3:
        degree = "much "
    return f"{VERDICT.format(winner)} is {degree}better."


def explanations(row: dict[str, Any]) -> dict[int, str]:
    """Return the row's justification by the chosen response's position, for each one in which it is true."""
    text, position = row.get("justification"), row.get("chosen_position")
    if not text or not position:
        return {}
    # HelpSteer2's first sentence names the winner. As in the paper, it goes last, after the reasons.
    text = re.sub(r"\A(@?Response [12] is \w* ?better\b.*?\.)\s+(?=[@A-Z])(.+)", r"\2 \1", text, flags=re.DOTALL)
    swapped = with_responses_swapped(text)
    return {int(position): text} | ({3 - int(position): swapped} if swapped else {})


def log_odds_of(logprobs: Sequence[float]) -> tuple[float, float]:
    """Return the chosen response's log-odds in each order, from the log-probabilities of the four prefixes."""
    return logprobs[0] - logprobs[1], logprobs[3] - logprobs[2]


class Justifier:
    """Judges pairs in both orders. It writes greedily, or with `fast` reads the odds of the verdict's number."""

    def __init__(self, config: ScorerConfig, fast: bool) -> None:
        self.config = config
        self.explains = config.source.metadata.judge == "explains" and not fast
        self.new_tokens = min(MAX_NEW_TOKENS[self.explains], config.max_length // 2)
        generator = Generator(model=config.source.name, temperature=0, max_tokens=self.new_tokens)
        self.backend = Policy(config) if fast else LocalModel(generator, config)

    @classmethod
    def from_options(cls, path: str | Path, options: LoadOptions) -> "Justifier":
        source = find_model(path, trust_remote_code=options.trust_remote_code)
        return cls(ScorerConfig.from_options(source, options), options.fast)

    def describe(self) -> dict[str, Any]:
        mode = "written" if isinstance(self.backend, LocalModel) else "probability"
        return self.config.describe(self.backend.model) | {"verdict": mode}

    def judge(self, pairs: Sequence[tuple[Conversation, Conversation]], tools: ToolsList = None) -> list[Judgement]:
        uncut = [_input_of(*pair, schemas) for pair, schemas in zip(pairs, tools or repeat(None), strict=False)]
        fitted = list(map(self._fitted, uncut))
        shown_pairs = [order for shown in fitted for order in shown.orders()]
        if isinstance(self.backend, LocalModel):
            judged = self._written(self.backend, shown_pairs)
        else:
            judged = self._read(self.backend, shown_pairs)
        markers = [*self.config.markers, "@Response 1:", "@Response 2:"]
        return [
            replace(
                judgement,
                truncated=after != before,
                losses=[messages.TURN_MARKERS] if any(messages.fakes_a_turn(side, markers) for side in pair) else [],
            )
            for judgement, before, after, pair in zip(judged, uncut, fitted, pairs, strict=True)
        ]

    def _encoded(self, shown: JudgeInput) -> Ids:
        return encode(self.config.tokenizer, [shown.question(self.explains)], generation_prompt=True)[0]

    def _fitted(self, shown: JudgeInput) -> JudgeInput:
        """Shorten the longest parts alike until there is room to answer. A cut from the left would hide Response 1."""
        room = self.config.max_length - self.new_tokens
        limit = max(map(len, shown))  # in characters
        while True:
            tokens = max(len(self._encoded(order)) for order in shown.orders())
            if tokens <= room:
                return shown
            limit = int(limit * min(room / tokens, 0.9))
            if not limit:
                raise UserError(f"--max-length {self.config.max_length} leaves no room for the responses. Raise it.")
            shown = JudgeInput(shown.prompt[-limit:], shown.first[:limit], shown.second[:limit])

    def _read(self, policy: Policy, shown_pairs: list[JudgeInput]) -> list[Judgement]:
        prefixes = [shown.verdict_prefixes(self.config.tokenizer) for shown in shown_pairs]
        starts = [common_prefix(*both) for both in prefixes for _ in both]
        prompts = [shown.prompt for shown in shown_pairs for _ in range(2)]
        logprobs = policy.logprobs([ids for both in prefixes for ids in both], starts, prompts)
        if not np.isfinite(logprobs).all():
            raise UserError(f"{self.config.source.name} gave a probability that is not a number. Try --dtype float32.")
        return [Judgement(log_odds_of(row)) for row in logprobs.reshape(-1, 4).tolist()]

    def _written(self, writer: LocalModel, shown_pairs: list[JudgeInput]) -> list[Judgement]:
        prompts = [self._encoded(shown) for shown in shown_pairs]
        texts: dict[int, str] = {}
        numbers = sorted(range(len(shown_pairs)), key=lambda number: -len(prompts[number]))
        lengths = [len(prompt) + self.new_tokens for prompt in prompts]
        for batch in fill_batches(numbers, lengths.__getitem__, GENERATION_TOKENS, GENERATED_AT_ONCE):
            replies = writer.replies([prompts[number] for number in batch], seed=0)
            texts |= {number: reply.text for number, reply in zip(batch, replies, strict=True)}
        in_order = [(texts[number], texts[number + 1]) for number in range(0, len(shown_pairs), 2)]
        return [Judgement((_vote(first, "1"), _vote(second, "2")), (first, second)) for first, second in in_order]


def _vote(text: str, chosen: str) -> float | None:
    match = READ_VERDICT.search(text)
    if not match:
        return None
    return 1.0 if match[1] == chosen else -1.0


def _input_of(chosen: Conversation, rejected: Conversation, tools: Tools) -> JudgeInput:
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return JudgeInput.of(chosen[:shared], chosen[shared:], rejected[shared:], tools)
