"""Reads the labels back: their status, and their export in HelpSteer2's schema, which `prep` reads."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from reward_recipes.chat.justifications import claimed_winners, with_responses_swapped
from reward_recipes.clients import cache
from reward_recipes.collection.ballots import FILE, Ballots, Vote, Voted
from reward_recipes.collection.pairs import Pair
from reward_recipes.data.layouts.cells import as_cell
from reward_recipes.data.layouts.votes import NEITHER, TIE, Outcome, agreement, closest_triples, combine_votes
from reward_recipes.errors import UserError
from reward_recipes.stats.presentation import format_table
from reward_recipes.storage.outputs import check_apart, staged_file, write_lines

# A full stop that ends a sentence: not that of an abbreviation, an initial or a list's number.
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Za-z])(?<!\b(?:vs|cf|Dr|Mr|Ms|St|No|eq))(?<!\b(?:Mrs|Fig))(?<!approx)(?<!^\d)[.!?]\s+(?![a-z\s])"
)
# Words that weigh one response against the other, or that call one better in a single respect ("better formatted").
_CONTRAST = re.compile(
    r"\b(but|however|(al)?though|yet|while|whereas|still|despite|nevertheless|nonetheless|on the other hand)\b"
    r"|\bbetter[ -](?!(than|because|since|as|overall|by|here|and|response|answer|one)\b)\w",
    re.IGNORECASE,
)


class Cast(NamedTuple):
    """A vote for the export: its strength in the exported order, and its words as they were typed."""

    strength: int
    typed: str
    swapped: bool  # whether the person saw the opposite order

    @classmethod
    def of(cls, vote: Vote, swapped: bool) -> "Cast":
        return cls(vote.strength, vote.mirrored(swapped).justification, swapped)

    def in_other_order(self) -> "Cast":
        return Cast(Vote(self.strength).mirrored().strength, self.typed, not self.swapped)

    @property
    def contradicts(self) -> bool:
        """Whether the words call better only the response that the vote is against, and weigh nothing against that."""
        if self.strength == NEITHER or _CONTRAST.search(self.typed):
            return False
        loser_as_shown = 2 if (self.strength < 0) != self.swapped else 1
        return claimed_winners(self.typed) == {loser_as_shown}

    @property
    def problem(self) -> str | None:
        if self.contradicts:
            return "contradicts its vote"
        if self.swapped and self.typed and not with_responses_swapped(self.typed):
            return "cannot be renumbered"
        return None

    @property
    def words(self) -> str:
        if self.problem:
            return ""
        return (self.swapped and with_responses_swapped(self.typed)) or self.typed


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
    voted = ballots.voted()
    rows, left_out = _preferences(ballots, voted, min_votes)
    rated = list(_ratings(voted, ballots.setting("validation_share")))
    if out and not rows:
        raise UserError(f"No pair of {folder} has a label yet.{left_out} Label more, or lower --min-votes.")
    if ratings and not rated:
        raise UserError(f"No response of {folder} has been rated. Leave out --export-ratings.")
    if out and ratings and out.resolve() == ratings.resolve():
        raise UserError("--export and --export-ratings name one file. Give each its own.")
    with ExitStack() as stack:
        for path, content in ((out, rows), (ratings, rated)):
            if path:
                check_apart(path, folder / FILE, folder / cache.FILE)
                write_lines(stack.enter_context(staged_file(path, overwrite)), content)
    lines = []
    if out:
        ties = sum(not row["preference_strength"] for row in rows)
        lines.append(f"Wrote {len(rows):,} pairs to {out}, {ties:,} of them ties.{left_out}")
    lines += [f"Wrote {len(rated):,} rated responses to {ratings}."] if ratings else []
    problems = Counter(vote.get("problem") for row in rows for vote in row["all_preferences_unprocessed"])
    lines += [f"Justifications kept only `as_typed`, since each {why}: {n:,}." for why, n in problems.items() if why]
    return [*lines, *_agreement_lines(ballots, voted), *_judges_agreement(rows)]


def status_lines(folder: Path) -> Iterator[str]:
    """Yield how far the work is, and how well the labellers agree. It holds no pair and changes no vote."""
    ballots = Ballots(folder)
    tally = ballots.tally()
    voted = ballots.voted()
    left = tally.counts < tally.wanted
    yield f"{tally.votes:,} of {tally.wanted * len(left):,} votes are in, at {tally.wanted} a pair."
    yield f"Pairs: {(~left).sum():,} done, {left.sum():,} left."
    if left.any():
        begun = left & (tally.counts > 0)
        skipped = left & (sum(tally.skipped.values()) > 0)
        yield f"Of those left, {begun.sum():,} have a vote and {skipped.sum():,} were skipped."
    if withdrawn := [(pair, votes) for pair, votes in voted if pair.id not in tally.places]:
        rows, left_out = _preferences(ballots, withdrawn, None)
        yield f"{len(withdrawn):,} withdrawn pairs have votes, and --export writes {len(rows):,} of them.{left_out}"
    yield from _agreement_lines(ballots, voted)
    yield f"Next: reward-recipes label {folder}{'' if left.any() else ' --export FILE'}"


def _preferences(ballots: Ballots, voted: Voted, min_votes: int | None) -> tuple[list[dict[str, Any]], str]:
    """Return the rows to export, and sentences that count the pairs that are left out."""
    needed = min_votes or ballots.setting("votes")
    share = ballots.setting("validation_share")
    rows = []
    dropped: Counter[str] = Counter()
    for pair, by_name in voted:
        outcome = combine_votes([vote.strength for vote in by_name.values()])
        if len(by_name) < needed:
            dropped[f"fewer than {needed} votes"] += 1
        elif outcome.dropped not in (None, TIE):
            dropped[str(outcome.dropped)] += 1
        else:
            cast = [Cast.of(vote, ballots.is_swapped(pair.id, name)) for name, vote in by_name.items()]
            rows.append(_voted_row(pair, cast, outcome, share))
    return rows, "".join(f" Left out, {reason}: {count:,}." for reason, count in dropped.most_common())


def _voted_row(pair: Pair, cast: list[Cast], outcome: Outcome, share: float) -> dict[str, Any]:
    """The longest agreeing justification speaks for the pair. If it cannot be renumbered, the pair takes its order."""
    strength = outcome.strength
    triples = closest_triples([vote.strength for vote in cast])
    closest = sorted(min(triples, key=lambda triple: abs(fmean(cast[i].strength for i in triple) - strength)))
    agreeing = [index for index in closest if cast[index].strength * strength > 0 and not cast[index].contradicts]
    speaker = max(agreeing, key=lambda index: len(cast[index].typed), default=None)
    if speaker is not None and cast[speaker].problem:
        pair = replace(
            pair, responses=pair.responses[::-1], origins=pair.origins[::-1], grades=pair.grades and pair.grades[::-1]
        )
        cast = [vote.in_other_order() for vote in cast]
        strength = -strength
    words = {} if speaker is None else _statement(cast[speaker])
    unprocessed = [
        {"strength": vote.strength, "justification": vote.words, "shown_swapped": vote.swapped, "as_typed": vote.typed}
        | ({"problem": vote.problem} if vote.problem else {})
        for vote in cast
    ]
    return (
        _row(pair, strength, share)
        | {"probability": outcome.probability}
        | {f"preference_{part}": words.get(part, "") for part in ("statement", "elaboration")}
        | {"three_most_similar_preferences": [_statement(cast[index]) for index in closest]}
        | {"all_preferences_unprocessed": unprocessed, "provenance": "labelling page"}
    )


def _statement(vote: Cast) -> dict[str, Any]:
    """Split a justification into its first sentence and the rest, as HelpSteer2 does."""
    end = _SENTENCE_END.search(vote.words)
    cut = end.end() if end else len(vote.words)
    return {"statement": vote.words[:cut].strip(), "elaboration": vote.words[cut:], "strength": vote.strength}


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


def _agreement_lines(ballots: Ballots, voted: Voted) -> Iterator[str]:
    """Yield how often two votes on a pair agree, and a table of the labellers."""
    if undone := ballots.undone():
        yield f"{undone:,} votes were undone and not saved again, and do not count."
    polls = [{name: vote.strength for name, vote in votes.items()} for _, votes in voted]
    overall = agreement([list(poll.values()) for poll in polls])
    if overall is not None:
        yield f"Two people's votes on a pair point the same way in {overall:.1%} of cases."

    skips = Counter({name: int(skipped.sum()) for name, skipped in ballots.tally().skipped.items()})
    counts = Counter(name for poll in polls for name in poll)
    rows = []
    for name in sorted(counts + skips, key=lambda name: (-counts[name], name)):
        theirs = [poll for poll in polls if name in poll]
        neither = sum(poll[name] == NEITHER for poll in theirs)
        comparisons = [[poll[name], vote] for poll in theirs for other, vote in poll.items() if other != name]
        agrees = f"{agreement(comparisons):.1%} of {len(comparisons):,}" if comparisons else "no shared pair"
        rows.append([name, f"{counts[name]:,}", f"{neither:,}", f"{skips[name]:,}", agrees])
    if rows:
        yield format_table(["Labeller", "Votes", "Neither", "Skipped", "Agreement with the others"], rows)


def _judges_agreement(rows: list[dict[str, Any]]) -> Iterator[str]:
    products = [row["preference_strength"] * (row["grades"][1] - row["grades"][0]) for row in rows if row["grades"]]
    if decided := [product > 0 for product in products if product]:
        yield f"The judge agrees on {fmean(decided):.1%} of the {len(decided):,} pairs in which neither sees a tie."
