"""A run's output to a merged, one-output folder that plain Transformers loads."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from reward_recipes.hardware import host_memory
from reward_recipes.modeling.loading import dtype_name, parse_dtype
from reward_recipes.modeling.reward_model import RewardModel
from reward_recipes.modeling.source import ModelSource, find_model
from reward_recipes.modeling.weights import Rounding, Weights
from reward_recipes.outputs import MODEL_FILES, OutputFolder, as_code, write_versioned

RECORD, VERSION = "export.json", 1
PROBES = [
    [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    for prompt in ("How long should I boil an egg?", "Write a Python function that reverses a string.")
    for response in ("Seven minutes gives a soft yolk.", "def reverse(text):\n    return text[::-1]", "No idea.", "")
]


def export(model: str, out: Path, dtype: str = "auto", check: bool | None = None, overwrite: bool = False) -> list[str]:
    """Write the folder, and return lines that say what was measured.

    `dtype="auto"` keeps a full model's dtype, and saves merged layers in float32: bf16 would round an adapter away.
    """
    source = find_model(model)
    target_dtype = None if dtype == "auto" else parse_dtype(dtype)
    saved_as = target_dtype or (torch.float32 if source.adapter else source.config.dtype or torch.float32)
    with OutputFolder(RECORD, MODEL_FILES).writing(out, overwrite, [source.folder, source.root.folder]) as stage:
        weights, rounding = Weights(source), Rounding()

        def tensor_for(name: str) -> torch.Tensor:
            base = weights.unadapted(name)
            exact = weights.merged(name, base)
            if target_dtype is None or name in weights.head or not exact.is_floating_point():
                return exact
            if name in weights.factors or name in weights.experts:
                rounding.add(base.float(), exact, exact.to(target_dtype))
            return exact.to(target_dtype)

        weights.write(stage, tensor_for, saved_as)
        lines = []
        if any(stage.glob("*.py")):
            lines.append("Transformers has no such class, so it needs `trust_remote_code=True` for the folder's own.")
        if rounding.share:
            lines.append(f"Rounding is {rounding.share:.1%} of the adapter's change. --dtype float32 avoids it.")
        lines += _drift(weights, stage, check)
        _write_card(source, stage, [f"Exported from {as_code(source.name)}, in {dtype_name(saved_as)}.", *lines])
        write_versioned(stage / RECORD, VERSION, {"model": source.name, "fingerprint": source.fingerprint()})
    return [f"Exported {source.name} to {out}, in {dtype_name(saved_as)}.", *lines]


def _drift(weights: Weights, exported: Path, check: bool | None) -> Iterator[str]:
    """Compare both models' rewards, loading each in turn. By default, do so only for QLoRA with ample memory."""
    source = weights.source
    if check is None and source.metadata.quantization:
        check = 4 * sum(parameter.numel() for parameter in weights.model.parameters()) < host_memory() / 3
        if not check:
            yield "Drift in rewards was not measured, since that loads the whole model. --check measures it."
    if check:
        trained, merged = (torch.tensor(RewardModel.load(path).score(PROBES)) for path in (source.name, exported))
        yield (
            f"Drift in rewards from the trained model: at most {(trained - merged).abs().max():.2g} on "
            f"{len(PROBES)} probes, whose rewards span {trained.max() - trained.min():.2g}."
        )


def _write_card(source: ModelSource, folder: Path, lines: list[str]) -> None:
    for name in ("recipe.yaml", "trainer_state.json"):
        if (source.folder / name).exists():
            shutil.copyfile(source.folder / name, folder / name)
    original = source.folder / "README.md"
    card = original.read_text(encoding="utf-8") if original.exists() else "# Reward model\n"
    card = card.replace("library_name: peft", "library_name: transformers")
    use = "It has one output: load it with `AutoModelForSequenceClassification`, and encode with `apply_chat_template`."
    (folder / "README.md").write_text(f"{card}\n## This export\n\n{' '.join([*lines, use])}\n", encoding="utf-8")
