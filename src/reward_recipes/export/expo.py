"""ExPO: θ = θ_weak + factor × (θ_strong - θ_weak), by a given factor or by the best on validation pairs."""

import gc
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from safetensors.torch import save_file

from reward_recipes.chat.messages import prompt_key
from reward_recipes.data.prepared import read_manifest
from reward_recipes.data.trained_on import write_trained_on
from reward_recipes.errors import UserError, raise_together
from reward_recipes.evaluation.benchmarks import pairs_to_tune_on
from reward_recipes.export.cards import write_card
from reward_recipes.export.weights import Weights
from reward_recipes.export.writing import merged_metadata, round_stochastically, write_model
from reward_recipes.models.adapters import guard_reward_adapter, lora_scale
from reward_recipes.models.foreign import find_reward_model
from reward_recipes.models.loading import parse_dtype
from reward_recipes.models.source import ADAPTER_CONFIG, ADAPTER_PREFIX, RewardModelMetadata
from reward_recipes.models.weight_files import apply_umask
from reward_recipes.scoring.config import skips_last_token
from reward_recipes.scoring.protocols import DEFAULT_OPTIONS, LoadOptions
from reward_recipes.scoring.reward_model import RewardModel
from reward_recipes.storage.earlier_releases import is_same_extrapolation
from reward_recipes.storage.outputs import MODEL_FILES, OutputFolder, as_code, read_versioned, write_versioned

RECORD, VERSION = "expo.json", 1
FACTORS = (1.0, 1.25, 1.5, 1.75, 2.0, 2.5)
_SAME_IN_CONFIG = ("model_type", "num_attention_heads", "num_key_value_heads", "rope_parameters", "hidden_act")

Pairs = list[dict[str, Any]]


def expo(
    weak: str,
    strong: str,
    out: Path,
    factors: list[float],
    search: Path | None,
    dtype: str,
    overwrite: bool,
    reuse: bool,
    loading: LoadOptions = DEFAULT_OPTIONS,
) -> None:
    """Write the extrapolation by the one factor given, or by the best on `search`, a prepared folder of pairs."""
    if (search is None and len(factors) != 1) or not all(map(math.isfinite, factors)):
        raise UserError("Give one number as --factor, or a prepared folder of pairs as --search.")
    to_choose, to_report = search_halves(search) if search else ([], [])
    factors = list(factors or FACTORS)
    saved_as = None if dtype == "auto" else parse_dtype(dtype)
    sources = [
        find_reward_model(name, loading.trust_remote_code, loading.reward_logit, loading.principle)
        for name in (weak, strong)
    ]
    request = {  # everything that the result depends on
        "fingerprints": [source.fingerprint() for source in sources],
        "files": [source.stamp() for source in sources],
        "settings": [source.settings_hash() for source in sources],
        "factors": factors,
        "pairs": read_manifest(search)["fingerprint"] if search else None,
        "dtype": dtype,
    }
    request |= {name: value for name, value in loading.changed().items() if name in ("chat_template", "principle")}
    if reuse and (out / RECORD).exists() and is_same_extrapolation(read_versioned(out / RECORD, VERSION), request):
        print(f"{out} already holds this extrapolation.")
        return

    inputs = [part.folder for source in sources for part in (source, source.root)]
    with OutputFolder(RECORD, rf"{MODEL_FILES}|search\.png").writing(out, overwrite, inputs) as stage:
        first, second = (Weights(source, loading.chat_template) for source in sources)
        check_match(first, second)
        scoring = LoadOptions(device=loading.device, trust_remote_code=loading.trust_remote_code)
        write = partial(extrapolate, first, second, saved_as)
        curve = []
        factor = factors[0]
        if search:
            curve = _search(write, factors, to_choose, stage, scoring)
            factor = min(curve, key=lambda point: (-point["accuracy"], point["loss"]))["factor"]
            _plot(curve, factor, stage / "search.png")
        metadata = write(factor, stage)
        record: dict[str, Any] = {"weak": weak, "strong": strong, "factor": factor, "search": curve, "asked": request}
        notes = []
        if search:
            record["held_out"] = held_out = _measure(stage, to_report, scoring) | {"pairs": len(to_report)}
            replace(metadata, reward_mean=held_out["mean"], reward_deviation=held_out["deviation"]).save(stage)
            notes.append(
                f"The factor was chosen on {len(to_choose):,} validation pairs. On the other {len(to_report):,}, "
                f"accuracy is {held_out['accuracy']:.1%}. The curve is in search.png."
            )
        # The pairs that chose the factor count as seen, so that `eval` rests no conclusion on them.
        write_trained_on(stage, to_choose, inherited_from=[source.folder for source in sources])
        write_versioned(stage / RECORD, VERSION, record)
        summary = f"A reward model made by ExPO: {as_code(weak)} + {factor:g} × ({as_code(strong)} - {as_code(weak)})."
        write_card(stage, out.resolve().name, second.source, " ".join([summary, *notes]), {})
    print(f"Wrote {out} with factor {factor:g}.", *notes)


def search_halves(folder: Path) -> tuple[Pairs, Pairs]:
    """Split a prepared folder's validation pairs into those that choose the factor and those that may be reported.

    No prompt is in both, unless all pairs have the same one.
    """
    pairs = pairs_to_tune_on(folder)
    if len(pairs) < 2:
        raise UserError(f"{folder} has {len(pairs)} validation pairs, too few to search on. Give --factor instead.")
    keys = [prompt_key(pair["prompt"]) for pair in pairs]
    if len(set(keys)) == 1:
        return pairs[::2], pairs[1::2]
    choosing = set(sorted(set(keys))[::2])
    to_choose = [pair for pair, key in zip(pairs, keys, strict=True) if key in choosing]
    to_report = [pair for pair, key in zip(pairs, keys, strict=True) if key not in choosing]
    return to_choose, to_report


def _search(
    write: Callable[[float, Path], Any], factors: list[float], pairs: Pairs, stage: Path, scoring: LoadOptions
) -> list[dict[str, float]]:
    """Measure each factor. Each candidate is saved and loaded again, so that it is scored with its rounding."""
    print(f"factor  accuracy    loss   on {len(pairs)} validation pairs")
    curve = []
    for factor in factors:
        with TemporaryDirectory(dir=stage) as trial:
            write(factor, Path(trial))
            measured = _measure(Path(trial), pairs, scoring)
        curve.append({"factor": factor, "accuracy": measured["accuracy"], "loss": measured["loss"]})
        print(f"{factor:6.2f}  {measured['accuracy']:8.1%}  {measured['loss']:6.3f}", flush=True)
    return curve


def _measure(folder: Path, pairs: Pairs, options: LoadOptions) -> dict[str, float]:
    sides = [(pair, side) for pair in pairs for side in ("chosen", "rejected")]
    conversations = [pair["prompt"] + pair[side] for pair, side in sides]
    tools = [pair.get("tools") for pair, _ in sides]
    rewards = np.array(RewardModel(folder, options).score(conversations, tools))
    gc.collect()  # the next candidate needs the memory
    torch.cuda.empty_cache()
    differences = rewards[0::2] - rewards[1::2]
    return {
        "accuracy": float(np.mean(differences > 0)),
        "loss": float(np.logaddexp(0, -differences).mean()),
        "mean": float(rewards.mean()),
        "deviation": float(rewards.std()),
    }


def _plot(curve: list[dict[str, float]], chosen: float, path: Path) -> None:
    points = sorted(curve, key=lambda point: point["factor"])
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("accuracy", "loss"), strict=True):
        axes.plot([point["factor"] for point in points], [point[name] for point in points], marker="o")
        axes.axvline(chosen, color="grey", linestyle=":", label=f"chosen: {chosen:g}")
        axes.set(xlabel="factor (0 is the weak model, 1 the strong)", ylabel=f"validation {name}")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def check_match(weak: Weights, strong: Weights) -> None:
    first, second = ({side.key(name): shape for name, shape in side.shapes.items()} for side in (weak, strong))
    problems = [
        f"{key} is {first.get(key, 'absent')} in one and {second.get(key, 'absent')} in the other."
        for key in sorted(first.keys() | second.keys())
        if first.get(key) != second.get(key)
    ][:3]
    one, other = (side.source.config.get_text_config() for side in (weak, strong))
    problems += [f"`{key}` differs." for key in _SAME_IN_CONFIG if getattr(one, key, 0) != getattr(other, key, 0)]
    if weak.tokenizer.get_vocab() != strong.tokenizer.get_vocab():
        problems.append("The vocabularies differ.")
    if weak.tokenizer.chat_template != strong.tokenizer.chat_template:
        problems.append("The chat templates differ.")
    if weak.source.metadata.principle != strong.source.metadata.principle:
        problems.append("They are asked about different principles.")
    if skips_last_token(weak.source, weak.tokenizer) != skips_last_token(strong.source, strong.tokenizer):
        problems.append("Their pad tokens have them read at different tokens.")
    if weak.source.adapter and strong.source.adapter:
        if weak.source.root.fingerprint() != strong.source.root.fingerprint():
            problems.append("The adapters have different bases. If one descends from the other, export both first.")
        if weak.source.metadata.quantization != strong.source.metadata.quantization:
            problems.append("The bases were quantised differently.")
    subject = f"ExPO needs two stages of one model. The pairing of {weak.source.name} and {strong.source.name}"
    raise_together(problems, subject)


def extrapolate(
    weak: Weights, strong: Weights, dtype: torch.dtype | None, factor: float, folder: Path
) -> RewardModelMetadata:
    """Write the result, and return its metadata.

    `dtype=None` saves full weights as the strong model's are, and whatever comes from an adapter in float32.
    """
    start, end = merged_metadata(weak.source), merged_metadata(strong.source)
    bias = start.bias + factor * (end.bias - start.bias)
    metadata = replace(end, bias=bias).with_scale([])
    if _is_plain_adapter(weak) and _is_plain_adapter(strong) and weak.saved.keys() == strong.saved.keys():
        if dtype not in (None, torch.float32):
            raise UserError("Two adapters give an adapter, which is small and saved in float32. Leave out --dtype.")
        _write_adapter(weak, strong, factor, folder)
        of_base = ("quantization", "base_dtype", "base_fingerprint")
        metadata = replace(metadata, **{key: getattr(strong.source.metadata, key) for key in of_base})
    else:
        merges = weak.source.adapter or strong.source.adapter
        dtype = dtype or (torch.float32 if merges else strong.source.config.dtype or torch.float32)
        _write_full_model(weak, strong, factor, folder, dtype)
    metadata.save(folder)
    return metadata


def _write_full_model(weak: Weights, strong: Weights, factor: float, folder: Path, dtype: torch.dtype) -> None:
    in_weak = {weak.key(name): name for name in weak.shapes}

    def tensor_for(name: str) -> torch.Tensor:
        end = strong.merged(name)
        if not end.is_floating_point():
            return end
        start = weak.merged(in_weak[strong.key(name)])
        return round_stochastically(torch.lerp(start.float(), end.float(), factor), dtype, seed=name)

    write_model(strong, folder, tensor_for, dtype)


def _is_plain_adapter(weights: Weights) -> bool:
    """Whether it is our own, with one rank and scale. DoRA's and experts' factors cannot be set side by side."""
    adapter = weights.source.adapter
    unusual = ("use_dora", "target_parameters", "rank_pattern", "alpha_pattern", "trainable_token_indices")
    return bool(adapter and weights.source.metadata.method and not any(map(adapter.get, unusual)))


def _write_adapter(weak: Weights, strong: Weights, factor: float, folder: Path) -> None:
    """Write (1 - f) B₁A₁ + f B₂A₂ as one adapter, whose factors are those of both side by side."""
    tensors = {}
    rank = 0
    for name in strong.saved:
        start = weak.saved[name].float()
        end = strong.saved[name].float()
        if ".lora_A." in name:
            value = torch.cat([start, end])
            rank = len(value)
        elif ".lora_B." in name:
            start = (1 - factor) * lora_scale(weak.source, name) * start
            value = torch.cat([start, factor * lora_scale(strong.source, name) * end], dim=1)
        else:
            value = torch.lerp(start, end, factor)
        tensors[ADAPTER_PREFIX + name] = value
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    apply_umask(folder)
    config = (strong.source.adapter or {}) | {"r": rank, "lora_alpha": rank, "use_rslora": False}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    strong.tokenizer.save_pretrained(folder)
    guard_reward_adapter(folder)
