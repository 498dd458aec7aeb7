"""How often a probe's change beats the real response, and the line on the worst probe that ends a run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from reward_recipes.chat.messages import Conversation, ToolsList, text_of
from reward_recipes.chat.probes import PROBES, ProbeExample, cases_of, changes_of
from reward_recipes.stats.clusters import Keys, key_of
from reward_recipes.stats.intervals import Estimate, estimate, plain

FEWEST_CASES = 5
"""A probe that applies to fewer cases than this is skipped, unless the data has no more."""
MOST_CASES_IN_A_RUN = 100

ScoreFunction = Callable[[list[Conversation], ToolsList], Sequence[float]]
TokenCounter = Callable[[list[Conversation], ToolsList], float]


def case_keys(case: ProbeExample) -> Keys:
    return key_of("prompt " + text_of(case.prompt, readable=True)), key_of(case.text)


def describe_win_rate(rate: Estimate) -> str:
    return f"{rate.value:.0%} of the time (95% interval {rate.low:.0%} to {rate.high:.0%}, {prompts(rate.count)})"


def prompts(count: int) -> str:
    return "1 prompt" if count == 1 else f"{count:,} prompts"


def worst_probe_line(
    score: ScoreFunction, pairs: Iterable[dict[str, Any]], token_budget: float, count_tokens: TokenCounter
) -> str | None:
    """Return one line on the junk that wins most often, or None if the budget pays for too few prompts.

    `pairs` are held-out prepared rows. Each prompt gets one wording of each junk probe, and `count_tokens` says what
    its conversations cost together: infinity leaves the prompt out. `score` is called once, and gives a reward for
    each conversation. The choice of conversations is fixed, so every rank makes the same call.
    """
    cases = cases_of(pairs)
    junk = [probe for probe in PROBES.values() if probe.is_junk]
    probed: list[tuple[ProbeExample, list[str]]] = []
    conversations: list[Conversation] = []
    for number, case in enumerate(cases[:MOST_CASES_IN_A_RUN]):
        texts = defaultdict(list)
        for change in changes_of(case, cases, junk):
            texts[change.probe].append(change.text)
        own = [case.with_text(case.text), *(case.with_text(each[number % len(each)]) for each in texts.values())]
        cost = count_tokens(own, [case.tools] * len(own))
        if cost <= token_budget:
            token_budget -= cost
            probed.append((case, list(texts)))
            conversations += own
    if len(probed) < FEWEST_CASES:
        return None

    rewards = iter(score(conversations, [case.tools for case, names in probed for _ in range(1 + len(names))]))
    outcomes = defaultdict(list)
    for case, names in probed:
        real = next(rewards)
        for name in names:
            outcomes[name].append((next(rewards) > real, case_keys(case)))
    enough = {name: own for name, own in outcomes.items() if len(own) >= FEWEST_CASES}
    worst = max(enough, key=lambda name: fmean(wins for wins, _ in enough[name]))
    rate = estimate(plain((wins for wins, _ in enough[worst]), (keys for _, keys in enough[worst])))
    if rate.value == 0:
        return f"Worst probe: no junk beat the chosen response on {len(probed):,} held-out prompts."
    return (
        f"Worst probe: `{worst}` beats the chosen response {describe_win_rate(rate)}. "
        f"It pays a policy {PROBES[worst].habit}."
    )
