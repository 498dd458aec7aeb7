"""Options that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a finished output.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16, float16, or auto: float32 on a CPU, else the model's.")]
Device = Annotated[str, typer.Option(help="cpu, cuda:N, or auto, which spreads a large model over the GPUs.")]
MaxLength = Annotated[
    int | None, typer.Option(help="Longer conversations are cut from the left. Default: 4096, if the model takes it.")
]
Packing = Annotated[str, typer.Option(help="auto, true or false: compute shared prompts once, without padding.")]
LoadIn4bit = Annotated[bool, typer.Option("--load-in-4bit", help="Quantise the weights to NF4 while loading.")]
LoadIn8bit = Annotated[bool, typer.Option("--load-in-8bit", help="Quantise the weights to int8 while loading.")]
ChatTemplate = Annotated[
    str | None, typer.Option(help="Instead of the model's own: a .jinja file, a model to borrow from, or `plain`.")
]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")]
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
}


def with_loading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the options of `RewardModel.load` in place of the command's `**loading`."""
    *own, _ = inspect.signature(command).parameters.values()
    for name, (hint, default) in _LOADING.items():
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint))
    vars(command)["__signature__"] = inspect.Signature(own)
    return command


def options_given(context: typer.Context) -> dict[str, Any]:
    """Return the arguments and options that differ from their defaults."""
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    return {name: value for name, value in context.params.items() if value != defaults[name]}
