"""Score many rows a chunk at a time, so that the caller can store each chunk and resume after an interruption."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from typing import Any

from tqdm import tqdm

from reward_recipes.chat.messages import Conversation, Tools, text_of
from reward_recipes.errors import UserError
from reward_recipes.packing.budget import fill_batches
from reward_recipes.scoring.protocols import Judgement, PairJudge, Score, Scorer

CHUNK_ROWS, CHUNK_CHARACTERS = 64, 200_000


@dataclass(frozen=True)
class Task:
    """The conversations of one row. Its scores come back under `key`, and an error names `where`."""

    key: Any
    conversations: Sequence[Conversation]
    tools: Tools = None
    where: str = ""
    chosen: int = 0  # how many of the conversations come first as the chosen ones, if the others are rejected
    principle: str | None = None  # the row's own, for a model that is asked about one
    rubric: Any = None

    @property
    def pairs(self) -> list[tuple[Conversation, Conversation]]:
        return list(product(self.conversations[: self.chosen], self.conversations[self.chosen :]))

    @cached_property
    def characters(self) -> int:
        return sum(len(text_of(conversation, readable=True)) for conversation in self.conversations)


def make_chunks(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    return fill_batches(tasks, lambda task: task.characters, CHUNK_CHARACTERS, CHUNK_ROWS)


def score_chunks(
    scorer: Scorer | PairJudge, chunks: Iterable[list[Task]], total: int, quiet: bool = False
) -> Iterator[dict[Any, list[Any]]]:
    """Yield each chunk's results by key: a `Score` for each conversation, or from a judge a `Judgement` for each pair.

    It shows a bar up to `total` characters, and names the first row in which each kind of part is dropped.
    """
    seen: set[str] = set()
    layout = "Scoring {percentage:3.0f}% |{bar}| {elapsed}, {remaining} to go"
    with tqdm(total=total, bar_format=layout, leave=False, disable=quiet or None) as bar:
        for chunk in chunks:
            scores = _score(scorer, chunk)
            for task in chunk:  # said at once, since a long job would otherwise say it only at its end
                for kind in set(dropped_parts_of(scores[task.key])) - seen:
                    seen.add(kind)
                    where = task.where or "A row"
                    bar.write(f"{where}: the model does not see it as it is written ({kind}).", sys.stderr)
            yield scores
            bar.update(sum(task.characters for task in chunk))


def dropped_parts_of(scores: Iterable[Score | Judgement]) -> list[str]:
    return list(dict.fromkeys(kind for score in scores for kind in score.losses))


def _score(scorer: Scorer | PairJudge, tasks: list[Task]) -> dict[Any, list[Any]]:
    inputs = [task.pairs if isinstance(scorer, PairJudge) else task.conversations for task in tasks]
    try:
        scores = iter(_run(scorer, tasks, inputs))
    except UserError as error:
        if not tasks[0].where:
            raise
        if len(tasks) == 1:
            raise UserError(f"{tasks[0].where}: {error}") from None
        # The scorer knows nothing of files. One at a time, the row that fails can be named.
        return {task.key: _score(scorer, [task])[task.key] for task in tasks}
    return {task.key: list(islice(scores, len(row))) for task, row in zip(tasks, inputs, strict=True)}


def _run(scorer: Scorer | PairJudge, tasks: list[Task], inputs: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Give the scorer every task's `inputs` at once, in the form that it takes."""
    flat = [each for row in inputs for each in row]
    owners = [task for task, row in zip(tasks, inputs, strict=True) for _ in row]
    tools = [task.tools for task in owners] if any(task.tools for task in tasks) else None
    if isinstance(scorer, PairJudge):
        return scorer.judge(flat, tools)
    questions: dict[str, Any] = {}
    if any(task.principle for task in tasks) and scorer.describe().get("principle"):
        questions["principles"] = [task.principle for task in owners]
    if any(task.rubric for task in tasks):
        questions["rubrics"] = [task.rubric for task in owners]
    return scorer.score_in_detail(flat, tools, row_sizes=list(map(len, inputs)), **questions)
