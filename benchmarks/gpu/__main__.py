"""Check agreement, speed and memory on one GPU, and save a table that you can send us. It downloads nothing.

python -m benchmarks.gpu [--short] [--only PART ...] [--out FILE]

Each part has a process of its own, and a failure does not stop the rest. Without a GPU the parts run in miniature,
which tests the check itself and measures nothing of use.
"""

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

PART_SECONDS = 900
DESCRIBE_CARD = """
import torch
if torch.cuda.is_available():
    card = torch.cuda.get_device_properties(0)
    print(card.total_memory / 2**30, card.major, card.name)
"""


class Part(NamedTuple):
    title: str
    gib: float  # the memory that its card needs
    is_short: bool = False  # whether --short runs it


# Those that have run least come first.
PARTS = {
    "70B-node": Part("llama70b_bt, rank 0 of 8", 79, is_short=True),
    "70B-long": Part("llama70b_helpsteer3, rank 0 of 8", 79),
    "70B-rank": Part("llama70b_bt, rank 0 of 32", 79),
    "70B-qlora": Part("llama70b_bt_qlora", 79),
    "8B-full": Part("llama8b_bt on one card", 79),
    "utilisation": Part("Llama 8B, LoRA", 39),
    "resume": Part("ZeRO-3, the compact optimiser and compiled functions", 15, is_short=True),
    "optimiser": Part("compact_adamw", 22, is_short=True),
    "offload": Part("Llama 1B, layer inputs on the host", 39, is_short=True),
    "fsdp": Part("FSDP on one rank", 22),
    "dpo": Part("Llama 1B, LoRA", 22),
    "rloo": Part("Llama 1B, LoRA", 22),
    "layers": Part("Llama 8B, LoRA on its top layers", 39),
    "scoring": Part("Llama 1B, beside plain Transformers", 22),
    "server": Part("Llama 1B", 15),
    "hybrid": Part("Qwen3.5-0.8B, 8 layers, packed and padded", 39),
    "experts": Part("Qwen3-30B-A3B, 2 layers, packed and padded", 44),
    "agreement": Part("Llama 1B, packed and padded", 44, is_short=True),
    "kernels": Part("Llama 1B, flash attention and SDPA", 31),
    "extras": Part("Llama 1B, quantised and sharded", 39),
    "1B": Part("Llama 1B, every parameter, beside stock TRL", 31, is_short=True),
    "8B": Part("Llama 8B, LoRA, beside stock TRL", 39),
}


class Card(NamedTuple):
    name: str = "no GPU, in miniature"
    gib: float = math.inf
    has_bf16: bool = True


def find_card() -> Card:
    """Ask in another process, so that this one holds none of the card's memory."""
    printed = subprocess.run([sys.executable, "-c", DESCRIBE_CARD], capture_output=True, text=True, check=True).stdout
    if not printed:
        return Card()
    gib, major, name = printed.strip().split(maxsplit=2)
    return Card(f"{name}, {float(gib):.1f} GiB", float(gib), int(major) >= 8)


def check(name: str, card: Card, folder: Path) -> tuple[str, str]:
    """Return the part's outcome, with its figures or the cause."""
    if card.gib < PARTS[name].gib:
        return "skipped", f"it needs {PARTS[name].gib:g} GiB"
    if not card.has_bf16 or (name == "fsdp" and card == Card()):
        return "skipped", "it needs a GPU with bf16"
    command = [sys.executable, "-m", "benchmarks.gpu.parts", name, str(folder)]
    try:
        process = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=PART_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return "FAILED", f"it took over {PART_SECONDS} s"
    finally:
        shutil.rmtree(folder / name, ignore_errors=True)
    print(process.stderr, end="", file=sys.stderr)
    errors = process.stderr.strip().splitlines()
    if process.returncode:
        causes = [line for line in errors if "Error" in line] or errors or [f"exit status {process.returncode}"]
        return "FAILED", causes[-1][:300]
    if uncompiled := [line for line in errors if "runs uncompiled" in line]:
        return "FAILED", uncompiled[0]
    return "passed", (folder / f"{name}.txt").read_text(encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--short", action="store_true", help="the most telling parts, in under ten minutes")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check.md"))
    options = parser.parse_args()
    names = options.only or [name for name, part in PARTS.items() if part.is_short or not options.short]

    card = find_card()
    versions = ", ".join(f"{name} {version(name)}" for name in ("reward-recipes", "torch", "transformers", "trl"))
    lines = [f"{card.name}; {versions}", "", "| Part | Outcome | Seconds | Figures |", "|---|---|---|---|"]
    outcomes = []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            print(f"\n{name}: {PARTS[name].title}", flush=True)
            start = time.monotonic()
            outcome, figures = check(name, card, Path(folder))
            outcomes.append(outcome)
            cells = [f"`{name}`: {PARTS[name].title}", outcome, f"{time.monotonic() - start:.0f}", figures]
            lines.append(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |")
            options.out.write_text("\n".join(lines) + "\n", encoding="utf-8")  # so that a kill loses nothing
    print("", *lines, "", f"This table is in {options.out}.", sep="\n")
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    main()
