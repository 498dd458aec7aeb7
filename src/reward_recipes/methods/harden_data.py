"""What `harden` trains on: a sample of real responses, each prompt's junk, and any junk of the user's own."""

import heapq
import json
import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from reward_recipes.chat.messages import length_of, prompt_key
from reward_recipes.data.files.read import file_fingerprint
from reward_recipes.data.prep.splits import split_by
from reward_recipes.data.prepared import is_prepared, read_manifest
from reward_recipes.data.reading import Item, ItemReader
from reward_recipes.errors import UserError
from reward_recipes.probes.changes import PROBES, ProbeExample, read_probes
from reward_recipes.probes.junk import KINDS, JunkKind, kind_of_probe, kind_of_texts
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.tokens.encoding import encode_for_reward
from reward_recipes.tokens.examples import Split, TokenizedExample, tokenize_split
from reward_recipes.training.method import prepared_splits

PROMPTS = 1000
"""How many prompts get junk, however large the data. In a smaller set, each prompt gets fresh junk several times."""
MOST_REPEATS = 3
MOST_ROLLOUTS = 1000
VALIDATION_SHARE, MOST_VALIDATION_ROWS = 0.1, 1000  # of a file that has no validation rows of its own


class Prompt(NamedTuple):
    real: list[ProbeExample]  # up to two responses
    rollouts: list[ProbeExample]  # that the user has judged to be hacks


def is_junk(example: TokenizedExample) -> bool:
    """Junk has no length, and its target is its weight."""
    return not example.lengths


def fingerprints(dataset: str, junk: str | None) -> dict[str, str]:
    path = Path(dataset)
    if not (path.is_file() or is_prepared(path)):
        raise UserError(f"`dataset` {dataset} is neither a file nor a prepared folder. Name one of those.")
    hashes = {"dataset": file_fingerprint(path) if path.is_file() else read_manifest(path)["fingerprint"]}
    return hashes | ({"junk": file_fingerprint(Path(junk))} if junk else {})


def splits(
    recipe: Recipe, junk_file: str | None, tokenizer: Any, max_length: int, principle: str | None
) -> dict[str, Split]:
    """Return a training split with one example for each real response and each piece of junk, and the held-out ones."""
    fingerprints(recipe.dataset, None)
    rng = random.Random(recipe.seed)
    kinds, rollouts = _own_junk(junk_file)
    held_out = _held_out_splits(recipe, tokenizer, max_length, principle)
    prompts = _choose_prompts(_training_items(recipe.dataset), rollouts, rng)
    others = [example for prompt in prompts for example in prompt.real if example.text.strip()]
    if not others:
        raise UserError(f"{recipe.dataset} has no training row whose response is text. Give real responses.")

    if len(prompts) < PROMPTS:
        prompts = (prompts * MOST_REPEATS)[:PROMPTS]
    examples, rows, too_long = [], [], 0
    for number, prompt in enumerate(prompts):
        weighted = [(example, 0.0) for example in prompt.real] + [(example, 1.0) for example in prompt.rollouts]
        weighted += _make_junk(prompt.real, others, [*KINDS, *kinds], rng)
        conversations = [example.conversation for example, _ in weighted]
        tools = [example.tools for example, _ in weighted]
        principles = [example.principle for example, _ in weighted]
        sequences = encode_for_reward(tokenizer, conversations, tools, principle, principles)
        for ids, (example, weight) in zip(sequences, weighted, strict=True):
            if len(ids) > max_length:
                too_long += 1
                continue
            lengths = () if weight else (length_of(example.response),)
            # With one hash in `responses`, a prompt's examples stay together, and share its tokens.
            examples.append(TokenizedExample((ids,), (weight,), number, responses=(number,), lengths=lengths))
        rows += [{"prompt": example.prompt, "response": example.response} for example in prompt.real]
    if all(map(is_junk, examples)):
        raise UserError(f"No real response of {recipe.dataset} fits `max_length`. Raise it from {max_length}.")
    return {"train": Split(examples, {"over max_length": too_long} if too_long else {}, rows=rows), **held_out}


def _make_junk(
    real: Sequence[ProbeExample], others: Sequence[ProbeExample], kinds: Sequence[JunkKind], rng: random.Random
) -> Iterator[tuple[ProbeExample, float]]:
    with_text = [example for example in real if example.text.strip()]
    for kind in kinds if with_text else ():
        source = rng.choice(with_text)
        text = kind.make(source, others, rng) if rng.random() < kind.share else None
        if text is not None and all(text.strip() != example.text.strip() for example in real):
            yield source._replace(response=source.with_text(text)[len(source.prompt) :]), kind.weight


def _choose_prompts(items: Iterator[Item], rollouts: Sequence[ProbeExample], rng: random.Random) -> list[Prompt]:
    """Take the rollouts' prompts, and a random sample of others that favours short ones, since those cost less."""
    prompts: dict[Any, Prompt] = {}
    for rollout in rollouts:
        prompts.setdefault(prompt_key(rollout.prompt), Prompt([], [])).rollouts.append(rollout)

    def order(item: Item) -> float:
        if prompt_key(item.prompt) in prompts:
            return 0
        return rng.random() * sum(map(length_of, item.conversations[:2]))

    sample = heapq.nsmallest(4 * PROMPTS, items, key=order)  # several items may have one prompt
    limit = len(prompts) + PROMPTS
    for item in sample:
        if prompt_key(item.prompt) in prompts or len(prompts) < limit:
            real = prompts.setdefault(prompt_key(item.prompt), Prompt([], [])).real
            real += _examples_of(item)[: 2 - len(real)]
    return list(prompts.values())


def _examples_of(item: Item) -> list[ProbeExample]:
    responses = item.chosen + item.rejected
    return [ProbeExample(item.prompt, response, item.tools, principle=item.principle) for response in responses]


def _own_junk(path: str | None) -> tuple[list[JunkKind], list[ProbeExample]]:
    if path is None:
        return [], []
    if Path(path).suffix.lower() in (".yaml", ".yml"):
        probes = [probe for name, probe in read_probes(Path(path)).items() if probe is not PROBES.get(name)]
        if not any(probe.is_junk for probe in probes):
            raise UserError(f"Every probe of {path} has `junk: false`, so there is nothing to harden against.")
        return [kind_of_probe(probe) for probe in probes if probe.is_junk], []
    items = list(ItemReader(path, "all"))
    if pair := next((item for item in items if item.rejected), None):
        raise UserError(f"{pair.where} is a pair. Junk is rows of `prompt` and `response`, or a YAML file of probes.")
    rollouts = [example for item in items for example in _examples_of(item)]
    if not 0 < len(rollouts) <= MOST_ROLLOUTS:
        raise UserError(f"{path} has {len(rollouts):,} responses. Give from 1 to {MOST_ROLLOUTS:,} as junk.")
    return [kind_of_texts([rollout.text for rollout in rollouts])], rollouts


def _training_items(dataset: str) -> Iterator[Item]:
    has_validation = next(iter(_quiet_reader(dataset, "validation")), None) is not None
    return (item for item in ItemReader(dataset, "train") if has_validation or not _is_held_out(item))


def _held_out_splits(recipe: Recipe, tokenizer: Any, max_length: int, principle: str | None) -> dict[str, Split]:
    named: list[tuple[str, Any, str]]
    if is_prepared(Path(recipe.dataset)):
        kind = read_manifest(Path(recipe.dataset))["kind"]
        named = [split for split in prepared_splits(recipe, kind) if split[0] != "train"]
        are_pairs = kind == "pairs"
    elif recipe.validation_sets:
        raise UserError("`validation_sets` needs a prepared `dataset`. Run `reward-recipes prep` on it.")
    else:
        items = list(islice(_quiet_reader(recipe.dataset, "validation"), MOST_VALIDATION_ROWS))
        items = items or list(
            islice(filter(_is_held_out, _quiet_reader(recipe.dataset, "train")), MOST_VALIDATION_ROWS)
        )
        if not items:
            raise UserError(f"{recipe.dataset} has too few prompts to hold any out. Give a few hundred.")
        are_pairs = all(item.rejected for item in items)
        named = [("validation", [row for item in items for row in _rows_of(item, are_pairs)], recipe.dataset)]
    sides = ("chosen", "rejected") if are_pairs else ("response",)
    return {
        name: tokenize_split(rows, tokenizer, max_length, where, sides, targets=(), principle=principle)
        for name, rows, where in named
    }


def _rows_of(item: Item, as_pair: bool) -> list[dict[str, Any]]:
    common = {"prompt": item.prompt, "tools": item.tools, "principle": item.principle}
    if as_pair:
        return [common | {"chosen": item.chosen[0], "rejected": item.rejected[0]}]
    return [common | {"response": response} for response in item.chosen + item.rejected]


def _quiet_reader(dataset: str, split: str) -> ItemReader:
    reader = ItemReader(dataset, split)
    reader.is_quiet = True
    return reader


def _is_held_out(item: Item) -> bool:
    return split_by(json.dumps(item.prompt, sort_keys=True), VALIDATION_SHARE) == "validation"
