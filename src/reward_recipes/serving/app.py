"""The routes: /score for conversations, OpenRLHF's /get_reward, /info and /health."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, model_validator

from reward_recipes.chat.messages import TURN_MARKERS, Conversation, Tools, fakes_a_turn, has_content
from reward_recipes.chat.spellings import check_message
from reward_recipes.clients.cache import cache_key
from reward_recipes.errors import UserError
from reward_recipes.scoring.config import prompt_keys
from reward_recipes.scoring.invalid import FLOOR, penalize_invalid
from reward_recipes.scoring.protocols import Score
from reward_recipes.scoring.reward_model import RewardModel
from reward_recipes.serving import web
from reward_recipes.serving.batcher import Batcher
from reward_recipes.serving.queries import Query, QueryReader
from reward_recipes.tokens.encoding import encode_end
from reward_recipes.tokens.omissions import describe_losses
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.tokens.templates import RENDER_ERRORS

logger = logging.getLogger(__name__)
_LIST = Field(fail_fast=True)
OPENRLHF_CLIP = 10
"""OpenRLHF clips rewards to this size, unless its `--reward.clip_range` says otherwise."""
Encoded = tuple[Ids, list[str]]
"""A conversation's tokens, and its `Score.losses`."""


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 8 * 2**20
    queue: int = 4096  # conversations that wait or are being scored


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")
    role: str = Field(pattern="^(system|developer|user|assistant|tool|ipython)$")
    content: Any = None

    @model_validator(mode="after")
    def _check_content(self) -> "Message":
        if not has_content(self.model_dump()):
            raise ValueError("its `content` is not text or a list of blocks. Give it text")
        return self


class Conversations(BaseModel):
    model_config = ConfigDict(extra="forbid")
    conversations: Annotated[list[Annotated[list[Message], Field(min_length=1), _LIST]], _LIST]
    tools: Annotated[list[list[dict[str, Any]] | None], _LIST] | None = None
    principles: Annotated[list[str | None], _LIST] | None = None


class Queries(BaseModel):
    query: Annotated[list[Annotated[str, Field(min_length=1)]], _LIST]
    prompts: list[Any] | None = None
    labels: list[Any] | None = None


class Service:
    """Every method runs on the event loop, so the counts need no lock."""

    def __init__(self, model: RewardModel, limits: Limits, policy_tokenizer: Any = None) -> None:
        self.model = model
        self.limits = limits
        self.batcher = Batcher(model)
        self.reader = QueryReader(model.tokenizer, policy_tokenizer)
        self.encoder = ThreadPoolExecutor(1)  # a tokenizer is not to be shared among threads
        self.waiting = 0
        self.counts: Counter[str] = Counter()
        described = {key: value for key, value in model.describe().items() if key != "model"}
        self.description = {"mean": 0.0, "deviation": 1.0} | described

    async def health(self) -> dict[str, Any]:
        return {"status": "ok"}

    async def info(self) -> dict[str, Any]:
        counts = {"waiting": self.waiting, "rounds": self.batcher.rounds, **self.counts}
        name = self.model.setup.source.name
        return {
            "model": name,
            "rewards": self.description,
            "limits": asdict(self.limits),
            "counts": counts,
            "turn_markers": self.model.setup.markers,
        }

    async def score(self, request: Request) -> dict[str, Any]:
        """Give the model's own reward, and flag a conversation that it could not read whole."""
        body = await web.read_body(request, Conversations)
        _check_parallel(body, "conversations", "tools", "principles")
        conversations = [[message.model_dump() for message in messages] for messages in body.conversations]
        for index, messages in enumerate(conversations):
            _check_conversation(messages, f"`conversations[{index}]`")

        def encode_one(index: int) -> Encoded:
            tools = body.tools[index] if body.tools else None
            principle = body.principles[index] if body.principles else None
            return self._encode(conversations[index], tools, principle)

        scores = await self._scores("conversations", encode_one, prompt_keys(conversations))
        names = ("tokens", "truncated", "attributes", "losses")
        details = {name: [getattr(score, name) for score in scores] for name in names}
        return {"rewards": [score.reward for score in scores], **details, "fingerprint": cache_key(self.description)}

    async def get_reward(self, request: Request) -> dict[str, Any]:
        """Give what RL is to pay. OpenRLHF sends one query at a time, so its group is not known."""
        body = await web.read_body(request, Queries)
        _check_parallel(body, "query", "prompts", "labels")
        prompts = body.prompts or [None] * len(body.query)
        queries: list[Query] = []

        def encode_one(index: int) -> Encoded:
            prompt = prompts[index]
            query = self.reader.read(body.query[index], prompt if isinstance(prompt, str) else None)
            queries.append(query)
            ids, losses = self._encode([*query.prompt, query.response])
            losses = [kind for kind in losses if kind != TURN_MARKERS]  # of the turns, only the last is the policy's
            if fakes_a_turn([query.response], [*self.model.setup.markers, *query.markers]):
                losses.append(TURN_MARKERS)
            return ids, losses

        scores = await self._scores("query", encode_one, list(map(str, body.prompts or body.query)))
        # None may be named `truncated`, which would replace OpenRLHF's own log of that name.
        counts = {
            "other_template": sum(query.is_foreign for query in queries),
            "other_ending": sum(not query.is_finished for query in queries),
            "turn_markers": sum(TURN_MARKERS in score.losses for score in scores),
            "too_long": sum(score.truncated for score in scores),
            "beyond_clip_range": sum(score.is_valid and abs(score.reward) > OPENRLHF_CLIP for score in scores),
        }
        clipped = f"A reward lies beyond ±{OPENRLHF_CLIP}, where OpenRLHF clips it by default. Serve with --normalise."
        self._note("beyond_clip_range", counts["beyond_clip_range"], clipped)
        rewards = penalize_invalid(scores)
        logs = {name: count / max(len(scores), 1) for name, count in counts.items()}
        return {"rewards": rewards, "scores": rewards, "extra_logs": logs}

    def _encode(self, conversation: Conversation, tools: Tools = None, principle: str | None = None) -> Encoded:
        text = self.model.render(conversation, tools, principle)
        ids = encode_end(self.model.tokenizer, text, self.model.setup.max_length)
        return ids, self.model.losses(conversation, tools, principle)

    async def _scores(self, field: str, encode_one: Callable[[int], Encoded], prompts: Sequence[str]) -> list[Score]:
        """Encode and score a request, which joins a batch only once all of it has been encoded."""
        count, limit = len(prompts), self.limits.queue
        if count > limit:
            raise HTTPException(413, f"`{field}` has {count:,} entries, over the limit of {limit:,}. Send fewer.")
        if self.waiting + count > limit:
            advice = "OpenRLHF crashes if five tries give it no reward. Raise --max-queue, or add a server."
            self._note("refused", 1, f"A request was refused, because the queue of {limit:,} is full. {advice}")
            raise HTTPException(429, f"The queue of {limit:,} conversations is full. Try again.", {"Retry-After": "1"})
        self.waiting += count
        try:
            encoded = await asyncio.wrap_future(self.encoder.submit(_encode_all, field, encode_one, count))
            scores = await asyncio.wrap_future(self.batcher.submit([ids for ids, _ in encoded], prompts))
        except (UserError, RuntimeError, IndexError) as error:
            logger.error("A request could not be scored: %s", error)
            raise HTTPException(500, f"The model could not score `{field}`: {error}") from None
        finally:
            self.waiting -= count
        scores = [replace(score, losses=losses) for score, (_, losses) in zip(scores, encoded, strict=True)]
        self._count(scores)
        return scores

    def _count(self, scores: list[Score]) -> None:
        self.counts["scored"] += len(scores)
        outcome = f"/score flags it, and /get_reward pays {FLOOR:g}."
        too_long = f"A conversation has over {self.model.setup.max_length:,} tokens. {outcome}"
        self._note("truncated", sum(score.truncated for score in scores), too_long)
        for kind, count in Counter(kind for score in scores for kind in score.losses).items():
            if kind == TURN_MARKERS:
                self._note(kind, count, f"A response spells out a template's turn markers. {outcome}")
            else:
                self._note(kind, count, next(describe_losses({kind: count}, "conversations of a request")))

    def _note(self, name: str, count: int, message: str) -> None:
        """Count an event, and warn at the first, the tenth, the hundredth and so on."""
        before = self.counts[name]
        total = self.counts[name] = before + count
        has_more_digits = len(str(total)) > len(str(before))
        if count and (before == 0 or has_more_digits):
            logger.warning("warning: %s (%d so far)", message, total)


def build_app(service: Service, host: str, token: str | None) -> FastAPI:
    app = web.guarded_app(host, token, public=["/health"], max_body_size=service.limits.body_bytes)
    app.get("/health")(service.health)
    app.get("/info")(service.info)
    app.post("/score")(service.score)
    app.post("/get_reward")(service.get_reward)
    return app


def _check_parallel(body: BaseModel, main: str, *others: str) -> None:
    count = len(getattr(body, main))
    for name in others:
        values = getattr(body, name)
        if values and len(values) != count:
            raise HTTPException(422, f"`{name}` has {len(values)} entries and `{main}` has {count}. Give one for each.")


def _check_conversation(messages: Conversation, where: str) -> None:
    try:
        for message in messages:
            check_message(message, where)
    except UserError as error:
        raise HTTPException(422, str(error)) from None
    if messages[-1]["role"] != "assistant":
        raise HTTPException(422, f"{where}: it should end with the assistant's response.")


def _encode_all(field: str, encode_one: Callable[[int], Encoded], count: int) -> list[Encoded]:
    encoded = []
    for index in range(count):
        try:
            ids, losses = encode_one(index)
        except (UserError, RecursionError, *RENDER_ERRORS) as error:
            raise HTTPException(422, f"`{field}[{index}]`: {error}") from None
        if not len(ids):
            raise HTTPException(422, f"`{field}[{index}]`: it has no tokens.")
        encoded.append((ids, losses))
    return encoded
