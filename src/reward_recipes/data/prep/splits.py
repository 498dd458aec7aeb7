"""Which examples are held out, and how much each source and each prompt counts in training."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from reward_recipes.chat.messages import digest, prompt_key
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.prep.audit import Entry, balance, by_strength
from reward_recipes.data.prepared import SPLITS, open_split, open_ties
from reward_recipes.errors import UserError, suggestion
from reward_recipes.storage.hashing import json_hash

DEFAULT_SHARE = 0.05
MAX_REPEATS = 100
OTHER_SCALE = 2.0  # the ratio of two sources' greatest strengths from which they are on different scales


def assign_splits(entries: Sequence[Entry], options: Options) -> str:
    """Give every entry its split, and say how. Ties follow the decided pairs, and never change where those go."""
    with_own_split = {entry.source for entry in entries if entry.split == "validation" and not entry.is_tie}
    known = _splits_of(Path(options.split_like)) if options.split_like else {}
    sides = dict(known)
    for entry in entries:
        if entry.source in with_own_split:
            entry.split = known.get(entry.prompt) or entry.split or "train"
            if sides.get(entry.prompt) != "validation" and not entry.is_tie:
                sides[entry.prompt] = entry.split
    as_before = f"the prompts held out in {options.split_like}, and otherwise " if known else ""
    rest = [entry for entry in entries if entry.source not in with_own_split]
    if not rest:
        if options.validation_share is not None:
            raise UserError(f"{options.spell('validation_share')} has no effect: the data has its own split.")
        return f"{as_before}the source's own"

    has_one_prompt = not sides and len({entry.prompt for entry in rest}) == 1
    groups = _groups_by_response(rest) if has_one_prompt else [entry.prompt for entry in rest]
    share = options.validation_share or DEFAULT_SHARE
    decided = {group for group, entry in zip(groups, rest, strict=True) if not entry.is_tie}
    at_least = 0 if any(known.get(group) == "validation" for group in decided) else 1
    decided -= sides.keys()
    sides |= _drawn(decided, min(max(at_least, round(share * len(decided))), len(decided) - 1), options.seed)
    only_tied = set(groups) - sides.keys()
    sides |= _drawn(only_tied, round(share * len(only_tied)), options.seed)
    for group, entry in zip(groups, rest, strict=True):
        entry.split = sides[group]
    if has_one_prompt:
        return f"{share:.3g} of the rows, since all have one prompt, split off with seed {options.seed}"
    scope = " where a source had none" if with_own_split else ""
    return f"{as_before}{share:.3g} of the prompts, split off with seed {options.seed}{scope}"


def split_by(group: str, validation: float, test: float = 0.0) -> str:
    """Return the split of all rows of one `group`, such as a prompt, by a hash of it and the two shares."""
    draw = int(json_hash(group, 8), 16) / 16**8
    return "test" if draw < test else "validation" if draw < test + validation else "train"


def _splits_of(folder: Path) -> dict[bytes, str]:
    """Return the split of each prompt of a prepared folder."""
    files = [(split, rows_of(folder, split)) for rows_of in (open_ties, open_split) for split in SPLITS]
    return {prompt_key(record["prompt"]): split for split, records in files for record in records}


def _drawn(groups: Iterable[bytes], held_out: int, seed: int) -> dict[bytes, str]:
    """Order the groups by a hash, so that the choice does not depend on the order of the rows."""
    in_order = sorted(groups, key=lambda group: digest(f"{seed}{group.hex()}"))
    return {group: "validation" if index < held_out else "train" for index, group in enumerate(in_order)}


def _groups_by_response(entries: Sequence[Entry]) -> list[bytes]:
    """Return each entry's group. Entries that share a response are one, unless that would join most of them."""
    from scipy.cluster.hierarchy import DisjointSet

    joined = DisjointSet(response for entry in entries for response in entry.responses)
    for entry in entries:
        joined.merge(entry.responses[0], entry.responses[-1])
    # The split is drawn by a group's name, which must not depend on the order of the rows.
    names = {joined[name]: name for name in map(min, joined.subsets())}
    groups = [names[joined[entry.responses[0]]] for entry in entries]
    if 2 * max(Counter(groups).values()) <= len(entries):
        return groups
    return [b"".join(sorted(entry.responses)) for entry in entries]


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
        if not 1 / OTHER_SCALE < max(values) / max(first) < OTHER_SCALE:
            scales[source] = fmean(first) / fmean(values)
    for pair in pairs:
        if pair.has_source_strength and pair.source in scales:
            pair.margin_scale = scales[pair.source]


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
