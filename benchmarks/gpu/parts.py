"""The parts of the GPU check. `python -m benchmarks.gpu.parts NAME FOLDER` runs one, and writes its result there."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks import synthetic
from benchmarks.contenders import ON_GPU, Job
from benchmarks.gpu import agreement, full_size, methods, speed
from benchmarks.speed import less_work, scoring, serving
from reward_recipes.data.prepared import load_split

BATCH, STEPS, SCALE = (64, 2, 1.0) if ON_GPU else (8, 1, 0.05)


def run_part(name: str, folder: Path) -> str:
    """Return one line of figures, or exit with the cause of a failure. `folder` is shared by all the parts."""
    scratch = folder / name
    scratch.mkdir()

    def job(shape: str, lora: bool = False, head: bool = True, layers: int | None = None) -> Job:
        model = folder / f"{shape}-{layers}-{head}"
        if not model.exists():
            synthetic.write_model(scratch / "model", shape, head, layers=layers, miniature=not ON_GPU)
            (scratch / "model").rename(model)
        pairs = scratch / "pairs"
        if not pairs.exists():
            synthetic.write_pairs(pairs, BATCH * STEPS, SCALE)
        return Job(str(model), pairs, BATCH, lora, warm_up=ON_GPU)

    def policy(method: str) -> Job:
        return replace(job("1B", lora=True, head=False), method=method, checkpointing="auto")

    parts: dict[str, Callable[[], str]] = {
        "70B-node": lambda: full_size.one_rank(scratch, SCALE, 8, "llama70b_bt"),
        "70B-long": lambda: full_size.one_rank(scratch, SCALE, 8, "llama70b_helpsteer3"),
        "70B-rank": lambda: full_size.one_rank(scratch, SCALE, 32, "llama70b_bt"),
        "70B-qlora": lambda: full_size.three_steps(scratch, SCALE, "llama70b_bt_qlora"),
        "8B-full": lambda: full_size.three_steps(scratch, SCALE, "llama8b_bt"),
        "optimiser": full_size.optimiser_step,
        "offload": lambda: agreement.offload(job("1B")),
        "resume": lambda: methods.resume(job("1B", layers=4), scratch),
        "fsdp": lambda: methods.fsdp(job("1B", layers=4), scratch),
        "dpo": lambda: methods.dpo(policy("dpo")),
        "rloo": lambda: methods.rloo(policy("rloo"), job("1B").model),
        "layers": lambda: less_work.top_layers(job("8B", lora=True), 32 if ON_GPU else 2),
        "scoring": lambda: scoring.compare(job("1B").model, None, load_split(job("1B").pairs, "train"), 2),
        "server": lambda: serving.compare(job("1B").model, load_split(job("1B").pairs, "train"), 1),
        "hybrid": lambda: agreement.packed_and_padded(job("Qwen3.5-0.8B", layers=8), 1e-3),
        # Rounding sends the odd token to another expert.
        "experts": lambda: agreement.packed_and_padded(job("Qwen3-30B-A3B", layers=2), 1e-2),
        "utilisation": lambda: speed.utilisation(job("8B", lora=True)),
        "agreement": lambda: agreement.packed_and_padded(job("1B"), 1e-4),
        "kernels": lambda: agreement.kernels(job("1B")),
        "extras": lambda: methods.quantised_and_sharded(job("1B")),
        "1B": lambda: speed.beside_stock(job("1B")),
        "8B": lambda: speed.beside_stock(job("8B", lora=True)),
    }
    return parts[name]()


if __name__ == "__main__":
    part, shared = sys.argv[1], Path(sys.argv[2])
    (shared / f"{part}.txt").write_text(run_part(part, shared), encoding="utf-8")
