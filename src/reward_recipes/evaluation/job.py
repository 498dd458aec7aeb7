"""What `eval`, `probe` and `score` share: the model, the resumable scoring, and the steps around it."""

import json
import math
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from reward_recipes import distributed
from reward_recipes.data.files.memory import Data
from reward_recipes.data.trained_on import TrainedOn, read_trained_on
from reward_recipes.errors import UserError
from reward_recipes.evaluation.sources import path_of
from reward_recipes.scoring.chunks import Task, make_chunks, score_chunks
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.scoring.protocols import PairJudge, Scorer
from reward_recipes.storage.earlier_releases import progress_folder, with_unrecorded
from reward_recipes.storage.outputs import OutputFolder, read_versioned, staged_file, write_versioned
from reward_recipes.storage.settings import read_yaml

FORMAT_VERSION = 1
REPORT = "report.html"
Json = dict[str, Any]
AnyModel = str | Path | Scorer | PairJudge
_LOCATIONS = {"model", "reference"}  # where a model lies does not matter: its fingerprint does


@dataclass(frozen=True)
class MeasuredModel:
    """A scorer, and what its folder says of its training."""

    scorer: Scorer | PairJudge
    folder: Path | None = None
    weight_files: str | None = None  # a hash of their sizes and times

    @classmethod
    def load(cls, model: AnyModel, loading: LoadOptions) -> "MeasuredModel":
        from reward_recipes.scorers import load_scorer  # slow to import, and `eval --scored` loads no model

        scorer = load_scorer(model, loading)
        if setup := getattr(scorer, "setup", None):
            return cls(scorer, setup.source.folder, setup.source.stamp())
        folder = Path(str(scorer.describe().get("model")))  # a server may be on this machine
        return cls(scorer, folder if folder.is_dir() else None)

    def identity(self) -> Json:
        return self.scorer.describe() | {"weight_files": self.weight_files}

    def trained_on(self, data: Path | None, notes: list[str]) -> TrainedOn:
        """Return what it was trained on. If that is not known for a model that was trained here, add a note."""
        trained_on = read_trained_on(self.folder, data) if self.folder else None
        settings = self.settings()
        if trained_on is None and (place := settings.get("ExPO strong") or settings.get("dataset")):
            notes.append(
                f"The rows that the model was trained on cannot be left out, because {place} is gone or has changed. "
                "Put it back to have them found."
            )
        return trained_on or TrainedOn()

    def history(self, notes: list[str]) -> list[Json]:
        """Return the Trainer's logs."""
        if not self.folder or not (path := self.folder / "trainer_state.json").is_file():
            return []
        try:
            return list(json.loads(path.read_text(encoding="utf-8"))["log_history"])
        except (OSError, ValueError, KeyError, TypeError):
            notes.append(f"{path} cannot be read, so there are no training curves.")
            return []

    def settings(self) -> Json:
        """Return the recipe of a run or of its export, or the settings of an ExPO model."""
        settings: Json = {}
        if self.folder:
            with suppress(UserError, ValueError):
                settings |= json.loads(json.dumps(read_yaml(self.folder / "recipe.yaml"), default=str, allow_nan=False))
            with suppress(OSError, ValueError, KeyError):
                record = json.loads((self.folder / "expo.json").read_bytes())
                settings |= {f"ExPO {key}": record[key] for key in ("weak", "strong", "factor")}
        return settings


@dataclass(frozen=True)
class ScoringJob:
    """The processes share the chunks of rows, and save each one, so that an interrupted job resumes."""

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
        share = characters * is_done.count(0) // self.rows // distributed.rank_count()

        def score_share() -> None:
            chunks = chunks_of_rank(remaining, distributed.rank(), distributed.rank_count())
            for scores in score_chunks(scorer, chunks, share, quiet=distributed.rank() > 0):
                rows = {number: as_row(number, scores[number]) for number in scores}
                with staged_file(self.folder / f"rows-{min(rows)}.json", overwrite=True) as stage:
                    stage.write_text(json.dumps(rows))

        distributed.gather(score_share)

    def saved_rows(self) -> Iterator[Json]:
        """Yield what was saved for each task, in the order of their numbers."""
        chunks = self._saved_chunks()
        waiting: dict[int, Json] = {}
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
        marker = self.folder / "run.json"
        is_done = bytearray(self.rows)
        cut_any = False
        if marker.is_file():
            numbers: list[int] = []
            for chunk in self._saved_chunks():
                numbers += chunk
                cut_any |= any(row.get("truncated") for row in chunk.values())
            changed = _differences(read_versioned(marker, FORMAT_VERSION)["identity"], self.identity, cut_any)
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


def chunks_of_rank(tasks: Iterable[Task], rank: int, rank_count: int) -> Iterator[list[Task]]:
    """Yield this rank's chunks. They do not depend on the number of ranks, so neither do the batches or the rewards."""
    loads = [0] * rank_count
    for chunk in make_chunks(tasks):
        idlest = loads.index(min(loads))
        loads[idlest] += sum(task.characters for task in chunk)
        if idlest == rank:
            yield chunk


class Measurement(Protocol):
    """What differs between `eval` and `probe`, once the data is read and the model is loaded."""

    rows_file: str  # the name of the output that holds every row
    model: MeasuredModel
    tasks: list[Task]  # each has its number as its key
    identity: Json  # of the data

    def fields_to_save(self, number: int, scores: list[Any]) -> Json:
        """Return what is kept of one task's scores."""

    def write(self, folder: Path, saved: list[Json]) -> tuple[Json, str]:
        """Write all files but the results into `folder`. Return the results, and the text for the terminal."""


def measure(
    start: Callable[[], Measurement], output: OutputFolder, out: Path, data: Data, overwrite: bool, reuse: bool
) -> Json:
    """Claim `out`, score what `start` plans or resume it, and publish the results. Every process calls it."""
    path = path_of(data)
    inputs = [Path(path)] if path else []
    distributed.join_scoring_ranks()
    with ExitStack() as stack:
        distributed.on_first_rank(lambda: stack.enter_context(output.claimed(out, overwrite or reuse, inputs)))
        measurement = distributed.on_each_rank(start)
        identity = measurement.model.identity() | measurement.identity
        find_finished = partial(_reusable, out / output.marker, measurement.rows_file, identity, overwrite)
        if reuse and (finished := distributed.on_first_rank(find_finished)):
            return finished
        job = ScoringJob(progress_folder(out), identity, len(measurement.tasks), overwrite)
        characters = sum(task.characters for task in measurement.tasks)
        job.run(measurement.model.scorer, measurement.tasks, characters, measurement.fields_to_save)

        def finish() -> Json:
            results = publish(output, out, lambda stage: measurement.write(stage, list(job.saved_rows())))
            job.remove()
            return results

        return distributed.on_first_rank(finish)


def publish(output: OutputFolder, out: Path, write: Callable[[Path], tuple[Json, str]]) -> Json:
    """Replace the result in the claimed folder `out` with what `write` gives, and print it."""
    with output.staged(out) as stage:
        results, text = write(stage)
        write_versioned(stage / output.marker, FORMAT_VERSION, results)
    print(f"{text}\nReport: {out / REPORT}")
    return {"format_version": FORMAT_VERSION, **results}


def check_are_finite(rewards: Sequence[float], where: str) -> None:
    if not all(map(math.isfinite, rewards)):
        fix = "Try --dtype float32; if that does not help, its weights are damaged."
        raise UserError(f"{where}: the model's rewards are {list(rewards)}. {fix}")


def _reusable(marker: Path, rows_file: str, identity: Json, overwrite: bool) -> Json | None:
    """For `--reuse`: return the finished results in `marker`, if they have this identity and their other files."""
    if not marker.is_file():
        return None
    out = marker.parent
    results = read_versioned(marker, FORMAT_VERSION)
    before = results["model"] | {"data": results["data"]["fingerprint"]}
    before |= {key: results[key] for key in ("weight_files", "benchmark") if key in results}
    changed = _differences(before, identity, bool(results["truncated_rows"]))
    if not changed and (out / rows_file).is_file() and (out / REPORT).is_file():
        print(f"Already evaluated. Report: {out / REPORT}")
        return results
    if not overwrite:
        problem = f"with another {changed}" if changed else "that has lost a file"
        raise UserError(f"{out} holds an evaluation {problem}. Name another folder, or replace it with --overwrite.")
    return None


def _differences(before: Json, now: Json, cut_any: bool) -> str:
    """Name the settings that differ. A higher length limit changes nothing unless the old one `cut_any` row."""
    now = json.loads(json.dumps(now))
    before = with_unrecorded(before, now)
    keys = {*before, *now} - _LOCATIONS
    if not cut_any and (before.get("max_length") or 0) < (now.get("max_length") or 0):
        keys.remove("max_length")
    return ", ".join(f"`{key}`" for key in sorted(keys) if before.get(key) != now.get(key))
