"""What a run that an earlier release began needs, so that it resumes to the same weights, or is reused."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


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
