"""Which examples are held out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from reward_recipes.chat.messages import digest, prompt_key
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.prep.audit import Entry
from reward_recipes.data.prepared import SPLITS, open_split, open_ties
from reward_recipes.errors import UserError

DEFAULT_SHARE = 0.05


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


def _splits_of(folder: Path) -> dict[bytes, str]:
    """Return the split of each prompt of a prepared folder."""
    return {
        prompt_key(record["prompt"]): split
        for rows_of in (open_ties, open_split)
        for split in SPLITS
        for record in rows_of(folder, split)
    }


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
