"""The reward head: its kinds, which one a model has, and a layer that computes in fp32 on a packed row."""

import re
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from enum import StrEnum
from types import MethodType
from typing import Any

import torch
from transformers.modeling_outputs import SequenceClassifierOutput

from reward_recipes.errors import UserError

OUR_MODULE = "modeling_reward"  # the file of an export's own class
_HEAD_TENSOR = re.compile(r"(score\w*|\w*v_head|\w*value_head|\w*reward\w*|regression\w*|gating|classifier)\.")
_USUAL_TENSOR = re.compile(r"score\.(weight|lora_|base_layer|modules_to_save|original_module)|classifier\.")
OPENRLHF_KEYS = ("value_head_prefix", "normalize_reward")


class HeadKind(StrEnum):
    NONE = "none"
    CLASSIFIER = "Transformers"  # also an adapter's, and a classifier's that is saved under another class's name
    OWN_CODE = "its own code"
    UNKNOWN = "unknown"
    # Linear heads that Transformers would not load. All of them read the very last token.
    OPENRLHF = "OpenRLHF"
    VALUE_HEAD = "LLaMA-Factory"  # and TRL's AutoModelForCausalLMWithValueHead, which it uses
    WITH_BIAS = "a token classifier"
    LOGITS = "a language model"


FOREIGN_KINDS = (HeadKind.OPENRLHF, HeadKind.VALUE_HEAD, HeadKind.WITH_BIAS, HeadKind.LOGITS)


@dataclass(frozen=True)
class Head:
    kind: HeadKind
    parts: tuple[str, ...] = ()  # the tensors of a foreign head, or the tensors or files of an unknown one


def identify_head(config: Mapping[str, Any], names: Collection[str], claims_classifier: bool) -> Head:
    """Return the head of a model with these tensors. They decide, and its config does where they cannot.

    `claims_classifier` is whether its config, or its adapter's, says that it is a sequence classifier. Loading checks
    that the weights bear this out.
    """
    architectures = config.get("architectures") or ()
    code = (config.get("auto_map") or {}).get("AutoModelForSequenceClassification", "")
    if code.rpartition(".")[2] in architectures and not code.startswith(OUR_MODULE):
        return Head(HeadKind.OWN_CODE)

    prefix = config.get("value_head_prefix")
    parts = tuple(sorted(name for name in names if _HEAD_TENSOR.match(name) or name.partition(".")[0] == prefix))
    is_openrlhf = "RewardModel" in architectures or any(key in config for key in OPENRLHF_KEYS)
    if parts == ("v_head.summary.bias", "v_head.summary.weight"):
        return Head(HeadKind.VALUE_HEAD, parts)
    is_one_layer = parts in [(f"{name}.weight",) for name in (prefix, "score", "value_head")]
    if is_openrlhf and is_one_layer and not claims_classifier:
        return Head(HeadKind.OPENRLHF, parts)
    if parts == ("score.bias", "score.weight"):
        return Head(HeadKind.WITH_BIAS, parts)
    if parts == ("score.weight",) or (claims_classifier and all(map(_USUAL_TENSOR.match, parts))):
        return Head(HeadKind.CLASSIFIER)
    return Head(HeadKind.UNKNOWN, parts) if parts else Head(HeadKind.NONE)


class Fp32Head(torch.nn.Linear):
    """A linear layer that computes in fp32. Near 16, bf16 values are 0.125 apart, so rewards would tie.

    The weight is cast inside `forward`, because under ZeRO-3 it is gathered only there.
    """

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            output = hidden.to(self.weight.device, torch.float32) @ self.weight.float().T
            return output if self.bias is None else output + self.bias.float()


def head_modules(model: Any) -> list[str]:
    """Return the names of the classifier's own modules, as opposed to the backbone's."""
    children = model.named_children()
    return [name for name, child in children if child is not model.base_model and list(child.parameters())]


def head_name(model: Any) -> str:
    """Return the name of the last linear layer, which gives the rewards."""
    names = [
        name
        for child in head_modules(model)
        for name, module in model.get_submodule(child).named_modules(prefix=child)
        if isinstance(module, torch.nn.Linear) and module.out_features == model.config.num_labels
    ]
    if not names:
        raise UserError(f"{type(model).__name__} has no linear head, so it cannot serve as a reward model here.")
    return names[-1]


def read_head(model: Any) -> dict[str, torch.Tensor]:
    head = model.get_submodule(head_name(model))
    gathered = nullcontext()
    if hasattr(head.weight, "ds_id"):  # ZeRO-3 has partitioned it
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(head.parameters()))
    with gathered:
        return {name: value.detach().float().cpu().clone() for name, value in head.named_parameters()}


def fold(head: dict[str, torch.Tensor], weights: list[float]) -> dict[str, torch.Tensor]:
    """Return the one-output head that gives the weighted sum of `head`'s outputs."""
    return {name: torch.tensor([weights]) @ value.float() for name, value in head.items()}


def install_head(model: Any, head: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
    """Give `model` an fp32-computing head with these values, and teach its `forward` to take a packed row."""
    name = head_name(model)
    outputs, width = head["weight"].shape
    device = model.get_submodule(name).weight.device
    layer = Fp32Head(width, outputs, bias="bias" in head, device="meta")
    layer.load_state_dict({key: value.to(device, dtype) for key, value in head.items()}, assign=True)
    model.set_submodule(name, layer)
    model.num_labels = model.config.num_labels = outputs
    model.padded_forward = model.forward
    model.forward = MethodType(_forward, model)


def _forward(self: Any, input_ids: torch.Tensor | None = None, layout: Any = None, **inputs: Any) -> Any:
    """Pool a packed row at `layout.ends`, the last token of each of its sequences. Without a layout, do as before."""
    if layout is None or input_ids is None:
        return self.padded_forward(input_ids=input_ids, **inputs)
    if not hasattr(self, "score"):
        raise NotImplementedError("its head does not read the last token")
    output = self.base_model(input_ids=input_ids, position_ids=inputs["position_ids"], layout=layout, use_cache=False)
    hidden = output.last_hidden_state[0]
    has_all_tokens = len(hidden) == input_ids.shape[1]  # or packing/pooling.py has dropped those that are not read
    ends = layout.ends if has_all_tokens else layout.pooled.ends
    rewards = self.score(hidden[ends.to(hidden.device)])
    # A model that is spread over devices returns its outputs on the device of its inputs.
    return SequenceClassifierOutput(logits=rewards.to(input_ids.device))
