"""Data in memory is prepared exactly as the same rows in a file are."""

import re
import shutil

import datasets
import pandas
import pytest
from runs import ROOT, write_rows
from tiny import chat

from reward_recipes import RewardModel, UserError, prepare
from reward_recipes.data.prepared import load_split


def calling(**arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}]


ROWS = [
    {"prompt": chat(f"Q{n}", "")[:1], "chosen": calling(**{"xy"[n % 2]: "1"}), "rejected": chat("", "No")[1:]}
    | {"strength": 1 + n % 3, "id": f"00{n}", "subset": "tides" if n % 2 else None}
    for n in range(20)
]
HOLDERS = {
    "list": lambda rows: rows,
    "Dataset": datasets.Dataset.from_list,
    "Dataset as NumPy": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "Dataset as pandas": lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
    "Dataset with classes": lambda rows: datasets.Dataset.from_list(rows).class_encode_column("subset"),
    "IterableDataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "DatasetDict": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "DataFrame": pandas.DataFrame,
    "DataFrame with pd.NA and an index": lambda rows: pandas.DataFrame(rows).convert_dtypes().set_index("id"),
    "DataFrame from Arrow": lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_rows_in_memory_give_the_folder_that_their_file_gives(tmp_path, out, holder):
    expected = prepare(write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "from_file")
    prepared = prepare(HOLDERS[holder](ROWS), out)
    for split in ("train", "validation"):
        assert load_split(prepared.folder, split) == load_split(expected.folder, split)


def test_a_dataset_dict_keeps_its_splits_and_names_those_that_are_not_read(out):
    splits = {"train": ROWS[:12], "validation": ROWS[12:17], "test": ROWS[17:]}
    prepared = prepare(datasets.DatasetDict({name: datasets.Dataset.from_list(splits[name]) for name in splits}), out)
    assert prepared.splits == {"train": 12, "validation": 5}
    assert prepared.manifest["unread_files"] == ["test"]


def test_memory_files_and_prepared_folders_mix(tmp_path, out):
    prepared = prepare(ROWS[:6], tmp_path / "first")
    mixed = prepare([prepared, pandas.DataFrame(ROWS[6:12]), ROWS[12:]], out, take={"source 3": 2})
    counts = {name: sum(source["splits"].values()) for name, source in mixed.manifest["by_source"].items()}
    assert counts["first"] == counts["source 2"] == 6
    assert mixed.manifest["by_source"]["source 3"]["splits"]["train"] == 2


def test_a_result_is_up_to_date_only_for_the_same_rows(out):
    prepare(ROWS, out)
    assert prepare(ROWS, out, reuse=True).was_up_to_date
    with pytest.raises(UserError, match="already holds a result"):
        prepare(ROWS[1:], out, reuse=True)


@pytest.mark.slow
def test_the_manuals_five_lines_lead_from_a_dataset_to_a_reward_function(tmp_path, monkeypatch, language_model):
    shutil.copytree(language_model, tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"Q{n}", "chosen": "Yes.", "rejected": "No."} for n in range(8)]
    notebook = {"dataset": datasets.Dataset.from_list(rows)}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)[1], notebook)
    expected = RewardModel.load("outputs/mine_hardened").score([chat("Q", "Yes."), chat("Q", "No.")])
    rewards = notebook["reward"](prompts=["Q", "Q"], completions=["Yes.", "No."])
    assert rewards == pytest.approx(list(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([*ROWS[:3], ROWS[3] | {"chosen": None}], "the list, row 3, column `chosen`: the value is missing"),
        ({"prompt": ["Q"], "chosen": ["a"], "rejected": ["b"]}, "Dataset.from_dict"),
        (iter(ROWS), "its type is list_iterator"),
        (pandas.DataFrame([["Q", "a", "b"]], columns=["prompt", "chosen", "chosen"]), "two columns of one name"),
        ([], "0 rows read"),
    ],
)
def test_what_cannot_be_read_is_named(out, data, message):
    with pytest.raises(UserError, match=message):
        prepare(data, out)
