"""Find a reward model that can be loaded, and read the heads that Transformers would not load."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from reward_recipes.errors import UserError, warn
from reward_recipes.models.head import HeadKind, fold
from reward_recipes.models.source import (
    ADAPTER_PREFIX,
    TRUST_ADVICE,
    ModelSource,
    find_model,
    is_decoder,
    read_tokenizer,
)

SCORED = "Score it with its authors' code, and give the result to `eval --scored`."
_OTHER_TENSOR_FILE = re.compile(
    r"(?!adapter_model|optimizer|scheduler|scaler|rng_|training_args).*\.(safetensors|bin|pth?)"
)
_LOGIT_SCALES = ("final_logit_softcapping", "logit_scale", "logits_scaling")


def find_reward_model(
    path: str | Path, trust_remote_code: bool = False, reward_logit: int | None = None, principle: str | None = None
) -> ModelSource:
    """Return the model, once it is known to have a trained head that can be loaded.

    A language model serves as one with `reward_logit`, or with a `principle` to which it answers Yes or No.
    """
    source = find_model(path, None, trust_remote_code)
    if source.revision and not source.has_head and not source.find_file("model.safetensors.index.json"):
        source.fetch_weights()  # the names of its tensors are nowhere else
        source = replace(source)
    check_head_is_known(source)
    if principle is not None and not principle.strip():
        raise UserError("The principle is empty. Name what a response should meet, such as `accuracy`.")
    if reward_logit is not None and principle is not None:
        raise UserError("--reward-logit and --principle are two ways to read a language model. Choose one.")

    if reward_logit is not None:
        _check_is_language_model(source, "--reward-logit")
        vocabulary = source.config.get_text_config().vocab_size
        if not 0 <= reward_logit < vocabulary:
            raise UserError(f"--reward-logit should be a token id from 0 to {vocabulary - 1}.")
        return replace(source, logit_weights={reward_logit: 1.0})
    if principle is not None and not source.metadata.principle:
        if source.has_head:
            raise UserError(f"{source.name} was not trained to follow a principle. Leave out --principle.")
        _check_is_language_model(source, "--principle")
        source = replace(source, logit_weights=yes_minus_no(read_tokenizer(source)))
    if not source.has_head:
        raise no_reward(source)
    return replace(source, metadata=source.metadata.for_principle(principle)) if principle else source


def check_head_is_known(source: ModelSource) -> None:
    """Refuse a model whose rewards come from tensors or code that loading would leave out."""
    if source.head.kind == HeadKind.UNKNOWN:
        raise no_reward(source)
    if source.has_own_forward and not source.trust_remote_code:
        name = source.config.architectures[0]
        if not hasattr(transformers, name):
            raise UserError(
                f"{source.name} computes its rewards in its own class, {name}. Read it, and {TRUST_ADVICE}."
            )
        warn(f"{source.name} comes with its own {name}, and Transformers' is used. If they differ, {TRUST_ADVICE}.")


def no_reward(source: ModelSource) -> UserError:
    """Return the error for a model without a head that can be loaded."""
    if source.metadata.judge:
        return UserError(
            f"{source.name} compares two responses, and gives no reward for one alone. Use it with `eval`, or with "
            "`score` on pairs. For single rewards, train with `method: bt`."
        )
    if source.metadata.method:
        return UserError(
            f"{source.name} is a policy, trained with `method: {source.metadata.method}`, and not a reward model. "
            "Load it with Transformers' AutoModelForCausalLM, or give it to `best-of-n --generator`."
        )
    if source.head.kind == HeadKind.UNKNOWN:
        return UserError(
            f"{source.name} has a head of an unknown kind ({', '.join(source.head.parts[:4])}). {SCORED} "
            "To train, start from its base model."
        )
    if source.adapter and (beside := _unread_files(source)):
        return UserError(f"The adapter {source.name} holds no reward head. {beside} {SCORED}")
    lines = [f"{source.name} is not a trained reward model: it lacks a reward head, which would be random."]
    lines += ["Train one from it with a recipe.", "To evaluate a DPO model by its implicit reward, use `eval --dpo`."]
    if not source.adapter and is_decoder(source.config):
        lines.append("If it answers Yes or No, as NVIDIA's Reward-Principle models do, pass `--principle TEXT`.")
        lines.append("To grade by a rubric, pass any --principle, by which rows without a rubric are judged.")
        lines.append("Only if its card says that a logit is the reward, as Nemotron's does, pass `--reward-logit 0`.")
    return UserError(" ".join(lines))


def missing_tensors(source: ModelSource, names: Collection[str], head_modules: Collection[str] = ()) -> UserError:
    """Return the error for files that lack tensors. `head_modules` and a pooler belong in an adapter, not its base."""
    of_the_head = sorted(name for name in names if name.partition(".")[0] in head_modules or "pooler" in name)
    if source.adapter and of_the_head:
        lacks = f"The adapter {source.name} lacks {of_the_head[0]}, which its base lacks too and would be random."
        if beside := _unread_files(source):
            fix = f"Save the head in the adapter's own file, as `{ADAPTER_PREFIX}{of_the_head[0]}`."
            return UserError(f"{lacks} {beside} {fix}")
        modules = json.dumps(sorted({"pooler" if "pooler" in name else name.partition(".")[0] for name in of_the_head}))
        return UserError(f"{lacks} It was saved without that part. Train again with {modules} in `modules_to_save`.")
    return UserError(
        f"{source.root.name} lacks {min(names)}, which would be random. Its tensors have names like "
        f"{min(source.root.tensors, default='none')}. Save the model that its config.json describes again, with "
        "`save_pretrained` on the model itself and not on a class that wraps it."
    )


def _unread_files(adapter: ModelSource) -> str:
    """Return a sentence on any other tensor files in an adapter's folder, where scripts often save the head."""
    names = sorted(path.name for path in adapter.folder.iterdir() if _OTHER_TENSOR_FILE.fullmatch(path.name))
    return f"It may be in {' or '.join(names)}, which PEFT does not read." if names else ""


def read_foreign_head(source: ModelSource) -> dict[str, torch.Tensor]:
    """Return its `weight`, (1, hidden), and any `bias`, (1,). It is empty for a head that Transformers loads."""
    if source.logit_weights:
        return _head_of_logits(source, source.logit_weights)
    if not source.foreign_head:
        return {}
    head = {name.rpartition(".")[2]: source.tensors[name].read().float() for name in source.head.parts}
    if source.foreign_head == HeadKind.OPENRLHF and source.settings.get("normalize_reward"):
        mean = source.settings.get("mean", 0.0)
        std = source.settings.get("std", 1.0)
        return {"weight": head["weight"] / std, "bias": torch.tensor([-mean / std])}
    return head


def reward_bias(source: ModelSource) -> float:
    """Return what is added to the head's output, because Transformers' classifier has no bias to hold it."""
    bias = read_foreign_head(source).get("bias")
    return source.metadata.bias + (0.0 if bias is None else float(bias[0]))


def yes_no_head(source: ModelSource, tokenizer: Any) -> dict[str, torch.Tensor]:
    """Return the `weight`, (1, hidden), of the head that gives a language model's logit(Yes) - logit(No)."""
    return {"weight": _head_of_logits(source, yes_minus_no(tokenizer))["weight"]}


def yes_minus_no(tokenizer: Any) -> dict[int, float]:
    """Return the weights 1 and -1 for the tokens with which the answers Yes and No begin."""
    yes, no = (tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No"))
    if yes == no:
        raise UserError(f"The tokenizer of {tokenizer.name_or_path} begins Yes and No alike. Choose another model.")
    return {yes: 1.0, no: -1.0}


def _check_is_language_model(source: ModelSource, flag: str) -> None:
    if source.has_head or not is_decoder(source.config):
        raise UserError(f"{flag} is for a language model, which {source.name} is not. Leave it out.")
    if source.adapter:
        raise UserError(
            f"{flag} needs a full language model, and {source.name} is an adapter. "
            f"Run `reward-recipes export {source.name} --out DIR`, and use that."
        )
    text = source.config.get_text_config()
    if scaled := [key for key in _LOGIT_SCALES if getattr(text, key, None) not in (None, 1)]:
        raise UserError(f"{source.name} has `{scaled[0]}`, so its logits are not a linear head's. {SCORED}")


def _head_of_logits(source: ModelSource, weights: dict[int, float]) -> dict[str, torch.Tensor]:
    """Return the head that gives a weighted sum of these tokens' logits, from a language model's output layer."""
    layers = ["lm_head", "embed_out"]
    configs = source.config, source.config.get_text_config()
    if any(getattr(config, "tie_word_embeddings", True) for config in configs):
        layers += ["embed_tokens", "wte", "word_embeddings", "embeddings"]
    for layer in layers:
        rows = {
            part: tensor.read()[list(weights)]
            for name, tensor in source.root.tensors.items()
            for part in ("weight", "bias")
            if name.split(".")[-2:] == [layer, part]
        }
        if "weight" in rows:
            return fold(rows, list(weights.values()))
    raise UserError(f"{source.name} stores no `lm_head`, so it has no logits. Name a complete language model.")
