"""`harden`: a model, data and a folder to a run of `method: harden`."""

import json
import os
from pathlib import Path
from typing import Any

from reward_recipes.data.files.locate import Data, is_path
from reward_recipes.data.prepared import is_prepared
from reward_recipes.data.reading import ItemReader
from reward_recipes.launch import train
from reward_recipes.methods.harden import keys_for_model
from reward_recipes.storage.hashing import json_hash
from reward_recipes.training.run import Result


def harden(model: str | Path, data: Data, out: str | Path, junk: str | Path | None = None, **keys: Any) -> Result:
    """Teach a finished reward model to score junk low, while it keeps its rewards for real responses.

    Args:
        model: Any model with a reward head: a run, an export or a hub id. An adapter stays an adapter.
        data: Real responses, with or without labels: prepared data, a file, a hub id, or data in memory.
        out: The folder for the hardened model. The same call resumes a run that was stopped there.
        junk: More junk: a YAML file of probes, or rows of `prompt` and `response` that you have judged to be hacks.
        **keys: Any key of a recipe, such as `trained_layers`, `time_limit` or `overwrite`.

    Returns:
        The folder and the validation's figures, as from `train`.
    """
    settings = keys_for_model(str(model), keys.get("model_revision"), bool(keys.get("trust_remote_code")))
    settings |= {"dataset": _as_dataset(data, Path(out).expanduser()), "output_dir": out}
    return train(settings | ({"junk": junk} if junk else {}), **keys)


def _as_dataset(data: Data, out: Path) -> Path:
    """A recipe names a file or a prepared folder, so any other data is first written to a hidden file in `out`."""
    path = Path(str(data)).expanduser() if is_path(data) else None
    if path and (path.is_file() or is_prepared(path)):
        return path
    rows = []
    for split in ("train", "validation"):
        for item in ItemReader(data, split):
            row = {"prompt": item.prompt, "tools": item.tools, "principle": item.principle, "split": split}
            if item.rejected:
                rows.append(row | {"chosen": item.chosen[0], "rejected": item.rejected[0]})
            else:
                rows += [row | {"response": response} for response in item.chosen]
    file = out / f".data-{json_hash(rows)}.jsonl"
    out.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(f".{os.getpid()}")  # every rank writes the same file
    draft.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return draft.replace(file)
