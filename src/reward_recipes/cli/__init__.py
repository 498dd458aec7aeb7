"""Arguments in, one call, output out. Commands import what they need when they run, to keep `--help` quick."""

import re
import sys
from importlib.metadata import version
from itertools import takewhile
from typing import Any

import typer
from typer.core import TyperGroup

from reward_recipes.cli.data import collect, label, prep
from reward_recipes.cli.evaluate import ServeCommand, best_of_n, compare, evaluate, probe, score, serve
from reward_recipes.cli.train import docs, expo, export, harden, init, plan, stages, train
from reward_recipes.errors import UserError, check_is_utf8, exit_on_user_error


class _Commands(TyperGroup):
    def get_command(self, context: Any, name: str) -> Any:
        """Typer's help shows `<bool>` after a switch, as if it took a value."""
        command = super().get_command(context, name)
        for option in command.get_params(context) if command else ():
            if getattr(option, "is_flag", False):
                option.metavar = ""
        return command

    def resolve_command(self, context: Any, words: list[str]) -> Any:
        name, command, arguments = super().resolve_command(context, words)
        if command:
            _refuse_repeated_flags(command.params, arguments)
        return name, command, arguments


def _refuse_repeated_flags(parameters: list[Any], arguments: list[str]) -> None:
    """Typer would keep a flag's last value, and drop the others in silence. A recipe's keys count as flags too."""
    declared = {flag: parameter for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    seen = set()
    for word in takewhile(lambda word: word != "--", arguments):
        flag = word.partition("=")[0]
        parameter = declared.get(flag) if flag.startswith("-") else None
        if parameter is None and not re.fullmatch(r"--[\w-]+", flag):
            continue
        name = parameter.name if parameter else flag[2:].replace("-", "_")
        if name in seen and not (parameter and parameter.multiple):
            raise UserError(f"{flag} is given twice, and only one would count. Give it once.")
        seen.add(name)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (prep, collect, label):
    app.command(rich_help_panel="Data")(_command)
for _command in (train, plan, harden, stages):  # They take a recipe's keys as flags.
    _settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(rich_help_panel="Training", context_settings=_settings)(_command)
app.command("eval", rich_help_panel="Models")(evaluate)
for _command in (probe, compare, score, best_of_n, export, expo):
    app.command(rich_help_panel="Models")(_command)
app.command(rich_help_panel="Models", cls=ServeCommand)(serve)
app.command()(init)
app.command()(docs)


@app.callback(invoke_without_command=True)
def _options(show_version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Train, evaluate and use reward models. To begin, run `reward-recipes docs tutorial`."""
    if show_version:
        typer.echo(f"reward-recipes {version('reward-recipes')}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    with exit_on_user_error():
        check_is_utf8(sys.argv[1:] if arguments is None else arguments)
        app(arguments, prog_name="reward-recipes")
