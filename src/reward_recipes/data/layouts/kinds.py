"""Whether a source holds pairs, ratings or binary labels, and the reader for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reward_recipes.data.files.columns import GOOD_QUALITIES, RANK_WORDS, SCORE_WORDS, words_in
from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts.binary import binary_columns, binary_examples, is_plainly_a_label
from reward_recipes.data.layouts.cells import holds_one_response
from reward_recipes.data.layouts.examples import Example
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, Suggestion
from reward_recipes.data.layouts.pairs import holds_pairs, pair_examples
from reward_recipes.data.layouts.ratings import (
    Attribute,
    find_attributes,
    numeric_columns,
    pairs_from_ratings,
    rating_examples,
)
from reward_recipes.data.layouts.row_reader import RowReader
from reward_recipes.data.prepared import noun_for
from reward_recipes.errors import UserError

_ONLY_FOR = {
    **dict.fromkeys(("margins", "default_strength", "no_strength"), ("pairs",)),
    "attributes": ("ratings",),
    "weigh_prompts": ("pairs", "binary"),
}


@dataclass(frozen=True)
class ExampleReader:
    """How the rows of some sources become examples."""

    kind: str  # of the examples
    attributes: Sequence[Attribute] = ()  # of ratings, or the one rating that pairs are made from

    def examples(self, source: DataSource, reader: RowReader) -> Iterator[Example]:
        if self.kind == "binary":
            return binary_examples(source, reader)
        if not self.attributes:
            return pair_examples(source, reader)
        ratings = rating_examples(source, reader, self.attributes)
        return ratings if self.kind == "ratings" else pairs_from_ratings(ratings, self.attributes[0])


def kind_to_locate(options: Options) -> str | None:
    """Return the kind of files to look for, in a folder that has several."""
    return "ratings" if options.pairs_from or options.attributes else options.kind


def choose_reader(sources: Sequence[DataSource], reader: RowReader) -> ExampleReader:
    """Return the reader for the kind that the options name, or else for what the sources hold."""
    options = reader.options
    example_reader = _example_reader(sources, reader)
    for name, kinds in _ONLY_FOR.items():
        if getattr(options, name) and example_reader.kind not in kinds:
            raise UserError(f"{options.spell(name)} does not apply to {noun_for(example_reader.kind)}. Leave it out.")
    return example_reader


def _example_reader(sources: Sequence[DataSource], reader: RowReader) -> ExampleReader:
    options = reader.options
    first_rows = [reader.first_rows(source) for source in sources]
    kinds = [_kind_of(rows, options) for rows in first_rows]
    named_kinds = {kind: source.name for kind, source in zip(kinds, sources, strict=True) if kind}
    if len(named_kinds) > 1:
        held = ", and ".join(f"{name} holds {noun_for(kind)}" for kind, name in named_kinds.items())
        raise UserError(f"The sources are of different kinds: {held}. Prepare each kind into a folder of its own.")
    if options.pairs_from:
        return ExampleReader("pairs", find_attributes(sources, reader))
    asked = options.kind or kind_to_locate(options)
    kind = asked if asked in ("ratings", "binary") else kinds[0] or "pairs"
    attributes = find_attributes(sources, reader) if kind == "ratings" else []
    if len(attributes) == 1 and attributes[0].is_rank and asked != "ratings":
        kind = "pairs"  # A rank says nothing outside its own prompt.
    if asked == "pairs" and kind != "pairs":
        row = first_rows[0][0]
        names = [attribute.name for attribute in attributes]
        names = names or [row.header(name) for name in binary_columns(first_rows[0], options, digits=False)]
        suggestions = [Suggestion(f"`{name}` decides", {"pairs_from": name}) for name in names]
        raise AmbiguousDataError(f"{row.where} judges one response, and is not a pair.", suggestions)
    return ExampleReader(kind, attributes)


def _kind_of(rows: Sequence[Row], options: Options) -> str | None:
    """Return what the first rows of a source hold, or None if they are in no layout of ours."""
    if rows and holds_pairs(rows[0]) and "response" not in options.columns:
        return "pairs"
    if not rows or not holds_one_response(rows[0]):
        return None
    asked = kind_to_locate(options)
    if asked in ("ratings", "binary"):
        return asked
    return "binary" if _holds_binary_labels(rows, options) else "ratings"


def _holds_binary_labels(rows: Sequence[Row], options: Options) -> bool:
    """Whether a yes or no is the label. Beside numbers it may be a mere flag, and beside a thumb those may be times."""
    columns = binary_columns(rows, options, digits=False)
    if not columns:
        return False
    if options.labels or "label" in options.columns or any(row.has("principle") for row in rows):
        return True
    _, numeric = numeric_columns(rows, options)
    numeric = [name for name in numeric if name not in ("label", "weight")]
    if any((SCORE_WORDS | RANK_WORDS | GOOD_QUALITIES) & set(words_in(name)) for name in numeric):
        return False
    return not numeric or any(is_plainly_a_label(row, column) for row in rows for column in columns)


def read_examples(sources: Sequence[DataSource], reader: RowReader) -> Iterator[Example]:
    example_reader = choose_reader(sources, reader)
    for source in sources:
        yield from example_reader.examples(source, reader)
