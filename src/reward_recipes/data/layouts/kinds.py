"""Whether the sources hold pairs, ratings or binary labels, and their examples of that kind."""

from collections.abc import Iterator, Sequence

from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts import single
from reward_recipes.data.layouts.cells import holds_one_response
from reward_recipes.data.layouts.options import AmbiguousDataError, Options
from reward_recipes.data.layouts.pairs import PairReader, holds_pairs
from reward_recipes.data.layouts.row_reader import Example, RowReader
from reward_recipes.data.prepared import noun_for
from reward_recipes.errors import UserError

_ONLY_FOR = {
    **dict.fromkeys(("margins", "default_strength", "no_strength"), ("pairs",)),
    "attributes": ("ratings",),
    "weigh_prompts": ("pairs", "binary"),
}


def read_examples(reader: RowReader) -> Iterator[Example]:
    """Yield the examples of the kind that the options name, or else that the sources hold, and set `reader.kind`."""
    options = reader.options
    attributes = _choose_kind(reader)
    for name, kinds in _ONLY_FOR.items():
        if getattr(options, name) and reader.kind not in kinds:
            raise UserError(f"{options.spell(name)} does not apply to {noun_for(reader.kind)}. Leave it out.")
    for source in reader.sources:
        if reader.kind == "binary":
            yield from single.binary_examples(source, reader)
        elif reader.kind == "ratings":
            reader.attributes = {attribute.name: attribute.lowest_is_best for attribute in attributes}
            yield from single.rating_examples(source, reader, attributes)
        elif attributes:
            yield from single.pairs_from_ratings(single.rating_examples(source, reader, attributes), attributes[0])
        else:
            yield from PairReader(reader).examples(source)


def _choose_kind(reader: RowReader) -> list[single.Attribute]:
    """Set `reader.kind`. Return the attributes of ratings, or the one rating that pairs are made from."""
    options = reader.options
    first_rows = [reader.first_rows(source) for source in reader.sources]
    kinds = [_kind_of(rows, options) for rows in first_rows]
    named_kinds = {kind: source.name for kind, source in zip(kinds, reader.sources, strict=True) if kind}
    if len(named_kinds) > 1:
        held = ", and ".join(f"{name} holds {noun_for(kind)}" for kind, name in named_kinds.items())
        raise UserError(f"The sources are of different kinds: {held}. Prepare each kind into a folder of its own.")
    if options.pairs_from:
        return single.find_attributes(reader)
    asked = options.kind or options.wanted_kind
    reader.kind = asked if asked in ("ratings", "binary") else kinds[0] or "pairs"
    attributes = single.find_attributes(reader) if reader.kind == "ratings" else []
    if len(attributes) == 1 and attributes[0].is_rank and asked != "ratings":
        reader.kind = "pairs"  # A rank says nothing outside its own prompt.
    if asked == "pairs" and reader.kind != "pairs":
        row = first_rows[0][0]
        names = [attribute.name for attribute in attributes]
        names = names or [row.header(name) for name in single.binary_columns(first_rows[0], options, digits=False)]
        suggestions = {f"`{name}` decides": {"pairs_from": name} for name in names}
        raise AmbiguousDataError(f"{row.where} judges one response, and is not a pair.", suggestions)
    return attributes


def _kind_of(rows: Sequence[Row], options: Options) -> str | None:
    """Return what the first rows of a source hold, or None if they are in no layout of ours."""
    if rows and holds_pairs(rows[0]) and "response" not in options.columns:
        return "pairs"
    if not rows or not ("response" in rows[0].values or holds_one_response(rows[0])):
        return None
    if options.wanted_kind in ("ratings", "binary"):
        return options.wanted_kind
    return "binary" if single.holds_binary_labels(rows, options) else "ratings"
