"""A recipe file and `--key value` overrides to a checked Recipe."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from reward_recipes.errors import UserError, raise_together, suggestion
from reward_recipes.recipe.schema import (
    ALIASES,
    REFUSED,
    UPSTREAM_DEFAULTS,
    Recipe,
    own_keys,
    unmet_switch,
    upstream_keys,
)
from reward_recipes.settings import parse_value, read_yaml

REQUIRED = ("model_name_or_path", "dataset", "output_dir")
PATH_KEYS = (*REQUIRED, "validation_pairs", "reward_model", "accelerate_config", "chat_template_path")
_LAX = ConfigDict(coerce_numbers_to_str=True)


def read_recipe(path: Path, arguments: Sequence[str] = ()) -> Recipe:
    written = {ALIASES.get(key, key): value for key, value in read_yaml(path).items() if key != "launch"}
    overrides = dict(parse_overrides(arguments))
    hints = own_keys() | upstream_keys()
    faults, values = [], {}
    for key, value in (written | overrides).items():
        if key in REFUSED:
            faults.append(f"`{key}` cannot be set here. {REFUSED[key]}")
        elif key not in hints:
            faults.append(f"`{key}` is not a recipe key.{suggestion(key, hints) or ' See docs/recipes.md.'}")
        elif value is not None:
            try:
                values[key] = _convert(value, hints[key])
            except ValidationError as error:
                wanted = " or ".join(
                    dict.fromkeys(each["msg"].removeprefix("Input should be ") for each in error.errors())
                )
                faults.append(f"`{key}` is {str(value)[:80]!r}, and should be {wanted}.")
    for key in REQUIRED:
        if not values.get(key):
            faults.append(f"`{key}` is missing. Add it.")

    if written.get("overwrite"):
        faults.append("`overwrite` in a recipe would discard its checkpoints at every start. Pass --overwrite once.")
    values |= {key: str(Path(values[key]).expanduser()) for key in PATH_KEYS if values.get(key, "").startswith("~/")}

    _imply_strategies(values)
    for key in list(values):
        if unmet := unmet_switch(key, UPSTREAM_DEFAULTS | values):
            switch, needed = unmet
            # Turning a switch off on the command line sets aside what the file says under it.
            if key in overrides or switch not in overrides:
                wanted = " or ".join(f"`{switch}: {str(each).lower()}`" for each in needed)
                faults.append(f"`{key}` takes effect only with {wanted}. Set that, or remove it.")
            del values[key]
    own: dict[str, Any] = dict.fromkeys(REQUIRED, "") | {key: values.pop(key) for key in own_keys() if key in values}
    recipe = Recipe(**own, upstream=values)
    raise_together([*faults, *_conflicts(recipe)], str(path))
    return recipe


def _imply_strategies(values: dict[str, Any]) -> None:
    if "eval_steps" in values:
        values.setdefault("eval_strategy", "steps")
    if values.get("save_strategy") == "best" or values.get("load_best_model_at_end"):
        values.setdefault("metric_for_best_model", _measures(values.get("method"))[0])
    if values.get("load_best_model_at_end") and not values.keys() & {"save_strategy", "save_steps"}:
        values["save_strategy"] = (UPSTREAM_DEFAULTS | values)["eval_strategy"]
        values |= {"save_steps": values["eval_steps"]} if "eval_steps" in values else {}


def _measures(method: str | None) -> list[str]:
    return ["reward"] if method == "rloo" else ["loss", "accuracy"]


def parse_overrides(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """`--key value`, `--key=value`, `--key one two` for a list, and a bare `--key` for true."""
    groups: list[list[str]] = []
    for argument in arguments:
        if argument.startswith("--"):
            groups.append(argument[2:].split("=", 1))
        elif groups:
            groups[-1].append(argument)
        else:
            raise UserError(f"`{argument}` follows no key. Write overrides as --key value.")
    for name, *words in groups:
        key = name.replace("-", "_")
        key = ALIASES.get(key, key)
        if len(words) != 1:
            yield key, words or True
        elif key in PATH_KEYS and words[0] != "null":
            yield key, words[0]
        else:
            yield key, parse_value(words[0])


def _convert(value: Any, hint: Any) -> Any:
    is_names = hint == list[str] | str and re.fullmatch(r"[\w, ]*,[\w, ]*", str(value))  # otherwise a pattern
    if isinstance(value, str) and (hint == list[str] | None or is_names):
        value = [word.strip() for word in value.split(",")]
    adapter = TypeAdapter(hint, config=_LAX)
    # A bare `--max_steps` arrives as true, which would otherwise pass for 1.
    return adapter.validate_python(value, strict=isinstance(value, bool))


def _conflicts(recipe: Recipe) -> Iterator[str]:
    if recipe.load_in_4bit and recipe.load_in_8bit:
        yield "`load_in_4bit` and `load_in_8bit` are both set. Keep one."
    if recipe.quantized and not recipe.use_peft:
        yield "Quantised weights cannot be trained. Add `use_peft: true`."
    if recipe.attn_implementation not in (None, "sdpa") and recipe.packing is not False and recipe.method != "rloo":
        yield "`attn_implementation` takes effect only with `packing: false`. Set that, or remove it."
    if recipe.time_limit and not re.fullmatch(r"\d+(\.\d+)?|(\d+-)?\d+:\d\d:\d\d", recipe.time_limit):
        yield f"`time_limit` is {recipe.time_limit!r}. Give minutes, or hours:minutes:seconds."
    if recipe.setting("max_steps") == 0:
        yield "`max_steps` is 0, which trains nothing. Raise it, or remove it."
    validates = recipe.setting("eval_strategy") != "no"
    if recipe.attribute_weights == "fit" and not (recipe.validation_pairs and validates):
        yield "`attribute_weights: fit` needs `validation_pairs` (a prepared folder), and validation turned on."
    validation, saving = (
        [recipe.setting(f"{what}_{key}") for key in ("strategy", "steps")] for what in ("eval", "save")
    )
    saves_each = saving[0] == "best" or saving == validation or saving[0] == validation[0] == "epoch"
    if recipe.setting("load_best_model_at_end") and not (validates and saves_each):
        yield "`load_best_model_at_end` needs a checkpoint at each validation. Set `save_steps` to `eval_steps`."
    measures = _measures(recipe.method)
    if str(recipe.setting("metric_for_best_model") or measures[0]).removeprefix("eval_") not in measures:
        yield f"`metric_for_best_model` should be `{'` or `'.join(measures)}`."
    if recipe.lora_task_type not in (None, recipe.task_type):
        yield f"`method: {recipe.method}` needs `lora_task_type: {recipe.task_type}`. Remove the key."
    if recipe.method == "dpo" and not recipe.setting("beta"):
        yield "`beta` is 0, with which DPO has no gradient. Raise it: 0.1 is usual."
    if recipe.method == "rloo":
        if not recipe.reward_model:
            yield "`method: rloo` needs `reward_model`: a folder, a hub id or the address of `reward-recipes serve`."
        if recipe.setting("max_completion_length") >= recipe.max_length:
            yield "`max_completion_length` leaves no room for a prompt within `max_length`. Change either."
        if recipe.lora_dropout or not recipe.disable_dropout:
            yield "With dropout, RLOO would weigh its samples by noise. Remove `lora_dropout` and `disable_dropout`."
        if recipe.setting("mask_truncated_completions") and recipe.missing_eos_penalty is not None:
            yield "`mask_truncated_completions` leaves nothing for `missing_eos_penalty` to act on. Keep one."
