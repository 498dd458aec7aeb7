"""A model's tokenizer, as it is stored."""

from typing import Any

from transformers import AutoTokenizer

from reward_recipes.errors import UserError
from reward_recipes.models.source import ModelSource

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")


def read_tokenizer(source: ModelSource) -> Any:
    """Return its own tokenizer, or for an adapter that has none its base's."""
    owner = source if source.owns_tokenizer else source.root
    absent = f"{owner.name} has no tokenizer files, such as tokenizer.json. Save its tokenizer there, or copy it in."
    try:
        tokenizer = AutoTokenizer.from_pretrained(owner.lasting_name, config=source.config, **owner.hub_options)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        # This names the cause if the files are on the hub, and could not be downloaded.
        if not any(owner.find_file(name, is_optional=False) for name in _VOCABULARY_FILES):
            raise UserError(absent) from None
        raise UserError(f"Cannot load the tokenizer of {owner.name}: {' '.join(str(error).split())}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(absent)
    return tokenizer
