"""What is wrong with a data set, found from a few hashes and lengths for each example."""

import json
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from reward_recipes.chat.messages import Message, digest, prompt_key, text_of
from reward_recipes.data.layouts.row_reader import Example, Record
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
        self.texts = {_letters(text): beginning(text) for text in first_turns}  # by key: the text's letters and digits
        self.sizes: dict[str, int] = {}  # a key -> how many n-grams it has
        self.owners: dict[str, list[str]] = defaultdict(list)  # an n-gram -> the keys that have it
        for key in self.texts:
            if len(key) >= SHORTEST:
                grams = _grams(key, stride=1)
                self.sizes[key] = len(grams)
                for gram in grams:
                    self.owners[gram].append(key)

    def match(self, prompt: list[Message]) -> tuple[str, str] | None:
        """Return the beginnings of the user turn that holds a benchmark's prompt, and of that prompt."""
        for text in _user_turns(prompt):
            key = _letters(text)
            if key in self.texts:
                return beginning(text), self.texts[key]
            counts = Counter(owner for gram in _grams(key, STRIDE) for owner in self.owners.get(gram, ()))
            shares = [(STRIDE * count / self.sizes[owner], owner) for owner, count in counts.items()]
            share, owner = max(shares, default=(0, ""))
            if share >= SHARE:
                return beginning(text), self.texts[owner]
        return None


def _user_turns(prompt: list[Message]) -> list[str]:
    return [text_of([turn]) for turn in prompt if turn["role"] == "user"]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold()) or text


def _grams(key: str, stride: int) -> set[str]:
    return {key[start : start + GRAM] for start in range(0, len(key) - GRAM + 1, stride)}


class Entry:
    """All that is held in memory of an example of source number `source`. Its text waits on disk."""

    dropped: str | None = None
    copies = 1
    weight = 1.0  # a factor on the row's own
    margin_scale = 1.0

    def __init__(self, example: Example, source: int, benchmark: BenchmarkIndex | None, has_strength: bool) -> None:
        record = example.record
        sides = [record[side] for side in ("chosen", "rejected", "response") if side in record]
        texts = [text_of(side, readable=True).strip() for side in sides]
        context = text_of(record["prompt"], readable=True).strip() + json.dumps(record.get("tools"), sort_keys=True)
        self.rows = example.rows
        self.where = example.where
        self.split = example.split
        self.is_tie = example.is_tie
        self.position = example.position
        self.source = source
        self.has_source_strength = has_strength  # and not the default one
        self.strength = record.get("strength") if "chosen" in record else None
        self.label = record["label"] if isinstance(record.get("label"), bool) else None
        self.provenance = sys.intern(record.get("provenance", ""))
        self.principle = sys.intern(record.get("principle", ""))
        self.prompt = prompt_key(record["prompt"])  # which ignores case and spacing
        self.context = digest(context + self.principle)
        self.responses = tuple(map(digest, texts))
        self.lengths = tuple(map(len, texts))
        self.overlap = benchmark.match(record["prompt"]) if benchmark else None
        # Gemma's and Mistral's templates refuse consecutive messages from the user, or from the assistant.
        turns = (pair for side in sides for pair in pairwise(record["prompt"] + side))
        self.repeats_a_role = any(first["role"] == second["role"] in ("user", "assistant") for first, second in turns)


def beginning(text: str) -> str:
    text = " ".join(text[:400].split())
    return text if len(text) <= 90 else f"{text[:89]}…"


def findings(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Return the examples with each problem, under the name that the option `drop` knows it by."""
    prompts_by_source = Counter(source for source, _ in {(entry.source, entry.prompt) for entry in entries})
    in_train = [entry for entry in entries if entry.split == "train"]
    held_out = [entry for entry in entries if entry.split == "validation"]
    held_out_prompts = {entry.prompt for entry in held_out}
    held_out_responses = {(entry.prompt, response) for entry in held_out for response in entry.responses}
    held_out_examples = {(entry.prompt, frozenset(entry.responses)) for entry in held_out}

    def is_leak(entry: Entry) -> bool:
        if prompts_by_source[entry.source] == 1:  # Every example might then share a response.
            return (entry.prompt, frozenset(entry.responses)) in held_out_examples
        return any((entry.prompt, response) in held_out_responses for response in entry.responses)

    def identity(entry: Entry) -> tuple[object, ...]:
        return entry.context, entry.responses, entry.label, entry.is_tie

    def opposite(entry: Entry) -> tuple[object, ...]:
        label = None if entry.label is None else not entry.label
        return entry.context, entry.responses[::-1], label, False

    # Of two copies the validation one counts as the first, so that dropping duplicates never empties that split.
    first = {identity(entry): entry for entry in reversed(held_out + in_train)}
    decided = [entry for entry in entries if not entry.is_tie and opposite(entry) != identity(entry)]
    with_several_prompts = [entry for entry in in_train if prompts_by_source[entry.source] > 1]
    return {
        LEAK: list(filter(is_leak, in_train)),
        "duplicates": [entry for entry in entries if first[identity(entry)] is not entry],
        "contradictions": [entry for entry in decided if opposite(entry) in first],
        "empty": [entry for entry in entries if 0 in entry.lengths],
        "repeated-roles": [entry for entry in entries if entry.repeats_a_role],
        "shared-prompts": [entry for entry in with_several_prompts if entry.prompt in held_out_prompts],
    }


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
