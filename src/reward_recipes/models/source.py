"""What a model folder or hub id holds: its config, its metadata, its tensors and its head."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, Self

import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto import modeling_auto

from reward_recipes.data.trained_on import TRAINED_ON
from reward_recipes.errors import UserError
from reward_recipes.models import weight_files
from reward_recipes.models.head import FOREIGN_KINDS, Head, HeadKind, identify_head
from reward_recipes.models.weight_files import ADAPTER_WEIGHTS, MODEL_WEIGHTS, WRAPPER_PREFIX, StoredTensor, read_json
from reward_recipes.storage import hub
from reward_recipes.storage.outputs import read_versioned, write_versioned

METADATA_FILE = "reward_model.json"
METADATA_VERSION = 1
FEWEST_REWARDS_FOR_A_SCALE = 5
TRUST_ADVICE = "pass --trust-remote-code (in a recipe, `trust_remote_code: true`)"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_PREFIX = "base_model.model."
VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")
SETTINGS_FILES = ("config.json", "chat_template.jinja", "tokenizer_config.json", "tokenizer.json")
_HEAD_FILE = re.compile(r"(?!.*lm_head).*(head|score|reward|classifier).*\.(safetensors|bin|pt|pth)")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")


@dataclass(frozen=True)
class RewardModelMetadata:
    """What scoring needs to know beyond the weights. Saved as reward_model.json."""

    method: str | None = None
    max_length: int | None = None
    attributes: list[str] = field(default_factory=list)
    offsets: list[float] = field(default_factory=list)
    """The training mean of each attribute: the head, which has no bias, predicts the distance from it."""
    weights: list[float] = field(default_factory=list)  # the reward is the sum of the head's outputs times these
    quantization: dict[str, Any] | None = None  # the BitsAndBytesConfig of the base while an adapter was trained
    base_dtype: str | None = None
    base_fingerprint: str | None = None
    reference: str | None = None  # the model that DPO started from, with its hub commit and its fingerprint
    reference_revision: str | None = None
    reference_fingerprint: str | None = None
    judge: str | None = None  # for a language model that compares two responses: "explains" or "verdicts"
    principle: str | None = None  # for a model that is asked about a principle: the one to ask about by default
    reward_mean: float | None = None  # of the rewards of the validation responses
    reward_deviation: float | None = None
    principle_scales: dict[str, list[float]] | None = None  # those two for each principle that has enough rewards
    bias: float = 0.0  # added to every reward: that of an exported head, which Transformers' class cannot hold

    def with_scale(self, rewards: Sequence[float], principles: Sequence[str | None] = ()) -> Self:
        """Record the mean and standard deviation of validation rewards, in all and for the principle of each."""
        if not rewards:
            return replace(self, reward_mean=None, reward_deviation=None, principle_scales=None)
        by_principle = defaultdict(list)
        for principle, reward in zip(principles, rewards, strict=False):
            by_principle[principle].append(reward)
        enough = min(FEWEST_REWARDS_FOR_A_SCALE, len(rewards))
        scales = {
            name: [fmean(group), pstdev(group)] for name, group in by_principle.items() if name and len(group) >= enough
        }
        return replace(
            self,
            reward_mean=fmean(rewards),
            reward_deviation=pstdev(rewards) or None,
            principle_scales=scales if self.principle else None,
        )

    def for_principle(self, principle: str) -> Self:
        """Return it for a model that is asked about this principle alone. Another one's scale would be wrong."""
        if self.principle_scales is None and principle == self.principle:
            return self
        mean, std = (self.principle_scales or {}).get(principle, (None, None))
        return replace(self, principle=principle, reward_mean=mean, reward_deviation=std)

    def save(self, folder: Path) -> None:
        write_versioned(folder / METADATA_FILE, METADATA_VERSION, asdict(self))


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None  # the commit, for a model on the hub
    folder: Path  # for a model on the hub, its snapshot, which holds only the files that have been asked for
    config: Any  # for an adapter, its base's
    metadata: RewardModelMetadata
    adapter: dict[str, Any] | None = None
    base: "ModelSource | None" = None
    trust_remote_code: bool = False
    logit_weights: dict[int, float] | None = None  # by token, for a language model whose logits give the reward

    @property
    def root(self) -> "ModelSource":
        """The model that holds the full weights."""
        return self.base or self

    @property
    def lasting_name(self) -> str:
        """A name that does not depend on the working directory."""
        return self.name if self.revision else str(self.folder.resolve())

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def owns_tokenizer(self) -> bool:
        return self.find_file("tokenizer_config.json") is not None

    def find_file(self, name: str, is_optional: bool = True) -> Path | None:
        """Return one of its files, downloaded if need be, or None if it has no such file."""
        if (self.folder / name).is_file():
            return self.folder / name
        return hub.fetch_file(self.name, name, self.revision, is_optional) if self.revision else None

    def fetch_weights(self) -> list[Path]:
        """Return the files that hold its weights, or its adapter's, downloaded if need be."""
        return weight_files.find_weight_files(self.name, self.folder, self._weight_names, self.find_file)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Its own tensors by their names in the model, with those of a value head that is kept in a file apart."""
        files = [*self.fetch_weights(), *self._value_head_files]
        stored = [tensor for path in files for tensor in weight_files.list_tensors(path)]
        if empty := [tensor for tensor in stored if tensor.shape == (0,)]:
            raise UserError(
                f"{empty[0].path} holds {len(empty)} empty tensors, such as {empty[0].name}: it was saved under ZeRO-3 "
                "without gathering the weights. Rebuild them from a checkpoint with DeepSpeed's `zero_to_fp32.py`, "
                "or save again with `stage3_gather_16bit_weights_on_model_save: true`."
            )
        if not self.adapter and any(".lora_A." in tensor.name for tensor in stored):
            raise UserError(
                f"{self.name} holds a full model with its LoRA layers unmerged, and no {ADAPTER_CONFIG}. Call "
                "`save_pretrained` on the PeftModel, or on what its `merge_and_unload` returns."
            )
        return dict(zip(self._names_in_model([tensor.name for tensor in stored]), stored, strict=True))

    @cached_property
    def head(self) -> Head:
        """What gives its rewards. Every command takes this answer."""
        if self.logit_weights:
            return Head(HeadKind.LOGITS)
        if self.metadata.method:  # it was trained here, so its config is right
            return identify_head(self.settings, (), self._claims_classifier)
        head = identify_head(self.settings, self._tensor_names(), self._claims_classifier)
        strays = tuple(sorted(path.name for path in self.folder.iterdir() if _HEAD_FILE.fullmatch(path.name)))
        return Head(HeadKind.UNKNOWN, strays) if head.kind == HeadKind.NONE and strays else head

    @property
    def has_head(self) -> bool:
        """Whether it is a reward model of a kind that can be loaded."""
        return self.head.kind not in (HeadKind.NONE, HeadKind.UNKNOWN)

    @property
    def has_own_forward(self) -> bool:
        """Whether it was saved from a classifier whose code comes with it, and is not ours."""
        return self.head.kind == HeadKind.OWN_CODE

    @property
    def foreign_head(self) -> HeadKind | None:
        """The kind of its linear head, if that is not stored in Transformers' way."""
        return self.head.kind if self.head.kind in FOREIGN_KINDS else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its config as plain values. OpenRLHF saves one beside an adapter too, which then wins over the base's."""
        path = self.find_file("config.json") if self.adapter else None
        return self.config.to_dict() | (read_json(path) if path else {})

    def fingerprint(self) -> str:
        """Return a hash that tells models apart in a second: of a hub commit, or of a sample of every tensor."""
        digest = hashlib.sha256((self.base.fingerprint() if self.base else "").encode())
        if self.revision:
            digest.update(self.revision.encode())
        else:
            for path in sorted([*self.folder.glob("*.safetensors"), *self.folder.glob("*model*.bin")]):
                digest.update(weight_files.hash_of_samples(path))
        digest.update(json.dumps(self.metadata.weights).encode())
        if self.logit_weights and len(self.logit_weights) == 1:
            digest.update(f"logit {min(self.logit_weights)}".encode())
        return digest.hexdigest()[:16]

    def stamp(self) -> str:
        """Return a hash of its weight files' sizes and times. It sees an edit that the fingerprint's samples miss."""
        facts: list[Any] = [self.revision, self.base and self.base.stamp()]
        if not self.revision:
            files = [*self.fetch_weights(), *self._value_head_files]
            facts += [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    def settings_hash(self) -> str:
        """Return a hash of the small files that change its rewards, and that the fingerprint does not cover."""
        adapter = {key: value for key, value in (self.adapter or {}).items() if key != "base_model_name_or_path"}
        digest = hashlib.sha256(json.dumps([adapter, self.base and self.base.settings_hash()], sort_keys=True).encode())
        for path in filter(None, map(self.find_file, SETTINGS_FILES)):
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]

    @property
    def _weight_names(self) -> tuple[str, ...]:
        if self.adapter:
            return ADAPTER_WEIGHTS
        named = getattr(self.config, "transformers_weights", None)
        return (Path(named).name,) if named else MODEL_WEIGHTS

    @cached_property
    def _value_head_files(self) -> list[Path]:
        if self.metadata.method:
            return []
        if path := next(filter(None, map(self.find_file, VALUE_HEAD_FILES)), None):
            return [path]
        # Beside an adapter, TRL saves a value head under a full model's file name.
        path = self.find_file("pytorch_model.bin") if self.adapter else None
        if path and all(name.startswith("v_head.") for name in weight_files.tensor_names(path)):
            return [path]
        return []

    @property
    def _claims_classifier(self) -> bool:
        adapter = self.adapter or {}
        classes = [*(self.config.architectures or ()), (adapter.get("auto_mapping") or {}).get("base_model_class", "")]
        return adapter.get("task_type") == "SEQ_CLS" or any(name.endswith("SequenceClassification") for name in classes)

    def _tensor_names(self) -> list[str]:
        """Return the names of its tensors, as far as they can be known without downloading an ordinary model.

        `plan` works from a config alone, so weights that are absent are no error here.
        """
        if self.adapter:
            return list(self.tensors)
        present = (self.folder / name for name in self._weight_names if (self.folder / name).is_file())
        path = next(present, None) or self.find_file(MODEL_WEIGHTS[1])
        classes = self.config.architectures or ()
        is_ordinary = all(hasattr(transformers, name) and "Token" not in name for name in classes)
        if not path and self.revision and (not is_ordinary or "value_head_prefix" in self.settings):
            return list(self.tensors)
        files = filter(None, [path, *self._value_head_files])
        return self._names_in_model([name for file in files for name in weight_files.tensor_names(file)])

    def _names_in_model(self, stored: list[str]) -> list[str]:
        """Take off the prefixes of whatever wrapped the model when it was saved."""
        names = [re.sub(WRAPPER_PREFIX, "", name).removeprefix(ADAPTER_PREFIX) for name in stored]
        # Any class may hold a classifier as an attribute, whose name then begins the name of every tensor.
        for prefix in [name.removesuffix("score.weight") for name in names if name.endswith(".score.weight")]:
            if all(name.startswith(prefix) for name in names):
                return [name.removeprefix(prefix) for name in names]
        return names


def find_model(name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> ModelSource:
    """Return what a folder or a hub id holds. Only its small files are downloaded."""
    folder = Path(name).expanduser()
    name = str(name)
    if folder.is_dir():
        _check_is_finished(folder)
        name = str(folder)
        revision = None
    else:
        folder = hub.fetch_snapshot(
            name, revision, one_of=("config.json", ADAPTER_CONFIG), optional=[METADATA_FILE, TRAINED_ON]
        )
        revision = folder.name
    stored = read_versioned(folder / METADATA_FILE, METADATA_VERSION) if (folder / METADATA_FILE).exists() else {}
    metadata = RewardModelMetadata(**{key: stored[key] for key in asdict(RewardModelMetadata()) if key in stored})

    if (folder / ADAPTER_CONFIG).exists():
        adapter = read_json(folder / ADAPTER_CONFIG)
        base = _find_base(name, folder, adapter, metadata, trust_remote_code)
        return ModelSource(name, revision, folder, base.config, metadata, adapter, base, trust_remote_code)

    if not (folder / "config.json").exists():
        inside = [path.parent for file in ("config.json", ADAPTER_CONFIG) for path in folder.glob(f"*/{file}")]
        hint = f" {max(inside, key=lambda path: path.stat().st_mtime)} does: name that." if inside else ""
        raise UserError(f"{folder} holds no model: it has neither config.json nor {ADAPTER_CONFIG}.{hint}")
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        if not trust_remote_code and "AutoConfig" in read_json(folder / "config.json").get("auto_map", ()):
            raise UserError(f"{name} comes with its own code. Read that code, and {TRUST_ADVICE}.") from None
        raise UserError(f"Cannot read the config of {name}: {error}") from None
    return ModelSource(name, revision, folder, config, metadata, trust_remote_code=trust_remote_code)


def is_decoder(config: Any) -> bool:
    text = config.get_text_config()
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if config.is_encoder_decoder or bidirectional or getattr(text, "is_causal", True) is False:
        return False
    generates = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    types = {config.model_type, text.model_type, text.model_type.removesuffix("_text")}
    return bool(types & generates) and text.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _find_base(
    name: str, folder: Path, adapter: dict[str, Any], metadata: RewardModelMetadata, trust_remote_code: bool
) -> ModelSource:
    where = f"`base_model_name_or_path` in {folder / ADAPTER_CONFIG}"
    base_name = adapter.get("base_model_name_or_path")
    if not base_name or (Path(base_name) / ADAPTER_CONFIG).exists():
        raise UserError(f"The adapter {name} does not name a full model as its base. Set {where}.")
    try:
        base = find_model(base_name, adapter.get("revision"), trust_remote_code)
    except UserError as error:
        raise UserError(f"The base of the adapter {name} cannot be read. {error} If it moved, edit {where}.") from None
    if metadata.base_fingerprint and not base.revision and base.fingerprint() != metadata.base_fingerprint:
        raise UserError(f"{base.name} no longer holds the weights that {name} was trained on. Correct {where}.")
    return base


def _check_is_finished(folder: Path) -> None:
    """Refuse a run that is stopped or still going. Any model in its folder is the one that it is to replace."""
    try:
        is_finished = read_versioned(folder / "run.json", 1).get("finished", True)
    except UserError:
        return  # there is none, or it is another program's
    if not is_finished:
        message = f"The run in {folder} has not finished. Rerun its command without --overwrite, or name a checkpoint."
        if (folder / "config.json").exists():
            message += " The model beside them is the earlier run's. To use that, copy the folder without run.json."
        raise UserError(message)


def read_tokenizer(source: ModelSource) -> Any:
    """Return its own tokenizer, or for an adapter that has none its base's."""
    owner = source if source.owns_tokenizer else source.root
    absent = f"{owner.name} has no tokenizer files, such as tokenizer.json. Save its tokenizer there, or copy it in."
    try:
        tokenizer = AutoTokenizer.from_pretrained(owner.lasting_name, config=source.config, **owner.hub_options)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        # This names the cause if the files are on the hub, and could not be downloaded.
        if not any(owner.find_file(name, is_optional=False) for name in _VOCABULARY_FILES):
            raise UserError(absent) from None
        raise UserError(f"Cannot load the tokenizer of {owner.name}: {' '.join(str(error).split())}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(absent)
    return tokenizer
