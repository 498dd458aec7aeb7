"""Write a sample of every stored format, and the public surface, as the installed code makes them.

Run it once on each release: `PYTHONPATH=tests python tests/release/freeze.py tests/release/COMMIT`.
"""

import json
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path

import httpx2
from runs import (
    ADAM,
    CONVERSATIONS,
    LORA,
    ROOT,
    launcher,
    logged,
    prepare_both,
    prepare_verdicts,
    read_lines,
    run_command,
    write_recipe,
    write_rows,
)
from servers import ScriptedEndpoint, in_process
from surface import documented_surface
from tiny import tiny_model

from reward_recipes import RewardModel
from reward_recipes.cli import main
from reward_recipes.evaluation import evaluate

# Adapters and DPO runs record the absolute path of their base, so the samples are made in a neutral place.
WORKSPACE = Path("/tmp/reward-recipes-samples")
SHARED = ADAM | {"model_name_or_path": "base", "dataset": "pairs", "max_length": 512, "logging_steps": 1}
REGRESSION = {"method": "regression", "dataset": "ratings", "attribute_weights": "fit", "validation_pairs": "pairs"}
RUNS = {
    "full": {"loss": "scaled"},
    "lora": LORA | {"loss": "margin"},
    "regression": REGRESSION,
    "dpo": {"method": "dpo", "loss": "scaled", "beta": 0.3},
    "rloo": LORA | {"method": "rloo", "reward_model": "full", "max_completion_length": 4},
    "hardened": LORA | {"harden": True, "ties": True, "dataset": "tied_pairs"},
    "principles": LORA | {"method": "binary", "dataset": "binary"},
    "compact": {"optim": "compact_adamw", "bf16": True, "ties": True, "dataset": "tied_pairs"},
}
STOPPED = ("full", "lora", "dpo", "hardened", "principles", "compact")


def run(*words):
    try:
        main([str(word) for word in words])
    except SystemExit as stop:
        assert not stop.code, words


class InterruptedScorer:
    """Scores one chunk of rows, and is then stopped with Ctrl-C."""

    def __init__(self, model):
        self.model, self.describe, self.chunks = model, model.describe, 0

    def score_in_detail(self, *arguments, **keywords):
        self.chunks += 1
        if self.chunks > 1:
            raise KeyboardInterrupt
        return self.model.score_in_detail(*arguments, **keywords)


def prepare_ties():
    """Prepare the pairs again with three ties, and with a third response that makes some of them rankings."""
    pairs = read_lines(Path("pairs.jsonl"))
    ties = [pair | {"prompt": f"Tied {pair['prompt']}", "strength": 0} for pair in pairs[::6]]
    ranked = [pair | {"chosen": pair["rejected"], "rejected": "zebra zebra"} for pair in pairs[::4]]
    run("prep", write_rows(Path("tied_pairs.jsonl"), pairs + ties + ranked), "--out", "tied_pairs")


def make_models():
    tiny_model("base", hidden_size=16, intermediate_size=32, head_dim=4)
    prepare_verdicts(prepare_both(Path()))
    prepare_ties()
    for name, keys in RUNS.items():
        run("train", write_recipe(Path(f"{name}.yaml"), SHARED | keys | {"output_dir": name}))
        for checkpoint in Path(name).glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
    for name in STOPPED:
        run("train", f"{name}.yaml", "--output_dir", f"{name}_stopped", "--time_limit", 0)
    run("export", "lora", "--out", "export")
    run("expo", "regression", "full", "--factor", 1.5, "--out", "expo")
    models = ("full", "lora", "regression", "export", "expo", "full_stopped/checkpoint-1")
    models += ("hardened", "principles", "compact")
    return {
        "rewards": {name: RewardModel.load(name).score(CONVERSATIONS) for name in models},
        "losses": {name: logged(Path(name), "loss") for name in RUNS},
    }


def make_zero3_runs():
    """A finished and a stopped run on two ranks, under ZeRO-3 with the compact optimiser."""
    shutil.copy(ROOT / "accelerate_configs" / "zero3.yaml", "zero3_config.yaml")
    keys = SHARED | {"loss": "scaled", "accelerate_config": "zero3_config.yaml", "output_dir": "zero3"}
    keys |= {"optim": "compact_adamw", "bf16": True}
    recipe = write_recipe(Path("zero3.yaml"), keys)
    run_command(*launcher("--multi_gpu", "--num_processes", 2), recipe)
    for checkpoint in Path("zero3").glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    stop_at_once = "--output_dir", "zero3_stopped", "--time_limit", 0
    run_command(*launcher("--multi_gpu", "--num_processes", 2), recipe, *stop_at_once)
    # DeepSpeed copies one of its source files into each checkpoint. The samples leave it out.
    for script in Path().rglob("zero_to_*.py"):
        script.unlink()
    record = Path("zero3_stopped/checkpoint-1/whole.json")
    content = json.loads(record.read_text())
    content["files"] = {name: size for name, size in content["files"].items() if not name.startswith("zero_to_")}
    record.write_text(json.dumps(content, indent=2) + "\n")


def make_evaluations():
    rows = [{"prompt": f"Question {n}", "chosen": "It is good" + "!" * n, "rejected": "It is not"} for n in range(70)]
    write_rows(Path("test.jsonl"), rows)
    for name in ("full", "dpo"):
        run("eval", name, "--data", "test.jsonl", "--out", f"{name}_eval")
    run("compare", "full_eval", "dpo_eval", "--out", "comparison")
    Path("dpo_eval/report.html").unlink()  # one report is sample enough, and each takes 280 kB
    for name in ("lora", "hardened"):
        run("probe", name, "--data", "test.jsonl", "--limit", 12, "--out", f"{name}_probes")
        Path(f"{name}_probes/report.html").unlink()
    run("eval", "principles", "--data", "binary", "--out", "principles_eval")
    Path("principles_eval/report.html").unlink()
    with suppress(KeyboardInterrupt):
        evaluate(InterruptedScorer(RewardModel.load("full")), "test.jsonl", "stopped_eval")


def make_collection():
    write_rows(Path("prompts.jsonl"), [{"prompt": f"Question {number}"} for number in range(8)])
    with ScriptedEndpoint() as endpoint:
        config = {
            "input": "prompts.jsonl",
            "output_dir": "collection",
            "models": {name: {"model": name, "url": endpoint.url} for name in ("m2", "m4", "judge")},
            "prompts": {"current": "m2", "strong": "m4", "reward_model": "full", "epsilon": -100},
            "responses": {"models": ["m2", "m4"]},
            "filter": {"judge": "judge"},
            "label": {"votes": 2, "validation_share": 0.3},
        }
        Path("collect.yaml").write_text(json.dumps(config, indent=1))
        run("collect", "collect.yaml", "--export", "graded.jsonl")
        sampling = "--generator", "m4", "--url", endpoint.url, "-n", 3
        run("best-of-n", "full", "prompts.jsonl", "--out", "best_of_n", *sampling)
    with in_process("label", "collection") as (url, _, _), httpx2.Client(base_url=url, trust_env=False) as page:
        for name, count in (("script one", 6), ("script two", 5)):
            view = page.post("/api/next", json={"name": name}).json()
            for _ in range(count):
                better = 1 if view["pair"]["responses"][0]["text"].startswith("Quality 4") else 2
                vote = {
                    "strength": 2 if better == 2 else -2,
                    "justification": f"Response {better} is better. It states a higher quality.",
                    "ratings": [{"helpfulness": 4}, {"helpfulness": 1}][:: 1 if better == 1 else -1],
                }
                view = page.post("/api/vote", json={"name": name, "pair": view["pair"]["id"], **vote}).json()
    run("label", "collection", "--export", "votes.jsonl", "--export-ratings", "voted_ratings.jsonl")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    WORKSPACE.mkdir()
    with chdir(WORKSPACE):
        Path("expected.json").write_text(json.dumps(make_models(), indent=1) + "\n")
        make_zero3_runs()
        make_evaluations()
        make_collection()
        Path("surface.json").write_text(json.dumps(documented_surface(ROOT), indent=1) + "\n")
    shutil.move(WORKSPACE, target)
