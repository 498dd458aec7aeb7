"""Score conversations by a DPO model's implicit reward."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reward_recipes.errors import UserError
from reward_recipes.modeling import scoring
from reward_recipes.modeling.batches import Ids, common_prefix, pack
from reward_recipes.modeling.encoding import encode, load_tokenizer
from reward_recipes.modeling.loading import load_policy
from reward_recipes.modeling.packing import choose_path
from reward_recipes.modeling.scores import Conversation, Score, Tools
from reward_recipes.modeling.source import Source, find_model, is_decoder

MOST_TOKENS = 4096
"""Each response token has a logit for the whole vocabulary, so rows are kept shorter than a reward model's."""


class Policy:
    """A language model that gives the log-probability of responses."""

    def __init__(self, setup: scoring.Setup, packing: bool | str) -> None:
        source = setup.source
        if source.has_head or not is_decoder(source.config):
            raise UserError(f"{source.name} is not a language model, so it has no implicit reward. Leave out --dpo.")
        model = load_policy(source, setup.dtype, setup.quantization, device_map=setup.device_map)
        self.model, self.setup = model.eval(), setup
        self.device = model.get_input_embeddings().weight.device
        reason = choose_path(model, packing, setup.max_length, self._last_logits, setup.dtype)
        self.packed = reason is None
        if reason and packing == "auto":
            print(f"Scoring one sequence at a time with {source.name}: {reason}.", file=sys.stderr)

    @torch.no_grad()
    def log_probabilities(self, sequences: Sequence[Ids], starts: Sequence[int], prompts: Sequence[str]) -> list[float]:
        """For each sequence, the sum of log p over its tokens from `start` on."""
        sums = [0.0] * len(sequences)
        budget = min(self.setup.token_budget(self.device), MOST_TOKENS)
        for batch in scoring.batches(sequences, prompts, budget, self.packed):
            spans = [slice(starts[index] - 1, -1) for index in batch]
            logits = self._logits([sequences[index] for index in batch], spans, self.packed)
            for index, rows in zip(batch, logits, strict=True):
                targets = torch.tensor(sequences[index][starts[index] :], dtype=torch.long, device=rows.device)
                losses = torch.nn.functional.cross_entropy(rows.float(), targets, reduction="none")
                sums[index] = -losses.double().sum().item()
        return sums

    def _logits(self, sequences: Sequence[Ids], spans: Sequence[slice], packed: bool) -> Sequence[torch.Tensor]:
        if not packed:
            rows = [torch.tensor(ids, dtype=torch.long, device=self.device)[None] for ids in sequences]
            return [self.model(input_ids=row).logits[0, span] for row, span in zip(rows, spans, strict=True)]
        inputs, places = pack(sequences, self.device)
        wanted = [path[span] for path, span in zip(places, spans, strict=True)]
        logits = self.model(**inputs, logits_to_keep=torch.from_numpy(np.concatenate(wanted)), use_cache=False).logits
        if logits.shape[1] != sum(map(len, wanted)):
            raise NotImplementedError("it cannot give the logits of chosen tokens")
        return logits[0].split([len(path) for path in wanted])

    def _last_logits(self, sequences: Sequence[Ids], packed: bool) -> torch.Tensor:
        logits = torch.cat(list(self._logits(sequences, [slice(-1, None)] * len(sequences), packed))).float()
        return logits - logits.mean(dim=-1, keepdim=True)


class ImplicitReward:
    """The sum of log π - log π_ref over the response's tokens; without a reference, the mean of log π."""

    def __init__(self, policy: Policy, reference: Source | None, packing: bool | str = "auto") -> None:
        self.policy, self.reference, base = policy, reference, policy.setup.source.base
        # An adapter's own base is in memory already.
        is_loaded = reference is None or (base is not None and base.fingerprint() == reference.fingerprint())
        self.other = Policy(replace(policy.setup, source=reference), packing) if reference and not is_loaded else None

    @classmethod
    def load(
        cls,
        path: str | Path,
        reference: str | Path | None = None,
        *,
        packing: bool | str = "auto",
        trust_remote_code: bool = False,
        **options: Any,
    ) -> "ImplicitReward":
        """`options` are those of `RewardModel.load`. Both models read the policy's template.

        A model that was trained here with `method: dpo` knows its reference.
        """
        packing = scoring.parse_packing(packing)
        setup = scoring.set_up(find_model(path, trust_remote_code=trust_remote_code), **options)
        source = find_model(reference, None, trust_remote_code) if reference else _recorded_reference(setup.source)
        if source and not setup.tokenizer.get_vocab().items() <= load_tokenizer(source, "plain").get_vocab().items():
            raise UserError(f"{source.name} has another vocabulary than {path}. Name the model that DPO started from.")
        return cls(Policy(setup, packing), source, packing)

    def score_in_detail(
        self, conversations: Sequence[Conversation], tools: Sequence[Tools] | None = None
    ) -> list[Score]:
        scoring.check_conversations(conversations)
        if any(len(conversation) < 2 for conversation in conversations):
            raise UserError("An implicit reward needs a prompt before the response.")
        setup = self.policy.setup
        whole = encode(setup.tokenizer, conversations, tools)
        prompts = encode(setup.tokenizer, [messages[:-1] for messages in conversations], tools, generation_prompt=True)
        sequences = [setup.cut(ids) for ids in whole]
        starts = [
            max(common_prefix(prompt, ids) - (len(ids) - len(kept)), 1)
            for prompt, ids, kept in zip(prompts, whole, sequences, strict=True)
        ]
        keys = scoring.prompt_keys(conversations)
        rewards = np.array(self.policy.log_probabilities(sequences, starts, keys))
        if self.reference:
            with nullcontext() if self.other else self.policy.model.disable_adapter():
                rewards -= (self.other or self.policy).log_probabilities(sequences, starts, keys)
        else:
            rewards /= [max(len(ids) - start, 1) for ids, start in zip(sequences, starts, strict=True)]
        if not np.isfinite(rewards).all():
            raise UserError(f"{setup.source.name} gave a reward that is not a number. Try --dtype float32.")
        return [
            Score(float(reward), len(ids), len(ids) > setup.max_length)
            for reward, ids in zip(rewards, whole, strict=True)
        ]

    def describe(self) -> dict[str, Any]:
        description = self.policy.setup.describe(self.policy.model) | {"reward": "implicit", "reference": None}
        if self.reference:
            description |= {"reference": self.reference.name, "reference_fingerprint": self.reference.fingerprint()}
        return description


def _recorded_reference(policy: Source) -> Source | None:
    notes = policy.notes
    if notes.reference is None or policy.base:
        return policy.base if notes.reference else None
    cure = f"Give --reference the model that {policy.name} started from."
    try:
        source = find_model(notes.reference, notes.reference_revision, policy.trust_remote_code)
    except UserError as error:
        raise UserError(f"{error} {cure}") from None
    if source.fingerprint() != notes.reference_fingerprint:
        raise UserError(f"{source.name} has changed since DPO used it as the reference. {cure}")
    return source
