"""Peers that are not one of TRL's preference trainers. Each is given the token ids that our trainer uses."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from benchmarks.contenders import ON_GPU, UPSTREAM, Job, Result, plan_of, quiet_folder, recipe_for, timed
from reward_recipes.tokens.examples import TokenizedExample

OPENRLHF = Path(sys.prefix) / "openrlhf"
"""Where `make bench` installs it."""
LORA = {"r": 16, "lora_alpha": 32}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def openrlhf(job: Job, batch: int, packed: bool = True) -> Result:
    """OpenRLHF's own reward model class and loss, on left-padded batches as its trainer makes them."""
    sys.path.append(str(OPENRLHF))
    from openrlhf.models import PairWiseLoss, get_llm_for_sequence_regression

    lora = {"lora_rank": LORA["r"], "lora_alpha": LORA["lora_alpha"], "target_modules": PROJECTIONS}
    model = get_llm_for_sequence_regression(
        job.model, "reward", packing_samples=packed, attn_implementation="sdpa", **lora
    )
    model.float().score.requires_grad_()  # it loads only in 16 bits, and with LoRA it would freeze the head

    class PairTrainer(Trainer):
        def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
            chosen, rejected = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).chunk(2)
            return PairWiseLoss()(chosen, rejected, inputs["margin"])

    def collate(pairs: list[TokenizedExample]) -> dict[str, torch.Tensor]:
        sequences = [torch.tensor(pair.sequences[side]).long() for side in (0, 1) for pair in pairs]
        return {
            "input_ids": pad_sequence(sequences, batch_first=True, padding_side="left"),
            "attention_mask": pad_sequence(list(map(torch.ones_like, sequences)), True, padding_side="left"),
            "margin": torch.tensor([pair.target[0] for pair in pairs]),
        }

    return _train(PairTrainer, model, job, batch, collate)


def regression(job: Job, batch: int) -> Result:
    """TRL has no trainer for ratings, so its users take Transformers' own, with the classifier's built-in loss."""
    model = AutoModelForSequenceClassification.from_pretrained(job.model, problem_type="regression", dtype="float32")
    model.config.pad_token_id = pad = AutoTokenizer.from_pretrained(job.model).pad_token_id
    torch.nn.init.zeros_(model.score.weight)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=PROJECTIONS, **LORA))
    mean = np.mean([example.target for example in _examples(job)])

    def collate(responses: list[TokenizedExample]) -> dict[str, torch.Tensor]:
        sequences = [torch.tensor(response.sequences[0]).long() for response in responses]
        return {
            "input_ids": pad_sequence(sequences, batch_first=True, padding_value=pad),
            "attention_mask": pad_sequence(list(map(torch.ones_like, sequences)), batch_first=True),
            "labels": torch.tensor([response.target[0] - mean for response in responses], dtype=torch.float32),
        }

    return _train(Trainer, model, job, batch, collate)


def justifier(job: Job, batch: int) -> Result:
    """TRL's `SFTTrainer`, with the loss on the completions."""
    pairs: list[Any] = _examples(job)
    rows = [
        {"input_ids": ids.tolist(), "completion_mask": [0] * start + [1] * (len(ids) - start)}
        for pair in pairs
        for ids, start in zip(pair.sequences, pair.starts, strict=True)
    ]
    step = job.global_batch_size * len(pairs[0].sequences)
    with quiet_folder() as folder:
        settings = _arguments(job, batch, step) | {"completion_only_loss": True, "max_length": None}
        settings |= {"model_init_kwargs": {"dtype": "float32", "use_kernels": False}, "pad_to_multiple_of": None}
        adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=PROJECTIONS, **LORA)
        trainer = SFTTrainer(
            job.model, SFTConfig(folder, **settings), train_dataset=Dataset.from_list(rows), peft_config=adapter
        )
        return timed(trainer, job.warm_up)


def _examples(job: Job) -> list[TokenizedExample]:
    with quiet_folder() as folder:
        inputs = plan_of(recipe_for(job, folder)).inputs
    assert inputs is not None
    return inputs.splits["train"].examples


def _arguments(job: Job, batch: int, step: int) -> dict[str, Any]:
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": step // batch, "num_train_epochs": 1}
    return (
        UPSTREAM | sizes | {"activation_checkpointing": bool(job.checkpointing), "bf16": False, "use_cpu": not ON_GPU}
    )


def _train(trainer_class: Any, model: Any, job: Job, batch: int, collate: Callable[..., Any]) -> Result:
    with quiet_folder() as folder:
        args = TrainingArguments(folder, remove_unused_columns=False, **_arguments(job, batch, job.global_batch_size))
        trainer = trainer_class(model, args, collate, train_dataset=_examples(job))
        trainer.model_accepts_loss_kwargs = False  # each loss is a mean, which the Trainer must divide
        return timed(trainer, job.warm_up)
