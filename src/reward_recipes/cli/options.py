"""Options that several commands share."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from reward_recipes.errors import UserError
from reward_recipes.scoring.options import LoadOptions

Command = Callable[..., None]


Model = Annotated[str, typer.Argument(help="A run's output, a checkpoint, an export or a hub id.")]
OutFolder = Annotated[Path, typer.Option("--out", help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a finished output.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16 or float16. auto is float32 on a CPU, else the model's.")]
Device = Annotated[str, typer.Option(help="cpu, cuda:N, or auto: one GPU, or all of them if the model needs more.")]
MaxLength = Annotated[
    int | None,
    typer.Option(help="Cut longer conversations from the left, and flag them. Default: the model's context."),
]
Packing = Annotated[str, typer.Option(help="auto, true or false: compute shared prompts once, without padding.")]
LoadIn4bit = Annotated[bool, typer.Option("--load-in-4bit", help="Quantise the weights to NF4 while loading.")]
LoadIn8bit = Annotated[bool, typer.Option("--load-in-8bit", help="Quantise the weights to int8 while loading.")]
ChatTemplate = Annotated[
    str | None,
    typer.Option(help="Replace the model's: a .jinja file, another model, plain, plain_full, concatenate or pair."),
]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")]
RewardLogit = Annotated[
    int | None, typer.Option(help="The token whose logit is a language model's reward: 0 for Nemotron's Reward-HF.")
]
Principle = Annotated[
    str | None, typer.Option(help="Ask whether each response meets this, such as `accuracy`. A row's own one wins.")
]
Fast = Annotated[bool, typer.Option("--fast", help="For a justifier: read the verdict's odds, and write nothing.")]
Normalise = Annotated[
    bool, typer.Option("--normalise", "--normalize", help="Rescale by the validation mean and standard deviation.")
]
Dpo = Annotated[bool, typer.Option("--dpo", help="Score a language model by its mean log-probability.")]
Reference = Annotated[
    str | None, typer.Option(help="Score a DPO model by its summed log-ratio to this model. Implies --dpo.")
]
Host = Annotated[str, typer.Option(help="Any address but loopback needs a token in REWARD_RECIPES_TOKEN.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")]
MaxCalls = Annotated[int | None, typer.Option(min=0, help="Stop after this many new model calls.")]

_LOADING = {
    "dtype": (Dtype, "auto"),
    "device": (Device, "auto"),
    "max_length": (MaxLength, None),
    "packing": (Packing, "auto"),
    "load_in_4bit": (LoadIn4bit, False),
    "load_in_8bit": (LoadIn8bit, False),
    "chat_template": (ChatTemplate, None),
    "trust_remote_code": (TrustRemoteCode, False),
    "reward_logit": (RewardLogit, None),
    "principle": (Principle, None),
}
_OTHER_LOADING = {
    "normalise": (Normalise, False),
    "dpo": (Dpo, False),
    "reference": (Reference, None),
    "fast": (Fast, False),
}


def adding(options: dict[str, tuple[Any, Any]]) -> Callable[[Command], Command]:
    """Return a decorator that shows Typer these options in place of the command's `**keywords`."""

    def add(command: Command) -> Command:
        parameters = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        for name, (hint, default) in options.items():
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint))
        vars(command)["__signature__"] = inspect.Signature(parameters)
        return command

    return add


def loads_a_model(*also: str, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that gives a command the loading flags, and passes them as its parameter `loading`.

    Args:
        also: Further fields of `LoadOptions` that the command takes: `normalise`, `dpo`, `reference` or `fast`.
        without: The usual ones that do not apply to it.
    """
    flags = {name: flag for name, flag in _LOADING.items() if name not in without}
    flags |= {name: _OTHER_LOADING[name] for name in also}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**keywords: Any) -> None:
            loading = LoadOptions(**{name: keywords.pop(name) for name in flags})
            command(loading=loading, **keywords)

        parameters = inspect.signature(command).parameters.values()
        vars(run)["__signature__"] = inspect.Signature([each for each in parameters if each.name != "loading"])
        return adding(flags)(run)

    return decorate


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def assignments(items: list[str], flag: str) -> dict[str, str]:
    if wrong := [item for item in items if "=" not in item]:
        raise UserError(f"{flag} takes NAME=VALUE, not `{wrong[0]}`.")
    return {name.strip(): value for name, _, value in (item.partition("=") for item in items)}


def options_given(context: typer.Context) -> dict[str, Any]:
    """Return the arguments and options that differ from their defaults."""
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    return {name: value for name, value in context.params.items() if value not in (defaults[name], ())}
