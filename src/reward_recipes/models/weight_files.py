"""Which files of a folder hold a model's weights, and the tensors in them."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import parse_local_safetensors_file_metadata
from safetensors import SafetensorError, safe_open

from reward_recipes.errors import UserError, first_line, warn

# The first name that exists holds the weights. The order is that of Transformers and of PEFT.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
WRAPPER_PREFIX = r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.|^module\."
"""What torch.compile, activation checkpointing, FSDP and DDP add to names, if a model is saved inside its wrapper."""

PARALLEL_DOWNLOADS = 8
FindFile = Callable[[str, bool], Path | None]  # from a file's name, and whether it is optional


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str  # in the file, with any wrapper's prefix
    shape: tuple[int, ...]

    def read(self) -> torch.Tensor:
        if self.path.suffix != ".safetensors":
            return _unpickle(self.path)[self.name].clone()
        with _open(self.path) as file:
            return file.get_tensor(self.name)


def find_weight_files(model: str, folder: Path, candidates: Sequence[str], find: FindFile) -> list[Path]:
    """Return the first of `candidates` that exists, or its shards if it is an index."""
    # An offline cache cannot say which files the hub has, so a failed download is reported only if none is found.
    path = next(filter(None, (find(name, True) for name in candidates)), None) or find(candidates[0], False)
    if path is None:
        fix = "Copy it again, or save the model with `save_pretrained`."
        others = [file for file in folder.iterdir() if file.suffix in (".pt", ".pth") and "optim" not in file.name]
        pickled = [name for name in candidates if name.endswith(".bin")]
        if others and pickled:
            largest = max(others, key=lambda file: file.stat().st_size)
            fix = f"If {largest.name} is its state dict, rename that to {pickled[0]}."
        raise UserError(f"{model} lacks {candidates[0]}. {fix}")
    if path.suffix != ".json":
        _warn_of_unread_shards(path)
        return [path]
    names = sorted(set(read_index(path).values()))
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        shards = dict(zip(names, pool.map(lambda name: find(name, False), names), strict=True))
    if missing := [name for name, shard in shards.items() if shard is None]:
        raise UserError(f"{model} lacks {missing[0]}, which {path.name} names. Copy it again.")
    return [shard for shard in shards.values() if shard]


def read_index(path: Path) -> dict[str, str]:
    """Return the name of the shard that holds each tensor."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise UserError(f"{path} has no `weight_map` from tensors to the files beside it. Restore it from a copy.")
    return shards


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None


def list_tensors(path: Path) -> list[StoredTensor]:
    if path.suffix != ".safetensors":
        return [StoredTensor(path, name, tuple(value.shape)) for name, value in _unpickle(path).items()]
    with _open(path) as file:
        names = file.keys()
        return [StoredTensor(path, name, tuple(file.get_slice(name).get_shape())) for name in names]


def tensor_names(path: Path) -> list[str]:
    """Return the names in a file of weights, or in an index of shards."""
    return list(read_index(path)) if path.suffix == ".json" else [tensor.name for tensor in list_tensors(path)]


def hash_of_samples(path: Path) -> bytes:
    """Hash 4 KiB from the start and the middle of each tensor, or for other formats from 256 places.

    Adapters, stopped runs and stored calls hold fingerprints that are made of this, so it must never change.
    """
    size = path.stat().st_size
    starts = list(range(0, size, size // 256 + 1))
    if path.suffix == ".safetensors":
        list_tensors(path)  # refuses a file that is cut short
        tensors = parse_local_safetensors_file_metadata(path).tensors
        spans = [tensors[name].data_offsets for name in sorted(tensors)]
        header_size = size - max((end for _, end in spans), default=0)
        starts = [header_size + offset for start, end in spans for offset in (start, (start + end) // 2)]
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in starts:
            file.seek(start)
            digest.update(file.read(4096))
    return digest.digest()


def apply_umask(folder: Path) -> None:
    """Give the weights in `folder` the mode of any other new file. safetensors lets only their owner read them."""
    mode = folder.stat().st_mode & 0o666  # reading the umask itself would change it for a moment, in every thread
    for path in folder.glob("*.safetensors"):
        with suppress(OSError):  # some file systems have no modes
            path.chmod(mode)


@cache
def _warn_of_unread_shards(path: Path) -> None:
    """`save_pretrained` leaves an earlier single file in place when it writes shards, and loaders then prefer it."""
    index = path.with_name(f"{path.name}.index.json")
    if index.exists() and all(path.with_name(name).exists() for name in read_index(index).values()):
        warn(
            f"{path.parent} holds two sets of weights. {path.name} is read, as Transformers does, and the shards "
            f"that {index.name} names are not. If {path.name} is stale, delete it."
        )


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt", backend="pread")  # a shard may be larger than the host can map
    except (SafetensorError, OSError) as error:
        raise _unreadable(path, error) from None


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    """Read a file of `torch.save`, without running any code that it holds."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        nested = [key for key, value in state.items() if isinstance(value, dict)]
    except Exception as error:  # the errors of a damaged pickle share no base class
        raise _unreadable(path, error) from None
    if nested:
        raise UserError(f"{path} holds more than a state dict. Save only the model's, which may be its `{nested[0]}`.")
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _unreadable(path: Path, error: Exception) -> UserError:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return UserError(f"{path} is a Git LFS pointer, without the weights. Run `git lfs pull` in its folder.")
    return UserError(f"{path} is not a complete {path.suffix[1:]} file ({first_line(error)}). Copy it again.")
