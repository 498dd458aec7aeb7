"""Arguments and flags that several commands share."""

import inspect
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any

from typer import Argument, Context, Option

from reward_recipes.errors import UserError
from reward_recipes.scoring.protocols import LoadOptions

Command = Callable[..., None]
Flags = dict[str, tuple[Any, Any]]  # each one's name -> its type and its `Option`

MODEL = Argument(help="A run's output folder, a checkpoint, an export or a hub id.")
OUT = Option(help="The folder to write.")
OVERWRITE = Option(False, "--overwrite", help="Replace an earlier result.")
HOST = Option("127.0.0.1", help="The address to listen on. Any but loopback needs a token in REWARD_RECIPES_TOKEN.")
MAX_CALLS = Option(None, min=0, help="Stop after this many new model calls.")

_model = partial(Option, rich_help_panel="Loading the model")
_LOADING: Flags = {
    "dtype": (str, _model("auto", help="float32, bfloat16 or float16. auto is float32 on a CPU, else the model's.")),
    "device": (str, _model("auto", help="cpu, cuda:N, or auto: one GPU, or all of them if the model needs more.")),
    "max_length": (int, _model(None, help="Truncate from the left to this many tokens. Default: the context length.")),
    "packing": (str, _model("auto", help="auto, true or false: compute shared prompts once, without padding.")),
    "load_in_4bit": (bool, _model(False, "--load-in-4bit", help="Quantise the weights to NF4 while loading.")),
    "load_in_8bit": (bool, _model(False, "--load-in-8bit", help="Quantise the weights to int8 while loading.")),
    "chat_template": (str, _model(None, help="A .jinja file, another model, plain, plain_full, concatenate or pair.")),
    "trust_remote_code": (bool, _model(False, "--trust-remote-code", help="Run the code that comes with the model.")),
    "reward_logit": (int, _model(None, help="The token id whose logit is the reward: 0 for Nemotron's Reward-HF.")),
    "principle": (str, _model(None, help="What a binary model judges, such as accuracy, in rows that name none.")),
}
_OTHER_LOADING: Flags = {
    "normalise": (bool, _model(False, "--normalise", "--normalize", help="Scale to validation mean 0 and std 1.")),
    "dpo": (bool, _model(False, "--dpo", help="Use a language model's mean log-probability as the reward.")),
    "reference": (str, _model(None, help="Use DPO's log-ratio to this reference model as the reward. Implies --dpo.")),
    "fast": (bool, _model(False, "--fast", help="For a justifier: read its judgement's logits, and generate no text.")),
}

_file = partial(Option, rich_help_panel="Reading a file")
_LABELS = "The label values: FIRST_WINS,SECOND_WINS[,TIE], or GOOD,BAD, or each as VALUE=STRENGTH (below 0: the first)."
READING: Flags = {
    "column": (list[str], _file(None, help="OURS=YOURS, such as prompt=Frage or prompt=info.post. Repeatable.")),
    "ignore": (list[str], _file(None, help="A column to leave unread. Repeatable.")),
    "labels": (str, _file(None, help=_LABELS)),
    "positive": (str, _file(None, help="first or second: the response that a positive or high number favours.")),
    "order": (str, _file(None, help="best-first or worst-first, for a list of responses without scores.")),
    "best": (str, _file(None, help="highest or lowest: which ratings are the better ones.")),
    "encoding": (str, _file(None, help="The text encoding, if it is not UTF-8, UTF-16, UTF-32 or Windows-1252.")),
    "skip_invalid": (bool, _file(False, "--skip-invalid", help="Skip the rows that cannot be read, and count them.")),
}


def takes(parameter: str, flags: Flags, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """Return a decorator that gives a command `flags`, and passes what `build` makes of them as its `parameter`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**keywords: Any) -> None:
            keywords[parameter] = build(**{name: keywords.pop(name) for name in flags})
            command(**keywords)

        shown = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        for name, (kind, option) in flags.items():
            shown.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind))
        vars(run)["__signature__"] = inspect.Signature(shown)
        return run

    return decorate


def loads_a_model(*also: str, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the usual loading flags, less those `without` and with those `also`, as `loading`."""
    flags = {name: flag for name, flag in _LOADING.items() if name not in without}
    return takes("loading", flags | {name: _OTHER_LOADING[name] for name in also}, LoadOptions)


def data_options(**flags: Any) -> Any:
    """Return the `data.Options` that these flags spell."""
    from reward_recipes.data import Options

    values = {name: value for name, value in flags.items() if value not in (None, [])}
    for name in values.keys() & {"labels", "attributes", "margins", "drop"}:
        text = ",".join(values[name]) if name == "drop" else values[name]
        values[name] = [item.strip() for item in text.split(",") if item.strip()]
    values["benchmarks"] = values.pop("benchmark", ())
    values["columns"] = _assignments(values.pop("column", []), str, str, "--column", "prompt=Frage")
    values["margins"] = _assignments(values.get("margins", []), float, float, "--margins", "1=0.5,2=1,3=2")
    values["take"] = _assignments(values.get("take", []), str, int, "--take", "votes.csv=5000")
    return Options(from_flags=True, **values)


def _assignments(items: list[str], name_type: type, value_type: type, flag: str, example: str) -> dict[Any, Any]:
    try:
        return {name_type(name.strip()): value_type(value) for name, value in (item.split("=", 1) for item in items)}
    except ValueError:
        raise UserError(f"{flag} takes NAME=VALUE, such as {example}, not `{','.join(items)}`.") from None


def options_given(context: Context) -> dict[str, Any]:
    """Return the arguments and options that differ from their defaults."""
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    return {name: value for name, value in context.params.items() if value not in (defaults[name], ())}
