"""A model that writes text, its settings, and what it writes."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

from reward_recipes.chat.messages import drop_nulls, split_reasoning
from reward_recipes.clients.http import check_address, is_address
from reward_recipes.errors import UserError

LOCAL_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "max_tokens": 1024}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Generator(Settings):
    """With `url`, a model behind an OpenAI-compatible endpoint. Without, a folder or hub id that is loaded here."""

    model: str = Field(min_length=1)
    system: str | None = None
    # An endpoint is sent only those that are set, since providers refuse what they do not support.
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    concurrency: int = Field(default=8, ge=1, le=1024)  # requests in flight, or for a local model the size of a batch

    url: str | None = None
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    timeout: float = Field(default=300, gt=0, le=86400)
    retries: int = Field(default=6, ge=0, le=100)
    extra: dict[str, JsonValue] = {}  # Further fields of each request. A null takes one out.

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        try:
            check_address(url or "http://localhost")
        except UserError as error:
            raise ValueError(str(error)) from None
        return url

    @model_validator(mode="after")
    def _check_place(self) -> "Generator":
        if is_address(self.model):
            raise ValueError("`model` is the model's name. Give the address as `url`.")
        if not self.url and (unused := self.model_fields_set & {"api_key_env", "timeout", "retries", "extra"}):
            raise ValueError(f"`{min(unused)}` takes effect only with `url`. Give that, or remove it.")
        if taken := self.extra.keys() & {"model", "messages", "n", "stream"}:
            raise ValueError(f"`extra` cannot set `{min(taken)}`. Remove it.")
        return self

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling settings that are sent to the endpoint, or that the local model is run with."""
        settings = self.model_dump(include=set(LOCAL_DEFAULTS), exclude_none=True)
        if not self.url:
            return LOCAL_DEFAULTS | settings
        names = (*LOCAL_DEFAULTS, "max_completion_tokens")
        return drop_nulls(settings | {name: self.extra[name] for name in names if name in self.extra})

    @property
    def is_greedy(self) -> bool:
        return self.sampling.get("temperature") == 0

    @property
    def described(self) -> dict[str, Any]:
        """What is recorded beside a response."""
        return self.model_dump(include={"model", "system"}, exclude_none=True) | self.sampling

    def with_default_temperature(self, temperature: float) -> "Generator":
        """Return it with this temperature, unless it sets one. A server that refuses it is then asked without."""
        if self.temperature is not None:
            return self
        return self.model_construct(self.model_fields_set, **dict(self) | {"temperature": temperature})

    def identity(self) -> dict[str, Any]:
        """Return all that a reply depends on, apart from its prompt. A local model is known by its files."""
        if self.url:
            settings = self.model_dump(include={"model", "system", "extra", *LOCAL_DEFAULTS}, exclude_none=True)
            return settings | {"url": self.url.rstrip("/")}
        from reward_recipes.models.loading import check_is_policy
        from reward_recipes.models.source import find_model

        source = find_model(self.model)
        check_is_policy(source)
        return self.described | {"model": source.fingerprint(), "template": source.settings_hash()}


@dataclass(frozen=True)
class Reply:
    text: str
    finished: bool = True  # False if `max_tokens`, a provider's filter or anything else cut it off
    prompt_tokens: int = 0
    completion_tokens: int = 0
    pending: bool = False  # a dry run's stand-in for a call that is still to be made
    reasoning: str = ""  # what the server returned apart from the text
    cut_off_by: str = ""  # the server's `finish_reason`, if that is not the length

    def with_reasoning_apart(self) -> "Reply":
        """Move a thought that opens the text to `reasoning`. If it never ends, there is no answer."""
        thought, answer = split_reasoning(self.text)
        return replace(self, text=answer, reasoning=self.reasoning or thought)
