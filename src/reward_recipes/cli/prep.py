"""`reward-recipes prep`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from reward_recipes.cli.options import Overwrite
from reward_recipes.errors import UserError


def prep(
    context: Context,
    sources: Annotated[list[str], Argument(help="Files, folders, hub ids (owner/name[@revision]), or `sample`.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    overwrite: Overwrite = False,
    kind: Annotated[str | None, Option(help="pairs or ratings. By default, what the source holds.")] = None,
    column: Annotated[list[str] | None, Option(help="OURS=YOURS, such as prompt=Frage. Repeatable.")] = None,
    labels: Annotated[str, Option(help="FIRST,SECOND[,TIE]: what the winner column's values mean.")] = "",
    positive: Annotated[str | None, Option(help="first or second: the response a positive number favours.")] = None,
    order: Annotated[str | None, Option(help="best-first or worst-first, for responses without scores.")] = None,
    attributes: Annotated[str, Option(help="The rating columns, with commas. By default, all numeric ones.")] = "",
    pairs_from: Annotated[str | None, Option(help="Make pairs from the differences in this rating.")] = None,
    margins: Annotated[str, Option(help="The margin for each strength, such as 1=0.5,2=1,3=2.")] = "",
    default_strength: Annotated[float | None, Option(help="The strength of pairs that have none.")] = None,
    no_strength: Annotated[bool, Option("--no-strength", help="Leave out all strengths and margins.")] = False,
    validation_share: Annotated[float | None, Option(help="Of prompts, where a source holds none out: 0.05.")] = None,
    seed: Annotated[int, Option(help="Chooses those prompts.")] = 0,
    split_like: Annotated[str | None, Option(help="Hold out the same prompts as this prepared folder.")] = None,
    skip_invalid: Annotated[bool, Option("--skip-invalid", help="Set bad rows aside in rejects.jsonl.")] = False,
    drop: Annotated[list[str] | None, Option(help="A finding of the audit, such as duplicates. Repeatable.")] = None,
    benchmark: Annotated[
        list[str] | None, Option(help="Report overlap with a benchmark, such as rewardbench, or a file. Repeatable.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="Report lengths in this model's tokens.")] = None,
    max_length: Annotated[int | None, Option(min=1, help="Report the share that this limit would lose.")] = None,
    encoding: Annotated[str | None, Option(help="Of text files that are not UTF-8, UTF-16 or Windows-1252.")] = None,
) -> None:
    """Turn preferences or ratings into train and validation splits, and audit them."""
    from reward_recipes.data import Options, prepare

    try:
        table = {float(key): float(value) for key, value in _assignments(_listed(margins), "--margins").items()}
    except ValueError:
        raise UserError(f"--margins takes numbers, such as 1=0.5,2=1,3=2, not `{margins}`.") from None
    parsed: dict[str, Any] = {"columns": _assignments(column or [], "--column"), "benchmarks": benchmark or []}
    parsed |= {"labels": _listed(labels), "attributes": _listed(attributes), "drop": _listed(",".join(drop or []))}
    values: dict[str, Any] = context.params | parsed | {"margins": table}
    options = Options(**{field.name: values[field.name] for field in fields(Options)})
    print(prepare(sources, out, options, overwrite))


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _assignments(items: list[str], flag: str) -> dict[str, str]:
    if wrong := [item for item in items if "=" not in item]:
        raise UserError(f"{flag} takes NAME=VALUE, not `{wrong[0]}`.")
    return {name.strip(): value for name, _, value in (item.partition("=") for item in items)}
