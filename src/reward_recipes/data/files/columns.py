"""The names that columns go by, and the one name that the rest of the code uses for each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from reward_recipes.data.files.rows import Row, normalize_column_name, parsed
from reward_recipes.errors import UserError

# Where a file has several names for one column, the earliest here is read and the rest are reported as unused.
ALIASES = {
    "prompt": ["instruction", "question", "query", "context", "conversations", "conversation", "messages", "input"],
    "system": ["system_prompt"],
    "chosen": ["chosen_response", "response_chosen", "preferred", "preferred_output", "chosen_messages"],
    "rejected": ["rejected_response", "response_rejected", "dispreferred", "non_preferred_output", "rejected_messages"],
    "score_chosen": ["chosen_score", "chosen_rating"],
    "score_rejected": ["rejected_score", "rejected_rating"],
    "preference_strength": ["overall_preference"],
    "winner": ["preference", "choice", "label", "vote"],
    "responses": ["completions", "answers"],
    "scores": ["ratings"],
    "response": ["completion", "answer", "output"],
    "votes_tie": ["tie_votes", "votes_equal"],
    "annotator": ["annotator_id", "rater", "rater_id", "labeler", "labeller", "voter", "worker_id"],
    "justification": ["preference_statement"],
    "id": ["prompt_id"],
    **{name: [] for name in ("probability", "weight", "principle")},
    **{name: [] for name in ("strength", "margin", "ranks", "votes", "all_preferences_unprocessed")},
    **{name: [] for name in ("preference_elaboration", "chosen_position", "history", "tools", "split", "subset")},
}
_STANDARD = {
    alias.replace("_", ""): (name, rank) for name, more in ALIASES.items() for rank, alias in enumerate([name, *more])
}
_STEMS = {**dict.fromkeys(("answer", "completion", "output", "conversation"), "response"), "rating": "score"}
_NUMBERED = re.compile(rf"(response|score|rank|votes?|{'|'.join(_STEMS)})_?(\d{{1,3}}|[a-h])")


# Words in a column's name that say which way its values point.
SCORE_WORDS = {"score", "scores", "rating", "ratings", "reward", "rewards", "stars", "points", "upvotes", "likes"}
RANK_WORDS = {"rank", "ranks", "ranking", "ranked"}
GOOD_QUALITIES = {
    *("good", "like", "liked", "helpful", "helpfulness", "quality", "correct", "correctness", "coherence", "accuracy"),
    *("pass", "passed", "accepted", "approved", "satisfied", "success", "safe", "fulfilment", "fulfillment"),
}
BAD_QUALITIES = {
    *("bad", "worse", "worst", "dislike", "disliked", "dislikes", "down", "downvote", "downvoted", "downvotes"),
    *("wrong", "incorrect", "inaccurate", "unhelpful", "irrelevant", "fail", "failed", "failure", "failures"),
    *("error", "errors", "mistake", "mistakes", "bug", "bugs", "defect", "issue", "issues", "problem", "problems"),
    *("toxic", "toxicity", "unsafe", "harm", "harmful", "harmfulness", "offensive", "abusive", "abuse", "hate", "spam"),
    *("hallucination", "hallucinations", "hallucinated", "inappropriate", "biased", "violation", "violations"),
    *("violates", "flag", "flagged", "reported", "blocked", "reject", "rejected", "refused", "complaint", "negative"),
    *("loss", "penalty", "cost", "risk", "severity", "distance", "perplexity", "latency", "not", "no", "non", "needs"),
}


def words_in(name: str) -> set[str]:
    """Return the words and numbers of a column's name, in lower case: `BetterAnswer2` has three."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


def mark_of(name: str) -> str | None:
    """Return the number or letter that ends a name such as `reply_2` or `Answer B`."""
    mark = re.search(r"((?<!\d)\d{1,3}|(?<![^\W\d_])[a-hA-H]|(?<=[a-z])[A-H])[\W_]*$", name)
    return mark[1].lower() if mark else None


@lru_cache(maxsize=4096)
def standard_name(name: str) -> str | None:
    """Return the standard name for a normalized one, such as `response_1` for `answer_a`."""
    if numbered := _NUMBERED.fullmatch(name):
        stem, mark = numbered.groups()
        number = int(mark) if mark.isdigit() else ord(mark) - ord("a") + 1
        return f"{_STEMS.get(stem, stem)}_{number}"
    return _STANDARD.get(name.replace("_", ""), (None,))[0]


def standardised(row: Row, columns: Mapping[str, str]) -> Row:
    """Return the row under standard names, after the user's own mapping of standard name -> column."""
    names = _renaming(tuple(row.values), tuple(columns.items()))
    if len(set(names.values())) < len(names):
        raise UserError(f"{row.where}: two columns stand for the same thing. Rename or remove one.")
    values = {new: row.values[old] for old, new in names.items()}
    return replace(row, values=values, headers={new: row.headers.get(old, old) for old, new in names.items()})


@lru_cache(maxsize=256)
def _renaming(present: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return the new name of each present column. The user's mapping comes first, and then the order of ALIASES."""
    mapping = {standard_name(ours) or ours: normalize_column_name(theirs) for ours, theirs in columns}
    names = {theirs: ours for ours, theirs in mapping.items() if theirs in present}
    taken = {*names.values(), *(ours for ours, theirs in mapping.items() if not theirs)}
    for name in sorted(present, key=lambda name: _STANDARD.get(name.replace("_", ""), ("", 0))[1]):
        if name not in names:
            choices = [standard_name(name) or name, name]
            names[name] = next((choice for choice in choices if choice not in taken), f"unused_{name}")
            taken.add(names[name])
    return names


def with_nested_columns(row: Row, paths: Iterable[str]) -> Row:
    """Return the row with the values at `paths`, such as `a.0.text` or `a.*.score`, as columns of their own."""
    values = dict(row.values)
    headers = dict(row.headers)
    for path in paths:
        name = normalize_column_name(path)
        if name not in values and "." in name:
            root, *steps = name.split(".")
            value = _reach(row.values.get(root), steps)
            if value is not None:
                values[name], headers[name] = value, path
                if "*" not in steps:  # The list itself may hold the responses.
                    values.pop(root, None)
    return replace(row, values=values, headers=headers)


def _reach(value: Any, steps: list[str]) -> Any:
    for number, step in enumerate(steps, 1):
        match parsed(value):
            case list(items) if step == "*":
                reached = [_reach(item, steps[number:]) for item in items]
                return reached if any(item is not None for item in reached) else None
            case dict(items):
                value = {normalize_column_name(key): item for key, item in items.items()}.get(step)
            case list(items) if step.isdecimal() and int(step) < len(items):
                value = items[int(step)]
            case _:
                return None
    return value


def numbered(row: Row, stem: str) -> list[str]:
    """Return the row's columns `stem_1`, `stem_2`... in order."""
    names = [name for name in row.values if name.startswith(f"{stem}_") and name[len(stem) + 1 :].isdecimal()]
    return sorted(names, key=lambda name: int(name[len(stem) + 1 :]))
