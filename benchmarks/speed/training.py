"""Training beside its peers: who runs against whom, in turn and several times, and the table of the results."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.contenders import (
    LOSS_TOLERANCE,
    Job,
    Result,
    check_agreement,
    check_norms,
    isolated,
    matrix_product_peak,
    ours,
    stock,
)
from benchmarks.speed import peers
from reward_recipes.hardware import GIB


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[..., Result]
    against: str | None = None  # the contender of ours over whose time this one's is given
    memory_of: str | None = None  # an earlier contender, whose peak is this one's limit


def checkpointed(job: Job) -> list[Contender]:
    """Every contender checkpoints every layer, so that only the batches differ."""
    return [
        Contender("ours", partial(ours, job)),
        Contender("stock, batch 8", partial(stock, job), "ours"),
        Contender("stock, batch 1", partial(stock, job, 1, grouped=True), "ours"),
        Contender("stock, grouped, batch 2", partial(stock, job, 2, grouped=True), "ours"),
    ]


def best(job: Job) -> list[Contender]:
    """Stock at its best batches, with checkpointing and without."""
    auto, plain = replace(job, checkpointing="auto"), replace(job, checkpointing=False)
    lean, limited = "stock, batch 1, checkpointing", "ours, in that memory"
    return [
        Contender(lean, partial(stock, job, 1, grouped=True), limited),
        Contender(limited, partial(ours, auto), memory_of=lean),
        Contender("stock, batch 1", partial(stock, plain, 1, grouped=True), "ours"),
        Contender("ours", partial(ours, plain)),
    ]


def beside_openrlhf(job: Job) -> list[Contender]:
    """On a CPU its packed row is masked as a whole, which favours small batches."""
    job = replace(job, checkpointing=False)
    return [
        Contender("ours", partial(ours, job)),
        Contender("OpenRLHF, packed, batch 1", partial(peers.openrlhf, job, 1), "ours"),
        Contender("OpenRLHF, packed, batch 2", partial(peers.openrlhf, job, 2), "ours"),
        Contender("OpenRLHF, padded, batch 1", partial(peers.openrlhf, job, 1, packed=False), "ours"),
    ]


def beside_peer(job: Job, peer: Callable[[Job, int], Result]) -> list[Contender]:
    """Our default against a peer's fastest settings, and against a batch of 8 with checkpointing, as in TRL."""
    return [
        Contender("ours", partial(ours, replace(job, checkpointing="auto"))),
        Contender("stock, batch 1", partial(peer, replace(job, checkpointing=False), 1), "ours"),
        Contender("stock, batch 8, checkpointing", partial(peer, job, 8), "ours"),
    ]


def compare(contenders: Sequence[Contender], repeats: int) -> None:
    results: dict[str, list[Result]] = {contender.name: [] for contender in contenders}
    loss_distance = norm_distance = peak = 0.0
    for repeat in range(repeats):
        for contender in contenders:
            peak = max(peak, matrix_product_peak())  # a shared machine has slow spells
            limit = {"memory": results[contender.memory_of][-1].peak} if contender.memory_of else {}
            results[name := contender.name].append(result := isolated(contender.run, **limit))
            print(f"  round {repeat + 1}, {name}: {result.seconds:.1f} s, {result.peak / GIB:.2f} GiB", flush=True)
            first = results[contenders[0].name][0]
            loss_distance = max(loss_distance, check_agreement(name, result.losses, first.losses, LOSS_TOLERANCE))
            norm_distance = max(norm_distance, check_norms(name, result, first))
    print(f"The losses agree to {loss_distance:.1e}, and the gradients' norms to {norm_distance:.1e} of their size.")
    print(f"The measured matrix-product peak is {peak / 1e9:.0f} GFLOP/s.")
    _print_table(contenders, results)


def _print_table(contenders: Sequence[Contender], results: dict[str, list[Result]]) -> None:
    work = results["ours"][0].plan
    seconds = {name: statistics.median(result.seconds for result in runs) for name, runs in results.items()}
    print(f"{'':30}pairs/s (least to most)  peak GiB  planned  tokens needed  speed-up")
    for contender in contenders:
        runs, time = results[contender.name], seconds[contender.name]
        rates = [work["pairs"] / result.seconds for result in runs]
        planned = f"{sum(runs[0].plan['terms'].values()) / GIB:.2f}" if runs[0].plan else ""
        speed_up = f"{time / seconds[contender.against]:10.2f} for {contender.against}" if contender.against else ""
        print(
            f"{contender.name:30}{work['pairs'] / time:7.3f} ({min(rates):.3f} to {max(rates):.3f})"
            f"{max(result.peak for result in runs) / GIB:9.2f}{planned:>9}{work['needed'] / runs[0].tokens:15.0%}"
            f"{speed_up}",
            flush=True,
        )
