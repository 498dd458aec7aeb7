"""What `eval`, `probe` and `score` share: the model, and scoring that several processes share and that resumes."""

import json
import math
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reward_recipes import distributed
from reward_recipes.data.trained_on import TrainedOn, read_trained_on
from reward_recipes.errors import UserError
from reward_recipes.reports import FORMAT_VERSION, REPORT, Json
from reward_recipes.scoring.chunks import Task, make_chunks, score_chunks
from reward_recipes.scoring.protocols import LoadOptions, PairJudge, Scorer
from reward_recipes.storage.earlier_releases import with_unrecorded
from reward_recipes.storage.outputs import OutputFolder, read_versioned, staged_file, write_versioned
from reward_recipes.storage.settings import read_yaml

AnyModel = str | Path | Scorer | PairJudge


class MeasuredModel:
    """A scorer, and what its folder says of its training."""

    def __init__(self, model: AnyModel, loading: LoadOptions) -> None:
        from reward_recipes.scorers import load_scorer  # slow to import, and `eval --scored` loads no model

        self.scorer = distributed.on_each_rank(lambda: load_scorer(model, loading))
        self.is_judge = isinstance(self.scorer, PairJudge)
        config = getattr(self.scorer, "config", None)
        # A server's model may be on this machine too.
        self.folder = config.source.folder if config else Path(str(self.scorer.describe().get("model")))
        self.weight_files = config.source.stamp() if config else None  # a hash of their sizes and times
        self.identity = self.scorer.describe() | {"weight_files": self.weight_files}
        self.training: Json = {}  # the recipe of a run or of its export, or the settings of an ExPO model
        with suppress(UserError, ValueError):
            recipe = read_yaml(self.folder / "recipe.yaml")
            self.training |= json.loads(json.dumps(recipe, default=str, allow_nan=False))
        with suppress(OSError, ValueError, KeyError):
            record = json.loads((self.folder / "expo.json").read_bytes())
            self.training |= {f"ExPO {key}": record[key] for key in ("weak", "strong", "factor")}

    def as_results(self) -> Json:
        return {"model": self.scorer.describe(), "weight_files": self.weight_files, "training": self.training}

    def trained_on(self, data: Path | None, notes: list[str]) -> TrainedOn:
        """Return what it was trained on. If that is not known for a model that was trained here, add a note."""
        trained_on = read_trained_on(self.folder, data) if self.folder.is_dir() else None
        if trained_on is None and (place := self.training.get("ExPO strong") or self.training.get("dataset")):
            notes.append(
                f"The rows that the model was trained on cannot be left out, because {place} is gone or has changed. "
                "Put it back to have them found."
            )
        return trained_on or TrainedOn()

    def history(self) -> list[Json]:
        """Return the Trainer's logs, if the folder has them."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return list(json.loads((self.folder / "trainer_state.json").read_bytes())["log_history"])
        return []


@contextmanager
def held_by_first_rank(output: OutputFolder, out: Path, overwrite: bool, data: str | Path | None) -> Iterator[None]:
    """Join the launcher's other processes, and let the first one claim `out` for all."""
    distributed.join_scoring_ranks()
    claim = output.claimed(out, overwrite, [Path(data)] if data else [])
    with ExitStack() as stack:
        distributed.on_first_rank(lambda: stack.enter_context(claim))
        yield


@dataclass(frozen=True)
class ScoringJob:
    """The processes share the chunks of rows, and save each one, so that an interrupted job resumes."""

    folder: Path  # for the progress
    identity: Json  # of the model and the data, which a resumed job must share
    rows: int
    overwrite: bool

    def finished_results(self, marker: Path, rows_file: str) -> Json | None:
        """For `--reuse`: return the results in `marker`, if they are this job's and have their other files."""
        if not distributed.on_first_rank(marker.is_file):
            return None
        out = marker.parent
        results = read_versioned(marker, FORMAT_VERSION)
        before = results["model"] | {"data": results["data"]["fingerprint"]}
        before |= {key: results[key] for key in ("weight_files", "benchmark") if key in results}
        changed = self._differences(before, bool(results["truncated_rows"]))
        if not changed and (out / rows_file).is_file() and (out / REPORT).is_file():
            distributed.say(f"Already evaluated. Report: {out / REPORT}")
            return results
        if self.overwrite:
            return None
        problem = f"with another {changed}" if changed else "that has lost a file"
        raise UserError(f"{out} holds an evaluation {problem}. Name another folder, or replace it with --overwrite.")

    def run(
        self, model: MeasuredModel, tasks: Iterable[Task], characters: int, to_save: Callable[[int, list[Any]], Json]
    ) -> None:
        """Score the tasks that are not saved yet. Every rank calls it.

        The tasks' keys are their numbers. `to_save` turns a number and its scores into what is saved.
        """
        done = distributed.on_first_rank(self._resume)
        distributed.check_folder_is_shared(self.folder, "--out")
        remaining = (task for task in tasks if task.key < self.rows and task.key not in done)
        share = characters * (self.rows - len(done)) // self.rows // distributed.rank_count()

        def score_share() -> None:
            chunks = chunks_of_rank(remaining, distributed.rank(), distributed.rank_count())
            for scores in score_chunks(model.scorer, chunks, share, quiet=distributed.rank() > 0):
                rows = {number: to_save(number, scores[number]) for number in scores}
                with staged_file(self.folder / f"rows-{min(rows)}.json", overwrite=True) as stage:
                    stage.write_text(json.dumps(rows))

        distributed.gather(score_share)

    def finish(self, write: Callable[[list[Json]], Json]) -> Json:
        """On the first rank, hand `write` what was saved for each task, in order. Every rank gets its result."""
        result = distributed.on_first_rank(lambda: write(list(self.saved_rows())))
        distributed.on_first_rank(lambda: shutil.rmtree(self.folder))
        return result

    def _resume(self) -> set[int]:
        """Return the numbers of the tasks that an interrupted job of the same model on the same data has saved."""
        marker = self.folder / "run.json"
        was_cut = {number: row.get("truncated") for chunk in self._saved_chunks() for number, row in chunk.items()}
        before = read_versioned(marker, FORMAT_VERSION)["identity"] if marker.is_file() else {}
        if was_cut and (changed := self._differences(before, any(was_cut.values()))):
            if not self.overwrite:
                raise UserError(
                    f"{self.folder} holds an interrupted run with another {changed}, and scores cannot be mixed. "
                    "Repeat its command to resume, name another --out, or start again with --overwrite."
                )
            shutil.rmtree(self.folder)
            was_cut = {}
        if was_cut:
            print(f"Resuming: {len(was_cut):,} of {self.rows:,} rows are already scored.", file=sys.stderr)
        write_versioned(marker, FORMAT_VERSION, {"identity": self.identity})
        return set(was_cut)

    def _differences(self, before: Json, cut_any: bool) -> str:
        """Name the settings that differ. A higher length limit changes nothing unless the old one `cut_any` row."""
        now = json.loads(json.dumps(self.identity))
        before = with_unrecorded(before, now)
        keys = {*before, *now} - {"model", "reference"}  # where a model lies does not matter: its fingerprint does
        if not cut_any and (before.get("max_length") or 0) < (now.get("max_length") or 0):
            keys.remove("max_length")
        return ", ".join(f"`{key}`" for key in sorted(keys) if before.get(key) != now.get(key))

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

    def _saved_chunks(self) -> Iterator[dict[int, Json]]:
        """Yield each chunk's rows by their numbers, in the order of the chunks' first rows."""
        for path in sorted(self.folder.glob("rows-*.json"), key=lambda path: int(path.stem.removeprefix("rows-"))):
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


def check_are_finite(rewards: Sequence[float], where: str) -> None:
    if not all(map(math.isfinite, rewards)):
        fix = "Try --dtype float32; if that does not help, its weights are damaged."
        raise UserError(f"{where}: the model's rewards are {list(rewards)}. {fix}")
