"""Time and peak memory of `reward-recipes prep` on generated pairs of HelpSteer2's size, at a tenth and in full.

    python benchmarks/speed/large_prep.py [--pairs 100000]

The targets are 60 seconds and 1 GB for 100,000 pairs, and at most 11 times the time for 10 times the pairs.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_source(path: Path, pairs: int) -> None:
    """About 3,700 characters a row and 29% multi-turn prompts, like the real set, but without ties."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 9))) for _ in range(5000)] + [
        "café",
        "it’s\n",
    ] * 9
    corpus = " ".join(rng.choices(words, k=200_000))

    def text(mean: int) -> str:
        start = rng.randrange(len(corpus) - 2 * mean)
        return corpus[start : start + rng.randint(mean // 5, mean * 9 // 5)]

    with path.open("w", encoding="utf-8") as file:
        for number in range(pairs):
            later = f"\n<extra_id_1>Assistant\n{text(1200)}\n<extra_id_1>User\n{text(150)}" * (rng.random() < 0.29)
            row = {"split": "train", "prompt": f"{number} {text(300)}{later}"}
            row |= {"response_1": text(1450), "response_2": text(1450)}
            file.write(json.dumps({**row, "preference_strength": rng.choice([-3, -2, -1, 1, 2, 3])}) + "\n")


def measure(folder: Path, pairs: int) -> float:
    source, out = folder / f"{pairs}.jsonl", folder / str(pairs)
    write_source(source, pairs)
    start = time.perf_counter()
    command = [sys.executable, "-m", "reward_recipes", "prep", str(source), "--out", str(out)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start
    if status or sum(json.loads((out / "manifest.json").read_text())["splits"].values()) != pairs:
        sys.exit("prep failed, or did not keep every pair")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{pairs:>9,} pairs ({source.stat().st_size / 1e6:.0f} MB): {seconds:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, peak memory {peak / 1e6:.0f} MB"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=100_000)
    pairs = parser.parse_args().pairs
    with tempfile.TemporaryDirectory() as folder:
        small, large = measure(Path(folder), pairs // 10), measure(Path(folder), pairs)
    print(f"10 times the pairs took {large / small:.1f} times as long")


if __name__ == "__main__":
    main()
