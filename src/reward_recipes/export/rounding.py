"""Rounding changed weights to 16 bits without losing the change."""

import zlib

import torch


def round_stochastically(exact: torch.Tensor, dtype: torch.dtype, seed: str) -> torch.Tensor:
    """Round each fp32 value up or down, with odds that make its expected value exact. `seed` fixes the draws.

    A fine-tuned weight lies a step or less from its base's. Rounding to the nearest value would undo such a change,
    or turn it into a whole step: ExPO's factor of 1.25 would become 1, and 1.52 would become 2.
    """
    if dtype == torch.float32:
        return exact.float()
    nearest = exact.to(dtype)
    error = exact - nearest.float()
    other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    rng = error.div_(other.float() - nearest.float())
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    return torch.where(torch.rand(exact.shape, generator=generator) < rng, other, nearest)
