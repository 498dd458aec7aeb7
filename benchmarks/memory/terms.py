"""What `plan` foresees beside what two steps take, term by term, on pairs as long as `max_length` allows.

python -m benchmarks.memory.terms [--model NAME] [--tokens 500]
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TrainerCallback

from benchmarks.contenders import ON_GPU, Job, isolated, peak_memory, plan_of, quiet_folder, recipe_for, trainer_of
from benchmarks.synthetic import write_prepared
from reward_recipes.hardware import GIB

TERMS = ("weights", "gradients", "optimiser", "activations and the rest", "total")


class _Scales(TrainerCallback):
    def __init__(self) -> None:
        self.found: dict[str, float] = {}

    def on_optimizer_step(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
        self.found = {
            "weights": _bytes(model.state_dict().values()),
            "gradients": _bytes(parameter.grad for parameter in model.parameters()),
            "optimiser": _bytes(value for state in optimizer.state.values() for value in state.values()),
        }


def measure(job: Job) -> tuple[dict[str, float], dict[str, float]]:
    with quiet_folder() as folder:
        plan = plan_of(recipe_for(job, folder))
        idle = 0 if ON_GPU else psutil.Process().memory_info().rss
        trainer = trainer_of(plan)
        trainer.add_callback(scales := _Scales())
        trainer.train()
    planned = plan.memory.gpu if ON_GPU else plan.memory.host
    rest = {TERMS[3]: planned["activations"] + planned["working copies"], "total": sum(planned.values())}
    found = scales.found | {TERMS[3]: peak_memory() - idle - sum(scales.found.values())}
    return planned | rest, found | {"total": torch.cuda.max_memory_reserved() if ON_GPU else peak_memory()}


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=500, help="in each response")
    options = parser.parse_args()
    sides = {"chosen": " yes" * options.tokens, "rejected": " no" * options.tokens, "strength": 1}
    rows = [sides | {"prompt": str(number), "split": "train" if number else "validation"} for number in range(3)]
    print(f"GiB, planned / measured{'':10}" + "".join(f"{term:>26}" for term in TERMS))
    with tempfile.TemporaryDirectory() as folder:
        pairs = write_prepared(Path(folder) / "pairs", rows)
        for lora in (True, False):
            for checkpointing in (True, False):
                planned, found = isolated(measure, Job(options.model, pairs, 1, lora, checkpointing))
                name = f"{'LoRA' if lora else 'every parameter'}{', checkpointing' * checkpointing}"
                cells = [f"{planned[term] / GIB:.3f} / {found[term] / GIB:.3f}" for term in TERMS]
                print(f"{name:33}" + "".join(f"{cell:>26}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
