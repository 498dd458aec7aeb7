"""`score`: rows of a file to the same rows, in order, with their rewards."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from reward_recipes.data import Options, read_responses
from reward_recipes.errors import UserError
from reward_recipes.modeling.chunks import Task, make_chunks, score_chunks
from reward_recipes.modeling.coverage import describe_losses
from reward_recipes.modeling.reward_model import RewardModel
from reward_recipes.outputs import check_apart, staged_file


def score_file(
    model: str, file: Path, out: Path, overwrite: bool = False, reading: Options | None = None, **loading: Any
) -> str:
    """Write JSON Lines, and return lines that sum them up. `loading` goes to `RewardModel.load`."""
    check_apart(out, file)
    with staged_file(out, overwrite) as stage, stage.open("w", encoding="utf-8") as lines:
        rows = list(read_responses(file, reading))  # a bad row is found before the model loads
        if not rows:
            raise UserError(f"{file} has no rows. Give it rows of `prompt` and `response`.")
        tasks = [Task(n, [messages], tools, f"{file}, response {n + 1}") for n, (_, messages, tools) in enumerate(rows)]
        scorer, truncated, losses = RewardModel.load(model, **loading), 0, Counter[str]()
        for scores in score_chunks(scorer, make_chunks(tasks)):
            for index, (score,) in scores.items():
                added: dict[str, Any] = {"reward": score.reward, "truncated": score.truncated}
                added |= {"attributes": score.attributes} if score.attributes else {}
                added |= {"losses": score.losses} if score.losses else {}
                losses.update(score.losses)
                lines.write(json.dumps(with_columns(rows[index][0], added), ensure_ascii=False, default=str) + "\n")
                truncated += score.truncated
    note = f" {truncated} were cut from the left to {scorer.setup.max_length} tokens." if truncated else ""
    return "\n".join([f"Scored {len(rows)} rows into {out}.{note}", *describe_losses(losses, "rows")])


def with_columns(row: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """Return the row with the `added` columns. One that it already has is kept, as `previous_NAME`."""
    displaced = {f"previous_{name}": row[name] for name in added if name in row}
    return (with_columns(row, displaced) if displaced else row) | added
