"""Random models of real shapes, and random pairs of real lengths: nothing to download."""

import json
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from reward_recipes.prep import prepare


def _sizes(*numbers: int) -> dict[str, int]:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), numbers, strict=True))


_TINY = _sizes(64, 128, 2, 4, 2, 1100)
_TINY_MIXER = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_NARROW_E4B = {"head_dim": 32, "global_head_dim": 64, "hidden_size_per_layer_input": 32, "num_kv_shared_layers": 18}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {  # the model type, and the published sizes
    "1B": ("llama", _sizes(2048, 8192, 16, 32, 8, 128256)),
    "8B": ("llama", _sizes(4096, 14336, 32, 32, 8, 128256)),
    "70B": ("llama", _sizes(8192, 28672, 80, 64, 8, 128256)),
    "Qwen3.5-0.8B": ("qwen3_5_text", _sizes(1024, 3584, 24, 8, 2, 248320) | {"linear_num_value_heads": 16}),
    "Gemma-4-E4B-narrow": ("gemma4_text", _sizes(320, 1280, 42, 8, 2, 262144) | _NARROW_E4B),
    "Qwen3-30B-A3B": ("qwen3_moe", _sizes(2048, 6144, 48, 32, 4, 151936) | _EXPERTS | {"head_dim": 128}),
}
MINIATURES: dict[str, dict[str, Any]] = {  # by model type
    "llama": _TINY,
    "qwen3_5_text": _TINY | _TINY_MIXER | {"linear_num_value_heads": 2, "head_dim": 32, "full_attention_interval": 2},
    "qwen3_moe": _TINY | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
WORDS = 1000
HEADER = 30
"""Tokens that a Llama template puts before every conversation."""

# Quantiles of the token counts in 485 HelpSteer2 preference pairs. The two responses' lengths correlate at 0.46.
SHARES = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1]
PROMPTS = [6, 14, 19, 24, 32, 45, 77, 139, 276, 430, 548, 727, 993]
RESPONSES = [7, 84, 132, 195, 243, 289, 337, 390, 456, 566, 688, 1076, 1321]


def word_tokenizer() -> Any:
    special = ["<pad>", "<bos>", "<end>", "user", "assistant"]
    vocabulary = {word: index for index, word in enumerate([*special, *(f"w{n:03}" for n in range(WORDS))])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    header = " ".join(f"w{n:03}" for n in range(HEADER))
    template = f"<bos> {header} " + "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    tokens = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **tokens)


def write_config(
    folder: Path, shape: str, tokenizer: Any = None, layers: int | None = None, miniature: bool = False
) -> Any:
    """Write all of a model but its weights. Given a `tokenizer`, the vocabulary is that one's."""
    model_type, sizes = SHAPES[shape]
    sizes = MINIATURES[model_type] if miniature else sizes | ({"num_hidden_layers": layers} if layers else {})
    sizes = sizes | ({"vocab_size": len(tokenizer)} if tokenizer else {})
    if model_type == "gemma4_text":
        sizes = sizes | {"vocab_size_per_layer_input": sizes["vocab_size"]}
    (tokenizer := tokenizer or word_tokenizer()).save_pretrained(folder)
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = AutoConfig.for_model(model_type, **sizes, **ids, max_position_embeddings=8192, num_labels=1)
    config.save_pretrained(folder)
    return config


def write_model(folder: Path, shape: str, head: bool = True, **options: Any) -> str:
    config = write_config(folder, shape, **options)
    model_class: Any = AutoModelForSequenceClassification if head else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def write_pairs(folder: Path, count: int, scale: float = 1.0, longest: int | None = None) -> Path:
    """Given `longest`, both sequences of the last training pair have that many tokens, and a prompt of one word."""
    random = np.random.default_rng(0)

    def text(quantiles: list[int], share: float) -> str:
        length = max(round(scale * float(np.interp(share, SHARES, quantiles))) - 2, 2)
        return " ".join(f"w{word:03}" for word in random.integers(WORDS, size=length))

    rows = []
    for index in range(count + 1):
        first = random.random()
        second = first if random.random() < 0.46 else random.random()
        sides = {"chosen": text(RESPONSES, first), "rejected": text(RESPONSES, second)}
        row = {"prompt": text(PROMPTS, random.random()), **sides, "strength": 1 + index % 3}
        rows.append(row | {"split": "train" if index < count else "validation"})
    if longest:
        words = longest - HEADER - 6  # and <bos>, two roles, two ends and the prompt
        rows[count - 1] |= {
            "prompt": "w000",
            "chosen": " ".join(["w001"] * words),
            "rejected": " ".join(["w002"] * words),
        }
    return write_prepared(folder, rows)


def write_source(path: Path, pairs: int, seed: int = 0) -> None:
    """About 3,700 characters a row and 29% multi-turn prompts, like the real set, but without ties."""
    rng = Random(seed)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 9))) for _ in range(5000)] + [
        "café",
        "it’s\n",
    ] * 9
    corpus = " ".join(rng.choices(words, k=200_000))

    def text(mean: int) -> str:
        start = rng.randrange(len(corpus) - 2 * mean)
        return corpus[start : start + rng.randint(mean // 5, mean * 9 // 5)]

    with path.open("w", encoding="utf-8") as file:
        for number in range(pairs):
            later = f"\n<extra_id_1>Assistant\n{text(1200)}\n<extra_id_1>User\n{text(150)}" * (rng.random() < 0.29)
            row = {"split": "train", "prompt": f"{number} {text(300)}{later}"}
            row |= {"response_1": text(1450), "response_2": text(1450)}
            file.write(json.dumps({**row, "preference_strength": rng.choice([-3, -2, -1, 1, 2, 3])}) + "\n")


def write_training_pairs(folder: Path, rows: list[dict[str, Any]], **more: Any) -> Path:
    """Prepare `rows` as the training split, in their order, each with the columns of `more`."""
    train = [
        {name: row[name] for name in ("prompt", "chosen", "rejected")} | {"strength": row.get("strength", 1)}
        for row in rows
    ]
    unused = {"prompt": "Held out?", "chosen": "Yes.", "rejected": "No.", "strength": 1, "split": "validation"}
    return write_prepared(folder, [*(row | more | {"split": "train"} for row in train), unused])


def write_prepared(folder: Path, rows: list[dict]) -> Path:
    source = folder.with_suffix(".jsonl")
    source.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    prepare([source], folder)
    return folder
