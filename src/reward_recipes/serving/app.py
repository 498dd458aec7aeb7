"""The routes: /score for conversations, OpenRLHF's /get_reward, /info, /metrics and /health."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field, model_validator

from reward_recipes.chat.messages import TURN_MARKERS, UNREAD_TEXT, check_message, fakes_a_turn, has_content
from reward_recipes.clients.cache import cache_key
from reward_recipes.errors import UserError, first_line
from reward_recipes.packing.prefix_cache import PrefixCache
from reward_recipes.scoring.invalid import penalize_invalid
from reward_recipes.scoring.protocols import Rubric, Score, one_for_each
from reward_recipes.scoring.reward_model import ModelInput, RewardModel
from reward_recipes.serving import web
from reward_recipes.serving.batcher import Batcher
from reward_recipes.serving.queries import Query, QueryReader
from reward_recipes.tokens.encoding import encode_end
from reward_recipes.tokens.omissions import describe_dropped_parts
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.tokens.templates import RENDER_ERRORS

logger = logging.getLogger(__name__)
_LIST = Field(fail_fast=True)
OPENRLHF_CLIP = 10
"""OpenRLHF clips rewards to this size, unless its `--reward.clip_range` says otherwise."""
SECONDS_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
Prepare = Callable[[int], ModelInput]  # from the index of a request's entry


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 8 * 2**20
    queue: int = 4096  # conversations that wait or are being scored, where each criterion of a rubric counts as one
    cache_bytes: int | None = None  # of the prefix cache, which has a default for each device


class Message(BaseModel, extra="allow"):
    role: str = Field(pattern="^(system|developer|user|assistant|tool|ipython)$")
    content: Any = None

    @model_validator(mode="after")
    def _check_content(self) -> "Message":
        if not has_content(self.model_dump()):
            raise ValueError("its `content` is not text or a list of blocks. Give it text")
        return self


class Conversations(BaseModel, extra="forbid"):
    conversations: Annotated[list[Annotated[list[Message], Field(min_length=1), _LIST]], _LIST]
    tools: Annotated[list[list[dict[str, Any]] | None], _LIST] | None = None
    principles: Annotated[list[str | None], _LIST] | None = None
    rubrics: Annotated[list[Rubric | None], _LIST] | None = None


class Queries(BaseModel):
    query: Annotated[list[Annotated[str, Field(min_length=1)]], _LIST]
    prompts: list[Any] | None = None
    labels: list[Any] | None = None


class Service(Collector):
    """Every method but `_encode` runs on the event loop, so the counts need no lock."""

    def __init__(self, model: RewardModel, limits: Limits, policy_tokenizer: Any = None) -> None:
        self.model = model
        self.limits = limits
        self.low_reward = model.low_reward  # measured now, while no other thread runs the model
        print(_start_prefix_cache(model, limits.cache_bytes))
        self.batcher = Batcher(model)
        self.reader = QueryReader(model.tokenizer, policy_tokenizer)
        self.encoder = ThreadPoolExecutor(1)  # a tokenizer is not to be shared among threads
        self.waiting = 0
        self.counts: Counter[str] = Counter()
        described = {key: value for key, value in model.describe().items() if key != "model"}
        self.description = {"mean": 0.0, "deviation": 1.0} | described
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.seconds = Histogram(
            "reward_request_seconds", "Time to encode, wait and score", buckets=SECONDS_BUCKETS, registry=self.registry
        )

    @property
    def fingerprint(self) -> str:
        """A hash of everything that the rewards depend on."""
        return cache_key(self.description)

    async def info(self) -> dict[str, Any]:
        cache = self.model.prefix_cache
        return {
            "model": self.model.name,
            "rewards": self.description | {"weights": self.description["fingerprint"], "fingerprint": self.fingerprint},
            "limits": {"body_bytes": self.limits.body_bytes, "queue": self.limits.queue},
            "prefix_cache": {"bytes": cache.bytes, "tokens": cache.capacity} if cache else None,
            "counts": {"waiting": self.waiting, "rounds": self.batcher.rounds, **self.counts},
            "turn_markers": self.model.turn_markers,
            "low_reward": self.low_reward,
        }

    def collect(self) -> Iterator[Metric]:
        """Yield the figures of /metrics."""
        yield CounterMetricFamily("reward_conversations", "Conversations scored", self.counts["scored"])
        yield CounterMetricFamily("reward_tokens", "Tokens of those conversations", self.counts["tokens"])
        yield GaugeMetricFamily("reward_queue", "Conversations that wait or are being scored", self.waiting)
        events = CounterMetricFamily("reward_events", "Flagged conversations and failed requests", labels=["kind"])
        for kind in sorted(self.counts.keys() - {"scored", "tokens"}):
            events.add_metric([kind], self.counts[kind])
        yield events
        if cache := self.model.prefix_cache:
            yield CounterMetricFamily("reward_computed_tokens", "Tokens that the model ran on", cache.computed_tokens)
            yield CounterMetricFamily("reward_cache_hit_tokens", "Tokens read from the cache", cache.reused_tokens)
            yield GaugeMetricFamily("reward_cache_tokens", "Tokens in the prefix cache", cache.stored_tokens)
            yield GaugeMetricFamily("reward_cache_capacity_tokens", "Tokens that it can hold", cache.capacity)

    async def score(self, request: Request) -> dict[str, Any]:
        """Give the model's own rewards with their flags, and as `penalized_rewards` those that RL should use."""
        body = await web.read_body(request, Conversations)
        conversations = [[message.model_dump() for message in messages] for messages in body.conversations]
        for index, messages in enumerate(conversations):
            for message in messages:
                check_message(message, f"`conversations[{index}]`")
            if messages[-1]["role"] != "assistant":
                raise UserError(f"`conversations[{index}]`: it should end with the assistant's response.")
        tools = one_for_each(conversations, body.tools, "tools")
        principles = one_for_each(conversations, body.principles, "principles")
        rubrics = one_for_each(conversations, body.rubrics, "rubrics")
        rows = list(zip(conversations, tools, principles, rubrics, strict=True))
        sizes = [len(rubric) if rubric else 1 for rubric in rubrics]
        scores = await self._scores("conversations", lambda index: self.model.prepare(*rows[index]), sizes)
        names = ("tokens", "truncated", "attributes", "losses", "criteria")
        return {
            "rewards": [score.reward for score in scores],
            "penalized_rewards": penalize_invalid(scores, self.low_reward, rubrics),
            **{name: [getattr(score, name) for score in scores] for name in names},
            "fingerprint": self.fingerprint,
        }

    async def get_reward(self, request: Request) -> dict[str, Any]:
        """Give the rewards that RL should use. OpenRLHF sends one query at a time, so its group is not known."""
        body = await web.read_body(request, Queries)
        prompts = one_for_each(body.query, body.prompts, "prompts")
        one_for_each(body.query, body.labels, "labels")
        queries: list[Query] = []

        def prepare(index: int) -> ModelInput:
            prompt = prompts[index]
            query = self.reader.read(body.query[index], prompt if isinstance(prompt, str) else None)
            queries.append(query)
            model_input = self.model.prepare([*query.prompt, query.response], None, None, None)
            # Of the turns, only the last is the policy's.
            dropped = [kind for kind in model_input.dropped if kind != TURN_MARKERS]
            if fakes_a_turn([query.response], [*self.model.turn_markers, *query.markers]):
                dropped.append(TURN_MARKERS)
            return replace(model_input, dropped=dropped)

        scores = await self._scores("query", prepare, [1] * len(body.query))
        # None may be named `truncated`, which would replace OpenRLHF's own log of that name.
        counts = {
            "other_template": sum(query.is_foreign for query in queries),
            "other_ending": sum(not query.is_finished for query in queries),
            "turn_markers": sum(TURN_MARKERS in score.losses for score in scores),
            "unread_text": sum(UNREAD_TEXT in score.losses for score in scores),
            "too_long": sum(score.truncated for score in scores),
            "beyond_clip_range": sum(score.is_valid and abs(score.reward) > OPENRLHF_CLIP for score in scores),
        }
        clipped = f"A reward lies beyond ±{OPENRLHF_CLIP}, where OpenRLHF clips it by default. Serve with --normalise."
        self._note("beyond_clip_range", counts["beyond_clip_range"], clipped)
        rewards = penalize_invalid(scores, self.low_reward)
        logs = {name: count / max(len(scores), 1) for name, count in counts.items()}
        return {"rewards": rewards, "scores": rewards, "extra_logs": logs}

    async def _scores(self, field: str, prepare: Prepare, sizes: list[int]) -> list[Score]:
        """Encode and score a request, which joins a batch only once all of it has been encoded.

        `sizes` has the number of sequences for each of its entries.
        """
        count = sum(sizes)
        limit = self.limits.queue
        if count > limit:
            raise HTTPException(413, f"`{field}` needs {count:,} places in a queue of {limit:,}. Send fewer.")
        if self.waiting + count > limit:
            advice = "OpenRLHF crashes if five tries give it no reward. Raise --max-queue."
            self._note("refused", 1, f"A request was refused, because the queue of {limit:,} is full. {advice}")
            raise HTTPException(429, f"The queue of {limit:,} conversations is full. Try again.", {"Retry-After": "1"})
        self.waiting += count
        try:
            with self.seconds.time():
                encoding = self.encoder.submit(self._encode, field, prepare, len(sizes))
                inputs, sequences = await asyncio.wrap_future(encoding)
                prompts = [each.prompt for each in inputs for _ in each.texts]
                scores = self.model.combine(inputs, await asyncio.wrap_future(self.batcher.submit(sequences, prompts)))
        except (UserError, RuntimeError, IndexError) as error:
            logger.error("A request could not be scored: %s", error)
            self.counts["failed"] += 1
            raise HTTPException(500, f"The model could not score `{field}`: {error}") from None
        finally:
            self.waiting -= count
        self._count(scores)
        return scores

    def _encode(self, field: str, prepare: Prepare, count: int) -> tuple[list[ModelInput], list[Ids]]:
        config = self.model.config
        inputs = []
        sequences = []
        for index in range(count):
            try:
                model_input = prepare(index)
            except (UserError, RecursionError, *RENDER_ERRORS) as error:
                raise HTTPException(422, f"`{field}[{index}]`: {error}") from None
            encoded = [encode_end(config.tokenizer, text, config.max_length) for text in model_input.texts]
            if not all(map(len, encoded)):
                raise HTTPException(422, f"`{field}[{index}]`: it has no tokens.")
            inputs.append(model_input)
            sequences += encoded
        return inputs, sequences

    def _count(self, scores: list[Score]) -> None:
        self.counts["scored"] += len(scores)
        self.counts["tokens"] += sum(score.tokens for score in scores)
        too_long = f"A conversation has over {self.model.config.max_length:,} tokens. RL never rewards it."
        self._note("truncated", sum(score.truncated for score in scores), too_long)
        for kind, count in Counter(kind for score in scores for kind in score.losses).items():
            self._note(kind, count, next(describe_dropped_parts({kind: count}, "conversations of a request")))

    def _note(self, name: str, count: int, message: str) -> None:
        """Count an event, and warn at the first, the tenth, the hundredth and so on."""
        before = self.counts[name]
        total = self.counts[name] = before + count
        has_more_digits = len(str(total)) > len(str(before))
        if count and (before == 0 or has_more_digits):
            logger.warning("warning: %s (%d so far)", message, total)


def build_app(service: Service, host: str, token: str | None) -> FastAPI:
    app = web.guarded_app(host, token, public=["/health"], max_body_size=service.limits.body_bytes)
    app.exception_handler(UserError)(lambda _, error: JSONResponse({"detail": str(error)}, 422))
    app.get("/health")(lambda: {"status": "ok"})
    app.get("/info")(service.info)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)

    app.post("/score")(service.score)
    app.post("/get_reward")(service.get_reward)
    return app


def _start_prefix_cache(model: RewardModel, max_bytes: int | None) -> str:
    """Give the model a prefix cache if it can use one, and return a line that says so."""
    if max_bytes == 0:
        return "The prefix cache is off."
    if not model.packed or model.unpacks:
        return "The prefix cache is off, because the model needs padded batches, as linear attention and Mamba do."
    try:
        cache = model.prefix_cache = PrefixCache(model.model, model.device, max_bytes)
    except RuntimeError as error:
        raise UserError(f"The prefix cache cannot be reserved ({first_line(error)}). Lower --cache-gib.") from None
    return f"The prefix cache holds {cache.capacity:,} tokens, in {cache.bytes / 2**30:.2g} GiB."
