"""Scores the rows in chunks, shared among the ranks and saved as they finish, so that a run can resume."""

import json
import math
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reward_recipes.data.messages import text_of
from reward_recipes.errors import UserError
from reward_recipes.evaluation.ranks import Ranks
from reward_recipes.evaluation.rows import Item, Scored
from reward_recipes.modeling.chunks import Task, lost_kinds, make_chunks, score_chunks
from reward_recipes.modeling.scores import Score, Scorer
from reward_recipes.outputs import read_versioned, staged_file, write_versioned

FORMAT_VERSION = 1


def progress_folder(out: Path) -> Path:
    """Return the folder for progress: inside the output, unless an earlier release began one beside it."""
    beside = Path(f"{out.resolve()}.unfinished")
    return beside if (beside / "run.json").is_file() else out / ".unfinished"


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """Name the settings that differ. Where a model lies does not matter: its fingerprint does."""
    now = json.loads(json.dumps(now))
    before = {"settings": now.get("settings")} | before  # earlier releases did not record it
    keys = sorted({*before, *now} - {"model", "reference"})
    return ", ".join(f"`{key}`" for key in keys if before.get(key) != now.get(key))


def score_items(
    scorer: Scorer, items: Sequence[Item], identity: dict[str, Any], folder: Path, overwrite: bool, ranks: Ranks
) -> list[Scored]:
    saved = ranks.first(lambda: _resume(folder, identity, overwrite))
    if saved and ranks.index == 0:
        print(f"Resuming: {len(saved):,} of {len(items):,} rows are already scored.", file=sys.stderr)
    tasks = [Task(n, item.conversations, item.tools, item.where) for n, item in enumerate(items) if n not in saved]

    def score_share() -> dict[int, Scored]:
        done: dict[int, Scored] = {}
        for scores in score_chunks(scorer, share_out(tasks, ranks.count)[ranks.index], quiet=ranks.index > 0):
            rows = {index: _scored(items[index], scores[index]) for index in scores}
            with staged_file(folder / f"rows-{min(rows)}.json", overwrite=True) as stage:
                stage.write_text(json.dumps({index: asdict(row) for index, row in rows.items()}))
            done |= rows
        return done

    for part in ranks.gather(score_share):
        saved |= part
    return [saved[index] for index in range(len(items))]


def share_out(tasks: Sequence[Task], ranks: int) -> list[list[list[Task]]]:
    """Return each rank's chunks.

    The chunks do not depend on the number of ranks, so neither do the batches or the rewards. The longest rows come
    first: a lack of memory shows at once, and a padded batch holds rows of like length.
    """
    shares: list[list[list[Task]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for chunk in make_chunks(sorted(tasks, key=lambda task: -task.characters)):
        idlest = loads.index(min(loads))
        shares[idlest].append(chunk)
        loads[idlest] += sum(task.characters for task in chunk)
    return shares


def _scored(item: Item, scores: Sequence[Score]) -> Scored:
    rewards, split = [score.reward for score in scores], len(item.chosen)
    if not all(map(math.isfinite, rewards)):
        fix = "Try --dtype float32; if that does not help, its weights are damaged."
        raise UserError(f"{item.where}: the model's rewards are {rewards}. {fix}")
    # In characters, so that every model is held to the same longer-answer baseline.
    sides = item.chosen + item.rejected
    lengths: list[float] = [sum(len(text_of([turn], readable=True)) for turn in side) for side in sides]
    facts = item.where, item.strength, lengths[:split], lengths[split:], any(score.truncated for score in scores)
    losses = sorted(lost_kinds(scores))
    return Scored(item.id, item.subset, rewards[:split], rewards[split:], *facts, item.digest, losses)


def _resume(folder: Path, identity: dict[str, Any], overwrite: bool) -> dict[int, Scored]:
    """Return the rows that an interrupted run of the same model on the same data has scored."""
    marker = folder / "run.json"
    if marker.is_file():
        changed = differences(read_versioned(marker, FORMAT_VERSION)["identity"], identity)
        if changed and not overwrite and any(folder.glob("rows-*.json")):
            raise UserError(
                f"{folder} holds an interrupted evaluation with another {changed}, and scores cannot be mixed. "
                "Repeat its command to resume, name another --out, or start again with --overwrite."
            )
        if changed:
            shutil.rmtree(folder)
    write_versioned(marker, FORMAT_VERSION, {"identity": identity})
    saved: dict[int, Scored] = {}
    for path in folder.glob("rows-*.json"):
        try:
            saved |= {int(index): Scored(**row) for index, row in json.loads(path.read_text()).items()}
        except ValueError:
            # A power cut can leave a renamed file empty. Its rows are scored again.
            path.unlink()
    return saved
