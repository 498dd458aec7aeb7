"""A recipe file and `--key value` overrides to a checked Recipe."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from reward_recipes.errors import UserError, raise_together, suggestion
from reward_recipes.recipe.keys import ALIASES, REFUSED, TRL_DEFAULTS, by_key, unmet_switch
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.settings import parse_value

REQUIRED = ("model_name_or_path", "dataset", "output_dir")
TEXT_KEYS = {"pad_token", "run_name", "model_revision"}  # whose values are never lists or numbers

Recipes = Mapping[str, type[Recipe]]


def recipe_from(methods: Recipes, written: dict[str, Any], overrides: dict[str, Any], subject: str) -> Recipe:
    """Check a recipe's keys, and refuse all of their problems in one message.

    Args:
        methods: The recipe class of each method. The first is the default.
        written: The keys of the file.
        overrides: The keys of the command line, which win.
        subject: What the message calls the recipe.
    """
    settings = {ALIASES.get(key, key): value for key, value in [*written.items(), *overrides.items()]}
    settings.pop("launch", None)
    if not isinstance(settings.get("dataset"), str | int | float | os.PathLike | None):
        raise UserError(
            f"`dataset` is a {type(settings['dataset']).__name__}, and training reads a prepared folder. "
            "In Python, pass `dataset=prepare(data, FOLDER)`."
        )
    method = methods.get(str(settings.get("method")), next(iter(methods.values())))
    values, problems = _convert_all(settings, methods, method)
    problems += [f"`{key}` is missing. Add it." for key in REQUIRED if not values.get(key)]
    if written.get("overwrite"):
        problems.append("`overwrite` in a recipe would discard its checkpoints at every start. Pass --overwrite once.")

    _imply_strategies(values, method)
    for key in list(values):
        if key in method.accepted_keys():
            unmet = unmet_switch(key, values)
        else:
            unmet = "method", [name for name in methods if key in methods[name].accepted_keys()]
        if unmet:
            switch, needed = unmet
            # Turning a switch off on the command line sets aside what the file says under it.
            if key in overrides or switch not in overrides:
                switches = " or ".join(f"`{switch}: {str(value).lower()}`" for value in needed)
                problems.append(f"`{key}` takes effect only with {switches}. Set that, or remove it.")
            del values[key]
    recipe = method().with_keys(values)
    raise_together([*problems, *_conflicts(recipe), *recipe.problems()], subject)
    return recipe


def _convert_all(settings: dict[str, Any], methods: Recipes, method: type[Recipe]) -> tuple[dict[str, Any], list[str]]:
    """Return the values in their keys' types, and what is wrong with the others."""
    hints = {key: hint for other in (*methods.values(), method) for key, hint in other.accepted_keys().items()}
    hints["method"] = Literal[*methods]
    refused = by_key(REFUSED, *(other.refused_keys for other in methods.values()))
    values, problems = {}, []
    for key, value in settings.items():
        if key in refused and key not in method.accepted_keys():
            problems.append(f"`{key}` cannot be set here. {refused[key]}")
        elif key not in hints:
            hint = suggestion(key, hints) or " `reward-recipes docs keys` lists the keys."
            problems.append(f"`{key}` is not a recipe key.{hint}")
        elif value is not None:
            try:
                values[key] = _convert(_as_text(value, key in method.path_keys()), hints[key])
            except ValidationError as error:
                expected = dict.fromkeys(detail["msg"].removeprefix("Input should be ") for detail in error.errors())
                problems.append(f"`{key}` is {str(value)[:80]!r}, and should be {' or '.join(expected)}.")
    return values, problems


def _as_text(value: Any, is_path: bool) -> Any:
    """Turn Python's paths into text, and expand the `~` of a key that names a path."""
    if isinstance(value, dict):
        return {name: _as_text(item, is_path) for name, item in value.items()}
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return str(Path(value).expanduser()) if is_path and str(value).startswith("~/") else value


def _convert(value: Any, hint: Any) -> Any:
    is_names = hint == list[str] | str and re.fullmatch(r"[\w, ]*,[\w, ]*", str(value))  # otherwise a pattern
    if isinstance(value, str) and (hint == list[str] | None or is_names):
        value = [word.strip() for word in value.split(",")]
    adapter = TypeAdapter(hint, config=ConfigDict(coerce_numbers_to_str=True))
    # A bare `--max_steps` arrives as true, which would otherwise pass for 1.
    return adapter.validate_python(value, strict=isinstance(value, bool))


def _imply_strategies(values: dict[str, Any], method: type[Recipe]) -> None:
    """Fill in the keys of TRL's that follow from those given, such as `eval_strategy: steps` from `eval_steps`."""
    if "eval_steps" in values:
        values.setdefault("eval_strategy", "steps")
    if "eval_steps" in values and "save_state_steps" in values and values.get("save_strategy", "steps") == "steps":
        values.setdefault("save_steps", values["eval_steps"])
    stops_early = values.get("early_stopping_patience")
    says_when_to_save = values.keys() & {"save_strategy", "save_steps"}
    if stops_early and not says_when_to_save and values.get("eval_strategy") != "no":
        values.setdefault("load_best_model_at_end", True)
    if stops_early or values.get("save_strategy") == "best" or values.get("load_best_model_at_end"):
        values.setdefault("metric_for_best_model", method.best_metrics[0])
    if values.get("load_best_model_at_end") and not says_when_to_save:
        values["save_strategy"] = (TRL_DEFAULTS | values)["eval_strategy"]
        values |= {"save_steps": values["eval_steps"]} if "eval_steps" in values else {}


def overrides_of(methods: Recipes, arguments: Sequence[str]) -> dict[str, Any]:
    """Read `--key value`, `--key=value`, `--key one two` for a list, and a bare `--key` for true."""
    text_keys = {key for method in methods.values() for key in method.path_keys()} - {"validation_sets"} | TEXT_KEYS
    overrides: dict[str, Any] = {}
    for key, words in words_by_key(arguments).items():
        if len(words) != 1:
            overrides[key] = words or True
        elif key in text_keys and words != ["null"]:
            overrides[key] = words[0]
        else:
            overrides[key] = parse_value(words[0])
    return overrides


def words_by_key(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the words that follow each `--key` of a command line."""
    groups: dict[str, list[str]] = {}
    for argument in arguments:
        if argument.startswith("--"):
            name, *words = argument[2:].split("=", 1)
            groups[name.replace("-", "_")] = words
        elif groups:
            words.append(argument)
        else:
            raise UserError(f"`{argument}` follows no key. Write overrides as --key value.")
    return groups


def _conflicts(recipe: Recipe) -> Iterator[str]:
    if recipe.load_in_4bit and recipe.load_in_8bit:
        yield "`load_in_4bit` and `load_in_8bit` are both set. Keep one."
    if recipe.quantized and not recipe.use_peft:
        yield "Quantised weights cannot be trained. Add `use_peft: true`."
    if recipe.torch_compile is True and recipe.quantized:
        yield "`torch_compile` does not work with quantised weights. Remove it."
    if recipe.attn_implementation not in (None, "sdpa") and recipe.packs:
        yield "`attn_implementation` takes effect only with `packing: false`. Set that, or remove it."
    if recipe.trains_policy and recipe.head_init_std is not None:
        yield f"`head_init_std` is for a reward head, and `method: {recipe.method}` trains none. Remove it."
    if recipe.time_limit and not re.fullmatch(r"\d+(\.\d+)?|(\d+-)?\d+:\d\d:\d\d", recipe.time_limit):
        yield f"`time_limit` is {recipe.time_limit!r}. Give minutes, or hours:minutes:seconds."
    if recipe.max_steps == 0:
        yield "`max_steps` is 0, which trains nothing. Raise it, or remove it."
    validates = recipe.eval_strategy != "no"
    if recipe.early_stopping_patience and not validates:
        yield "`early_stopping_patience` counts validations, which are turned off. Set `eval_steps`."
    validation = recipe.eval_strategy, recipe.eval_steps
    saving = recipe.save_strategy, recipe.save_steps
    saves_when_validating = saving[0] == "best" or saving == validation or saving[0] == validation[0] == "epoch"
    if recipe.load_best_model_at_end and not (validates and saves_when_validating):
        yield "`load_best_model_at_end` needs a checkpoint at each validation. Set `save_steps` to `eval_steps`."
    if recipe.save_state_steps and (recipe.save_steps < 1 or recipe.save_state_steps % recipe.save_steps):
        yield f"`save_state_steps` should be a multiple of `save_steps`, which is {recipe.save_steps:g}."
    metrics = recipe.best_metrics
    if str(recipe.metric_for_best_model or metrics[0]).removeprefix("eval_") not in metrics:
        yield f"`metric_for_best_model` should be `{'` or `'.join(metrics)}`."
    if recipe.lora_task_type not in (None, recipe.task_type):
        yield f"`method: {recipe.method}` needs `lora_task_type: {recipe.task_type}`. Remove the key."
