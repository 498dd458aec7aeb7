"""`prepare`: what `reward-recipes prep` does, from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reward_recipes.data.files.memory import Data
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.data.prep.report import Prepared


def prepare(
    sources: "Data | Sequence[Data]",
    out: str | Path,
    options: "Options | None" = None,
    overwrite: bool = False,
    reuse: bool = False,
    name: str | None = None,
    **keywords: Any,
) -> "Prepared":
    """Turn preferences, ratings or binary labels into a folder to train on, as `reward-recipes prep` does.

    Args:
        sources: A file, a folder, a hub id, a `Dataset`, a `DatasetDict`, a `DataFrame` or a list of dicts.
            A list of several of these is a mix.
        out: The folder to write.
        options: How to read, split and audit the data.
        overwrite: Replace an earlier result in `out`.
        reuse: Leave a result alone if it was made from the same rows and options.
        name: What reports and model cards call the data, in place of its paths.
        **keywords: Fields of `data.Options`, such as `columns` or `validation_share`. They override `options`.

    Returns:
        The prepared folder. It prints as the report, and serves as a path: `train(recipe, dataset=prepared)`.

    Raises:
        UserError: If the data cannot be read, or can be read in several ways. The message says how to go on.
    """
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.data.prep import prepare as preparing

    options = (options or Options()).updated(keywords)
    count_tokens = None
    if options.tokenizer:
        from reward_recipes.tokens.counts import token_counter

        count_tokens = token_counter(str(options.tokenizer), options.max_length)
    return preparing.prepare(sources, out, options, overwrite, reuse, name, count_tokens)
