"""Peak memory of `reward-recipes score` at a tenth of the rows and in full, and what a rerun repeats after `kill -9`.

    python -m benchmarks.speed.large_score [--rows 100000]

The rows have HelpSteer2's size. The model is tiny and reads their last 64 tokens, so that the rows are what counts.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.synthetic import write_source

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_labels": 1}


def command(folder: Path, rows: int, out: str) -> list[str]:
    paths = [str(folder / "model"), str(folder / f"{rows}.jsonl"), "--out", str(folder / out)]
    reading = ["--column", "response=response_1", "--ignore", "response_2"]
    return [sys.executable, "-m", "reward_recipes", "score", *paths, *reading, "--max-length", "64"]


def measure(folder: Path, rows: int) -> None:
    write_source(folder / f"{rows}.jsonl", rows)
    start = time.perf_counter()
    _, status, usage = os.wait4(
        subprocess.Popen(command(folder, rows, f"{rows}.scored"), stdout=subprocess.DEVNULL).pid, 0
    )
    if status:
        sys.exit("score failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{rows:>9,} rows: {time.perf_counter() - start:.0f} s, peak memory {peak / 1e6:.0f} MB")


def kill_and_rerun(folder: Path, rows: int) -> None:
    words, progress = command(folder, rows, "killed"), folder / ".killed.unfinished"
    job = subprocess.Popen(words, stderr=subprocess.DEVNULL)
    while job.poll() is None and len(list(progress.glob("rows-*"))) < rows // 128:
        time.sleep(0.05)
    job.kill()
    job.wait()
    saved = sum(path.read_text().count('"reward"') for path in progress.glob("rows-*"))
    resumed = re.search(r"Resuming: ([\d,]+)", subprocess.run(words, capture_output=True, text=True, check=True).stderr)
    if not resumed or (folder / "killed").read_bytes() != (folder / f"{rows}.scored").read_bytes():
        sys.exit("the rerun did not resume, or wrote another file")
    print(f"Killed after {saved:,} of {rows:,} rows. The rerun kept {resumed[1]}, and wrote the same file.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(BASE, **SHAPE)).save_pretrained(model)
        AutoTokenizer.from_pretrained(BASE).save_pretrained(model)
        measure(Path(name), rows // 10)
        measure(Path(name), rows)
        kill_and_rerun(Path(name), rows // 10)


if __name__ == "__main__":
    main()
