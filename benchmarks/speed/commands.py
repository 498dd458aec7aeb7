"""One table of every command and Python call: CPU seconds and peak memory, on a small input and on a large one.

python -m benchmarks.speed.commands [--rows 100 3000]

The rows have HelpSteer2's size. The model has SmolLM2's tokenizer and one tiny layer, so the figures are what we add
to a model's own work. Each line runs in a new process, and includes Python's start and the imports.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.contenders import isolated
from benchmarks.cut_model import MODEL
from benchmarks.synthetic import write_source
from reward_recipes.storage.outputs import write_lines
from reward_recipes.storage.settings import write_yaml

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
LOAD_ROWS = "import json, reward_recipes as rr; rows = [json.loads(line) for line in open('data/train.jsonl')]; "
SERVE = """
import json, subprocess, sys
from reward_recipes.rl.reward_client import RewardClient
server = subprocess.Popen([sys.executable, "-m", "reward_recipes", "serve", "run", "--port", "5917"])
rows = [json.loads(line) for line in open("data/train.jsonl")]
try:
    for start in range(0, len(rows), 64):
        batch = [row["prompt"] + row["chosen"] for row in rows[start : start + 64]]
        RewardClient("http://127.0.0.1:5917", retries=8).score(batch)
finally:
    server.terminate()
    server.wait()
"""
# A process begins with its parent's peak memory, so a small one starts each command.
METER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
seconds = usage.ru_utime + usage.ru_stime
print(f"\\n{os.waitstatus_to_exitcode(status)} {seconds:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB")
"""
# In this order, each finds what the earlier ones wrote. After the word `python` comes a program.
LINES = {
    "--help": "--help",
    "init": "init starter",
    "prep": "prep pairs.jsonl --out data",
    "plan": "plan recipe.yaml",
    "plan, with a mistake": "plan recipe.yaml --learning_rte 1",
    "train": "train recipe.yaml",
    "harden": "harden run --data data --out hardened",
    "score": "score run pairs.jsonl --out scores.jsonl",
    "eval": "eval run --data test.jsonl --out evaluated",
    "eval --scored": "eval --scored scored.jsonl --out evaluated_elsewhere",
    "compare": "compare evaluated evaluated_elsewhere --out compared",
    "probe": "probe run --data test.jsonl --out probed",
    "best-of-n": "best-of-n run pools.jsonl --out picked",
    "export": "export hardened --out exported",
    "expo": "expo run hardened --factor 1.5 --out extrapolated",
    "collect": "collect collect.yaml --skip responses --skip filter",
    "label --status": "label collected --status",
    "serve, with its client": f"python {SERVE}",
    "prepare()": f"python {LOAD_ROWS} rr.prepare(rows, 'in_memory')",
    "evaluate()": f"python {LOAD_ROWS} rr.evaluate('run', rows, 'evaluated_in_memory')",
    "RewardModel.score()": f"python {LOAD_ROWS} model = rr.RewardModel.load('run')\n"
    "model.score([row['prompt'] + row['chosen'] for row in rows])",
    "reward_function()": f"python {LOAD_ROWS} reward = rr.reward_function('run')\n"
    "for at in range(0, len(rows), 64): reward(*zip(*[(r['prompt'], r['chosen']) for r in rows[at : at + 64]]))",
}


def write_inputs(folder: Path, count: int) -> None:
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **TINY)).save_pretrained(folder / "base")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "base")
    write_source(folder / "pairs.jsonl", count)
    write_source(folder / "test.jsonl", count, seed=1)
    rows = [json.loads(line) for line in (folder / "test.jsonl").read_bytes().splitlines()]
    scored = []
    for number, row in enumerate(rows):
        chosen, rejected = ("1", "2") if row["preference_strength"] < 0 else ("2", "1")
        pair = {"prompt": row["prompt"], "chosen": row[f"response_{chosen}"], "rejected": row[f"response_{rejected}"]}
        scored.append(pair | {"chosen_reward": number % 7, "rejected_reward": number % 5})
    write_lines(folder / "scored.jsonl", scored)
    pools = [{"prompt": row["prompt"], "responses": [row["response_1"], row["response_2"]]} for row in rows]
    write_lines(folder / "pools.jsonl", pools)
    write_yaml(folder / "collect.yaml", {"input": "pools.jsonl", "output_dir": "collected", "label": {"votes": 1}})
    write_yaml(folder / "recipe.yaml", {"model_name_or_path": "base", "dataset": "data", "output_dir": "run"})


def measure(line: str, folder: Path) -> str:
    program = line.removeprefix("python ")
    words = ["-c", program] if program != line else ["-m", "reward_recipes", *shlex.split(line)]
    environment = os.environ | {"HF_HOME": str(folder / "cache")}  # so that no earlier run's tokens are found
    command = [sys.executable, "-c", METER, sys.executable, *words]
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    status, figures = process.stdout.splitlines()[-1].split(maxsplit=1)
    if int(status) != (2 if "--learning_rte" in line else 0):
        sys.exit(f"`{line}` failed:\n{process.stdout}{process.stderr}")
    return figures


def compare(sizes: list[int], folder: Path) -> None:
    for count in sizes:
        (folder / str(count)).mkdir()
        isolated(write_inputs, folder / str(count), count)
    print(f"| | {' | '.join(f'{count:,} pairs' for count in sizes)} |\n|---{'|---' * len(sizes)}|")
    for name, line in LINES.items():
        print(f"| `{name}` | {' | '.join(measure(line, folder / str(count)) for count in sizes)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 3000])
    with tempfile.TemporaryDirectory() as name:
        compare(parser.parse_args().rows, Path(name))
