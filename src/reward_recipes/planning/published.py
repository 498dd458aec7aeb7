"""The published sizes of the gated models that the shipped recipes name, so that they can be planned without access."""

import atexit
import shutil
import tempfile
from dataclasses import replace
from functools import cache

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from reward_recipes.models.source import ModelSource, find_model

_LLAMA_3 = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
_70B = _LLAMA_3 | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
_8B = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
_GEMMA_12B = {
    "model_type": "gemma3",
    "text_config": {
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
    },
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
CONFIGS: dict[str, dict] = {
    "meta-llama/Llama-3.1-70B-Instruct": _70B,
    "meta-llama/Llama-3.3-70B-Instruct": _70B,
    "meta-llama/Llama-3.1-8B-Instruct": _8B,
    "google/gemma-3-12b-it": _GEMMA_12B,
}


@cache
def published_model(name: str) -> ModelSource:
    """Return a model of that name which has a config, a stand-in for its tokenizer, and no weights."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    AutoConfig.for_model(**CONFIGS[name], dtype="bfloat16").save_pretrained(folder)
    _stand_in_tokenizer().save_pretrained(folder)
    return replace(find_model(folder), name=name)


def _stand_in_tokenizer() -> PreTrainedTokenizerFast:
    """Keep one character in five, which gives about as many tokens as a real tokenizer, with the same sharing."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.normalizer = normalizers.Replace(Regex(r"[\s\S]\K[\s\S]{1,4}"), "")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    template = (
        "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, eos_token="<end>", pad_token="<pad>"
    )
