"""Votes, or the judge's grades, to HelpSteer2's schema, which `prep` reads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from reward_recipes.clients import cache
from reward_recipes.collection.ballots import FILE, Ballots, Vote
from reward_recipes.collection.pairs import Pair
from reward_recipes.data import NEITHER, agreement, three_closest
from reward_recipes.data.messages import as_cell
from reward_recipes.data.votes import closest_triples
from reward_recipes.errors import UserError
from reward_recipes.outputs import check_apart, staged_file, write_lines

Voted = list[tuple[Pair, dict[str, Vote]]]


def export_graded(path: Path, pairs: Sequence[Pair], judge: str, validation_share: float) -> None:
    """Write the judge's pairs. The strength is the gap between the grades, up to 3."""
    marks = {"provenance": "model-labelled", "judge": judge}
    gaps = [(pair, pair.grades[1] - pair.grades[0]) for pair in pairs if pair.grades]
    write_lines(path, (_row(pair, max(min(gap, 3), -3), validation_share) | marks for pair, gap in gaps))


def export_votes(
    folder: Path, out: Path | None, ratings: Path | None, min_votes: int | None, overwrite: bool
) -> list[str]:
    """Write the files, and return lines that say what was written and left out, and how well the votes agree."""
    ballots = Ballots(folder)
    voted, share, needed = ballots.voted(), ballots.setting("validation_share"), min_votes or ballots.setting("votes")
    rows, dropped = _preferences(ballots, voted, needed, share)
    rated, lines = list(_ratings(voted, share)), []
    left_out = "".join(f" Left out, {reason}: {count:,}." for reason, count in dropped.most_common())
    if out and not rows:
        raise UserError(f"No pair of {folder} has a verdict yet.{left_out} Label more, or lower --min-votes.")
    if ratings and not rated:
        raise UserError(f"No response of {folder} has been rated. Leave out --export-ratings.")
    if out and ratings and out.resolve() == ratings.resolve():
        raise UserError("--export and --export-ratings name one file. Give each its own.")
    with ExitStack() as stack:
        for path, content in ((out, rows), (ratings, rated)):
            if path:
                check_apart(path, folder / FILE, folder / cache.FILE)
                write_lines(stack.enter_context(staged_file(path, overwrite)), content)
    if out:
        ties = sum(not row["preference_strength"] for row in rows)
        lines.append(f"Wrote {len(rows):,} pairs to {out}, {ties:,} of them ties, which `prep` drops.{left_out}")
    lines += [f"Wrote {len(rated):,} rated responses to {ratings}."] if ratings else []
    if undone := ballots.undone():
        lines.append(f"{undone:,} votes were undone and not saved again, and do not count.")
    return [*lines, *_agreement(voted, rows)]


def _preferences(
    ballots: Ballots, voted: Voted, needed: int, share: float
) -> tuple[list[dict[str, Any]], Counter[str]]:
    rows, dropped = [], Counter[str]()
    for pair, by_name in voted:
        votes = list(by_name.values())
        verdict = three_closest([vote.strength for vote in votes])
        if len(votes) < needed:
            dropped[f"fewer than {needed} votes"] += 1
        elif verdict.dropped not in (None, "tie"):
            dropped[str(verdict.dropped)] += 1
        else:
            closest = [_statement(vote) for vote in _closest(votes, verdict.strength)]
            agreeing = [entry for entry in closest if entry["strength"] * verdict.strength > 0]
            words = max(agreeing, key=lambda entry: len(entry["statement"] + entry["elaboration"]), default={})
            rows.append(
                _row(pair, verdict.strength, share)
                | {f"preference_{part}": words.get(part, "") for part in ("statement", "elaboration")}
                | {
                    "three_most_similar_preferences": closest,
                    "all_preferences_unprocessed": [
                        _unprocessed(vote, ballots.is_swapped(pair.id, name)) for name, vote in by_name.items()
                    ],
                    "provenance": "labelling page",
                }
            )
    return rows, dropped


def _unprocessed(vote: Vote, swapped: bool) -> dict[str, Any]:
    """Return a vote with its words as typed and the order seen, since "the first" cannot be renumbered."""
    typed = (vote.mirrored() if swapped else vote).justification
    return {"strength": vote.strength, "justification": vote.justification, "shown_swapped": swapped, "as_typed": typed}


def _closest(votes: list[Vote], strength: int) -> list[Vote]:
    """Return the three closest votes; of several such triples, the one whose mean is nearest to `strength`."""
    strengths = [vote.strength for vote in votes]
    triple = min(closest_triples(strengths), key=lambda triple: abs(fmean(strengths[i] for i in triple) - strength))
    return [votes[index] for index in sorted(triple)]


def _statement(vote: Vote) -> dict[str, Any]:
    """Split a justification into its first sentence and the rest, as HelpSteer2 does."""
    first, stop, rest = vote.justification.partition(". ")
    return {"statement": first + stop.strip(), "elaboration": rest, "strength": vote.strength}


def _row(pair: Pair, strength: int, share: float) -> dict[str, Any]:
    row = {"split": pair.split(share), "prompt": as_cell(pair.prompt, "user")}
    row |= {f"response_{side + 1}": _response(text) for side, text in enumerate(pair.responses)}
    known = {"id": pair.id, "subset": pair.category, "origins": pair.origins, "grades": pair.grades}
    return row | {"preference_strength": strength} | known


def _response(text: str) -> Any:
    return as_cell([{"role": "assistant", "content": text}], "assistant")


def _ratings(voted: Voted, share: float) -> Iterator[dict[str, Any]]:
    """Yield a row for each rated response, however many pairs it is in, with the mean of each attribute."""
    by_response: dict[str, tuple[dict[str, Any], dict[str, list[int]]]] = {}
    for pair, votes in voted:
        for side, text in enumerate(pair.responses):
            row = {"split": pair.split(share), "prompt": as_cell(pair.prompt, "user"), "response": _response(text)}
            _, values = by_response.setdefault(cache.cache_key(pair.prompt, text), (row, {}))
            for vote in votes.values():
                for attribute, rating in vote.ratings[side].items():
                    values.setdefault(attribute, []).append(rating)
    attributes = sorted({attribute for _, values in by_response.values() for attribute in values})
    for row, values in by_response.values():
        if values:
            yield row | {name: round(fmean(values[name]), 3) if name in values else None for name in attributes}


def _agreement(voted: Voted, rows: list[dict[str, Any]]) -> Iterator[str]:
    ballots = [{name: vote.strength for name, vote in votes.items()} for _, votes in voted]
    if (overall := agreement([list(ballot.values()) for ballot in ballots])) is not None:
        yield f"Two people's votes on a pair point the same way in {overall:.1%} of cases."
    for name, count in Counter(name for ballot in ballots for name in ballot).most_common():
        own = [ballot for ballot in ballots if name in ballot]
        share = agreement([[ballot[name], vote] for ballot in own for other, vote in ballot.items() if other != name])
        neither = sum(ballot[name] == NEITHER for ballot in own)
        agrees = "" if share is None else f", {share:.1%} with the others"
        yield f"  {name}: {count:,} votes, {neither:,} for neither{agrees}"
    products = [row["preference_strength"] * (row["grades"][1] - row["grades"][0]) for row in rows if row["grades"]]
    if decided := [product > 0 for product in products if product]:
        yield f"The judge agrees on {fmean(decided):.1%} of the {len(decided):,} pairs in which neither sees a tie."
