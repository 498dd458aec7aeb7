"""AdamW that gives fp32 AdamW's update to bf16 weights, with 3.05 bytes of state a parameter in place of 12.

At a rate of 1e-6 an update is far smaller than one step of a bf16 weight, so plain AdamW in bf16 loses it. The usual
cure is an fp32 copy of the weights beside two fp32 moments. This optimiser keeps one byte for each of three things:

    remainder   what the bf16 weight lacks of the true weight. Updates add up here until the weight can take them.
    ratio       m / sqrt(v), which is the update's direction. Unlike m, it has the same scale in every element.
    root        v ** (1/4). Its 255 levels span 65,000 to 1 in sqrt(v).

Each block of 128 elements shares a scale. The two moments are rounded at random, so that they are right on average and
a slow decay is not rounded away. The remainder is rounded to the nearest level, and its error is added to the momentum,
which pays it back over the next steps. That idea is from ECO (arXiv 2601.22101); the combination is ours.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from reward_recipes.backends.compiling import compile_checked

BLOCK = 128
CHUNK = 2**22
"""Elements are updated this many at a time, which bounds the fp32 temporaries to a few hundred MB."""
STATE_BYTES = 3 * (1 + 2 / BLOCK)
TINY = 1e-30  # stands in for zero in a divisor


class State(NamedTuple):
    """The codes are (blocks, BLOCK), and the scales (blocks, 1) in bf16."""

    remainder: Tensor
    remainder_scale: Tensor
    ratio: Tensor
    ratio_scale: Tensor
    root: Tensor
    root_scale: Tensor

    @classmethod
    def zeros(cls, blocks: int, device: torch.device) -> "State":
        tensors = []
        for dtype in (torch.int8, torch.int8, torch.uint8):
            tensors.append(torch.zeros(blocks, BLOCK, dtype=dtype, device=device))
            tensors.append(torch.zeros(blocks, 1, dtype=torch.bfloat16, device=device))
        return cls(*tensors)

    def rows(self, start: int, end: int) -> "State":
        return State(*(tensor[start:end] for tensor in self))


class CompactAdamW(torch.optim.Optimizer):
    """It takes the arguments of `torch.optim.AdamW`. With `fused`, each chunk's update is one compiled function.

    Unfused, a chunk takes 166 operations, so every run on a GPU is fused.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        fused: bool = False,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Invalid beta parameter: each of {betas} should be from 0 to below 1")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.update: Callable[..., tuple[Tensor, State]] = update
        self.needs_compiling = fused

    def allocate_state(self, parameters: Iterable[Tensor]) -> None:
        """Take the state's memory now. After a backward pass it would have to fit between cached blocks."""
        for parameter in parameters:
            stored = self.state[parameter]
            if not stored:
                blocks = -(-parameter.numel() // BLOCK)
                stored.update(State.zeros(blocks, parameter.device)._asdict(), step=0, number=len(self.state))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_parameter(parameter, group)

    def _step_parameter(self, parameter: Tensor, group: dict[str, Any]) -> None:
        assert parameter.grad is not None
        weight = parameter.view(-1)
        gradient = parameter.grad.reshape(-1)
        if self.needs_compiling:
            self.update = _compiled_update(weight)
            self.needs_compiling = False
        self.allocate_state([parameter])
        stored = self.state[parameter]
        stored["step"] += 1
        state = State(*(stored[name] for name in State._fields))
        settings = _settings(group, stored["step"], weight.device)
        # The noise depends only on the step and the tensor. So a resume is exact, and copies under DDP stay equal.
        seed = (stored["step"] * 1_000_003 + stored["number"]) % 2**32
        generator = torch.Generator(weight.device).manual_seed(seed)

        blocks_at_once = max(CHUNK // BLOCK, 1)
        for first in range(0, len(state.root), blocks_at_once):
            chunk = state.rows(first, first + blocks_at_once)
            elements = slice(first * BLOCK, (first + blocks_at_once) * BLOCK)
            noise = torch.rand((2, *chunk.root.shape), generator=generator, device=weight.device)
            updated, new_state = self.update(
                _blocks(weight[elements]), _blocks(gradient[elements]), chunk, noise, settings
            )
            weight[elements] = updated.view(-1)[: len(weight[elements])]
            for tensor, new in zip(chunk, new_state, strict=True):
                tensor.copy_(new)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the state's dtypes. Torch would cast it to the parameter's dtype, which doubles its size."""
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for number, parameter in zip(numbers, parameters, strict=True):
            for name, value in state_dict["state"].get(number, {}).items():
                self.state[parameter][name] = value.to(parameter.device) if isinstance(value, Tensor) else value

    def exact_weight(self, parameter: Tensor) -> Tensor:
        """Return the weight with its remainder, in float64."""
        stored = self.state.get(parameter)
        if not stored:
            return parameter.detach().double()
        remainder = stored["remainder"].double() * stored["remainder_scale"]
        return parameter.detach().double() + remainder.view(-1)[: parameter.numel()].view_as(parameter)


def update(weight: Tensor, gradient: Tensor, state: State, noise: Tensor, settings: Tensor) -> tuple[Tensor, State]:
    """Return the weight and the state after one step. `weight` and `gradient` are (blocks, BLOCK)."""
    rate, decay, gradient_share, square_share, step_size, correction, epsilon = settings
    before, gradient = weight.float(), gradient.float()

    # AdamW's two moments, m and the square root of v.
    old_sqrt_v = (state.root.float() * state.root_scale).square()
    momentum = torch.lerp(state.ratio.float() * state.ratio_scale * old_sqrt_v, gradient, gradient_share)
    sqrt_v = torch.lerp(old_sqrt_v.square(), gradient.square(), square_share).sqrt()
    gain = step_size / (sqrt_v / correction + epsilon)

    # The weight takes what it can hold of the update, and the remainder keeps the rest.
    remainder = state.remainder.float() * state.remainder_scale - gain * momentum - rate * decay * before
    after = (before + remainder).to(weight.dtype)
    remainder = remainder - (after.float() - before)
    remainder_codes, remainder_scale = _quantise(remainder, 127, 0.5)
    error = remainder - remainder_codes * remainder_scale

    # Adding d to the momentum moves the weight by -gain * d * beta1 / (1 - beta1), summed over all later steps.
    reach = gain * sqrt_v * (1 - gradient_share) / gradient_share
    repayment = torch.where(reach > 0, error / reach.clamp_min(TINY), 0).clamp(-1, 1)
    ratio_codes, ratio_scale = _quantise(momentum / sqrt_v.clamp_min(TINY) - repayment, 127, noise[0])

    root_codes, root_scale = _quantise(sqrt_v.sqrt(), 255, noise[1])
    root_codes = torch.maximum(root_codes, (sqrt_v > 0).float())  # a v of zero would make the next update huge
    return after, State(remainder_codes, remainder_scale, ratio_codes, ratio_scale, root_codes, root_scale)


def _quantise(values: Tensor, top: int, offset: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return whole numbers up to `top` in size, and each block's scale. An `offset` of 0.5 rounds to the nearest."""
    headroom = 1 + 2**-8  # so that the largest value still fits once the scale is rounded to bf16
    scale = (values.abs().amax(dim=1, keepdim=True) * (headroom / top)).clamp_min(TINY).bfloat16()
    return (values / scale + offset).floor().clamp(-top, top), scale


def _blocks(values: Tensor) -> Tensor:
    missing = -len(values) % BLOCK
    return (pad(values, (0, missing)) if missing else values).view(-1, BLOCK)


def _settings(group: dict[str, Any], step: int, device: torch.device) -> Tensor:
    """Return a step's numbers as a tensor, so that a compiled update need not be compiled again for each."""
    rate, (beta1, beta2) = group["lr"], group["betas"]
    bias_corrected = rate / (1 - beta1**step), (1 - beta2**step) ** 0.5
    numbers = [rate, group["weight_decay"], 1 - beta1, 1 - beta2, *bias_corrected, group["eps"]]
    return torch.tensor(numbers, dtype=torch.float32).to(device, non_blocking=True)


def _compiled_update(like: Tensor) -> Callable[..., tuple[Tensor, State]]:
    """Compile `update` on a full chunk, and check it on a step so small that only the remainder can hold it."""
    compiled = compile_checked(update, "the optimiser's step")
    blocks = max(CHUNK // BLOCK, 1)
    generator = torch.Generator(like.device).manual_seed(0)
    weight, gradient = torch.rand(2, blocks * BLOCK, generator=generator, device=like.device).to(like.dtype)
    noise = torch.rand(2, blocks, BLOCK, generator=generator, device=like.device)
    settings = _settings({"lr": 1e-6, "betas": (0.9, 0.98), "eps": 1e-8, "weight_decay": 0.1}, 1, like.device)
    compiled(_blocks(weight), _blocks(gradient), State.zeros(blocks, like.device), noise, settings)
    return compiled
