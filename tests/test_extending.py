"""Follow docs/developing.md in a copy of the package."""

import json
import os
import re
import shutil
import sys

import pytest
import torch
from runs import ROOT, Reference, logged, run_command, write_rows

from reward_recipes.data.prepared import load_split

COMMANDS = """
import json, sys
from reward_recipes.cli import app
for words in json.loads(sys.argv[1]):
    app(words, standalone_mode=False)
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_a_loss_a_method_and_a_benchmark_take_what_the_page_says(tmp_path, recipe, reward_model, prepared):
    package = shutil.copytree(ROOT / "src/reward_recipes", tmp_path / "src/reward_recipes")
    page = (ROOT / "docs/developing.md").read_text()
    loss, line, keys, method, benchmark = re.findall(r"```python\n(.*?)```", page, re.S)
    edit(package / "methods/pairwise.py", "LOSSES = {\n", f"{loss}\nLOSSES = {{\n{line}")
    (package / "methods/pointwise.py").write_text(method)
    (package / "methods/recipes.py").write_text((package / "methods/recipes.py").read_text() + keys)
    (entry,) = re.findall(r"`(recipes\.PointwiseRecipe: .*?)`", page)
    edit(package / "methods/__init__.py", "}\nRECIPES", f"{entry}}}\nRECIPES")
    (package / "evaluation/benchmarks/tinybench.py").write_text(benchmark)
    table = package / "evaluation/benchmarks/__init__.py"
    edit(table, "(RewardBench(),", "(TinyBench(), RewardBench(),")
    edit(table, "\nBENCHMARKS =", "from .tinybench import TinyBench\nBENCHMARKS =")

    # The two sums are one pair both ways round, so exactly one is right. The verse is a tie.
    sides = [("tiny-sums", "4", "5"), ("tiny-sums", "5", "4"), ("tiny-verse", "A rose", "A rose")]
    rows = [{"prompt": "Well?", "subset": subset, "chosen": a, "rejected": b} for subset, a, b in sides]
    commands = [
        ["train", recipe("hinge", loss="hinge")],
        ["train", recipe("pointwise", method="pointwise", target=2, learning_rate=0.01)],
        ["eval", "pointwise", "--data", write_rows(tmp_path / "rows.jsonl", rows), "--out", "eval"],
    ]
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    run_command(sys.executable, "-c", COMMANDS, json.dumps(commands, default=str), cwd=tmp_path, env=environment)

    reference = Reference(reward_model)
    differences, margins = reference.pairs(prepared / "pairs", "train")
    assert logged(tmp_path / "hinge", "loss") == pytest.approx([(margins - differences).relu().mean().item()], abs=1e-5)
    errors = [
        (reference.outputs(row["prompt"] + row[side]) - target) ** 2
        for row in load_split(prepared / "pairs", "train")
        for side, target in (("chosen", 2), ("rejected", -2))
    ]
    assert logged(tmp_path / "pointwise", "loss") == pytest.approx([2 * torch.cat(errors).mean().item()], abs=1e-4)
    results = json.loads((tmp_path / "eval/results.json").read_text())
    assert (results["benchmark"], results["overall"]) == ("tinybench", 0.25)
    assert "TinyBench" in (tmp_path / "eval/report.html").read_text()
