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
    """Prepare files, folders or hub data sets into `out`, as `reward-recipes prep` does.

    `keywords` are the fields of `data.Options`, and override `options`. With `reuse`, a result that is up to date is
    left alone. `name` is what reports and model cards call the data, in place of its paths.
    """
    from reward_recipes.data.advice.spelling import pythons_words
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.data.prep import prepare as preparing

    with pythons_words():
        options = (options or Options()).updated(keywords)
        count_tokens = None
        if options.tokenizer:
            from reward_recipes.tokens.counts import token_counter

            count_tokens = token_counter(str(options.tokenizer), options.max_length)
        return preparing.prepare(sources, out, options, overwrite, reuse, name, count_tokens=count_tokens)
