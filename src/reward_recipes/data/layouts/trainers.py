"""Other trainers' layouts. Each has one line of `FORMATS`, and a reader that rewrites its rows in our columns."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from reward_recipes.data.files.rows import (
    Row,
    as_number,
    is_blank,
    mark_of,
    normalize_column_name,
    parsed,
    standard_name,
)
from reward_recipes.errors import InvalidRow, shown

Values = dict[str, Any]


@dataclass(frozen=True)
class DatasetFormat:
    title: str
    columns: set[str]  # A row that has them all is given to the reader.
    read: Callable[[Values], list[Values] | None]  # It returns None if the row is not in this layout after all.
    reads_numbers: bool = False  # Whether it gives labels a meaning, which the user's own flags may overrule.


def in_our_columns(row: Row, has_label_flags: bool) -> tuple[str | None, list[Row]]:
    """Return the title of the row's layout, if it is another trainer's, and the rows that it stands for."""
    for layout in FORMATS:
        if layout.columns <= row.values.keys() and not (layout.reads_numbers and has_label_flags):
            try:
                rewritten = layout.read(dict(row.values))
            except InvalidRow as error:
                return layout.title, [replace(row, fault=f"{row.where}: {error}")]
            if rewritten is not None:
                return layout.title, [replace(row, values=values) for values in rewritten]
    return None, [row]


def _whole_requests(values: Values) -> list[Values] | None:
    """The prompt or each side is an object with `messages` and perhaps `tools`, often written out as JSON."""
    is_wrapped = False
    for name, cell in list(values.items()):
        is_text = re.fullmatch(r"prompt|chosen|rejected|response_\d+", standard_name(name) or "")
        if not is_text or (isinstance(cell, str) and "messages" not in cell):
            continue
        match parsed(cell):
            case {"messages": [{"role": _}, *_]} as request:
                if request.get("tools") and parsed(values.get("tools")) not in (None, request["tools"]):
                    raise InvalidRow("the conversations have different `tools`. Compare responses to one prompt.")
                values[name] = request["messages"]
                values |= {key: request[key] for key in ("tools", "system") if request.get(key)}
                is_wrapped = True
    return [values] if is_wrapped else None


def _swift_messages(values: Values) -> list[Values] | None:
    """`messages` ends with the better response, which is all that follows the last user's or tool's message."""
    turns = parsed(values["messages"])
    if "chosen" in map(standard_name, values) or not isinstance(turns, list):
        return None
    rejected_messages = parsed(values.pop("rejected_messages", None))
    rejected_response = values.pop("rejected_response", None)
    values["rejected"] = rejected_messages or rejected_response
    if isinstance(rejected_messages, list) and "user" in map(_role, rejected_messages):
        values["chosen"] = values.pop("messages")  # Both are whole conversations.
        return [values]
    answered = [number for number, turn in enumerate(turns, 1) if _role(turn) in ("user", "tool", "tool_response")]
    if not answered or answered[-1] == len(turns):
        return None
    return [values | {"messages": turns[: answered[-1]], "chosen": turns[answered[-1] :]}]


def _role(turn: Any) -> Any:
    return turn.get("role") if isinstance(turn, dict) else None


def _swift_query(values: Values) -> list[Values] | None:
    """`response` is the better response, beside `rejected_response`."""
    if "chosen" in map(standard_name, values):
        return None
    values["chosen"] = values.pop("response")
    return [values]


def _llama_factory_outputs(values: Values) -> list[Values] | None:
    """`output` is a list of the better response and the worse. With other columns, those may decide instead."""
    if not values.keys() <= {"instruction", "input", "output", "history", "system", "id"}:
        return None
    match values.pop("output"):
        case [str(chosen), str(rejected)]:
            return [values | {"chosen": chosen, "rejected": rejected}]
    return None


def _paddle(values: Values) -> list[Values] | None:
    """`src` has the user's turns and `tgt` the answers between them. The response with the higher `sort` is better."""
    questions, answers, responses, marks = (parsed(values.pop(name)) for name in ("src", "tgt", "response", "sort"))
    answers = answers or []
    if not all(isinstance(part, list) for part in (questions, answers, responses, marks)):
        return None
    if len(questions) != len(answers) + 1:
        raise InvalidRow("`src` must have one more turn than `tgt`.")
    prompt = [{"role": "user", "content": questions[0]}]
    for answer, question in zip(answers, questions[1:], strict=True):
        prompt += [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
    texts = [text[0] if isinstance(text, list) and len(text) == 1 else text for text in responses]
    ranks = [None if (number := as_number(mark, "`sort`")) is None else -number for mark in marks]
    return [values | {"prompt": prompt, "responses": texts, "ranks": ranks}]


def _alpaca_eval(values: Values) -> list[Values] | None:
    """`preference` is 1 plus the probability that `output_2` is better, or 0 for a draw."""
    try:
        preference = as_number(values["preference"], "", decimal_comma=True)
    except InvalidRow:
        return None
    # A whole number may mean otherwise in another program's file, so it needs AlpacaEval's other columns.
    has_its_columns = values.keys() >= {"generator_1", "generator_2", "annotator"}
    if preference is None or not (1 < preference < 2 or (has_its_columns and preference in (0, 1, 2))):
        return None
    for_second = 0.5 if preference == 0 else preference - 1
    winner = "first" if for_second < 0.5 else "second"  # An even probability makes it a tie.
    return [values | {"preference": winner, "probability": round(max(for_second, 1 - for_second), 6)}]


def _argilla(values: Values) -> list[Values] | None:
    """A question's column lists each person's answer, which ranks the columns that hold the responses."""
    if isinstance(values.get("fields"), dict) and isinstance(values.get("responses"), dict):  # Argilla 2's own JSON
        parts = values.pop("fields") | values.pop("responses")
        values |= {normalize_column_name(name): value for name, value in parts.items()}
    for question in values:
        rankings = list(_rankings(question, values))
        if rankings:
            others = {name: value for name, value in values.items() if not name.startswith(question)}
            return list(_ranked_pairs(others, rankings))
    questions = [name for name in values if name.endswith(("ranking", "ranking.responses"))]
    has_responses = bool(questions) and sum(mark_of(name) is not None for name in values) > 1
    labels = (re.match(r"winner|chosen|votes?|scores?|ranks?|.*strength", standard_name(name) or "") for name in values)
    if has_responses and all(_is_unanswered(values[name]) for name in questions) and not any(labels):
        return []
    return None


def _is_unanswered(answers: Any) -> bool:
    return is_blank(answers) or (
        isinstance(answers, list) and all(isinstance(answer, dict) and "status" in answer for answer in answers)
    )


def _rankings(question: str, values: Values) -> Iterator[dict[str, float]]:
    """Yield each submitted answer to a ranking question, as the rank of each name that it ranks."""
    answers = values[question]
    if isinstance(answers, str) and answers.startswith(("[{", "[[")):
        answers = parsed(answers)
    if not isinstance(answers, list):
        return
    statuses = parsed(values.get(f"{question}.status"))
    statuses = statuses if isinstance(statuses, list) else []
    for number, answer in enumerate(answers):
        if question.endswith(".responses"):
            answer = {"value": answer, "status": statuses[number] if number < len(statuses) else None}
        is_answer = isinstance(answer, dict) and ("user_id" in answer or "status" in answer)
        if not is_answer or answer.get("status") not in (None, "submitted"):
            continue
        match answer.get("value"):
            case {"rank": list(ranks), "value": list(names)} if len(ranks) == len(names):  # as `datasets` stores it
                yield dict(zip(map(str, names), ranks, strict=True))
            case [{"rank": _, "value": _}, *_] as items if all(isinstance(item, dict) for item in items):
                yield {str(item.get("value")): item.get("rank") for item in items}
            case [str(), str(), *_] as names if all(_ranked_column(str(name), values) for name in names):
                yield {name: rank for rank, name in enumerate(names)}  # Argilla 2 lists them from the best.


def _ranked_column(name: str, values: Values) -> str | None:
    """Return the column that a ranking means by `name`: the one of that name, or the only one with its number."""
    name = normalize_column_name(name)
    if name in values:
        return name
    marked = [column for column in values if mark_of(column) == mark_of(name) is not None]
    responses = [column for column in marked if (standard_name(column) or "").startswith("response_")] or marked
    return responses[0] if len(responses) == 1 else None


def _ranked_pairs(values: Values, rankings: list[dict[str, float]]) -> Iterator[Values]:
    """Yield a row for each two responses, with a vote from everybody who ranked both."""
    unknown = [name for ranking in rankings for name in ranking if _ranked_column(name, values) is None]
    if unknown:
        raise InvalidRow(f"the ranking names {shown(unknown[0])}, and no column has that name. Rename the column.")
    by_column = []
    for ranking in rankings:
        ranks = {name: as_number(rank, f"the rank of {shown(name)}") for name, rank in ranking.items()}
        by_column.append({_ranked_column(name, values): rank for name, rank in ranks.items() if rank is not None})
    ranked = [name for name in values if any(name in ranks for ranks in by_column)]
    is_response = {name: name in ranked or (standard_name(name) or "").startswith("response_") for name in values}
    shared = {name: value for name, value in values.items() if not is_response[name]}
    for first, second in combinations(ranked, 2):
        gaps = [ranks[second] - ranks[first] for ranks in by_column if first in ranks and second in ranks]
        votes = ["first" if gap > 0 else "second" if gap < 0 else "tie" for gap in gaps]
        yield shared | {"response_1": values[first], "response_2": values[second], "votes": votes}


# Layouts that differ from ours only in their names or their messages need no reader. files/rows.py has the names of
# LLaMA-Factory's ShareGPT and v1 layouts and of NeMo's, and cells.py their roles and turn markers.
FORMATS = [
    DatasetFormat("OpenAI", {"input", "preferred_output"}, _whole_requests),
    DatasetFormat("ms-swift", {"messages", "rejected_response"}, _swift_messages),
    DatasetFormat("ms-swift", {"messages", "rejected_messages"}, _swift_messages),
    DatasetFormat("ms-swift 2", {"response", "rejected_response"}, _swift_query),
    DatasetFormat("LLaMA-Factory, its older layout", {"instruction", "output"}, _llama_factory_outputs),
    DatasetFormat("PaddleNLP", {"src", "tgt", "response", "sort"}, _paddle),
    DatasetFormat("AlpacaEval", {"output_1", "output_2", "preference"}, _alpaca_eval, reads_numbers=True),
    DatasetFormat("whole requests", set(), _whole_requests),
    DatasetFormat("Argilla", set(), _argilla),
]
