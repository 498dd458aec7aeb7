"""The log-probabilities of responses under a language model, for DPO's training and for its implicit reward."""

from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

from reward_recipes.models.lora import unwrapped
from reward_recipes.packing.check import FinalStates
from reward_recipes.packing.row import distinct, pack, pad, send
from reward_recipes.tokens.prefixes import Ids

FUSED_OUTPUTS = ("log_probs", "entropy", "mean_logits", "is_top1")


class ResponseSums(NamedTuple):
    """Sums over each response's tokens. Every tensor is (responses,)."""

    logprob: torch.Tensor
    entropy: torch.Tensor
    mean_logit: torch.Tensor
    correct_tokens: torch.Tensor
    tokens: torch.Tensor


class ResponseLogprobs:
    """Reads `model` through the fused output layer that TRL adds to it, which never holds all the logits."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self.dtype = dtype
        self.backbone = unwrapped(model).base_model
        self.backbone.full_forward = self.backbone.forward
        self.backbone.forward = MethodType(_forward_at, self.backbone)

    def sums(self, model: Any, sequences: Sequence[Ids], starts: Sequence[int], packed: bool) -> ResponseSums:
        """Sum over each sequence's tokens from its start on. `model` may be wrapped."""
        kept, copies = distinct(sequences, starts)  # a response that is in several pairs has its logits made once
        sequences = [sequences[index] for index in kept]
        starts = [starts[index] for index in kept]
        if packed:
            inputs, positions = pack(sequences, self.device)
        else:
            inputs = pad(sequences, 0, self.device)
            width = max(map(len, sequences))
            positions = [np.arange(len(ids)) + row * width for row, ids in enumerate(sequences)]
        before = np.concatenate([path[start - 1 : -1] for path, start in zip(positions, starts, strict=True)])
        labels = [ids[start:] for ids, start in zip(sequences, starts, strict=True)]
        targets = send(torch.from_numpy(np.concatenate(labels, dtype=np.int64)), self.device)
        output = model(**inputs, keep=torch.from_numpy(before), shift_labels=targets[None], fused_lm_head=True)
        logged = torch.stack([output.entropy, output.mean_logits, output.is_top1, output.label_mask], dim=-1).detach()
        table = torch.cat([output.log_probs[..., None], logged], dim=-1)[0].to(self.dtype)  # (tokens, 5)
        sums = torch.stack([part.sum(dim=0) for part in table.split(list(map(len, labels)))])
        return ResponseSums(*sums[send(torch.tensor(copies), sums.device)].T)

    def last_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> FinalStates:
        """Return the state that predicts each sequence's last token, and that token's log-probability."""
        seen: list[torch.Tensor] = []
        with self.backbone.register_forward_hook(lambda _, __, output: seen.append(output.last_hidden_state[0])):
            sums = self.sums(model, sequences, [len(ids) - 1 for ids in sequences], packed)
        return seen[0], sums.logprob[:, None]


def _forward_at(self: Any, *arguments: Any, keep: torch.Tensor, **keywords: Any) -> Any:
    """Return only the states at the positions in `keep`. Where two responses part, one state predicts both."""
    output = self.full_forward(*arguments, **keywords)
    states = output.last_hidden_state.flatten(0, 1)
    output.last_hidden_state = states[send(keep, states.device)][None]
    return output
