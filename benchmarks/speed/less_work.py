"""What computing less gains: skipping the tokens that the head never reads, and training only the top layers."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.contenders import Job, Result, isolated, ours, stock
from benchmarks.speed import training
from benchmarks.speed.training import Contender
from benchmarks.synthetic import write_config
from reward_recipes.hardware import GIB
from reward_recipes.models.classifiers import classifier_class
from reward_recipes.models.source import find_model
from reward_recipes.packing import check


def gemma4(job: Job, folder: Path, repeats: int) -> None:
    """A random model of Gemma 4 E4B's shape at an eighth of its width, with the other model's tokenizer."""
    job = replace(job, model=isolated(_write_gemma4, folder / "gemma4", job.model), checkpointing=False)
    contenders = [
        Contender("ours", partial(ours, job)),
        Contender("ours, computing every token", partial(_computing_every_token, job), "ours"),
        Contender("stock, batch 1", partial(_stock_gemma4, job), "ours"),
    ]
    training.compare(contenders, repeats)


def _write_gemma4(folder: Path, tokenizer_name: str) -> str:
    config = write_config(folder, "Gemma-4-E4B-narrow", AutoTokenizer.from_pretrained(tokenizer_name))
    torch.manual_seed(0)
    classifier_class(find_model(str(folder), None, False))(config).save_pretrained(folder)
    return str(folder)


def _computing_every_token(job: Job) -> Result:
    with patch.object(check, "skip_unread_tokens", lambda model: None):
        return ours(job)


def _stock_gemma4(job: Job) -> Result:
    """Transformers has no classifier for Gemma 4, so stock TRL is lent its generic one."""
    classifier = classifier_class(find_model(job.model, None, False))
    with patch.object(AutoModelForSequenceClassification, "from_pretrained", classifier.from_pretrained):
        return stock(job, 1, grouped=True)


def top_layers(job: Job, layers: int) -> str:
    """The gradients differ, so these runs are compared only in time and memory."""
    figures = []
    for trained in (layers, round(layers / 2), round(layers / 3)):
        result = isolated(ours, replace(job, checkpointing="auto"), trained_layers=trained)
        figures.append(f"{trained} layers: {result.plan['pairs'] / result.seconds:.2f} in {result.peak / GIB:.1f} GiB")
    return f"pairs a second, training {'; '.join(figures)}"
