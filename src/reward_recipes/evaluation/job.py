"""A scoring job, for `eval`, `score` and `probe`: the ranks share the chunks, and save each one so that it resumes."""

import json
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reward_recipes import distributed
from reward_recipes.errors import UserError
from reward_recipes.scoring.chunks import Task, make_chunks, score_chunks
from reward_recipes.scoring.protocols import PairJudge, Scorer
from reward_recipes.storage.outputs import read_versioned, staged_file, write_versioned

FORMAT_VERSION = 1
Json = dict[str, Any]
_LOCATIONS = {"model", "reference"}  # where a model lies does not matter: its fingerprint does
_UNRECORDED_BEFORE = ("settings", "weight_files", "ties")  # by earlier releases


def differences(before: Json, now: Json, cut_any: bool) -> str:
    """Name the settings that differ. A higher length limit changes nothing unless the old one `cut_any` row."""
    now = json.loads(json.dumps(now))
    before = {key: now.get(key) for key in _UNRECORDED_BEFORE} | before
    keys = {*before, *now} - _LOCATIONS
    if not cut_any and (before.get("max_length") or 0) < (now.get("max_length") or 0):
        keys.remove("max_length")
    return ", ".join(f"`{key}`" for key in sorted(keys) if before.get(key) != now.get(key))


@dataclass(frozen=True)
class ScoringJob:
    folder: Path  # for the progress
    identity: Json  # of the model and the data, which a resumed job must share
    rows: int
    overwrite: bool

    def run(
        self,
        scorer: Scorer | PairJudge,
        tasks: Iterable[Task],
        characters: int,
        as_row: Callable[[int, list[Any]], Json],
    ) -> None:
        """Score the tasks that are not saved yet. Every rank calls it.

        The tasks' keys are their numbers. `as_row` turns a number and its scores into what is saved.
        """
        is_done = distributed.on_first_rank(self._resume)
        distributed.check_folder_is_shared(self.folder, "--out")
        remaining = (task for task in tasks if task.key < self.rows and not is_done[task.key])
        own_share = characters * is_done.count(0) // self.rows // distributed.rank_count()

        def score_own_chunks() -> None:
            chunks = own_chunks(remaining, distributed.rank(), distributed.rank_count())
            for scores in score_chunks(scorer, chunks, own_share, quiet=distributed.rank() > 0):
                rows = {number: as_row(number, scores[number]) for number in scores}
                with staged_file(self.folder / f"rows-{min(rows)}.json", overwrite=True) as stage:
                    stage.write_text(json.dumps(rows))

        distributed.gather(score_own_chunks)

    def saved_rows(self) -> Iterator[Json]:
        """Yield what was saved for each task, in the order of their numbers."""
        chunks, waiting = self._saved_chunks(), dict[int, Json]()
        for number in range(self.rows):
            while number not in waiting:
                chunk = next(chunks, None)
                if chunk is None:
                    raise UserError(f"{self.folder} lacks the scores of row {number + 1}. Run the same command again.")
                waiting |= chunk
            yield waiting.pop(number)

    def remove(self) -> None:
        shutil.rmtree(self.folder)

    def _resume(self) -> bytearray:
        """Return a flag for each task that an interrupted job of the same model on the same data has saved."""
        marker, is_done, cut_any = self.folder / "run.json", bytearray(self.rows), False
        if marker.is_file():
            numbers: list[int] = []
            for chunk in self._saved_chunks():
                numbers += chunk
                cut_any |= any(row.get("truncated") for row in chunk.values())
            changed = differences(read_versioned(marker, FORMAT_VERSION)["identity"], self.identity, cut_any)
            if changed and numbers and not self.overwrite:
                raise UserError(
                    f"{self.folder} holds an interrupted run with another {changed}, and scores cannot be mixed. "
                    "Repeat its command to resume, name another --out, or start again with --overwrite."
                )
            if changed:
                self.remove()
            elif numbers:
                for number in numbers:
                    is_done[number] = 1
                print(f"Resuming: {sum(is_done):,} of {self.rows:,} rows are already scored.", file=sys.stderr)
        write_versioned(marker, FORMAT_VERSION, {"identity": self.identity})
        return is_done

    def _saved_chunks(self) -> Iterator[dict[int, Json]]:
        """Yield each chunk's rows by their numbers, in the order of the chunks' first rows."""
        for first in sorted(int(path.stem.removeprefix("rows-")) for path in self.folder.glob("rows-*.json")):
            path = self.folder / f"rows-{first}.json"
            try:
                yield {int(number): row for number, row in json.loads(path.read_text()).items()}
            except ValueError:
                path.unlink()  # a power cut can leave a renamed file empty, and its rows are scored again


def own_chunks(tasks: Iterable[Task], rank: int, rank_count: int) -> Iterator[list[Task]]:
    """Yield this rank's chunks. They do not depend on the number of ranks, so neither do the batches or the rewards."""
    loads = [0] * rank_count
    for chunk in make_chunks(tasks):
        idlest = loads.index(min(loads))
        loads[idlest] += sum(task.characters for task in chunk)
        if idlest == rank:
            yield chunk


def reusable(marker: Path, others: Iterable[str], identity: Json, overwrite: bool) -> Json | None:
    """For `--reuse`: return the finished results in `marker` if they have this identity and their other files."""
    if not marker.is_file():
        return None
    out, results = marker.parent, read_versioned(marker, FORMAT_VERSION)
    before = results["model"] | {"data": results["data"]["fingerprint"], "benchmark": results.get("benchmark")}
    before |= {key: results[key] for key in ("weight_files",) if key in results}
    changed = differences(before, identity, bool(results["truncated_rows"]))
    if not changed and all((out / name).is_file() for name in others):
        print(f"Already evaluated. Report: {out / 'report.html'}")
        return results
    if not overwrite:
        problem = f"with another {changed}" if changed else "that has lost a file"
        raise UserError(f"{out} holds an evaluation {problem}. Name another folder, or replace it with --overwrite.")
    return None
