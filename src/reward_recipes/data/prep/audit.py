"""What is wrong with a data set, found from a few hashes and lengths for each example."""

import json
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from reward_recipes.chat.messages import digest, prompt_key, text_of
from reward_recipes.chat.spellings import Message
from reward_recipes.data.layouts.examples import Example, Record
from reward_recipes.stats.strengths import strength_bins

LEAK = "also in validation"
ALWAYS_DROPPED = (LEAK, "benchmark")  # Either would inflate a score.
GRAM, STRIDE = 24, 4
"""N-grams are of this many letters and digits, about five words. A row's are looked up at every fourth place."""
SHORTEST = 40
"""A prompt with fewer letters and digits turns up by chance, so it counts only as a whole user turn."""
SHARE = 0.7
"""A row is flagged if its user turns hold this share of one prompt's n-grams."""


class BenchmarkIndex:
    def __init__(self, prompts: Iterable[list[Message]]) -> None:
        first_turns = (text for prompt in prompts for text in _user_turns(prompt)[:1])
        self.texts = {_letters(text): text for text in first_turns}  # by key: the text's letters and digits
        self.sizes: dict[str, int] = {}  # a key -> how many n-grams it has
        self.owners: dict[str, list[str]] = defaultdict(list)  # an n-gram -> the keys that have it
        for key in self.texts:
            if len(key) >= SHORTEST:
                grams = _grams(key, stride=1)
                self.sizes[key] = len(grams)
                for gram in grams:
                    self.owners[gram].append(key)

    def match(self, prompt: list[Message]) -> tuple[str, str] | None:
        """Return the user turn that holds a benchmark's prompt, and that prompt."""
        for text in _user_turns(prompt):
            key = _letters(text)
            if key in self.texts:
                return text, self.texts[key]
            counts = Counter(owner for gram in _grams(key, STRIDE) for owner in self.owners.get(gram, ()))
            shares = [(STRIDE * count / self.sizes[owner], owner) for owner, count in counts.items()]
            share, owner = max(shares, default=(0, ""))
            if share >= SHARE:
                return text, self.texts[owner]
        return None


def _user_turns(prompt: list[Message]) -> list[str]:
    return [text_of([turn]) for turn in prompt if turn["role"] == "user"]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold()) or text


def _grams(key: str, stride: int) -> set[str]:
    return {key[start : start + GRAM] for start in range(0, len(key) - GRAM + 1, stride)}


@dataclass(slots=True)
class Entry:
    """All that is held in memory of an example; its text waits on disk."""

    rows: Sequence[int]
    where: str
    source: int
    split: str | None
    prompt: bytes  # a hash that ignores case and spacing
    context: bytes  # a hash of the exact prompt, the tools and any principle
    responses: tuple[bytes, ...]  # a hash of each
    lengths: tuple[int, ...]
    overlap: tuple[str, ...] | None  # the beginnings of a user turn, and of the benchmark's prompt that it holds
    repeats_a_role: bool
    is_tie: bool
    position: int | None
    label: bool | None  # a binary one
    strength: float | None
    has_source_strength: bool  # and not the default one
    provenance: str
    principle: str
    dropped: str | None = None
    copies: int = 1
    weight: float = 1.0  # a factor on the row's own
    margin_scale: float = 1.0


def entry_for(example: Example, source: int, benchmark: BenchmarkIndex | None, has_source_strength: bool) -> Entry:
    record = example.record
    texts = [text_of(side, readable=True).strip() for side in responses_of(record)]
    context = text_of(record["prompt"], readable=True).strip() + json.dumps(record.get("tools"), sort_keys=True)
    match = benchmark.match(record["prompt"]) if benchmark else None
    return Entry(
        example.rows,
        example.where,
        source,
        example.split,
        prompt=prompt_key(record["prompt"]),
        context=digest(context + record.get("principle", "")),
        responses=tuple(map(digest, texts)),
        lengths=tuple(map(len, texts)),
        overlap=tuple(map(beginning, match)) if match else None,
        repeats_a_role=_repeats_a_role(record),
        is_tie=example.is_tie,
        position=example.position,
        label=record["label"] if isinstance(record.get("label"), bool) else None,
        strength=record.get("strength") if "chosen" in record else None,
        has_source_strength=has_source_strength,
        provenance=sys.intern(record.get("provenance", "")),
        principle=sys.intern(record.get("principle", "")),
    )


def responses_of(record: Record) -> list[list[Message]]:
    return [record["response"]] if "response" in record else [record["chosen"], record["rejected"]]


def _repeats_a_role(record: Record) -> bool:
    """Whether the user or the assistant speaks twice running, which Gemma's and Mistral's templates refuse."""
    turns = (pair for side in responses_of(record) for pair in pairwise(record["prompt"] + side))
    return any(first["role"] == second["role"] in ("user", "assistant") for first, second in turns)


def beginning(text: str) -> str:
    text = " ".join(text[:400].split())
    return text if len(text) <= 90 else f"{text[:89]}…"


def findings(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Return the examples with each problem, under the name that the option `drop` knows it by."""

    def identity(entry: Entry) -> tuple[object, ...]:
        return entry.context, entry.responses, entry.label, entry.is_tie

    def opposite(entry: Entry) -> tuple[object, ...]:
        label = None if entry.label is None else not entry.label
        return entry.context, entry.responses[::-1], label, False

    # Of two copies the validation one counts as the first, so that dropping duplicates never empties that split.
    first: dict[tuple[object, ...], Entry] = {}
    for entry in sorted(entries, key=lambda entry: entry.split != "validation"):
        first.setdefault(identity(entry), entry)
    held_out = {entry.prompt for entry in entries if entry.split == "validation"}
    decided = [entry for entry in entries if not entry.is_tie and opposite(entry) != identity(entry)]
    one_prompt = _sources_with_one_prompt(entries)
    in_train = [entry for entry in entries if entry.split == "train" and entry.source not in one_prompt]
    return {
        LEAK: leaks(entries),
        "duplicates": [entry for entry in entries if first[identity(entry)] is not entry],
        "contradictions": [entry for entry in decided if opposite(entry) in first],
        "empty": [entry for entry in entries if 0 in entry.lengths],
        "repeated-roles": [entry for entry in entries if entry.repeats_a_role],
        "shared-prompts": [entry for entry in in_train if entry.prompt in held_out],
    }


def _sources_with_one_prompt(entries: Sequence[Entry]) -> set[int]:
    prompts = Counter(source for source, _ in {(entry.source, entry.prompt) for entry in entries})
    return {source for source, count in prompts.items() if count == 1}


def leaks(entries: Sequence[Entry]) -> list[Entry]:
    """Return the training examples that share their prompt and a response with a validation example.

    In a source with a single prompt, where that could be every example, they must share all their responses.
    """
    one_prompt = _sources_with_one_prompt(entries)
    held_out = [entry for entry in entries if entry.split == "validation"]
    responses = {(entry.prompt, response) for entry in held_out for response in entry.responses}
    examples = {(entry.prompt, frozenset(entry.responses)) for entry in held_out}

    def is_leak(entry: Entry) -> bool:
        if entry.source in one_prompt:
            return (entry.prompt, frozenset(entry.responses)) in examples
        return any((entry.prompt, response) in responses for response in entry.responses)

    return [entry for entry in entries if entry.split == "train" and is_leak(entry)]


def apply(findings: dict[str, list[Entry]], drop: Sequence[str]) -> Record:
    """Drop the examples of the findings in `drop` and in ALWAYS_DROPPED, and return a summary of every finding."""
    summary: Record = {}
    for name, flagged in findings.items():
        is_dropped = name in drop or name in ALWAYS_DROPPED
        summary[name] = {
            "examples": len(flagged),
            "prompts": len({entry.prompt for entry in flagged}),
            "first": [entry.where for entry in flagged[:5]],
            "dropped": is_dropped,
        }
        if name == "benchmark":
            summary[name]["matches"] = list(dict.fromkeys(entry.overlap for entry in flagged))[:3]
        for entry in flagged if is_dropped else ():
            entry.dropped = entry.dropped or name
    return summary


def balance(pairs: list[Entry]) -> Record:
    """Return the shortcuts that a model could learn in place of the preference."""
    unequal = [pair.lengths[0] > pair.lengths[1] for pair in pairs if pair.lengths[0] != pair.lengths[1]]
    positions = Counter(pair.position for pair in pairs if pair.position)
    return {
        "longer_wins": sum(unequal) / len(unequal) if unequal else None,
        "winner_position": {str(position): count for position, count in sorted(positions.items())},
    }


def by_strength(entries: Iterable[Entry]) -> dict[str, int]:
    counts = Counter(entry.strength for entry in entries if not entry.is_tie)
    return {name: sum(counts[strength] for strength in members) for name, members in strength_bins(counts).items()}
