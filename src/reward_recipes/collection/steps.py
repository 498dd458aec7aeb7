"""The first three steps. Each depends only on the config and the stored calls, so a rerun repeats no call."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Any

from reward_recipes.chat.messages import prompt_key, text_of, with_response
from reward_recipes.clients.cache import CallCache, cache_key
from reward_recipes.clients.generator import Reply
from reward_recipes.clients.judge import Judge
from reward_recipes.clients.rewards import Rewards
from reward_recipes.clients.sampling import sample
from reward_recipes.collection.config import Config
from reward_recipes.collection.pairs import Pair, Prompt, diversity
from reward_recipes.data.files.rows import normalize_column_name
from reward_recipes.data.reading import read_candidates
from reward_recipes.errors import UserError, suggestion

MAX_RESPONSES = 256
NO_ANSWER = "a model gave no answer"


@dataclass
class Stage:
    """What a step took in, kept and dropped, and what it cost."""

    step: str
    unit: str = "pairs"
    skipped: bool = False
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    facts: dict[str, Any] = field(default_factory=dict)
    usage: dict[str, int] = field(default_factory=dict)

    def passes(self, reason: str | None) -> bool:
        """Count one item, as dropped if there is a reason."""
        if reason:
            self.dropped[reason] += 1
        else:
            self.kept += 1
        return not reason


def read_input(config: Config, answered: bool) -> list[Prompt]:
    """Return the prompts. If the rows bring their own responses, those of one prompt are pooled."""
    path = Path(config.input)
    column = normalize_column_name(config.prompts.category or "category")
    seen: set[str] = set()
    prompts: dict[Any, Prompt] = {}
    for number, (row, messages, responses) in enumerate(read_candidates(path, answered)):
        cells = {normalize_column_name(name): value for name, value in row.original.items()}
        seen |= cells.keys()
        category = None
        if cells.get(column) is not None:
            category = normalize_column_name(str(cells[column])).replace("_", " ") or None
        key = cache_key(messages) if answered else number
        prompt = prompts.setdefault(key, Prompt(messages, category))
        if any(len(response) > 1 or response[0].get("tool_calls") for response in responses):
            raise UserError(f"{row.where}: a response has several turns or calls a tool. Give each as one text.")
        prompt.responses.extend((text_of(side), {"name": path.name, "row": number + 1}) for side in responses)
        if len(prompt.responses) > MAX_RESPONSES:
            raise UserError(f"{row.where}: this prompt has over {MAX_RESPONSES} responses. Keep fewer.")
    if not prompts:
        raise UserError(f"{path} has no rows. Give it rows with a `prompt`.")
    if config.prompts.category and column not in seen:
        raise UserError(f"{path} has no column `{column}`, which `prompts.category` names.{suggestion(column, seen)}")
    return list(prompts.values())


def select_prompts(
    prompts: list[Prompt], config: Config, cache: CallCache, proxy: Rewards | None, stage: Stage
) -> list[Prompt]:
    unique = {prompt_key(prompt.messages): prompt for prompt in reversed(prompts)}
    by_category: dict[str, list[Prompt]] = {}
    for _, prompt in sorted(unique.items(), key=lambda item: cache_key(config.seed, item[0].hex())):
        by_category.setdefault(prompt.category or "", []).append(prompt)
    # One from each category in turn, so that a larger sample contains a smaller one.
    drawn = [prompt for turn in zip_longest(*by_category.values()) for prompt in turn if prompt]
    drawn = drawn[: config.prompts.sample]
    stage.dropped += Counter({"duplicate": len(prompts) - len(unique), "not sampled": len(unique) - len(drawn)})
    reasons = _reasons_to_drop(drawn, config, cache, proxy, stage) if proxy else [None] * len(drawn)
    kept = [prompt for prompt, reason in zip(drawn, reasons, strict=True) if stage.passes(reason)]
    if len(by_category) > 1:
        stage.facts["kept by category"] = dict(Counter(prompt.category or "(none)" for prompt in kept).most_common())
    return kept


def _reasons_to_drop(
    prompts: list[Prompt], config: Config, cache: CallCache, proxy: Rewards, stage: Stage
) -> list[str | None]:
    """Return for each prompt None if the strong model's answer leads the current one's, or else the reason."""
    settings = config.prompts
    requests = [(prompt.messages, 0) for prompt in prompts]
    answers = [_answers(cache, str(name), config, requests) for name in (settings.strong, settings.current)]
    answered = {index: both for index, both in enumerate(zip(*answers, strict=True)) if all(both)}
    texts = [with_response(prompts[index].messages, reply.text) for index, both in answered.items() for reply in both]
    scores = proxy.cached_scores(cache, texts)
    reasons: list[str | None] = [NO_ANSWER] * len(prompts)
    for index, strong, current in zip(answered, scores[::2], scores[1::2], strict=True):
        if strong is None or current is None:  # a dry run has no score, and keeps the prompt
            reasons[index] = None
        elif not (strong.is_valid and current.is_valid):
            reasons[index] = "an answer fakes a turn, or is too long for the reward model"
        elif strong.reward - current.reward <= settings.epsilon:
            reasons[index] = f"the strong answer leads by {settings.epsilon:g} or less"
        else:
            reasons[index] = None
    counts = {
        "undecided": scores.count(None),
        "answers cut off at max_tokens": sum(not reply.finished for both in answered.values() for reply in both),
    }
    stage.facts |= {name: count for name, count in counts.items() if count}
    return reasons


def _answers(cache: CallCache, name: str, config: Config, requests: list[tuple[Any, int]]) -> list[Reply | None]:
    """Return replies without their reasoning, which is no part of what is scored, graded and labelled."""
    return [reply and reply.with_reasoning_apart() for reply in sample(cache, name, config.models[name], requests)]


def make_pairs(prompts: list[Prompt], config: Config, cache: CallCache, stage: Stage) -> list[Pair]:
    """Sample the pairs. They are drawn first, so that no response is generated and then left unused."""
    settings = config.responses
    assert settings is not None
    models = {name: config.models[name] for name in settings.models}
    slots = [(name, number) for name in models for number in range(1 if models[name].is_greedy else settings.samples)]
    drawn = []
    for prompt in prompts:
        salt = cache_key(config.seed, prompt.messages)
        shuffled = sorted(combinations(sorted(slots), 2), key=lambda two: cache_key(salt, two))
        drawn += [(prompt, two) for two in shuffled[: settings.pairs]]
    replies: dict[tuple[int, int], Reply | None] = {}
    for name in models:
        places = [(index, side) for index, (_, two) in enumerate(drawn) for side in (0, 1) if two[side][0] == name]
        requests = [(drawn[index][0].messages, drawn[index][1][side][1]) for index, side in places]
        replies |= dict(zip(places, _answers(cache, name, config, requests), strict=True))

    pairs = []
    for index, (prompt, two) in enumerate(drawn):
        sides = [
            (reply.text, {"name": name, **models[name].described, "sample": number, **_ending(reply)})
            for side, (name, number) in enumerate(two)
            if (reply := replies[index, side])
        ]
        if len(sides) < 2:
            stage.passes(NO_ANSWER)
        elif causes := [origin["cut_off_by"] for _, origin in sides if "cut_off_by" in origin]:
            stage.passes(f"the server stopped a response ({causes[0]})")
        elif not settings.keep_cut_off and not all(origin["finished"] for _, origin in sides):
            stage.passes("a response was cut off at max_tokens")
        else:
            pairs.append(Pair.of(prompt, sides))
    return _distinct(pairs, settings.max_similarity, stage)


def _ending(reply: Reply) -> dict[str, Any]:
    extras = {"reasoning": reply.reasoning, "cut_off_by": reply.cut_off_by}
    return {"finished": reply.finished} | {name: value for name, value in extras.items() if value}


def input_pairs(prompts: list[Prompt], stage: Stage) -> list[Pair]:
    """Pair each of the responses that came with a prompt with each other, in place of step 2."""
    stage.dropped += Counter({"only one response": sum(len(prompt.responses) < 2 for prompt in prompts)})
    pairs = [Pair.of(prompt, two) for prompt in prompts for two in combinations(prompt.responses, 2)]
    return _distinct(pairs, 1.0, stage)


def _distinct(pairs: list[Pair], max_similarity: float, stage: Stage) -> list[Pair]:
    kept: dict[str, Pair] = {}
    for pair in pairs:
        problems = {
            "an empty response": not all(text.strip() for text in pair.responses),
            "near-identical responses": pair.responses[0] == pair.responses[1] or pair.similarity > max_similarity,
            "duplicate": pair.id in kept,
        }
        if stage.passes(next((reason for reason, applies in problems.items() if applies), None)):
            kept[pair.id] = pair
    stage.facts |= diversity(list(kept.values()))
    return list(kept.values())


def filter_pairs(
    pairs: list[Pair], judge: Judge, keep: dict[int, list[int]], cache: CallCache, stage: Stage
) -> list[Pair]:
    grades = judge.grades(cache, [with_response(pair.prompt, text) for pair in pairs for text in pair.responses])
    kept = []
    for pair, first, second in zip(pairs, grades[::2], grades[1::2], strict=True):
        if first is None or second is None:
            stage.passes("a grade could not be read")
            continue
        is_kept = second in keep.get(first, ()) or first in keep.get(second, ())
        if stage.passes(None if is_kept else f"graded {min(first, second)} and {max(first, second)}"):
            kept.append(replace(pair, grades=[first, second]))
    counts = Counter(str(grade or "unreadable") for grade in grades)
    if counts:
        stage.facts["responses by grade"] = dict(sorted(counts.items()))
    return kept
