"""Small data, recipes, launches and plain-PyTorch references for the training tests."""

import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from tiny import chat
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from reward_recipes.data import Options
from reward_recipes.data.prepared import load_split
from reward_recipes.hardware import this_hardware
from reward_recipes.methods import read_recipe
from reward_recipes.plan import plan_recipe
from reward_recipes.prep import prepare

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
SGD = {
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "global_batch_size": 9,
    "max_length": 512,
    "logging_steps": 1,
    "disable_tqdm": True,
}
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "max_grad_norm": 1.0, "global_batch_size": 4}
LORA = {"use_peft": True, "lora_r": 4, "lora_alpha": 8}
CONVERSATIONS = [
    *(chat("What is the answer to this question?", response) for response in ("It is good", "It is", "", "no " * 20)),
    [*chat("Hello", "Hi"), *chat("And that one?", "It is not.")],
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def prepare_both(folder):
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(["What", "is", "good", "not", "the", "answer", "zebra"], k=rng.randint(2, 14)))

    pairs, ratings = [], []
    for index in range(18):
        common = {"prompt": f"{index} {text()}", "split": "train" if index < 9 else "validation"}
        pairs.append(common | {"chosen": text(), "rejected": text(), "strength": 1 + index % 3})
        for side, helpfulness in (("chosen", 3 + index % 2), ("rejected", index % 3)):
            verbosity = None if index == 2 else rng.randint(0, 4)
            ratings.append(common | {"response": pairs[-1][side], "helpfulness": helpfulness, "verbosity": verbosity})
    for kind, rows in (("pairs", pairs), ("ratings", ratings)):
        prepare([write_rows(folder / f"{kind}.jsonl", rows)], folder / kind)
    return folder


def prepare_verdicts(folder):
    """Judge each rated response by two principles."""
    rows = [
        {key: row[key] for key in ("prompt", "response", "split")} | {"principle": name, "label": (row[name] or 0) >= 3}
        for row in read_lines(folder / "ratings.jsonl")
        for name in ("helpfulness", "verbosity")
    ]
    prepare([write_rows(folder / "binary.jsonl", rows)], folder / "binary", Options(kind="binary"))
    return folder


def write_recipe(path, keys):
    first, *_, last = (ROOT / "recipes" / "demo.yaml").read_text().splitlines()
    values = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
    path.write_text(f"{first}\n{yaml.safe_dump(values)}{last}\n")
    return path


def with_preamble(recipe, code):
    """Have each process that the launcher starts on `recipe` run `code` first."""
    script = recipe.with_suffix(".py")
    script.write_text(code)
    recipe.write_text(recipe.read_text().replace("launch: 0;", f"launch: 0; exec(open({str(script)!r}).read());"))
    return recipe


def launcher(*options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return [BIN / "accelerate", "launch", "--main_process_port", probe.getsockname()[1], *options]


def run_command(*words, succeeds=True, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=900, **options)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def logged(folder, key):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def weights(folder):
    return {name: value for path in sorted(folder.glob("*.safetensors")) for name, value in load_file(path).items()}


def assert_same_weights(first, second, tolerance=1e-4):
    torch.testing.assert_close(weights(first), weights(second), atol=tolerance, rtol=tolerance)


class Reference:
    """Plain Transformers, one unpadded conversation at a time."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForSequenceClassification.from_pretrained(folder).eval()

    def outputs(self, conversation):
        return self.model(self.tokenizer.apply_chat_template(conversation, return_tensors="pt")["input_ids"]).logits[0]

    def pairs(self, folder, split):
        """Each pair's difference in reward, and its margin."""
        rows = load_split(folder, split)
        sides = [[self.outputs(row["prompt"] + row[side])[0] for side in ("chosen", "rejected")] for row in rows]
        return torch.stack([chosen - rejected for chosen, rejected in sides]), torch.tensor(
            [row["margin"] for row in rows]
        )

    def step(self, loss):
        gradients = torch.autograd.grad(loss, list(self.model.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(self.model.parameters(), gradients, strict=True):
                parameter -= gradient

    def assert_equals(self, folder):
        torch.testing.assert_close(weights(folder), dict(self.model.state_dict()), atol=1e-4, rtol=1e-4)


def plan_of(path, hardware=None, overrides=()):
    """Plan a recipe file as `plan` and `train` do, by default for this machine."""
    return plan_recipe(read_recipe(path, overrides), "", hardware or this_hardware())
