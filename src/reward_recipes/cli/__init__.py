"""Arguments in, one call, output out. Commands import what they need when they run, to keep `--help` quick."""

import re
import sys
from importlib.metadata import version
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from reward_recipes.cli.collect import best_of_n, collect, label
from reward_recipes.cli.evaluate import compare, evaluate, probe, score
from reward_recipes.cli.prep import prep
from reward_recipes.cli.serve import ServeCommand, serve
from reward_recipes.cli.train import TAKES_OVERRIDES, docs, expo, export, harden, init, plan, stages, train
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


HELP = "Train, evaluate and use reward models."
app = typer.Typer(cls=_Commands, help=HELP, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(prep)
app.command(context_settings=TAKES_OVERRIDES)(train)
app.command(context_settings=TAKES_OVERRIDES)(plan)
app.command()(score)
app.command("eval")(evaluate)
app.command()(probe)
app.command(context_settings=TAKES_OVERRIDES)(harden)
app.command()(compare)
app.command()(export)
app.command()(expo)
app.command(context_settings=TAKES_OVERRIDES)(stages)
app.command()(best_of_n)
app.command(cls=ServeCommand)(serve)
app.command()(collect)
app.command()(label)
app.command()(init)
app.command()(docs)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"reward-recipes {version('reward-recipes')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    with exit_on_user_error():
        check_is_utf8(sys.argv[1:] if arguments is None else arguments)
        app(arguments, prog_name="reward-recipes")
