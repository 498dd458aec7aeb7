"""Speed beside stock TRL, utilisation, and planned against measured memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.contenders import (
    LOSS_TOLERANCE,
    ON_GPU,
    Job,
    Result,
    check_agreement,
    matrix_product_peak,
    ours,
    stock,
)
from reward_recipes.hardware import CARDS, GIB

H100_PEAK, TARGET = CARDS["h100"][1] * 1e12, 0.5


def beside_stock(job: Job) -> str:
    sizes = (4,) if job.lora else (4, 8)  # each run of the large model takes a minute
    runs: dict[str, Callable[[], Result]] = {
        "ours": partial(ours, job),
        "stock, batch 8": partial(stock, job),
        **{f"stock, grouped, batch {size}": partial(stock, job, size, grouped=True) for size in sizes},
        "ours, auto": partial(ours, replace(job, checkpointing="auto")),
    }
    if ON_GPU:
        runs["ours, auto, compiled"] = partial(ours, replace(job, checkpointing="auto"), torch_compile=True)
    results: dict[str, Result] = {}
    measured_peak = matrix_product_peak()
    print(f"{'':26}pairs/s  time/ours  needed  of measured peak  of H100 peak  allocated  reserved  planned")
    for name, run in runs.items():
        result = results[name] = run()
        reference = results["ours"]
        check_agreement(name, result.losses, reference.losses, LOSS_TOLERANCE)
        rate = reference.plan["flops"] / result.seconds
        print(
            f"{name:26}{reference.plan['pairs'] / result.seconds:7.1f}{result.seconds / reference.seconds:11.2f}"
            f"{reference.plan['needed'] / result.tokens:8.0%}{rate / measured_peak:18.1%}"
            f"{rate / H100_PEAK:14.1%}{memory_columns(result)}",
            flush=True,
        )
    rates = [f"{name}: {reference.plan['pairs'] / result.seconds:.1f}" for name, result in results.items()]
    return f"pairs a second: {'; '.join(rates)}"


def utilisation(job: Job) -> str:
    """Run as a long job would, and then as on smaller cards, where `auto` must stay within the card."""
    job = replace(job, checkpointing="auto")
    fastest = ours(job, torch_compile=ON_GPU)
    share = fastest.plan["flops"] / fastest.seconds / H100_PEAK
    for card in ("a100-40", "rtx4090"):
        result = ours(job, memory := CARDS[card][0] * GIB)
        check_agreement(card, result.losses, fastest.losses, LOSS_TOLERANCE)
        print(
            f"as in {memory / GIB:g} GiB: {result.plan['pairs'] / result.seconds:.1f} pairs/s{memory_columns(result)}"
        )
        check_fits(result, memory)
    return f"{share:.1%} of an H100's peak (target {TARGET:.0%}); `auto` stays within cards of 40 and 24 GB"


def check_fits(result: Result, memory: float) -> None:
    """A GiB is left for CUDA itself. What the allocator merely reserves, it would give back on a smaller card."""
    if ON_GPU and result.peak > memory - GIB:
        raise SystemExit(f"It allocated {result.peak / GIB:.1f} GiB, which does not fit a card of {memory / GIB:g}.")


def memory_columns(result: Result) -> str:
    text = f"{result.peak / GIB:7.1f} GiB{result.reserved / GIB:10.1f}"
    if not result.plan:
        return text
    terms = result.plan["terms"]
    tensors = sum(size for term, size in terms.items() if not term.startswith("CUDA"))
    return f"{text}{sum(terms.values()) / GIB:9.1f} ({tensors / GIB:.1f} in tensors; {result.plan['choice']})"
