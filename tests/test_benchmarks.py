"""The benchmarks in miniature. They check that the contenders' results agree; no time is asserted."""

import sys

import pytest
from runs import ROOT, run_command, write_rows

from benchmarks import memory, scoring, serving
from benchmarks.contenders import Job, check_agreement
from reward_recipes.data import load_split


@pytest.mark.slow
def test_the_memory_benchmark_finds_the_planned_weights_gradients_and_optimiser(language_model, prepared):
    planned, found = memory.measure(Job(str(language_model), prepared / "pairs", 9, lora=False))
    for term in ("weights", "gradients", "optimiser"):
        assert found[term] == pytest.approx(planned[term], rel=0.01)


def test_speeds_are_not_compared_when_losses_differ():
    with pytest.raises(SystemExit, match="cannot be compared"):
        check_agreement("stock", [0.7, 0.6], [0.7, 0.5], 1e-3)


@pytest.mark.slow
def test_the_gpu_check_passes_on_a_cpu():
    printed = run_command(sys.executable, "-m", "benchmarks.gpu", cwd=ROOT)
    assert all(words in printed for words in ("packed fp32", "stock, batch 8", "QLoRA", "ZeRO-3", "Passed"))
    assert "not run" not in printed


@pytest.mark.slow
def test_the_cpu_benchmark_scores_as_plain_transformers_does(tmp_path, reward_model, prepared, capsys):
    rows = [{"prompt": f"q{n}", "chosen": "yes " * n, "rejected": "no"} for n in range(8)]
    scoring.compare(
        str(reward_model), str(write_rows(tmp_path / "rows.jsonl", rows)), load_split(prepared / "pairs", "train"), 1
    )
    assert capsys.readouterr().out.count("times as fast") == 2


@pytest.mark.slow
def test_the_serving_benchmark_gets_the_offline_rewards(reward_model, prepared, capsys):
    serving.compare(str(reward_model), load_split(prepared / "pairs", "train"), 1)
    assert float(capsys.readouterr().out.rpartition("agree to ")[2].rstrip(".\n")) < 1e-4
