"""Tokens that are kept on disk are those of the rows, the tokenizer and the settings at hand."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from runs import write_rows
from transformers import AutoTokenizer

from reward_recipes.data import prepared as prepared_module
from reward_recipes.data.prepared import load_split, open_split, read_manifest
from reward_recipes.errors import UserError
from reward_recipes.methods import method_for, read_recipe
from reward_recipes.models.source import find_model
from reward_recipes.prep import prepare
from reward_recipes.storage.earlier_releases import DataRules
from reward_recipes.tokens import cache as token_cache
from reward_recipes.tokens import examples
from reward_recipes.tokens.examples import tokenize_split
from reward_recipes.training.method import tokenize


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(token_cache, "HF_HOME", tmp_path / "home")
    monkeypatch.setattr(token_cache, "CACHE_FROM", 1)
    monkeypatch.setattr(token_cache, "ROWS_AT_ONCE", 4)
    return tmp_path / "home" / "reward_recipes"


@pytest.fixture
def tokenizer(reward_model):
    return AutoTokenizer.from_pretrained(reward_model)


def ids_of(folder, tokenizer, split="train"):
    found = tokenize_split(open_split(folder, split), tokenizer, 512, "The data").examples
    return [ids.tolist() for example in found for ids in example.sequences]


def reference(folder, tokenizer, split="train"):
    conversations = [row["prompt"] + row[side] for row in load_split(folder, split) for side in ("chosen", "rejected")]
    return [tokenizer.apply_chat_template(conversation)["input_ids"] for conversation in conversations]


def test_a_rerun_tokenises_nothing(prepared, tokenizer, monkeypatch):
    assert ids_of(prepared / "pairs", tokenizer) == reference(prepared / "pairs", tokenizer)
    monkeypatch.setattr(examples, "encode_for_reward", None)
    assert ids_of(prepared / "pairs", tokenizer) == reference(prepared / "pairs", tokenizer)


def test_other_rows_another_template_or_another_vocabulary_get_their_own_tokens(prepared, tokenizer):
    pairs = prepared / "pairs"
    seen = [ids_of(pairs, tokenizer)]
    assert ids_of(pairs, tokenizer, "validation") == reference(pairs, tokenizer, "validation")
    tokenizer.chat_template = "x" + tokenizer.chat_template
    seen.append(ids_of(pairs, tokenizer))
    assert seen[-1] == reference(pairs, tokenizer) != seen[-2]
    tokenizer.add_tokens([load_split(pairs, "train")[0]["chosen"][0]["content"]])
    assert ids_of(pairs, tokenizer) == reference(pairs, tokenizer) != seen[-1]


def test_every_method_gets_the_same_examples_from_the_file_as_from_memory(
    recipe, prepared, language_model, monkeypatch, cache
):
    ratings = {"method": "regression", "dataset": str(prepared / "ratings")}
    attributes = read_manifest(prepared / "ratings")["attributes"]
    variants = [{}, {"max_length": 40}, {"method": "dpo"}, {"method": "justifier"}]
    variants += [{"method": "justifier", "verdict_only": True}, *(ratings | {"attributes": [a]} for a in attributes)]
    recipes = [read_recipe(recipe(model_name_or_path=str(language_model), **keys)) for keys in variants]

    def described(each):
        splits = tokenize(method_for(each), find_model(language_model), DataRules()).splits.values()
        rows = [[asdict(example) for example in split.examples] for split in splits]
        return json.dumps(
            [rows, [asdict(replace(split, examples=[], rows=[])) for split in splits]], default=np.ndarray.tolist
        )

    written, read = list(map(described, recipes)), list(map(described, recipes))
    assert list(cache.glob("*.arrow"))
    monkeypatch.setattr(token_cache, "CACHE_FROM", 10**6)
    assert written == read == list(map(described, recipes))


@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists address ranges only on Linux")
def test_the_tokens_stay_in_the_mapped_file(prepared, tokenizer, cache):
    found = tokenize_split(open_split(prepared / "pairs", "train"), tokenizer, 512, "The data").examples
    maps = [each.addr for each in psutil.Process().memory_maps(grouped=False) if each.path.startswith(str(cache))]
    ranges = [range(*(int(end, 16) for end in addresses.split("-"))) for addresses in maps]
    assert all(any(ids.ctypes.data in each for each in ranges) for example in found for ids in example.sequences)


def test_ranks_that_start_together_tokenise_each_row_once(prepared, tokenizer):
    rows, seen = open_split(prepared / "pairs", "train"), []

    def tokenize(batch):
        seen.extend(batch)
        return [token_cache.TokenizedRow((np.ones(3, np.int32),), row) for row in batch]

    def start(_):
        return [row.facts for row in token_cache.tokenized_rows(rows, tokenizer, tokenize, None, "The data")]

    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(start, range(4))) == [list(rows)] * 4
    assert seen == list(rows)


@pytest.mark.parametrize("damage", ["empty", "text", "half", "first batch only"])
def test_a_damaged_file_is_written_again(prepared, tokenizer, cache, damage):
    ids_of(prepared / "pairs", tokenizer)
    (path,) = cache.glob("*.arrow")
    whole = path.read_bytes()
    pa.ipc.open_stream(stream := pa.BufferReader(whole)).read_next_batch()
    kept = {"empty": b"", "text": b"text" * 99, "half": whole[: len(whole) // 2]}
    path.unlink()
    path.write_bytes(kept.get(damage, whole[: stream.tell()]))
    assert ids_of(prepared / "pairs", tokenizer) == reference(prepared / "pairs", tokenizer)
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_a_warning(prepared, tokenizer, cache, capsys):
    cache.parent.write_text("a file where the folder should be")
    assert ids_of(prepared / "pairs", tokenizer) == reference(prepared / "pairs", tokenizer)
    assert "each rank keeps its own tokens" in capsys.readouterr().out


def test_a_refused_row_is_named_and_nothing_is_kept(tmp_path, tokenizer, cache):
    rows = [{"prompt": f"q{n}", "chosen": "yes", "rejected": "no", "split": "train"} for n in range(1, 10)]
    held_out = rows[0] | {"prompt": "other", "split": "validation"}
    prepare([write_rows(tmp_path / "rows.jsonl", [*rows, held_out])], tmp_path / "pairs")
    refusal = "{% if messages[0].content == 'q7' %}{{ raise_exception('Not this one') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    with pytest.raises(UserError, match=r"^The data, row 7: .*Not this one"):
        ids_of(tmp_path / "pairs", tokenizer)
    assert not list(cache.glob("*.arrow*"))


def test_a_split_is_hashed_once_and_again_when_it_is_touched(tmp_path, monkeypatch):
    rows = [{"prompt": split, "chosen": "yes", "rejected": "no", "split": split} for split in ("train", "validation")]
    prepare([write_rows(tmp_path / "rows.jsonl", rows)], folder := tmp_path / "pairs")
    hashed, fingerprint = [], prepared_module.file_fingerprint
    monkeypatch.setattr(prepared_module, "file_fingerprint", lambda path: hashed.append(path.name) or fingerprint(path))
    for _ in range(3):
        read_manifest(folder)
        open_split(folder, "train")
    assert hashed.count("train.jsonl") <= 1
    path = folder / "train.jsonl"
    path.write_text(path.read_text().replace("yes", "yep"))
    os.utime(path, (0, 0))
    with pytest.raises(UserError, match="was edited"):
        open_split(folder, "train")


def test_an_edit_anywhere_in_a_method_gives_new_tokens(tmp_path, monkeypatch):
    package = shutil.copytree(
        Path(token_cache.__file__).parents[1], tmp_path / "package", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(token_cache, "__file__", str(package / "tokens/cache.py"))
    before = token_cache._code_hash.__wrapped__()
    with (package / "methods/justifier/judging.py").open("a") as file:
        file.write("# edited\n")
    assert token_cache._code_hash.__wrapped__() != before
