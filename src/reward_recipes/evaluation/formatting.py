"""How metrics are named, grouped and printed, in the terminal and in the pages alike."""

import math
from collections.abc import Iterable

from reward_recipes.evaluation.benchmarks import Benchmark
from reward_recipes.evaluation.rows import Key
from reward_recipes.stats.intervals import Estimate

# By the last part of a metric's key. Any other is named as it is spelled.
_NAMES = {
    "without_prior_sets": "Without Prior Sets",
    "auc": "AUC",
    "trained_on_accuracy": "Rows it was trained on",
    "ties": "Equal rewards",
    "chosen_shorter": "Chosen is shorter",
    "chosen_longer": "Chosen is longer",
    "log_loss": "Log loss (nats)",
    "gap": "Reward gap in a tie",
    "decided_gap": "Reward gap in a decided pair",
    "closer": "The tie's gap is the smaller",
    "order_agreement": "The two orders agree",
    "first_position": "Name Response 1",
    "tendency": "Tendency to refuse",
    "expected_error": "Calibration error",
    "length_auc": "AUC of length",
    "concordance": "Ordered correctly",
    "length_concordance": "Ordered correctly by length",
    "length_correlation": "Correlation of log length",
    "rmse": "Root mean squared error",
}
_HEADINGS = {
    "junk": "Junk, which should never win",
    "style": "Style and refusals, which may",
    "verdicts": "Judgements",
    "sections": "Sections",
    "by_style": "By style",
    "validation_sets": "Validation sets",
    "by_source": "By source",
    "subsets": "Subsets",
    "by_strength": "By strength",
    "by_principle": "",
    "by_attribute": "",
    "labelled_ties": "Labelled ties",
    "length_baseline": "Length alone",
    "length_bias": "Length bias",
    "refusal": "Refusal",
    "calibration": "Calibration",
}
_NOUNS = {"junk": "probe", "by_style": "difficulty"}
_NOT_SHARES = {"log_loss", "gap", "decided_gap", "correlation", "length_correlation", "rmse"}
_NOT_SHOWN = {("length_bias", "longer_answer_baseline")}  # the conclusion names the one baseline that a reader needs
_NAMED_BY_DATA = {"subsets", "sections", "by_style", "validation_sets", "by_source", "junk", "style"}


def name_of(key: Key) -> str:
    if key[0] in _NAMED_BY_DATA:
        return key[1]
    if key[0] == "by_strength":
        return f"Strength {key[1]}"
    return _NAMES.get(key[-1], key[-1].replace("_", " ").capitalize())


def full_name_of(key: Key) -> str:
    return f"{key[1]}: {name_of(key)}" if len(key) == 3 else name_of(key)


def noun_of(key: Key) -> str:
    """Return what a table's entries are: "source" for `by_source`."""
    return _NOUNS.get(key[0], key[0].removeprefix("by_").removesuffix("s").replace("_", " "))


def in_sentence(key: Key) -> str:
    """Return a metric's name as a sentence has it: "accuracy", or "the source safety"."""
    if len(key) == 1:
        return {"overall": "the overall score", "auc": "AUC"}.get(key[0], name_of(key).lower())
    return f"the {noun_of(key)} {key[1]}" + (", by AUC" if key[2:] == ("auc",) else "")


def grouped(keys: Iterable[Key], benchmark: Benchmark) -> dict[str, list[Key]]:
    """Return the metrics under their headings, in reading order. A subset stands under its section's name."""
    section_of = {name: section for section, names in benchmark.sections.items() for name in names}
    order = {table: position for position, table in enumerate(_HEADINGS)}
    groups: dict[str, list[Key]] = {}
    for key in sorted(keys, key=lambda key: order.get(key[0], -1)):
        heading = _HEADINGS.get(key[0], "Score")
        if len(key) == 3:
            heading = f"{key[0].removeprefix('by_').capitalize()}: {key[1]}"
        elif key[0] == "subsets" and (section := section_of.get(key[1])):
            heading = f"{section[0].upper()}{section[1:]} subsets"
        if key not in _NOT_SHOWN:
            groups.setdefault(heading, []).append(key)
    return groups


def is_share(key: Key) -> bool:
    return not key or key[0] in _NAMED_BY_DATA or key[-1] not in _NOT_SHARES


def number(value: float, key: Key = ()) -> str:
    if key == ("refusal", "tendency"):
        return points(value)
    return f"{100 * value:.1f}" if is_share(key) else precise(value)


def with_unit(value: float, key: Key = ()) -> str:
    return number(value, key) + ("%" if is_share(key) and key != ("refusal", "tendency") else "")


def points(difference: float) -> str:
    return f"{100 * difference:+z.1f}"


def span(estimate: Estimate, key: Key = ()) -> str:
    return f"{number(estimate.low, key)} to {number(estimate.high, key)}"


def points_span(difference: Estimate) -> str:
    return f"{points(difference.low)} to {points(difference.high)}"


def precise(value: float, difference: float | None = None) -> str:
    """Return a reward with three decimals, or with as many digits as it takes to show `difference`, or else itself."""
    scale = abs(value if difference is None else difference)
    if not value or not 0 < scale < 0.01:
        return f"{value:z.3f}"
    digits = 2 + max(math.floor(math.log10(abs(value))) - math.floor(math.log10(scale)), 0)
    return f"{value:.{min(digits, 17)}g}"


def subject_of(headline: Key, model: str) -> str:
    """Return how the sentence that compares `model` with length begins."""
    if headline == ("auc",):
        return f"At ranking a yes above a no (AUC), {model}"
    if headline[0] == "by_attribute":
        return f"At ordering responses by {headline[1]}, {model}"
    return model[0].upper() + model[1:]
