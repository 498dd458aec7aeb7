"""`prep`, `collect` and `label`."""

from functools import partial
from pathlib import Path
from typing import Any

from typer import Argument, Option, echo

from reward_recipes.cli.options import HOST, MAX_CALLS, OUT, OVERWRITE, READING, data_options, loads_a_model, takes
from reward_recipes.errors import UserError
from reward_recipes.scoring.protocols import LoadOptions

_labels = partial(Option, rich_help_panel="Labels")
_splits = partial(Option, rich_help_panel="Splits and mixes")
_audit = partial(Option, rich_help_panel="Checks and filters")
_DROP = "Drop duplicates, contradictions, empty, repeated-roles or shared-prompts. Repeatable."
_PREPARING = {
    "kind": (str, _labels(None, help="pairs, ratings or binary. Default: what the data holds.")),
    "attributes": (str, _labels(None, help="The columns of ratings, with commas. Default: all numeric ones.")),
    "pairs_from": (str, _labels(None, help="Make pairs of each prompt's responses, ranked by this column.")),
    "margins": (str, _labels(None, help="The loss margin for each preference strength, such as 1=0.5,2=1,3=2.")),
    "default_strength": (float, _labels(None, help="The preference strength of pairs that have none.")),
    "no_strength": (bool, _labels(False, "--no-strength", help="Leave out all preference strengths and margins.")),
    "weigh_prompts": (bool, _labels(False, "--weigh-prompts", help="Weight rows so that each prompt counts equally.")),
    "validation_share": (float, _splits(None, help="The share of prompts to hold out. Default: the data's, or 0.05.")),
    "seed": (int, _splits(0, help="The random seed for the validation split and for --take.")),
    "split_like": (str, _splits(None, help="A prepared folder whose prompts keep their split.")),
    "take": (list[str], _splits(None, help="SOURCE=N: sample or repeat one source to N training rows. Repeatable.")),
    "drop": (list[str], _audit(None, help=_DROP)),
    "benchmark": (list[str], _audit(None, help="Decontaminate against a benchmark or a file of prompts. Repeatable.")),
    "tokenizer": (str, _audit(None, help="Report the rows' lengths in this model's tokens.")),
    "max_length": (int, _audit(None, min=1, help="Also report the share of rows with more tokens than this.")),
}


@takes("options", READING | _PREPARING, data_options)
def prep(
    options: Any,
    sources: list[str] = Argument(help="Files, folders, hub ids such as owner/name@revision, or `sample`."),
    out: Path = OUT,
    overwrite: bool = OVERWRITE,
) -> None:
    """Turn preferences, ratings or binary labels into train and validation splits, and check them.

    Start without options. If the file needs any, the error shows its fields and the command to complete.
    """
    from reward_recipes.prep import prepare

    print(prepare(sources, out, options, overwrite))


@loads_a_model()
def collect(
    loading: LoadOptions,
    config: Path = Argument(help="A YAML file such as collect_configs/hosted.yaml."),
    until: str = Option("label", help="The last step to run: prompts, responses, filter or label."),
    skip: list[str] | None = Option(None, help="A step to leave out. Repeatable."),
    dry_run: bool = Option(False, "--dry-run", help="Count the model calls, and make none."),
    max_calls: int | None = MAX_CALLS,
    export: Path | None = Option(None, help="Write the LLM judge's labels to this file, for prep."),
    overwrite: bool = OVERWRITE,
) -> None:
    """Generate responses to prompts, and pick the pairs that are worth labelling. Model calls are cached."""
    from reward_recipes.collection.collect import collect

    collect(config, until, skip or [], dry_run, max_calls, export, overwrite, loading)


def label(
    folder: Path = Argument(metavar="DIR", help="The `output_dir` of `collect`."),
    host: str = HOST,
    port: int = Option(8765, min=0, max=65535, help="0 takes any free port."),
    status: bool = Option(False, "--status", help="Show the progress and each annotator's agreement."),
    export: Path | None = Option(None, help="Write the labelled pairs to this file, for prep."),
    export_ratings: Path | None = Option(None, help="Write each response's mean ratings to this file, for prep."),
    min_votes: int | None = Option(None, min=1, help="Export pairs with this many votes. Default: the config's."),
    overwrite: bool = OVERWRITE,
) -> None:
    """Serve a web page on which people label the pairs. With --status or --export, read their votes instead."""
    if status and (export or export_ratings):
        raise UserError("--status writes nothing. Run it apart from --export and --export-ratings.")
    if export or export_ratings:
        from reward_recipes.collection.export import export_votes

        echo("\n".join(export_votes(folder, export, export_ratings, min_votes, overwrite)))
    elif min_votes or overwrite:
        raise UserError("--min-votes and --overwrite take effect only with --export. Add it, or remove them.")
    elif status:
        from reward_recipes.collection.export import status_lines

        echo("\n".join(status_lines(folder)))
    else:
        from reward_recipes.collection.page import open_page

        open_page(folder, host, port)
