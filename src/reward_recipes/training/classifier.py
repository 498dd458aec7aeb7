"""TRL's RewardTrainer on the packed path: what Bradley-Terry and regression have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from trl import RewardTrainer

from reward_recipes.modeling.batches import Ids, head_outputs
from reward_recipes.modeling.packing import states_read
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import PackedTrainer


class ClassifierTrainer(PackedTrainer, RewardTrainer):
    def __init__(self, model: Any, *arguments: Any) -> None:
        model.config.num_labels = 1  # TRL checks this, though only its own loss depends on it
        super().__init__(model, *arguments)
        model.config.id2label = dict(enumerate(self.inputs.attributes or ["LABEL_0"]))
        model.config.label2id = {name: index for index, name in model.config.id2label.items()}

    def outputs(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        sequences = [ids for example in examples for ids in example.sequences]
        pad_id = self.processing_class.pad_token_id
        return head_outputs(model, sequences, packed=self.packed, pad_id=pad_id, device=self.args.device)

    def final_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> torch.Tensor:
        return states_read(self.model, model, self.args.device, sequences, packed)
