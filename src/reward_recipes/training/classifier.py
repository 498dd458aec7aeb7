"""The trainer of the methods with a reward head. A validation also measures the rewards' scale, and probes them."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from trl import RewardTrainer

from reward_recipes.packing.check import last_token_states
from reward_recipes.packing.row import FinalStates, head_outputs
from reward_recipes.probes.changes import ProbeExample
from reward_recipes.probes.tally import worst_probe_line
from reward_recipes.tokens.encoding import encode_for_reward
from reward_recipes.tokens.examples import TokenizedExample
from reward_recipes.tokens.prefixes import Ids, packed_length
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs, PackedTrainer

PROBE_SHARE = 0.18
"""The probes' tokens as a share of the trained tokens. Training takes two passes or more, so they add under a tenth."""


class ClassifierTrainer(PackedTrainer, RewardTrainer):
    """TRL's RewardTrainer on the packed path."""

    probes_every_prompt = False  # or only as many as a tenth of the run's time allows

    def __init__(self, model: Any, *arguments: Any) -> None:
        model.config.num_labels = 1  # TRL checks this, though only its own loss depends on it
        super().__init__(model, *arguments)
        model.config.id2label = dict(enumerate(self.method.head_labels or ["LABEL_0"]))
        model.config.label2id = {name: index for index, name in model.config.id2label.items()}
        self.metadata = replace(self.metadata, principle=self.inputs.principle)
        self.probe_line: str | None = None

    def outputs(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        sequences = [ids for example in examples for ids in example.sequences]
        pad_id = self.processing_class.pad_token_id
        return head_outputs(model, sequences, packed=self.packed, pad_id=pad_id, device=self.args.device)

    def final_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> FinalStates:
        return last_token_states(model, self.processing_class.pad_token_id, self.args.device, sequences, packed)

    def rewards(self, outputs: Iterable[torch.Tensor]) -> torch.Tensor:
        """Return the reward of each sequence. A head with several outputs gives their weighted sum."""
        return torch.cat(list(outputs)).double() @ torch.tensor(self.metadata.weights or [1.0]).double()

    def good_responses(self) -> Iterable[dict[str, Any]]:
        """Return held-out rows with a `prompt` and a `chosen` response, for the probes to change."""
        return self.inputs.splits["validation"].kept_rows()

    def after_validation(self, outputs: Outputs, metrics: dict[str, float]) -> None:
        texts = [(example.principle, ids.tobytes()) for example in outputs for ids in example.sequences]
        distinct = dict(zip(texts, self.rewards(outputs.values()).tolist(), strict=True))
        self.metadata = self.metadata.with_scale(list(distinct.values()), [principle for principle, _ in distinct])
        self.probe_line = self.worst_probe() if self._may_be_published(metrics) else None

    def _may_be_published(self, metrics: dict[str, float]) -> bool:
        args, state = self.args, self.state
        if not args.load_best_model_at_end:
            return state.global_step == state.max_steps
        value = metrics[args.metric_for_best_model.removeprefix("eval_")]
        if state.best_metric is None:
            return state.global_step > 0
        return value > state.best_metric if args.greater_is_better else value < state.best_metric

    def worst_probe(self) -> str | None:
        """Return the line on the junk that most often beats a real response."""
        budget = PROBE_SHARE * self.inputs.splits["train"].packed_tokens * self.plan.epochs
        budget /= self.plan.validations if self.args.load_best_model_at_end else 1
        longest = 3 * max(split.longest for split in self.inputs.splits.values())  # the plan has room for this
        if self.probes_every_prompt:
            budget = sys.float_info.max
            longest = max(longest, self.plan.micro_batching.token_budget)

        def count_tokens(examples: Sequence[ProbeExample]) -> float:
            sequences = self._encode(examples)
            if max(map(len, sequences)) > min(self.recipe.max_length, longest):
                return math.inf
            return packed_length(sequences) if self.packed else sum(map(len, sequences))

        return worst_probe_line(self._score, self.good_responses(), budget, count_tokens)

    def _encode(self, examples: Sequence[ProbeExample]) -> list[Ids]:
        conversations = [example.conversation for example in examples]
        tools = [example.tools for example in examples]
        principles = [example.principle for example in examples]
        return encode_for_reward(self.processing_class, conversations, tools, self.inputs.principle, principles)

    def _score(self, examples: Sequence[ProbeExample]) -> list[float]:
        prompts: dict[str, int] = {}
        numbers = [prompts.setdefault(str(example.prompt), len(prompts)) for example in examples]
        encoded = zip(self._encode(examples), numbers, strict=True)
        tokenized = [TokenizedExample((ids,), (), prompt) for ids, prompt in encoded]
        return self.rewards(self.compute(self.own_batches(tokenized), tokenized).values()).tolist()

    def notes(self) -> dict[str, Any]:
        is_current = self.validated_step == self.state.global_step
        return super().notes() | {"probe": self.probe_line if is_current else None}

    def save_records(self, folder: Path) -> None:
        if self.validated_step != self.state.global_step:  # the scale is that of earlier weights
            self.metadata = self.metadata.with_scale([])
        super().save_records(folder)
