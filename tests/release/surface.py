"""The public surface: the commands, flags, keys, routes and Python names that the user docs show."""

import re
from types import SimpleNamespace

import typer

from reward_recipes import cli
from reward_recipes.clients.generator import Generator
from reward_recipes.collection import config, page
from reward_recipes.methods import RECIPES
from reward_recipes.serving import app

PYTHON_NAMES = {
    "reward_recipes": "RewardModel UserError compare evaluate prepare probe reward_function train",
    "reward_recipes.launch": "main",
    "reward_recipes.errors": "UserError exit_on_user_error",
    "reward_recipes.data": "Options read_pairs read_rows",
    "reward_recipes.data.script": "find_file run_held_out_script run_pairs_and_ratings_script run_script split_by",
    "reward_recipes.evaluation": "evaluate_scored",
    "reward_recipes.evaluation.benchmarks.base": "Benchmark",
    "reward_recipes.methods.bradley_terry": "BradleyTerryRecipe BradleyTerryTrainer",
    "reward_recipes.methods.pairwise": "LOSSES Loss",
    "reward_recipes.training.steps": "MicroBatch",
}
USER_DOCS = ("README.md", "docs/*.md", "recipes/*.yaml", "collect_configs/*.yaml", "accelerate_configs/*.sbatch")


def accepted_names():
    """Every flag, key and route that the installed code takes, by the command, method or section that takes it."""
    names = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        spellings = {flag for option in command.params for flag in [*option.opts, *option.secondary_opts]}
        names[f"command {name}"] = {flag for flag in spellings if flag.startswith("-")}
    for name, recipe in RECIPES.items():
        names[f"method {name}"] = set(recipe.accepted_keys())
    for section in (config.Config, config.Prompts, config.Responses, config.Filter, config.Label, Generator):
        names[f"collect {section.__name__}"] = set(section.model_fields)
    handlers = dict.fromkeys(("health", "info", "score", "get_reward"), lambda: None)
    service = SimpleNamespace(**handlers, limits=app.Limits())
    names["routes serve"] = {route.path for route in app.build_app(service, "127.0.0.1", None).routes}
    names["routes label"] = {route.path for route in page.build_app(None, "127.0.0.1", None).routes}
    return names


def documented_surface(checkout):
    """Those of the accepted names that the docs of `checkout` show, and the Python names."""
    docs = "\n".join(path.read_text() for pattern in USER_DOCS for path in checkout.glob(pattern))
    shown = set(re.findall(r"/[\w/]+|-{0,2}\w[\w-]*", docs))
    shown |= {word.lstrip("-") for word in shown}
    names = {owner: " ".join(sorted(accepted & shown)) for owner, accepted in accepted_names().items()}
    return {"names": names, "python": PYTHON_NAMES}
