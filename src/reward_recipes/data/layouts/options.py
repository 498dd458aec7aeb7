"""The choices that `prep` takes, and the error that asks for more of them."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from reward_recipes.data.files.columns import ALIASES, standard_name
from reward_recipes.data.files.rows import normalize_column_name
from reward_recipes.errors import UserError, raise_together, suggestion

KINDS = ("pairs", "ratings", "binary")
DROPS = ("duplicates", "contradictions", "empty", "repeated-roles", "shared-prompts", "benchmark")
_GRADED_LABEL = re.compile(r"(.+)=\s*([+-]?\d+(?:\.\d+)?)")
_FLAGS = {"columns": "--column", "benchmarks": "--benchmark"}  # Any other has its option's name.
_WITH_COMMAS = ("labels", "attributes", "margins")


@dataclass(frozen=True)
class Suggestion:
    """One answer to a question about the data."""

    meaning: str  # what the user says of the data by choosing it, unless an example says that better
    changes: dict[str, Any]  # to the options

    def applied_to(self, options: "Options") -> "Options":
        columns = self.changes.get("columns", {})
        earlier = {ours: theirs for ours, theirs in options.columns.items() if theirs not in columns.values()}
        merged = {"columns": earlier | columns, "ignore": (*options.ignore, *self.changes.get("ignore", ()))}
        return replace(options, **(self.changes | merged))


def ignoring(column: str) -> Suggestion:
    return Suggestion(f"`{column}` does not matter", {"ignore": [column]})


class AmbiguousDataError(UserError):
    """The data can be read in more than one way. With `shows_fields`, an answer may also lie in a column not named."""

    def __init__(self, message: str, suggestions: Sequence[Suggestion] = (), shows_fields: bool = False) -> None:
        super().__init__(message)
        self.shows_fields = shows_fields
        self.suggestions = suggestions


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
        raise_together([*self._unknown_values(), *self._values_out_of_range(), *self._conflicts()], "prep")

    def as_dict(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.compare}

    def non_default(self) -> dict[str, Any]:
        return {name: value for name, value in self.as_dict().items() if value}

    def updated(self, keywords: Mapping[str, Any]) -> "Options":
        for name in keywords.keys() - self.as_dict().keys():
            raise UserError(f"There is no option `{name}`.{suggestion(name, self.as_dict())}")
        return replace(self, **keywords)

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

    def nested_paths(self) -> list[str]:
        """Return the names of the user's columns that the options mention. Any of them may be a path."""
        return [name for name in (*self.columns.values(), *self.attributes, self.pairs_from) if name]

    def graded_labels(self) -> dict[str, float]:
        """Return each label's signed strength, if the labels are given as `VALUE=STRENGTH`."""
        matches = [match for label in self.labels if (match := _GRADED_LABEL.fullmatch(label))]
        if len(matches) < len(self.labels):
            return {}
        return {match[1]: float(match[2]) if "." in match[2] else int(match[2]) for match in matches}

    def _unknown_values(self) -> Iterator[str]:
        choices = {
            "kind": ([self.kind], KINDS),
            "positive": ([self.positive], ("first", "second")),
            "order": ([self.order], ("best-first", "worst-first")),
            "best": ([self.best], ("highest", "lowest")),
            "drop": (self.drop, DROPS),
        }
        for name, (values, allowed) in choices.items():
            for value in values:
                if value is not None and value not in allowed:
                    yield f"{self.spell(name)} takes {' or '.join(allowed)}, not `{value}`."
        for name in self.columns:
            if name not in (standard_name(name), "label"):
                nearest = suggestion(name, [*ALIASES, "response_1"])
                yield f"{self.spell('columns')}: `{name}` is not a column that prep reads.{nearest}"
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            yield f"{self.spell('encoding')}: there is no encoding `{self.encoding}`. Give one such as cp1251 or gbk."

    def _values_out_of_range(self) -> Iterator[str]:
        distinct = len(set(map(normalize_column_name, self.graded_labels() or self.labels)))
        if distinct < len(self.labels) or distinct == 1:
            yield f"{self.spell('labels')} takes different values: FIRST,SECOND[,TIE], or each as VALUE=STRENGTH."
        if self.validation_share is not None and not 0 < self.validation_share < 1:
            yield f"{self.spell('validation_share')} must lie between 0 and 1."
        if self.default_strength is not None and not 0 < self.default_strength < math.inf:
            yield f"{self.spell('default_strength')} must be above 0."
        if any(not 0 <= margin < math.inf for margin in self.margins.values()):
            yield f"{self.spell('margins')} must not be negative."
        if any(count < 0 for count in self.take.values()):
            yield f"{self.spell('take')} must not be negative."

    def _conflicts(self) -> Iterator[str]:
        spell = self.spell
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
