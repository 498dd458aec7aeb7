"""What is needed to open the runs, results and model calls that earlier releases stored."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from reward_recipes.errors import UserError
from reward_recipes.storage.hashing import json_hash
from reward_recipes.storage.settings import read_yaml

Json = dict[str, Any]
Get = Callable[[Iterable[str]], Json]  # looks keys up in the store of model calls


@dataclass(frozen=True)
class DataRules:
    """The rules by which rows become steps. A run records them in `run.json`, and keeps them until it has finished."""

    keeps_equal_pairs: bool = False  # pairs whose sides have the same tokens
    keeps_trained_on: bool = False  # validation rows that the model is trained on
    groups_responses: bool = True  # whether examples that share a response go into one step
    keeps_principle: bool = True  # whether a head that was trained with a principle's question is still asked it
    weighs_judged_pairs: bool = True  # whether a justifier uses each pair's `weight` and `probability`
    began_with_junk_pairs: bool = False  # whether `harden: true` meant junk among the pairs when the run began

    @classmethod
    def recorded_in(cls, data: dict[str, Any]) -> "DataRules":
        """Read the `data` section of a `run.json`. A rule that is absent was not yet known to its release."""
        return cls(
            keeps_equal_pairs=data.get("keeps_equal_pairs", True),
            keeps_trained_on=data.get("keeps_trained_on", True),
            groups_responses=data.get("bundles", False),
            keeps_principle=data.get("keeps_principle", False),
            weighs_judged_pairs=data.get("weighs_judged_pairs", False),
            began_with_junk_pairs=data.get("began_with_junk_pairs", True),
        )

    def as_recorded(self) -> dict[str, bool]:
        rules = asdict(self)
        rules["bundles"] = rules.pop("groups_responses")
        return rules


def has_changed_by_sample(path: Path, recorded: str | None) -> bool:
    """Check a checkpoint's file by the hash of 512 samples that release 51d7d28 recorded. The one before had none."""
    size, block, digest = path.stat().st_size, 2**16, hashlib.sha256()
    with path.open("rb") as file:
        if recorded is None:
            return file.read(16) == bytes(16)  # a power cut leaves zeros
        for start in [*range(0, size, max(block, size // 512)), max(size - block, 0)]:
            file.seek(start)
            digest.update(file.read(block))
    return digest.hexdigest()[:16] != recorded


def is_same_extrapolation(record: dict[str, Any], request: dict[str, Any]) -> bool:
    """Whether a stored `expo.json` is the one that is asked for."""
    asked = record.get("asked", {})
    if "files" in asked:
        return asked == request
    # Releases up to 51d7d28 recorded less. They also rounded the factor away, and searched on every pair.
    is_sound = record.get("rounding", 0) <= 0.01 and not record.get("search")
    return is_sound and bool(asked) and all(request[key] == value for key, value in asked.items())


def with_unrecorded(identity: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Fill in from `now` the parts of a job's identity that an earlier release did not record."""
    later_keys = ("settings", "weight_files", "ties", "benchmark")
    return identity | {key: now.get(key) for key in later_keys if identity.get(key) is None}


def progress_folder(out: Path) -> Path:
    """Return the folder for a job's progress: inside the output, unless release 249902f began one beside it."""
    beside = Path(f"{out.resolve()}.unfinished")
    return beside if (beside / "run.json").is_file() else out / ".unfinished"


def card_says_not_held_out(run: Path) -> bool:
    """Release 93500e1 recorded only on the model card that a run was trained on its validation rows."""
    card = run / "README.md"
    return card.is_file() and b"The model was trained on its validation rows" in card.read_bytes()


def training_folders(model: Path, data: Path | None, visited: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the prepared folders that a model of release 51d7d28 or before, which has no hashes, was trained on.

    It follows a run's recipe, or an ExPO model's record, to its data and to the models that it was made from. `data`
    is one more place where that data may be.
    """
    if model.resolve() in visited:
        return []
    with suppress(UserError, ValueError, KeyError, TypeError):  # someone else's files
        if (model / "expo.json").is_file():
            record = json.loads((model / "expo.json").read_bytes())
            folders = []
            parents = [record["weak"], record["strong"]]
        else:
            recipe = read_yaml(model / "recipe.yaml")
            folders = _prepared_folders(model, recipe["dataset"], data)[:1]
            parents = [recipe["model_name_or_path"]] if folders else []
        for parent in parents:
            for place in _places(parent, model)[:1]:
                folders += training_folders(place, data, visited | {model.resolve()})
        return folders
    return []


def _prepared_folders(run: Path, dataset: str, data: Path | None) -> list[Path]:
    """Return the prepared folders with the run's fingerprint. An export has none, so its recipe's path must serve."""
    record = run / "run.json"
    fingerprint = json.loads(record.read_bytes())["data"]["fingerprint"] if record.is_file() else None
    places = _places(dataset, run) + ([data] if data and fingerprint else [])
    manifests = [place / "manifest.json" for place in places if (place / "manifest.json").is_file()]
    return [path.parent for path in manifests if fingerprint in (None, json.loads(path.read_bytes())["fingerprint"])]


def _places(path: object, run: Path) -> list[Path]:
    """Return the folders that a recipe's path may mean. It is relative to where the run was started."""
    candidates = [start / str(path) for start in (*run.resolve().parents, Path.cwd())]
    return [folder for folder in dict.fromkeys(candidates) if folder.is_dir()]


def released_identity(identity: Json) -> Json:
    """Return a generator's identity as releases up to 51d7d28 keyed its calls: without its address or template."""
    kept = {key: value for key, value in identity.items() if key not in ("url", "template")}
    return {"temperature": 1.0, "top_p": 1.0, "max_tokens": 1024} | kept


def released_sampling_params(get: Get, identity: Json) -> Json | None:
    """Return the fields that were found to make this server sample. That record alone is keyed by the address."""
    spellings = (identity["url"], identity["url"] + "/")
    stored = get(json_hash(("way to sample", url, identity["model"], identity["extra"]), 32) for url in spellings)
    return next(iter(stored.values()), None)


def released_replies(get: Get, name: str, identity: Json, requests: dict[str, tuple[Any, int]]) -> Json:
    """Return the entries to add to the store: the replies to `requests` under today's keys, and a claim to them.

    A stored call is handed only to the generator that made it, as far as the store can show which that was. The check
    that a server samples shows its address. Other calls go to the first generator that asks.
    """
    released = released_identity(identity)
    is_greedy = not released["temperature"]
    claim = {json_hash(("claimed by", name, released), 32): json_hash(identity)}
    if get(claim) not in ({}, claim):
        return {}
    if "url" in identity and not is_greedy and released_sampling_params(get, identity) is None:
        return {}
    released_keys = {
        key: json_hash(([name, released], messages, 0 if is_greedy else number), 32)
        for key, (messages, number) in requests.items()
    }
    stored = get(released_keys.values())
    replies = {key: stored[released_key] for key, released_key in released_keys.items() if released_key in stored}
    return replies | claim if replies else {}
