"""Write a model's folder a shard at a time, with settings that Transformers 4 reads too."""

import copy
import json
import math
import shutil
import warnings
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from safetensors.torch import save_file
from tqdm import tqdm
from transformers import CONFIG_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from reward_recipes.errors import UserError
from reward_recipes.export.weights import Weights
from reward_recipes.models.classifiers import classifier_config, text_name, write_model_code
from reward_recipes.models.foreign import reward_bias
from reward_recipes.models.loading import forget_openrlhf
from reward_recipes.models.source import ModelSource, RewardModelMetadata
from reward_recipes.models.weight_files import apply_umask
from reward_recipes.packing.budget import fill_batches, group_by
from reward_recipes.scoring.config import pad_id
from reward_recipes.scoring.scale import stored_scale
from reward_recipes.tokens.encoding import change_template, template_with_principle
from reward_recipes.tokens.templates import encodes_pairs

SHARD_PARAMETERS = 2**29
"""2 GiB in fp32. A larger tensor gets a shard of its own."""
TensorFor = Callable[[str], torch.Tensor]
Json = dict[str, Any]
# Where Transformers 4 looks for the RoPE base of full and of sliding attention, in families that have two.
_THETA_KEYS = {"modernbert": ("global_rope_theta", "local_rope_theta")}
_USUAL_THETA_KEYS = ("rope_theta", "rope_local_base_freq")


def merged_metadata(source: ModelSource) -> RewardModelMetadata:
    """Return the metadata of `source` once its adapter is merged, and its outputs are folded into one."""
    if source.metadata.principle:  # its template will ask about that one alone
        source = replace(source, metadata=source.metadata.for_principle(source.metadata.principle))
    scale = stored_scale(source)
    return replace(
        source.metadata,
        attributes=[],
        offsets=[],
        weights=[],
        quantization=None,
        base_dtype=None,
        base_fingerprint=None,
        reward_mean=scale.mean if scale else None,
        reward_deviation=scale.std if scale else None,
        bias=reward_bias(source),
    )


def round_stochastically(exact: torch.Tensor, dtype: torch.dtype, seed: str) -> torch.Tensor:
    """Round each fp32 value up or down, with odds that make its expected value exact. `seed` fixes the draws.

    A fine-tuned weight lies a step or less from its base's. Rounding to the nearest value would undo such a change,
    or turn it into a whole step: ExPO's factor of 1.25 would become 1, and 1.52 would become 2.
    """
    if dtype == torch.float32:
        return exact.float()
    nearest = exact.to(dtype)
    error = exact - nearest.float()
    other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    odds = error.div_(other.float() - nearest.float())
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    return torch.where(torch.rand(exact.shape, generator=generator) < odds, other, nearest)


def write_model(
    weights: Weights, folder: Path, tensor_for: TensorFor, dtype: torch.dtype, drop_tower: bool = False
) -> None:
    """Save a model of the shape of `weights`, with the values that `tensor_for` gives for each name."""
    saved_as = {name: name for name in weights.shapes}
    if drop_tower:
        renamed = {name: name if name in weights.head else text_name(name, "model") for name in weights.shapes}
        saved_as = {name: new for name, new in renamed.items() if new}
    needed = dtype.itemsize * sum(math.prod(weights.shapes[name]) for name in saved_as)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The model takes {needed / 1e9:,.1f} GB, and the disk of --out has {free / 1e9:,.1f} GB free. "
            "Free some, or name another --out."
        )
    _write_shards(weights, saved_as, tensor_for, folder)

    tokenizer = copy.deepcopy(weights.tokenizer)
    if weights.is_policy:
        config = copy.deepcopy(weights.source.config)
    else:
        config = _classifier_config(weights, drop_tower)
        # Programs pad with the tokenizer's pad token, and the model skips the config's, so the two must agree.
        config.get_text_config().pad_token_id = config.pad_token_id = pad_id(weights.source, tokenizer)
        if (token := tokenizer.convert_ids_to_tokens(config.pad_token_id)) in tokenizer.get_added_vocab():
            tokenizer.pad_token = token
    write_model_code(weights.model, config, folder)
    config.get_text_config().dtype = config.dtype = dtype
    if weights.vocabulary:
        config.get_text_config().vocab_size = weights.vocabulary
    vars(config).pop("transformers_weights", None)
    if principle := weights.source.metadata.principle:
        add_question = partial(template_with_principle, principle=principle)
        tokenizer.chat_template = change_template(tokenizer.chat_template, add_question)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    has_types = encodes_pairs(tokenizer) and "token_type_ids" in tokenizer.model_input_names
    # The RewardBench tools still need Transformers 4.
    _rewrite(folder / "config.json", _with_older_config)
    _rewrite(folder / "tokenizer_config.json", partial(_with_older_tokenizer, has_token_types=has_types))


def _write_shards(weights: Weights, saved_as: dict[str, str], tensor_for: TensorFor, folder: Path) -> None:
    """No shard is larger than the file that it comes from. Tensors that the base lacks join the last one."""
    by_file = group_by([name for name in saved_as if name in weights.stored], lambda name: weights.stored[name].path)
    by_file[-1] += [name for name in saved_as if name not in weights.stored]
    sizes = {name: math.prod(shape) for name, shape in weights.shapes.items()}
    shards = [shard for names in by_file for shard in fill_batches(names, sizes.__getitem__, SHARD_PARAMETERS)]
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(tqdm(shards, desc="Writing shards", leave=False, disable=len(shards) < 3), 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        tensors = {saved_as[name]: tensor_for(name).contiguous() for name in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        total_size += sum(tensor.nbytes for tensor in tensors.values())
        weight_map |= dict.fromkeys(tensors, file)
        del tensors  # or two shards would be in memory at once
    apply_umask(folder)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _classifier_config(weights: Weights, drop_tower: bool) -> Any:
    config = classifier_config(weights.source)
    config.architectures = [type(weights.model).__name__]
    if drop_tower:
        config = config.get_text_config()
        config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
    config.id2label, config.label2id = {0: "LABEL_0"}, {"LABEL_0": 0}
    config.problem_type = "regression"  # or pipelines and vLLM would give the reward's sigmoid
    forget_openrlhf(config)
    return config


def _rewrite(path: Path, change: Callable[[Json], Json]) -> None:
    settings = change(json.loads(path.read_text(encoding="utf-8")))
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _with_older_config(config: Json) -> Json:
    if "text_config" in config:
        config = config | {"text_config": _with_older_config(config["text_config"])}
    if config.get("model_type") == "qwen3_moe" and "num_local_experts" in config:
        config = config | {"num_experts": config["num_local_experts"]}
    if config.get("attn_logit_softcapping"):
        # Version 4's default attention would leave it out. This is the one spelling that it reads from a file.
        config = config | {"_attn_implementation": "eager"}
    return _with_older_rope(config)


def _with_older_rope(config: Json) -> Json:
    """Version 4 ignores `rope_parameters`, and would silently use its family's defaults."""
    if not (rope := config.get("rope_parameters")):
        return config
    full_key, sliding_key = _THETA_KEYS.get(config.get("model_type", ""), _USUAL_THETA_KEYS)
    full, sliding = rope.get("full_attention", rope), rope.get("sliding_attention")
    if not full or "rope_theta" not in full:
        return config  # a form that version 4 does not have
    older = {full_key: full["rope_theta"]} | ({sliding_key: sliding["rope_theta"]} if sliding else {})
    older |= {key: full[key] for key in full.keys() & {"partial_rotary_factor"}}
    if full.get("rope_type", "default") != "default":
        older["rope_scaling"] = {key: value for key, value in full.items() if key not in older}
    return config | older if _rope_as_read(config | older) == _rope_as_read(config) else config


def _rope_as_read(config: Json) -> Json | None:
    """Return the RoPE that version 5 reads. Families newer than version 4 take the older keys for the whole of it."""
    if config.get("model_type") not in CONFIG_MAPPING:
        return {}
    # Only a file goes through the whole of its reader, which also decodes its own spelling of infinity.
    with NamedTemporaryFile("w") as file, warnings.catch_warnings(action="ignore", category=FutureWarning):
        print(json.dumps(config), file=file, flush=True)
        try:
            return getattr(CONFIG_MAPPING[config["model_type"]].from_json_file(file.name), "rope_parameters", {})
        except KeyError:
            return None


def _with_older_tokenizer(config: Json, has_token_types: bool) -> Json:
    # By default version 4 adds `token_type_ids`, which a decoder refuses.
    config["model_input_names"] = ["input_ids", *(["token_type_ids"] if has_token_types else []), "attention_mask"]
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 takes only a mapping under that name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
