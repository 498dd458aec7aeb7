"""`export`: a run's output, or someone else's reward model, to a merged folder that plain Transformers loads."""

import gc
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from reward_recipes.data.trained_on import write_trained_on
from reward_recipes.errors import UserError, first_line
from reward_recipes.export.cards import write_export_card
from reward_recipes.export.weights import Weights
from reward_recipes.export.writing import merged_metadata, round_stochastically, write_model
from reward_recipes.hardware import host_memory
from reward_recipes.models.foreign import find_reward_model
from reward_recipes.models.head import HeadKind
from reward_recipes.models.loading import dtype_name, parse_dtype, stored_quantization
from reward_recipes.models.source import ModelSource, find_model
from reward_recipes.scoring.protocols import DEFAULT_OPTIONS, LoadOptions
from reward_recipes.scoring.reward_model import RewardModel
from reward_recipes.scoring.scale import SAMPLES
from reward_recipes.storage.outputs import MODEL_FILES, OutputFolder, as_code, read_versioned, write_versioned
from reward_recipes.tokens.encoding import SAMPLE_CONVERSATION, describe_input, render
from reward_recipes.tokens.templates import encodes_pairs

RECORD, VERSION = "export.json", 1
TEXT_ONLY = ("gemma3",)
"""Families whose classifier has a vision tower, which vLLM does not load. They are exported without it."""


def export(
    model: str,
    out: Path,
    dtype: str = "auto",
    check: bool | None = None,
    overwrite: bool = False,
    results: Sequence[Path] = (),
    loading: LoadOptions = DEFAULT_OPTIONS,
) -> None:
    """Write a model as a folder that plain Transformers loads. The arguments are the command's options."""
    source = _find_exportable(model, loading)
    is_policy = not source.has_head
    evaluations = [_evaluation_row(source, folder) for folder in results]
    asked_dtype = None if dtype == "auto" else parse_dtype(dtype)
    if asked_dtype and (method := stored_quantization(source.root)):
        raise UserError(f"{source.root.name} is stored in {method}, which an export keeps. Leave out --dtype.")
    saved_as = asked_dtype or (torch.float32 if source.adapter else source.config.dtype or torch.float32)
    with OutputFolder(RECORD, MODEL_FILES).writing(out, overwrite, [source.folder, source.root.folder]) as stage:
        weights = Weights(source, loading.chat_template)

        def tensor_for(name: str) -> torch.Tensor:
            exact = weights.merged(name)
            if asked_dtype is None or name in weights.head or not exact.is_floating_point():
                return exact
            return round_stochastically(exact.float(), asked_dtype, seed=name)

        drop_tower = source.config.model_type in TEXT_ONLY and not is_policy
        write_model(weights, stage, tensor_for, saved_as, drop_tower)
        metadata = merged_metadata(source)
        metadata.save(stage)
        _copy_records(source, stage)

        notes = _notes(source, stage, metadata.bias)
        summary = " ".join([f"Exported from {as_code(source.name)}, in {dtype_name(saved_as)}.", *notes])
        write_export_card(stage, out.resolve().name, source, summary, evaluations, encodes_pairs(weights.tokenizer))
        write_versioned(stage / RECORD, VERSION, {"model": source.name, "fingerprint": source.fingerprint()})
    kind = "a language model" if is_policy else "a classifier"
    if not (source.metadata.method or source.metadata.principle or loading.chat_template or is_policy):
        notes.append(describe_input(source, render(weights.tokenizer, SAMPLE_CONVERSATION)))
    print(f"Exported {source.name} to {out}, as {kind} in {dtype_name(saved_as)}.", *notes, sep="\n", flush=True)
    # The folder is complete by now, so a check that runs out of memory cannot cost it.
    if check or (check is None and source.metadata.quantization):
        print(_measure_drift(weights, out, loading, is_asked=bool(check)))


def _find_exportable(model: str, loading: LoadOptions) -> ModelSource:
    """Return a reward model, or a language model that is an adapter or was trained here."""
    source = find_model(model, trust_remote_code=loading.trust_remote_code)
    is_trained = bool(source.adapter or source.metadata.method)
    if source.has_own_forward and not is_trained and not hasattr(transformers, source.config.architectures[0]):
        raise UserError(
            f"{source.name} computes its rewards in its own code, which an export would lose. Use it as it is."
        )
    if source.head.kind == HeadKind.NONE and is_trained and loading.reward_logit is None and loading.principle is None:
        return source
    return find_reward_model(model, loading.trust_remote_code, loading.reward_logit, loading.principle)


def _notes(source: ModelSource, exported: Path, bias: float) -> list[str]:
    notes = []
    if source.metadata.principle:
        notes.append(f"Its chat template asks about the principle {as_code(source.metadata.principle)}.")
    if bias:
        notes.append(f"Transformers' head has no bias, so other programs should add {bias:.6g} to each reward.")
    if any(exported.glob("*.py")):
        notes.append("Transformers has no such class, so it needs `trust_remote_code=True` for the folder's own.")
    return notes


def _measure_drift(weights: Weights, exported: Path, loading: LoadOptions, is_asked: bool) -> str:
    """Load the model and then its export, and return a line on how far their rewards differ."""
    if weights.is_policy:
        return "Drift in rewards was not measured, since a language model has none."
    fits_the_host = 4 * weights.model.num_parameters() < host_memory() / 3
    if not (is_asked or fits_the_host):
        return "Drift in rewards was not measured, since that loads the full model. --check measures it."
    # The merged weights may take eight times the memory of a quantised base, for which the GPU was chosen.
    device = "cpu" if fits_the_host and loading.device == "auto" else loading.device
    try:
        trained = torch.tensor(RewardModel(weights.source.name, loading).score(SAMPLES))
        gc.collect()
        options = LoadOptions(device=device, trust_remote_code=loading.trust_remote_code)
        merged = torch.tensor(RewardModel(exported, options).score(SAMPLES))
    except (UserError, MemoryError, torch.OutOfMemoryError) as error:
        return f"The export is complete, but its drift in rewards could not be measured: {first_line(error)}"
    return (
        f"Drift in rewards from the trained model: at most {(trained - merged).abs().max():.2g} on "
        f"{len(SAMPLES)} samples, whose rewards span {trained.max() - trained.min():.2g}."
    )


def _evaluation_row(source: ModelSource, folder: Path) -> list[str]:
    """Return the card's row for what `eval` wrote into `folder`, which must be about this very model."""
    results = read_versioned(folder / "results.json", 1)
    evaluated = results.get("model", {})
    if (evaluated.get("fingerprint"), evaluated.get("principle")) != (source.fingerprint(), source.metadata.principle):
        raise UserError(f"{folder} does not hold an evaluation of {source.name}. Evaluate that, or leave it out.")
    measure = "accuracy" if results.get("overall") is None else "overall"
    data = as_code(results["data"]["source"])
    if results.get("partial"):
        data += ", in part"
    if evaluated.get("verdict") == "probability":
        data += ", with `--fast`"
    if results.get(measure) is None:
        raise UserError(f"{folder} holds no accuracy to put on the card. Leave it out.")
    interval = " to ".join(f"{bound:.1%}" for bound in results["intervals"].get(measure) or ())
    return [data, f"{results['rows']:,}", f"{measure} {results[measure]:.1%}", interval]


def _copy_records(source: ModelSource, folder: Path) -> None:
    files = [source.folder / "recipe.yaml", source.folder / "trainer_state.json"]
    if not source.has_head and (generation := source.root.find_file("generation_config.json")):
        files.append(generation)
    for file in filter(Path.exists, files):
        shutil.copyfile(file, folder / file.name)
    write_trained_on(folder, inherited_from=[source.folder])
