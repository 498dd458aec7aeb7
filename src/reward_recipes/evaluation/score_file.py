"""`score`: rows of a file to the same rows, in order, with their rewards."""

import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from reward_recipes.data import read_responses
from reward_recipes.errors import UserError
from reward_recipes.modeling.reward_model import RewardModel
from reward_recipes.outputs import check_apart, staged_file

ROWS_AT_ONCE = 256


def score_file(model: str, file: Path, out: Path, overwrite: bool = False, **options: Any) -> str:
    """Write JSON Lines, and return a line that sums them up. `options` are those of `RewardModel.load`."""
    check_apart(out, file)
    with staged_file(out, overwrite) as stage, stage.open("w", encoding="utf-8") as lines:
        rows = list(read_responses(file))  # a bad row is found before the model loads
        if not rows:
            raise UserError(f"{file} has no rows. Give it rows of `prompt` and `response`.")
        scorer, cut = RewardModel.load(model, **options), 0
        with tqdm(total=len(rows), desc="Scoring", unit=" rows", leave=False, disable=None) as progress:
            for start in range(0, len(rows), ROWS_AT_ONCE):
                values, conversations, tools = zip(*rows[start : start + ROWS_AT_ONCE], strict=True)
                for row, score in zip(values, scorer.score_in_detail(conversations, tools), strict=True):
                    added: dict[str, Any] = {"reward": score.reward, "truncated": score.truncated}
                    added |= {"attributes": score.attributes} if score.attributes else {}
                    lines.write(json.dumps(with_columns(row, added), ensure_ascii=False, default=str) + "\n")
                    cut += score.truncated
                progress.update(len(values))
    note = f" {cut} were cut from the left to {scorer.setup.max_length} tokens." if cut else ""
    return f"Scored {len(rows)} rows into {out}.{note}"


def with_columns(row: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """A column that the row already has is kept, as `previous_NAME`."""
    displaced = {f"previous_{name}": row[name] for name in added if name in row}
    return (with_columns(row, displaced) if displaced else row) | added
