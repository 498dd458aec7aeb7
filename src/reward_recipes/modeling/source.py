"""What a model folder or hub id holds, found without reading its weights."""

import hashlib
import json
import struct
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from reward_recipes.errors import UserError
from reward_recipes.outputs import read_versioned, write_versioned

NOTES_FILE = "reward_model.json"
NOTES_VERSION = 1
ADAPTER_CONFIG = "adapter_config.json"
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
HUB_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Notes:
    """What scoring needs to know beyond the weights. Saved as reward_model.json."""

    method: str | None = None
    max_length: int | None = None
    attributes: list[str] = field(default_factory=list)
    offsets: list[float] = field(default_factory=list)
    """The training mean of each attribute: the head, which has no bias, predicts the distance from it."""
    weights: list[float] = field(default_factory=list)
    """The reward is the sum of the head's outputs times these."""
    quantization: dict[str, Any] | None = None
    """The BitsAndBytesConfig of the base while an adapter was trained."""
    base_dtype: str | None = None
    base_fingerprint: str | None = None
    reference: str | None = None
    """The model that DPO started from, with its hub commit and its fingerprint."""
    reference_revision: str | None = None
    reference_fingerprint: str | None = None

    def save(self, folder: Path) -> None:
        write_versioned(folder / NOTES_FILE, NOTES_VERSION, asdict(self))


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    """The commit, for a model on the hub."""
    folder: Path
    """For a model on the hub, its snapshot, which holds weights only after `fetch_weights`."""
    config: Any
    notes: Notes
    adapter: dict[str, Any] | None = None
    base: "Source | None" = None
    trust_remote_code: bool = False

    @property
    def root(self) -> "Source":
        """The model that holds the full weights."""
        return self.base or self

    @property
    def has_head(self) -> bool:
        """Whether it claims to be a reward model. Loading checks that the weights bear this out."""
        if self.adapter and self.adapter.get("task_type") == "SEQ_CLS":
            return True
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @property
    def lasting_name(self) -> str:
        """A name that does not depend on the working directory."""
        return self.name if self.revision else str(self.folder.resolve())

    @property
    def owns_tokenizer(self) -> bool:
        return (self.folder / "tokenizer_config.json").exists()

    def fetch_weights(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        if self.revision:
            snapshot_download(
                self.name, revision=self.revision, allow_patterns=["model*.safetensors", "adapter_model.*"]
            )
        index = self.folder / "model.safetensors.index.json"
        if self.adapter or not index.exists():
            files = [self.folder / ("adapter_model.safetensors" if self.adapter else "model.safetensors")]
        else:
            files = [self.folder / name for name in sorted(set(_read_json(index)["weight_map"].values()))]
        if missing := [path.name for path in files if not path.exists()]:
            raise UserError(f"{self.name} lacks {missing[0]}. Copy it again, or save it with `save_pretrained`.")
        return files

    def fingerprint(self) -> str:
        """Tells models apart in a second: a hub commit, or a hash of a sample of every tensor."""
        digest = hashlib.sha256((self.base.fingerprint() if self.base else "").encode())
        if self.revision:
            digest.update(self.revision.encode())
        else:
            for path in sorted([*self.folder.glob("*.safetensors"), *self.folder.glob("*model*.bin")]):
                digest.update(_sample(path))
        digest.update(json.dumps(self.notes.weights).encode())
        return digest.hexdigest()[:16]


def find_model(name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> Source:
    name, folder = str(name), Path(name).expanduser()
    if folder.is_dir():
        name, revision = str(folder), None
    else:
        folder = _snapshot(name, revision)
        revision = folder.name
    notes = Notes()
    if (folder / NOTES_FILE).exists():
        stored = read_versioned(folder / NOTES_FILE, NOTES_VERSION)
        notes = Notes(**{key: stored[key] for key in asdict(notes) if key in stored})

    if (folder / ADAPTER_CONFIG).exists():
        adapter = _read_json(folder / ADAPTER_CONFIG)
        where = f"`base_model_name_or_path` in {folder / ADAPTER_CONFIG}"
        try:
            base = find_model(adapter.get("base_model_name_or_path") or "?", adapter.get("revision"), trust_remote_code)
        except UserError as error:
            raise UserError(
                f"{name} is an adapter whose base cannot be read. {error} If it moved, edit {where}."
            ) from None
        if notes.base_fingerprint and not base.revision and base.fingerprint() != notes.base_fingerprint:
            raise UserError(f"{base.name} no longer holds the weights that {name} was trained on. Correct {where}.")
        return Source(name, revision, folder, base.config, notes, adapter, base, trust_remote_code)

    if not (folder / "config.json").exists():
        if (folder / "run.json").exists():
            raise UserError(f"The run in {name} has not finished. Rerun its command, or name one of its checkpoints.")
        raise UserError(f"{name} holds no model: it has neither config.json nor {ADAPTER_CONFIG}.")
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config of {name}: {error}") from None
    return Source(name, revision, folder, config, notes, trust_remote_code=trust_remote_code)


def is_decoder(config: Any) -> bool:
    text = config.get_text_config()
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if config.is_encoder_decoder or bidirectional or getattr(text, "is_causal", True) is False:
        return False
    return (
        text.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and text.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )


def _snapshot(name: str, revision: str | None) -> Path:
    """The model's small files. The first request has a time limit, and finds a gate before anything is fetched."""
    parts = Path(name).parts
    if not parts or len(parts) > 2 or name.startswith((".", "/", "~")) or Path(parts[0]).exists():
        raise UserError(f"There is no model folder at {name}.")
    try:
        if not constants.HF_HUB_OFFLINE:
            get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=HUB_TIMEOUT_SECONDS)
    except GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except (RepositoryNotFoundError, RevisionNotFoundError, HFValidationError):
        at = f" at revision {revision}" if revision else ""
        raise UserError(
            f"{name} is neither a folder nor a model that you can see on the hub{at}. Check the name; "
            "for a private or gated model, run `hf auth login`."
        ) from None
    except Exception as error:  # the HTTP library's own errors among them
        if getattr(getattr(error, "response", None), "status_code", None) != 404:  # an adapter has no config.json
            return _cached(name, revision, str(error).strip().partition("\n")[0])
    with disable_progress_bars():
        return Path(snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES, ignore_patterns=["*/*"]))


def _cached(name: str, revision: str | None, cause: str) -> Path:
    for file in ("config.json", ADAPTER_CONFIG):
        if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(path).parent
    raise UserError(
        f"The hub did not give {name} ({cause}), and no folder has that name. If the model is gated, accept its "
        "terms and run `hf auth login`; otherwise check the connection, or name a local copy."
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None


def _sample(path: Path) -> bytes:
    """4 KiB from the start and the middle of each tensor; of other formats, from 256 places."""
    size = path.stat().st_size
    with path.open("rb") as file:
        starts = list(range(0, size, size // 256 + 1))
        if path.suffix == ".safetensors":
            try:
                (length,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(min(length, size)))
                spans = [entry["data_offsets"] for name, entry in sorted(header.items()) if name != "__metadata__"]
            except (struct.error, ValueError):
                raise UserError(f"{path} is not a whole safetensors file. Copy it again.") from None
            starts = [8 + length + at for start, end in spans for at in (start, (start + end) // 2)]
        digest = hashlib.sha256(str(size).encode())
        for start in starts:
            file.seek(start)
            digest.update(file.read(4096))
    return digest.digest()
