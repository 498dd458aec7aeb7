"""The choices that `prep` takes, and the error that asks for more of them."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from reward_recipes.data.files.rows import ALIASES, normalize_column_name, standard_name
from reward_recipes.errors import UserError, raise_together, suggestion

_CHOICES = {
    "kind": ("pairs", "ratings", "binary"),
    "positive": ("first", "second"),
    "order": ("best-first", "worst-first"),
    "best": ("highest", "lowest"),
    "drop": ("duplicates", "contradictions", "empty", "repeated-roles", "shared-prompts", "benchmark"),
}
_GRADED_LABEL = re.compile(r"(.+)=\s*([+-]?\d+(?:\.\d+)?)")
_FLAGS = {"columns": "--column", "benchmarks": "--benchmark"}  # Any other has its option's name.
_WITH_COMMAS = ("labels", "attributes", "margins")

Suggestions = dict[str, dict[str, Any]]
"""The answers to a question about the data: what each says of the data -> its changes to the options."""


class AmbiguousDataError(UserError):
    """The data can be read in more than one way. With `shows_fields`, an answer may also lie in a column not named."""

    def __init__(self, message: str, suggestions: Suggestions | None = None, shows_fields: bool = False) -> None:
        super().__init__(message)
        self.suggestions = suggestions or {}
        self.shows_fields = shows_fields


def ignoring(column: str) -> Suggestions:
    return {f"`{column}` does not matter": {"ignore": [column]}}


@dataclass(frozen=True)
class Options:
    """How to read and prepare data. Each field is the flag of `reward-recipes prep` that has its name."""

    kind: str | None = None  # "pairs", "ratings" or "binary"; by default, what the source holds
    columns: Mapping[str, str] = field(default_factory=dict)
    """Our name -> the file's, or a path such as `a.0.b` or `a.*.b`. An empty name leaves our column unread."""
    labels: Sequence[str] = ()
    """The values for the first response, the second and a tie; for yes and no; or each as `VALUE=STRENGTH`."""
    positive: str | None = None  # the response that a positive number favours: "first" or "second"
    order: str | None = None  # of a list of responses without scores: "best-first" or "worst-first"
    attributes: Sequence[str] = ()
    pairs_from: str | None = None  # the attribute whose differences turn ratings into pairs
    margins: Mapping[float, float] = field(default_factory=dict)  # strength -> margin
    default_strength: float | None = None
    no_strength: bool = False
    validation_share: float | None = None  # 0.05 where one has to be split off
    seed: int = 0
    split_like: str | None = None
    skip_invalid: bool = False
    drop: Sequence[str] = ()
    benchmarks: Sequence[str] = ()
    tokenizer: str | None = None
    max_length: int | None = None
    encoding: str | None = None  # of the text files, where it is not UTF-8, UTF-16 or Windows-1252
    ignore: Sequence[str] = ()  # columns to leave unread, however much they seem to matter
    take: Mapping[str, int] = field(default_factory=dict)  # a source's name -> how many training rows it gives
    transform: Callable[[dict[str, Any]], Any] | None = None
    """Called on each row before anything else reads it. It returns a row, several, or None. It has no flag."""
    best: str | None = None  # the better end of a rating: "highest" or "lowest"
    weigh_prompts: bool = False  # whether to write weights by which every prompt counts equally
    from_flags: bool = field(default=False, repr=False, compare=False)
    """Whether they came from a command line, so that messages name flags and not keywords."""

    def __post_init__(self) -> None:
        for name in ("labels", "attributes", "drop", "benchmarks", "ignore"):
            if isinstance(getattr(self, name), str):  # which would be read letter by letter
                object.__setattr__(self, name, [getattr(self, name)])
        object.__setattr__(self, "labels", tuple(map(str, self.labels)))
        raise_together(list(self._problems()), "prep")

    def as_dict(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.compare}

    def non_default(self) -> dict[str, Any]:
        return {name: value for name, value in self.as_dict().items() if value}

    def updated(self, keywords: Mapping[str, Any]) -> "Options":
        for name in keywords.keys() - self.as_dict().keys():
            raise UserError(f"There is no option `{name}`.{suggestion(name, self.as_dict())}")
        return replace(self, **keywords)

    def with_suggestion(self, changes: dict[str, Any]) -> "Options":
        """Return the options with these changes. Their `columns` and `ignore` are added to the present ones."""
        columns = changes.get("columns", {})
        earlier = {ours: theirs for ours, theirs in self.columns.items() if theirs not in columns.values()}
        merged = {"columns": earlier | columns, "ignore": (*self.ignore, *changes.get("ignore", ()))}
        return replace(self, **(changes | merged))

    def spell(self, name: str, value: Any = None) -> str:
        """Return an option for a message, as its user would type it: `--ignore split` or `ignore='split'`."""
        if value is not None:
            return f"`{self.spell_all({name: value})}`"
        return _flag(name) if self.from_flags else f"`{name}`"

    def spell_all(self, values: Mapping[str, Any]) -> str:
        if self.from_flags:
            return shlex.join(word for name, value in values.items() for word in _flag_words(name, value))
        as_lists = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        return ", ".join(f"{name}={value!r}" for name, value in as_lists.items())

    @property
    def wanted_kind(self) -> str | None:
        """The kind of rows to read, in a source that has several."""
        return "ratings" if self.pairs_from or self.attributes else self.kind

    def nested_paths(self) -> list[str]:
        """Return the names of the user's columns that the options mention. Any of them may be a path."""
        return [name for name in (*self.columns.values(), *self.attributes, self.pairs_from) if name]

    def graded_labels(self) -> dict[str, float]:
        """Return each label's signed strength, if the labels are given as `VALUE=STRENGTH`."""
        matches = [match for label in self.labels if (match := _GRADED_LABEL.fullmatch(label))]
        if len(matches) < len(self.labels):
            return {}
        return {match[1]: float(match[2]) if "." in match[2] else int(match[2]) for match in matches}

    def _problems(self) -> Iterator[str]:
        spell = self.spell
        for name, allowed in _CHOICES.items():
            for value in self.drop if name == "drop" else [getattr(self, name)]:
                if value not in (None, *allowed):
                    yield f"{spell(name)} takes {' or '.join(allowed)}, not `{value}`."
        for name in self.columns:
            if name not in (standard_name(name), "label"):
                nearest = suggestion(name, [*ALIASES, "response_1"])
                yield f"{spell('columns')}: `{name}` is not a column that prep reads.{nearest}"
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            yield f"{spell('encoding')}: there is no encoding `{self.encoding}`. Give one such as cp1251 or gbk."
        distinct = len(set(map(normalize_column_name, self.graded_labels() or self.labels)))
        if distinct < len(self.labels) or distinct == 1:
            yield f"{spell('labels')} takes different values: FIRST,SECOND[,TIE], or each as VALUE=STRENGTH."
        if self.validation_share is not None and not 0 < self.validation_share < 1:
            yield f"{spell('validation_share')} must lie between 0 and 1."
        if self.default_strength is not None and not 0 < self.default_strength < math.inf:
            yield f"{spell('default_strength')} must be above 0."
        for name in ("margins", "take"):
            if any(not 0 <= value < math.inf for value in getattr(self, name).values()):
                yield f"{spell(name)} must not be negative."
        if self.no_strength and (self.default_strength or self.margins):
            yield f"{spell('no_strength')} cannot go with {spell('default_strength')} or {spell('margins')}."
        if "benchmark" in self.drop and not self.benchmarks:
            yield f"{spell('drop', 'benchmark')} needs {spell('benchmarks')}."
        if self.max_length is not None and not self.tokenizer:
            yield f"{spell('max_length')} needs {spell('tokenizer')}."
        if self.pairs_from and (self.kind not in (None, "pairs") or self.attributes):
            yield f"{spell('pairs_from')} makes pairs. Leave out {spell('kind')} and {spell('attributes')}."


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def _flag_words(name: str, value: Any) -> list[str]:
    if value is True:
        return [_flag(name)]
    if isinstance(value, Mapping):
        items = [f"{key}={item}" for key, item in value.items()]
    else:
        items = list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
    if name in _WITH_COMMAS:
        items = [",".join(items)]
    return [word for item in items for word in (_flag(name), item)]
