"""Everything that a program may rely on, as lines of text. A later release may add lines, and never lose one."""

import dataclasses
import importlib
import inspect
from types import SimpleNamespace

import typer

from reward_recipes import cli
from reward_recipes.clients.generator import Generator
from reward_recipes.collection import config, page
from reward_recipes.methods import METHODS
from reward_recipes.recipe.keys import ALIASES
from reward_recipes.serving import app

PUBLIC_MODULES = ("reward_recipes", "reward_recipes.data", "reward_recipes.evaluation")
IMPORTED_BY_STARTER_FILES = {
    "reward_recipes.launch": ["main"],
    "reward_recipes.data.script": ["run_script", "run_pairs_and_ratings_script", "Arguments"],
    "reward_recipes.errors": ["exit_on_user_error"],
}


def public_surface():
    parts = {"commands": commands, "recipe keys": recipe_keys, "config keys": config_keys, "routes": routes}
    return {name: sorted(lines()) for name, lines in (parts | {"python": python_names}).items()}


def commands():
    for name, command in typer.main.get_command(cli.app).commands.items():
        arguments = [parameter for parameter in command.params if not parameter.opts[0].startswith("-")]
        yield from (f"{name} argument {place} is {argument.name}" for place, argument in enumerate(arguments))
        for option in (parameter for parameter in command.params if parameter not in arguments):
            yield from (f"{name} {flag} = {option.default!r}" for flag in [*option.opts, *option.secondary_opts])


def recipe_keys():
    yield from (f"{alias} means {key}" for alias, key in ALIASES.items())
    for name, method in METHODS.items():
        for key in method.accepted_keys():
            has_own_default = key in method.own_keys() and key != "method"
            yield f"{name}: {key} = {getattr(method, key, None)!r}" if has_own_default else f"{name}: {key}"


def config_keys():
    for section in (config.Config, config.Prompts, config.Responses, config.Filter, config.Label, Generator):
        yield from (f"{section.__name__}.{key}" for key in section.model_fields)


def routes():
    service = SimpleNamespace(
        **dict.fromkeys(("health", "info", "score", "get_reward"), lambda: None), limits=app.Limits()
    )
    for command, build, subject in (("serve", app.build_app, service), ("label", page.build_app, None)):
        for route in build(subject, "127.0.0.1", None).routes:
            yield from (f"{command} {verb} {route.path}" for verb in route.methods)
    for body in (app.Conversations, app.Queries, page.Ballot):
        yield from (f"{body.__name__}.{key}" for key in body.model_fields)


def python_names():
    exported = {name: importlib.import_module(name).__all__ for name in PUBLIC_MODULES}
    for module, names in (exported | IMPORTED_BY_STARTER_FILES).items():
        for name in names:
            yield from described(f"{module}.{name}", getattr(importlib.import_module(module), name))


def described(name, value):
    """The name, each parameter with its place and default, and a class's fields and methods."""
    yield name
    is_class = inspect.isclass(value)
    if not callable(value) or (is_class and issubclass(value, Exception)):
        return
    for place, parameter in enumerate(inspect.signature(value).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name}(**)"
        else:
            position = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{name}({position}: {parameter.name}{default})"
    if is_class:
        fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for member in vars(value).keys() - fields:
            if not member.startswith("_"):
                yield from described(f"{name}.{member}", getattr(value, member))
