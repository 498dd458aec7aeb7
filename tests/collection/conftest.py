import json

import pytest
from runs import write_rows

from reward_recipes.collection.ballots import Ballots
from reward_recipes.collection.pairs import Pair, Prompt


@pytest.fixture
def config(tmp_path, endpoint):
    """Write a config for twelve prompts, and models whose names give their answers' quality."""

    def write(rows=None, model=None, **keys):
        rows = rows or [{"prompt": f"Question {number}"} for number in range(12)]
        models = {
            name: {"model": name, "url": endpoint.url} | (model or {}) for name in ("m1", "m2", "m4", "m5", "judge")
        }
        values = {
            "input": write_rows(tmp_path / "prompts.jsonl", rows),
            "output_dir": tmp_path / "out",
            "models": models,
        }
        values |= {"responses": {"models": ["m2", "m4"]}, "filter": {"judge": "judge"}} | keys
        (tmp_path / "config.yaml").write_text(json.dumps(values, default=str, indent=1))
        return tmp_path / "config.yaml"

    return write


@pytest.fixture
def offer(tmp_path):
    """Offer pairs of a `good` and a `poor` answer, without running the steps."""

    def run(count, votes, more=""):
        pairs = []
        for number in range(count):
            sides = [(f"{kind} {number}{more}", {"name": "hidden-model"}) for kind in ("good", "poor")]
            pair = Pair.of(Prompt([{"role": "user", "content": f"Question {number}{more}"}]), sides)
            pairs.append(Pair(**vars(pair) | {"grades": [4 if "good" in text else 2 for text in pair.responses]}))
        ballots = Ballots(tmp_path, create=True)
        ballots.offer(pairs, votes, 0.3)
        return ballots

    return run
