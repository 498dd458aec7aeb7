"""Prepared rows to tokenised examples, with an account of those that cannot be used."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from reward_recipes.chat.messages import Conversation, length_of, normalize_messages
from reward_recipes.data.trained_on import TrainedOn
from reward_recipes.errors import UserError
from reward_recipes.storage.earlier_releases import DataRules
from reward_recipes.storage.hashing import json_hash
from reward_recipes.tokens import omissions
from reward_recipes.tokens.cache import Rows, TokenizedRow, tokenized_rows
from reward_recipes.tokens.encoding import encode_for_reward, response_start
from reward_recipes.tokens.prefixes import Ids, packed_length

SAMPLE = 2000
"""A larger split's tokens are counted on about this many response groups, so that no launch waits."""
RUN = 20
"""They are evenly spaced runs of this many. Reading one row maps its neighbours in the token cache into memory too."""
VALIDATION_SET = "validation_sets/"
"""How the name begins of the split for each of a recipe's `validation_sets`."""


@dataclass(frozen=True, eq=False)
class TokenizedExample:
    """A pair (chosen, rejected), one rated or labelled response, or a prompt to answer."""

    sequences: tuple[Ids, ...]
    target: tuple[float, ...]  # A pair's margin, probability and weight, or a response's ratings. NaN where unknown.
    prompt: int  # the same number for examples that share a prompt
    responses: tuple[int, ...] = ()  # a hash of each response with its prompt
    row: int = -1  # its position in the prepared split
    digest: int = 0  # a hash of the row's text and label, which is the same in any run and for any tokenizer
    strength: float | None = None
    principle: str | None = None  # the one that the model is asked about
    unseen_calls: bool = False  # whether the sides differ in tool calls that the template leaves out
    start: int = 0  # the position of the responses' first token, where a method needs their log-probabilities
    lengths: tuple[int, ...] = ()  # of the responses, in characters
    groups: tuple[str, ...] = ()  # `source_NAME` and `subset_NAME`, for which validation is logged apart
    is_tie: bool = False  # a tie is trained on, but does not count towards accuracy


@dataclass(frozen=True)
class Split:
    examples: list[TokenizedExample]
    dropped: dict[str, int]  # the number of rows that were left out, by reason
    dropped_parts: dict[str, int] = field(default_factory=dict)  # the rows in which the template drops each kind
    rows: Rows = ()  # the prepared rows that the examples were made from
    is_held_out: bool = True  # for validation, whether the model is trained on none of the examples

    @property
    def longest(self) -> int:
        return max(len(ids) for example in self.examples for ids in example.sequences)

    @cached_property
    def response_groups(self) -> list[list[TokenizedExample]]:
        return response_groups_of(self.examples)

    @cached_property
    def _sampled_groups(self) -> list[tuple[list[TokenizedExample], int]]:
        stride = max(len(self.response_groups) // SAMPLE, 1)
        sample = [group for number, group in enumerate(self.response_groups) if number // RUN % stride == 0]
        return [(group, tokens_needed(group)) for group in sample]

    @property
    def packed_tokens(self) -> int:
        """The tokens of one epoch, when each response group shares its prefixes."""
        sample = self._sampled_groups
        return round(sum(tokens for _, tokens in sample) * len(self.response_groups) / len(sample))

    @property
    def large_group_tokens(self) -> int:
        """The tokens that hold 19 in 20 of the response groups of several examples. It is 0 if there are none."""
        sizes = [tokens for group, tokens in self._sampled_groups if len(group) > 1]
        return int(np.quantile(sizes, 0.95)) if sizes else 0

    def kept_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the prepared row of each example."""
        kept = {example.row for example in self.examples}
        return (row for number, row in enumerate(self.rows) if number in kept)

    def without(self, unwanted: Callable[[TokenizedExample], object], reason: str) -> "Split":
        """Return the split less some examples, which are counted as dropped for `reason`."""
        kept = [example for example in self.examples if not unwanted(example)]
        count = len(self.examples) - len(kept)
        return replace(self, examples=kept, dropped=self.dropped | {reason: count}) if count else self

    def not_empty(self, where: str, fix: str) -> "Split":
        if not self.examples:
            raise UserError(f"{where} has no usable row ({self}). {fix}")
        return self

    def summary(self) -> dict[str, Any]:
        return {"kept": len(self.examples), "dropped": self.dropped}

    def __str__(self) -> str:
        rows = len(self.examples) + sum(self.dropped.values())
        reasons = "".join(f"; dropped {n:,} {reason} ({n / rows:.1%})" for reason, n in self.dropped.items())
        return f"{len(self.examples):,} of {rows:,} rows kept{reasons}"


@dataclass(frozen=True)
class Inputs:
    """A run's data, tokenised."""

    tokenizer: Any
    splits: dict[str, Split]
    """`train` and `validation`. Any further split whose name begins with `validation` is validated on too."""
    prompts: list[Conversation] = field(default_factory=list)
    """For a method that generates, the messages behind each example's `prompt` number."""
    rules: DataRules = field(default_factory=DataRules)
    trained_on: TrainedOn = field(default_factory=TrainedOn)  # by this run, and by the model that it starts from
    principle: str | None = None  # that the model is asked about by default, if it is asked a question

    @property
    def validation_sets(self) -> dict[str, Split]:
        names = [name for name in self.splits if name.startswith(VALIDATION_SET)]
        return {name.removeprefix(VALIDATION_SET): self.splits[name] for name in names}

    @property
    def is_held_out(self) -> bool:
        """Whether the model is trained on none of the examples of its main validation."""
        return all(split.is_held_out for name, split in self.splits.items() if not name.startswith(VALIDATION_SET))


def tokenize_split(
    rows: Rows,
    tokenizer: Any,
    max_length: int,
    where: str,
    sides: Sequence[str] = ("chosen", "rejected"),
    targets: Sequence[str] = ("margin", "probability", "weight"),
    find_starts: bool = False,
    principle: str | None = None,
) -> Split:
    """Encode prepared rows as the model will read them. A cut could make two sides equal, so a long row is dropped.

    Args:
        where: What an error calls the rows.
        sides: The columns that hold responses. Each gives one sequence, with the prompt.
        targets: The columns that hold the numbers which the loss needs.
        find_starts: Whether to find where the responses begin, for a method that needs their log-probabilities.
        principle: For a model that is asked about a principle, the one for a row without its own.
    """
    markers = omissions.turn_markers(tokenizer)

    def tokenize(batch: list[dict[str, Any]]) -> list[TokenizedRow]:
        conversations = [row["prompt"] + row[side] for row in batch for side in sides]
        tools = [row.get("tools") for row in batch for _ in sides]
        principles = [row.get("principle") for row in batch for _ in sides]
        encoded = iter(encode_for_reward(tokenizer, conversations, tools, principle, principles))
        return [with_facts(row, tuple(islice(encoded, len(sides)))) for row in batch]

    def with_facts(row: dict[str, Any], sequences: tuple[Ids, ...]) -> TokenizedRow:
        prompt, tools = row["prompt"], row.get("tools")
        asked = principle and (row.get("principle") or principle)
        parts = []
        for side in sides:
            parts += omissions.dropped_parts(tokenizer, prompt + row[side], tools, markers, asked)
        facts = describe_row(row, sides) | {
            "target": [np.nan if row.get(key) is None else float(row[key]) for key in targets],
            "principle": asked,
            "unseen_calls": omissions.TOOL_CALLS in parts and len({_calls(row[side]) for side in sides}) > 1,
            "start": response_start(tokenizer, prompt, tools, sequences) if find_starts else 0,
            "prompt": json_hash([prompt, tools], sort_keys=False),
            "dropped_parts": list(dict.fromkeys(parts)),
        }
        return TokenizedRow(sequences, facts)

    prompts: dict[str, int] = {}
    examples = []
    dropped = Counter[str]()
    rows_without_part = Counter[str]()
    tokenized = tokenized_rows(rows, tokenizer, tokenize, [sides, targets, find_starts, principle], where)
    for number, (sequences, facts) in enumerate(tokenized):
        if max(map(len, sequences)) > max_length:
            dropped["over max_length"] += 1
            continue
        rows_without_part.update(facts.pop("dropped_parts"))
        prompt = prompts.setdefault(facts.pop("prompt"), len(prompts))
        examples.append(TokenizedExample(sequences, prompt=prompt, row=number, **with_tuples(facts)))
    split = Split(examples, dict(dropped), dict(rows_without_part), rows)
    return split.not_empty(where, f"Raise `max_length` from {max_length}.")


def describe_row(row: dict[str, Any], sides: Sequence[str]) -> dict[str, Any]:
    """Return the fields of a `TokenizedExample` that need no tokenizer."""
    responses = [_short_hash([row["prompt"], row.get("tools"), row[side]]) for side in sides]
    return {
        "responses": responses,
        "digest": row_digest(responses, row.get("principle"), row.get("label")),
        "strength": row.get("strength"),
        "lengths": [length_of(row[side]) for side in sides],
        "groups": [f"{key}_{row[key]}" for key in ("source", "subset", "principle") if row.get(key)],
    }


def row_digest(responses: Sequence[int], principle: str | None = None, label: bool | None = None) -> int:
    """Runs store these, and `compare` pairs their rows by them, so this must never change."""
    return _short_hash([list(responses), principle, label])


def _short_hash(value: Any) -> int:
    return int(json_hash(value, length=15), 16)


def with_tuples(facts: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in facts.items()}


def response_groups_of(examples: Sequence[TokenizedExample]) -> list[list[TokenizedExample]]:
    """Group the examples that are linked by shared responses, such as the pairs of one ranking.

    A packed row computes each response of a group once. The groups come in the order of their first examples.
    """
    if not examples:
        return []
    responses = np.fromiter((response for example in examples for response in example.responses), np.int64)
    owners = np.repeat(np.arange(len(examples)), [len(example.responses) for example in examples])
    _, first, same = np.unique(responses, return_index=True, return_inverse=True)
    # Each example is linked to the first that has one of its responses.
    links = coo_array((np.ones(len(owners)), (owners, owners[first][same])), shape=(len(examples), len(examples)))
    groups: dict[int, list[TokenizedExample]] = {}
    for example, group in zip(examples, connected_components(links, directed=False)[1].tolist(), strict=True):
        groups.setdefault(group, []).append(example)
    return list(groups.values())


def _calls(response: Conversation) -> str:
    calls = [call for turn in normalize_messages(response) for call in turn.get("tool_calls", ())]
    return json_hash([call.get("function") for call in calls])


def without_equal_pairs(split: Split, where: str) -> Split:
    """Drop the pairs whose sides have the same tokens, and refuse those that differ in a tool call which is left out.

    The first kind has no gradient. The second would teach that whatever text remains is what made the difference.
    """
    if count := sum(example.unseen_calls for example in split.examples):
        raise UserError(
            f"{where} has {count:,} pairs that differ in their tool calls, and the chat template leaves those out. "
            f"Take a base model whose template keeps tool calls, as Qwen3's does, or this one: {omissions.TRAINING_FIX}"
        )

    def is_equal(pair: TokenizedExample) -> bool:
        return len(pair.sequences) == 2 and np.array_equal(*pair.sequences)

    causes = omissions.describe_dropped_parts(split.dropped_parts, "rows", omissions.TRAINING_FIX)
    fix = " ".join(causes) or "Give pairs whose responses differ."
    return split.without(is_equal, "with the same tokens on both sides").not_empty(where, fix)


def tokens_needed(examples: Sequence[TokenizedExample]) -> int:
    return packed_length([ids for example in examples for ids in example.sequences])
