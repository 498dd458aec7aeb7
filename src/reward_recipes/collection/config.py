"""The keys of a config for `collect`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, PositiveInt, ValidationError

from reward_recipes.clients.generator import Generator, Settings
from reward_recipes.clients.judge import Judge, read_rubric
from reward_recipes.errors import UserError, describe_validation_error, raise_together, suggestion
from reward_recipes.storage.settings import read_yaml
from reward_recipes.storage.shipped import starter_folder

Step = Literal["prompts", "responses", "filter", "label"]
STEPS: tuple[str, ...] = get_args(Step)
RUBRIC = Path("collect_configs/rubric.md")
Grade = Annotated[int, Field(ge=1, le=5)]
FilePath = Annotated[str, Field(min_length=1), AfterValidator(lambda text: os.path.expanduser(text))]  # noqa: PTH111


class Prompts(Settings):
    sample: PositiveInt | None = None
    category: str | None = None  # The column. Default: `category`, if there is one.
    current: str | None = None
    strong: str | None = None
    reward_model: str | None = None
    epsilon: float = 0.0


class Responses(Settings):
    models: list[str] = Field(min_length=1, max_length=32)
    samples: int = Field(default=1, ge=1, le=8)
    pairs: PositiveInt = 1
    max_similarity: float = Field(default=0.9, ge=0, le=1)
    keep_cut_off: bool = False


class Filter(Settings):
    judge: str
    rubric: FilePath = str(RUBRIC)
    attempts: int = Field(default=3, ge=1, le=10)
    keep: dict[Grade, list[Grade]] = {1: [2, 3, 4], 2: [3, 4, 5], 3: [4, 5], 4: [5]}
    """A grade, and those beside which it is kept, in either order."""


class Label(Settings):
    votes: int = Field(default=3, ge=1, le=20)
    validation_share: float = Field(default=0.05, ge=0, lt=1)


class Config(Settings):
    input: FilePath
    output_dir: FilePath
    seed: int = 0
    max_calls: Annotated[int, Field(ge=0)] | None = None
    skip: list[Step] = []
    models: dict[str, Generator] = {}
    prompts: Prompts = Prompts()
    responses: Responses | None = None
    filter: Filter | None = None
    label: Label = Label()

    def named_models(self) -> list[tuple[str, str]]:
        """Return each key that names a model, with that name."""
        named = [("prompts.current", self.prompts.current), ("prompts.strong", self.prompts.strong)]
        named += [("responses.models", name) for name in self.responses.models] if self.responses else []
        named += [("filter.judge", self.filter.judge)] if self.filter else []
        return [(key, name) for key, name in named if name is not None]

    def judge(self) -> Judge:
        assert self.filter is not None
        path = Path(self.filter.rubric)
        generator = self.models[self.filter.judge].with_default_temperature(0.0)
        # So that a config copied on its own still runs.
        rubric = read_rubric(starter_folder() / path if path == RUBRIC and not path.exists() else path)
        return Judge(self.filter.judge, generator, rubric, self.filter.attempts)


def read_config(path: Path, skip: Sequence[str] = ()) -> Config:
    values = {key: value for key, value in read_yaml(path).items() if value is not None}
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise_together([describe_validation_error(detail) + _hint(detail) for detail in error.errors()], str(path))
    config = config.model_copy(update={"skip": [*config.skip, *skip]})
    raise_together(list(_conflicts(config)), str(path))
    return config


def read_judge(path: Path) -> Judge:
    config = read_config(path, skip=STEPS)
    if config.filter is None:
        raise UserError(f"{path} names no judge. Add a `filter` section with a `judge`.")
    return config.judge()


def _hint(detail: Any) -> str:
    if detail["type"] != "extra_forbidden":
        return ""
    *parents, key = detail["loc"]
    sections = {"models": Generator, "prompts": Prompts, "responses": Responses, "filter": Filter, "label": Label}
    section: Any = sections[parents[0]] if parents else Config
    return suggestion(str(key), section.model_fields) or " `reward-recipes docs collecting` lists the keys."


def _conflicts(config: Config) -> Iterator[str]:
    prompts = config.prompts
    responses = config.responses
    if unknown := [(key, name) for key, name in config.named_models() if name not in config.models]:
        for key, name in unknown:
            yield f"`{key}` names `{name}`, which is not under `models`.{suggestion(name, config.models) or ' Add it.'}"
        return
    for step in ("responses", "filter"):
        if getattr(config, step) is None and step not in config.skip:
            yield f"`{step}` is missing. Add that section, or `skip: [{step}]`."
    compared = [prompts.current, prompts.strong, prompts.reward_model]
    if not all(compared) and (any(compared) or "epsilon" in prompts.model_fields_set):
        yield "`prompts` compares answers only with all of `current`, `strong` and `reward_model`. Give all, or none."
    elif prompts.current and prompts.current == prompts.strong:
        yield "`prompts.current` and `prompts.strong` are one model, which cannot lead itself. Name two."
    if responses:
        origins = sum(1 if config.models[name].is_greedy else responses.samples for name in set(responses.models))
        if (possible := origins * (origins - 1) // 2) < responses.pairs:
            yield f"`responses` can make {possible} pairs a prompt, not {responses.pairs}. Add `models` or `samples`."
