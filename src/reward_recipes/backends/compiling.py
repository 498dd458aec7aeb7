"""Compile a function into fused kernels, and use those only where they give the function's own results."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from reward_recipes import compat
from reward_recipes.errors import first_line, warn

TOLERANCE = 0.02
"""The relative distance that is allowed. It covers bf16's rounding, and a wrong formula is far beyond it."""
OPTIONS = {"emulate_precision_casts": True}
"""By default the compiler leaves out a cast to bf16 and back, on which the compact optimiser depends."""


def compile_checked(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return `function` compiled for the widths that it is called with, and for any number of rows.

    The rows are the last dimension but one of each argument: tokens, or the optimiser's blocks. The compiler may build
    several sets of kernels, such as one for long rows and one for short. Each set is checked on its first real input.
    """
    compiled = torch.compile(function, backend=partial(_CheckedKernels, name=name))

    def call(*arguments: Any) -> Any:
        for tensor in _tensors(arguments):
            if tensor.ndim > 1:
                compat.mark_dynamic(tensor, tensor.ndim - 2)
        return compiled(*arguments)

    return call


def _tensors(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, Tensor):
            yield argument


class _CheckedKernels:
    """A back end for `torch.compile`. It runs the traced graph uncompiled if compiling fails or changes the results."""

    def __init__(self, graph: Any, inputs: Sequence[Any], name: str) -> None:
        self.graph = graph
        self.name = name
        self.kernels = graph
        try:
            self.kernels = compat.compile_graph(graph, inputs, OPTIONS)
        except Exception as error:  # the compiler's errors share no base class
            self._run_uncompiled(first_line(error))
        self.is_checked = self.kernels is graph

    def __call__(self, *arguments: Any) -> Any:
        if not self.is_checked:
            self.is_checked = True
            torch.compiler.disable(self._check)(arguments)
        return self.kernels(*arguments)

    def _check(self, arguments: Sequence[Any]) -> None:
        expected = _outputs_and_gradients(self.graph, arguments)
        try:
            actual = _outputs_and_gradients(self.kernels, arguments)
        except Exception as error:  # the backward pass is compiled only now
            return self._run_uncompiled(first_line(error))
        for one, other in zip(actual, expected, strict=True):
            distance = vector_norm(one - other, dtype=torch.float32)
            size = vector_norm(other, dtype=torch.float32)
            if size.isfinite() and not distance <= TOLERANCE * size:
                return self._run_uncompiled("the results differ")

    def _run_uncompiled(self, reason: str) -> None:
        warn(f"Compiling {self.name} failed ({reason}), so it runs uncompiled.")
        self.kernels = self.graph


def _outputs_and_gradients(function: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    """Run the function apart from the model's own graph, and out of sight of gradient checkpointing."""
    copies = [
        each.detach().requires_grad_(each.requires_grad) if isinstance(each, Tensor) else each for each in arguments
    ]
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        results = [output for output in function(*copies) if isinstance(output, Tensor)]
    if outputs := [output for output in results if output.requires_grad]:
        inputs = [each for each in copies if isinstance(each, Tensor) and each.requires_grad]
        results += torch.autograd.grad(outputs, inputs, [output.detach().sin() for output in outputs])
    return [result.detach() if result.is_floating_point() else result.float() for result in results]
