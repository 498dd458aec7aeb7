"""The benchmarks in miniature. They check that the contenders' results agree; no time is asserted."""

import importlib
import re
import sys

import pytest
from ranks import forked
from runs import ROOT, write_rows

from benchmarks.contenders import Job, check_agreement
from benchmarks.gpu import __main__ as gpu_check
from benchmarks.memory import terms
from benchmarks.speed import peers, scoring, training
from benchmarks.synthetic import write_model, write_pairs, write_prepared
from reward_recipes.data.prepared import load_split


def test_every_benchmark_imports_and_every_documented_one_exists():
    paths = [path for path in (ROOT / "benchmarks").rglob("*.py") if path.stem != "__init__"]
    modules = [importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)) for path in paths]
    pages = [*(ROOT / "docs").glob("*.md"), ROOT / "benchmarks" / "README.md", ROOT / "Makefile"]
    texts = [module.__doc__ for module in modules] + [page.read_text() for page in pages]
    commands = set(re.findall(r"-m (benchmarks[\w.]*\w)", "\n".join(texts)))
    assert "benchmarks.speed" in commands
    assert commands <= {module.__name__.removesuffix(".__main__") for module in modules}


@pytest.mark.slow
def test_the_memory_benchmark_finds_the_planned_weights_gradients_and_optimiser(language_model, prepared):
    planned, found = terms.measure(Job(str(language_model), prepared / "pairs", 9, lora=False))
    for term in ("weights", "gradients", "optimiser"):
        assert found[term] == pytest.approx(planned[term], rel=0.01)


def test_speeds_are_not_compared_when_losses_differ():
    with pytest.raises(SystemExit, match="cannot be compared"):
        check_agreement("stock", [0.7, 0.6], [0.7, 0.5], 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(gpu_check.PARTS.keys() - {"fsdp", "8B"}))
def test_each_part_of_the_gpu_check_passes_in_miniature(tmp_path, name):
    forked(sys.executable, "-m", "benchmarks.gpu.parts", name, tmp_path, cwd=ROOT)
    assert (tmp_path / f"{name}.txt").read_text()


def test_the_gpu_check_goes_on_after_a_failure_and_skips_what_its_card_cannot_hold(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\n[ $3 = resume ] && echo "RuntimeError: CUDA error" >&2 && exit 1\nprintf "7 s" > $4/$3.txt\n'
    )
    python.chmod(0o755)
    monkeypatch.setattr(gpu_check, "find_card", lambda: gpu_check.Card("RTX 4090", 23.5))
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(sys, "argv", ["", "--only", "70B-node", "resume", "dpo", "--out", str(tmp_path / "table.md")])
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main()
    rows = re.findall(r"\| `(\S+)`.*? \| (\w+) \| \d+ \| (.*) \|", (tmp_path / "table.md").read_text())
    assert rows == [
        ("70B-node", "skipped", "it needs 79 GiB"),
        ("resume", "FAILED", "RuntimeError: CUDA error"),
        ("dpo", "passed", "7 s"),
    ]


@pytest.mark.slow
def test_the_cpu_benchmark_scores_as_plain_transformers_does(tmp_path, reward_model, prepared, capsys):
    rows = [{"prompt": f"q{n}", "chosen": "yes " * n, "rejected": "no"} for n in range(8)]
    scoring.compare(
        str(reward_model), str(write_rows(tmp_path / "rows.jsonl", rows)), load_split(prepared / "pairs", "train"), 1
    )
    assert capsys.readouterr().out.count("times as fast") == 2


@pytest.mark.slow
def test_each_contender_trains_alike_and_sharing_saves_tokens(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(training, "isolated", lambda run, **limit: run(**limit))
    model = write_model(tmp_path / "model", "1B", miniature=True)
    training.compare(training.best(Job(model, write_pairs(tmp_path / "pairs", 8, 0.05), 4)), 1)
    needed = dict(re.findall(r"^(\S.*?) +[\d.]+ \(.* (\d+)%", capsys.readouterr().out, re.M))
    assert int(needed["ours"]) > 1.5 * int(needed["stock, batch 1"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("method", "data"), [("regression", "ratings"), ("justifier", "pairs")])
def test_the_other_methods_peers_have_our_losses_and_gradient_norms(monkeypatch, capsys, tmp_path, method, data):
    monkeypatch.setattr(training, "isolated", lambda run: run())
    model = write_model(tmp_path / "model", "1B", head=method == "regression", miniature=True)
    rated = [{"prompt": f"w00{n // 2}", "response": "w100 " * n, "helpfulness": n % 5} for n in range(1, 10)]
    rated = [row | {"split": "train" if n else "validation"} for n, row in enumerate(rated)]
    folder = write_prepared(tmp_path / data, rated) if data == "ratings" else write_pairs(tmp_path / data, 8, 0.05)
    training.compare(training.beside_peer(Job(model, folder, 8, method=method), getattr(peers, method)), 1)
    assert "The losses agree" in capsys.readouterr().out
