"""How much each source and each prompt counts in training, and the audit of each source of a mix."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from reward_recipes.chat.messages import digest
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.prep.audit import Entry, balance, by_strength
from reward_recipes.data.prepared import SPLITS
from reward_recipes.errors import UserError, suggestion

MAX_REPEATS = 100
OTHER_SCALE = 2.0  # the ratio of two sources' greatest strengths from which they are on different scales


def source_names(sources: Sequence[str]) -> list[str]:
    """Return each one's last part, such as its file's name, or all of it where that would be ambiguous."""
    short = [Path(source.partition("@")[0]).name for source in sources]
    return [name if short.count(name) == 1 else source for name, source in zip(short, sources, strict=True)]


def take(entries: list[Entry], sources: Sequence[str], options: Options) -> None:
    """Give each source in `options.take` that many training rows, and its ties in the same proportion."""
    names = source_names(sources)
    for name, count in options.take.items():
        option = options.spell("take", {name: count})
        named = [n for n, source in enumerate(sources) if name in (source, names[n], Path(names[n]).stem)]
        if len(named) != 1:
            raise UserError(f"{option}: name one of {', '.join(names)}.{suggestion(name, names)}")
        in_train = [entry for entry in entries if entry.source == named[0] and entry.split == "train"]
        rows = [entry for entry in in_train if not entry.is_tie]
        ties = [entry for entry in in_train if entry.is_tie]
        if count > MAX_REPEATS * len(rows):
            raise UserError(f"{option} is over {MAX_REPEATS} times its {len(rows):,} rows. Take fewer.")
        _draw(rows, count, options.seed)
        _draw(ties, round(len(ties) * count / max(len(rows), 1)), options.seed)


def _draw(entries: list[Entry], count: int, seed: int) -> None:
    """Take all entries as often as they fit into `count`, and draw the rest."""
    entries.sort(key=lambda entry: digest(f"{seed}{b''.join([entry.context, *entry.responses]).hex()}"))
    whole_rounds, remainder = divmod(count, max(len(entries), 1))
    for rank, entry in enumerate(entries):
        entry.copies = whole_rounds + 1 if rank < remainder else whole_rounds
        entry.dropped = None if entry.copies else "not taken"


def weigh_prompts(entries: list[Entry]) -> None:
    """Give the decided rows of every prompt the same total weight, with a mean of 1 over each split.

    A tie gets the weight that it would have if all of its prompt's comparisons were decided.
    """
    for split in SPLITS:
        in_split = [entry for entry in entries if entry.split == split]
        decided = Counter(entry.prompt for entry in in_split if not entry.is_tie)
        with_ties = Counter(entry.prompt for entry in in_split)
        copies = [entry.copies for entry in in_split if not entry.is_tie]
        total = sum(entry.copies / decided[entry.prompt] for entry in in_split if not entry.is_tie)
        for entry in in_split:
            rows_of_prompt = with_ties[entry.prompt] if entry.is_tie else decided[entry.prompt]
            entry.weight = sum(copies) / total / rows_of_prompt


def level_margins(pairs: list[Entry]) -> None:
    """Scale the margins of any source whose strengths are on another scale, to the mean of the first source's.

    Otherwise a margin or scaled loss would weigh gaps of 1 to 9 three times as much as strengths of 1 to 3.
    """
    strengths: dict[int, list[float]] = {}
    for pair in pairs:
        if pair.has_source_strength and pair.strength:
            strengths.setdefault(pair.source, []).append(pair.strength)
    scales = {}
    for source, values in strengths.items():
        first = strengths[min(strengths)]
        if max(max(values), max(first)) >= OTHER_SCALE * min(max(values), max(first)):
            scales[source] = fmean(first) / fmean(values)
    for pair in pairs:
        if pair.has_source_strength:
            pair.margin_scale = scales.get(pair.source, 1.0)


def by_source(kept: list[Entry], findings: Mapping[str, list[Entry]], names: list[str]) -> dict[str, Any]:
    audits = {}
    for index, name in enumerate(names):
        in_source = [entry for entry in kept if entry.source == index]
        audits[name] = {
            "splits": rows_by_split(in_source),
            "findings": {key: sum(entry.source == index for entry in flagged) for key, flagged in findings.items()},
            "by_strength": by_strength(in_source),
            "greatest_strength": max((entry.strength for entry in in_source if entry.strength), default=None),
            "margin_scale": next((entry.margin_scale for entry in in_source if entry.has_source_strength), 1.0),
            **balance([entry for entry in in_source if len(entry.lengths) == 2]),
        }
    return audits


def rows_by_split(entries: list[Entry]) -> dict[str, int]:
    return {split: sum(entry.copies for entry in entries if entry.split == split) for split in SPLITS}
