"""Every container, as people save it, gives the same pairs."""

import csv
import datetime
import gzip
import io
import json
import zipfile

import numpy
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_recipes import UserError
from reward_recipes.data import read_pairs, read_rows
from reward_recipes.data.files import read as files
from reward_recipes.data.files.rows import MAX_ROW_SIZE, as_number
from reward_recipes.data.reading import ItemReader, read_prompts

ROWS = [
    {"prompt": "Café, or tea?", "response_1": "Tea; it’s “fine”", "response_2": "NA", "preference_strength": -2},
    {"prompt": "Code?", "response_1": "007", "response_2": 'one\n"two"', "preference_strength": 3},
    {"prompt": "Name it", "response_1": "None", "response_2": "1e5", "preference_strength": 1},
]
PAIRS = [
    ("Café, or tea?", "Tea; it’s “fine”", "NA", 2),
    ("Code?", 'one\n"two"', "007", 3),
    ("Name it", "1e5", "None", 1),
]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue()


def workbook(*sheets, above=()):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in [*above, list(rows[0]), *(list(row.values()) for row in rows)]:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def saved(folder, content):
    path = folder / "misleading.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pairs_in(folder, content):
    pairs, _ = read_pairs(saved(folder, content))
    return [
        (*(pair[key][-1]["content"] for key in ("prompt", "chosen", "rejected")), pair["strength"]) for pair in pairs
    ]


def typed(*strengths):
    return [row | {"preference_strength": text} for row, text in zip(ROWS, strengths, strict=True)]


CONTAINERS = {
    "jsonl": lambda rows: lines(rows).encode(),
    "json": lambda rows: json.dumps(rows, indent=2).encode(),
    "wrapped json": lambda rows: json.dumps({"version": 1, "data": rows}, indent=1).encode(),
    "csv": lambda rows: table(rows).encode(),
    "tsv": lambda rows: table(rows, delimiter="\t").encode(),
    "semicolons": lambda rows: table(rows, delimiter=";").encode(),
    "parquet": parquet,
    "xlsx": workbook,
}
HABITS = {
    "BOM": table(ROWS).encode("utf-8-sig"),
    "joined files with BOMs": lines(ROWS[:1]).encode("utf-8-sig") + lines(ROWS[1:]).encode("utf-8-sig"),
    "UTF-16": table(ROWS, delimiter="\t").encode("utf-16"),
    "UTF-16 without a BOM": lines(ROWS).encode("utf-16-be"),
    "Windows-1252": table(ROWS).encode("cp1252"),
    "UTF-32": table(ROWS).encode("utf-32"),
    "CRLF": table(ROWS).replace("\n", "\r\n"),
    "decimal commas": table(typed("-2,0", "3,00", "1,000"), delimiter=";"),
    "Excel's hint": "sep=|\n" + table(ROWS, delimiter="|"),
    "headers": table(ROWS).replace(
        "prompt,response_1,response_2,preference_s", " PROMPT ,Response 1,ResponseB,Preference S"
    ),
    "title": "Preferences, March\nby the team,,,\n,,,\n" + table(ROWS),
    "title in xlsx": workbook(ROWS, above=[["Preferences"], []]),
    "empty rows": table(ROWS).replace("\nCode", "\n\n,,,\nCode") + ",,,\n",
    "index column": table([{"": index, **row} for index, row in enumerate(ROWS)]),
    "repeated header": table(ROWS[:1]) + table(ROWS[1:]),
    "typed strengths": table(typed("−2", "+3", " 1.0 ")),
    "messages in a cell": table([r | {"prompt": json.dumps([{"role": "user", "content": r["prompt"]}])} for r in ROWS]),
    "pandas' messages": table([r | {"prompt": [{"role": "user", "content": r["prompt"]}]} for r in ROWS]),
    "wrapped under any name": json.dumps({"made_by": "us", "comparisons": ROWS}),
    "keyed by id": json.dumps({f"task {n}": row for n, row in enumerate(ROWS)}, indent=1),
    "objects one after another": "".join(json.dumps(row, indent=1) for row in ROWS),
}


@pytest.mark.parametrize("habit", HABITS)
def test_habits(tmp_path, habit):
    assert pairs_in(tmp_path, HABITS[habit]) == PAIRS


TEXT = st.text(st.sampled_from(list("ab 01,;\t\n\"'=[]{}é中😀\\")), min_size=1, max_size=12).filter(str.strip)
CASES = st.lists(st.tuples(TEXT, TEXT, TEXT, st.sampled_from([-3, -2, -1, 1, 2, 3])), min_size=1, max_size=4)


def rows_of(cases):
    return [dict(zip(ROWS[0], case, strict=True)) for case in cases]


@pytest.mark.parametrize("container", CONTAINERS)
@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(cases=CASES, zipped=st.booleans())
def test_every_container_gives_the_same_pairs(tmp_path_factory, container, cases, zipped):
    content = CONTAINERS[container](rows_of(cases))
    expected = [(prompt, a, b, -size) if size < 0 else (prompt, b, a, size) for prompt, a, b, size in cases]
    assert pairs_in(tmp_path_factory.getbasetemp(), gzip.compress(content) if zipped else content) == expected


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(cases=CASES)
def test_swapping_and_negating_gives_the_same_pair(tmp_path_factory, cases):
    folder = tmp_path_factory.getbasetemp()
    swapped = [(prompt, b, a, -size) for prompt, a, b, size in cases]
    assert read_pairs(saved(folder, lines(rows_of(cases)))) == read_pairs(saved(folder, lines(rows_of(swapped))))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_the_encoding_is_told_from_text_that_comes_late_and_straddles_a_chunk(tmp_path, monkeypatch, caplog, encoding):
    monkeypatch.setattr("reward_recipes.storage.settings.SAMPLE_BYTES", 256)
    for padding in range(4):
        prompts = ["plain " * 80 + "x" * padding, "Où est le café? Le garçon l’a déjà servi à côté de la fenêtre. " * 9]
        content = lines([{"prompt": prompt} for prompt in prompts]).encode(encoding)
        assert [row.values["prompt"] for row in read_rows(saved(tmp_path, content))] == prompts
    assert ("is not UTF-8: reading it as" in caplog.text) == (encoding != "utf-8")


def test_another_encoding_is_refused_and_then_read_by_its_name(tmp_path, cli):
    rows = [{"prompt": f"Вопрос {n}", "chosen": "Хороший ответ", "rejected": "Плохой ответ"} for n in range(3)]
    command = "prep", saved(tmp_path, table(rows).encode("cp1251")), "--out", tmp_path / "out"
    assert "--encoding cp1251" in cli(*command, status=2)
    assert "there is no encoding" in cli(*command, "--encoding", "russian", status=2)
    cli(*command, "--encoding", "cp1251")
    assert read_pairs(tmp_path / "out")[0][0]["chosen"][0]["content"] == "Хороший ответ"


@pytest.mark.parametrize(
    "columns",
    [
        {"chosen": [{"role": "user", "content": "It's 5"}, {"role": "assistant", "content": "a"}], "rejected": "b"},
        {"responses": ["It's a", "b"], "scores": "[1, 2]"},
        {"responses": '["a", "b"]', "scores": [1.5, 2]},
    ],
)
def test_numpy_arrays_that_pandas_printed_are_named(tmp_path, columns):
    cells = {name: numpy.array(cell) if isinstance(cell, list) else cell for name, cell in columns.items()}
    with pytest.raises(UserError, match=r"NumPy array .* Pass the DataFrame"):
        pairs_in(tmp_path, pandas.DataFrame([{"prompt": "It's 5"} | cells]).to_csv())


def test_an_array_is_read_across_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 17)
    assert pairs_in(tmp_path, json.dumps(ROWS, indent=1)) == PAIRS


@pytest.mark.parametrize(
    ("text", "number"), [("1,200.5", 1200.5), ("1.200,5", 1200.5), ("0,125", 0.125), ("n/a", None)]
)
def test_numbers(text, number):
    assert as_number(text, "here") == number


FAULTS = {
    "row 3, column `preference_strength`: 'high' is not a number": table(typed(1, "high", 1)),
    "row 2, column `preference_strength`: the comma in '1,000'": table(typed("1,000", 1, 1)),
    "row 2: not valid JSON": lines(ROWS[:1]) + '{"prompt": "cut',
    "row 3: not valid JSON": json.dumps(ROWS)[:-20],
    "row 4: not valid JSON": json.dumps(ROWS)[:-1],
    "a key occurs twice": '{"prompt": "a", "prompt": "b"}',
    "comment or a code fence": f"```json\n{json.dumps(ROWS)}\n```",
    "row 5: it has 5 cells, and the header 4": table(ROWS) + "a,b,c,d,1\n",
    "row 5: a quote is not closed": table(ROWS) + 'a,"b,c,1\n',
    "row 5: this is a row of totals": table(ROWS) + "Total,,,2\n",
    "two columns are named `prompt`": "prompt,Prompt,chosen\na,b,c\n",
    "row 4, column `prompt`: the text has a broken character": lines(ROWS).encode() + b'{"prompt": "\xe9"}',
    "row 1, column `chosen`: the text has a broken character": '{"chosen": "\\ud83d"}',
    "not in UTF-8, UTF-16 or Windows-1252": "prompt\nПривет\n".encode("cp1251"),
    "incomplete gzip": gzip.compress(lines(ROWS).encode())[:-9],
    "damaged Parquet": parquet(ROWS)[:-9],
    "is damaged, or is a zip": workbook(ROWS)[:-99],
    "several sheets": workbook(ROWS, ROWS),
    "row 2, column `response_1`: the spreadsheet turned": workbook(
        [ROWS[0] | {"response_1": datetime.date(2024, 1, 2)}]
    ),
    "Was the cell cut short": table([ROWS[0] | {"prompt": '[{"role": "user", "content": "cu'}]),
    "column `prompt`: the row is nested more than 64": '{"prompt": ' + "[" * 70 + "]" * 70 + "}",
    "row 1: the row is nested more than 64": '{"prompt": ' + "[" * 100_000,
    "has no pairs": "",
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(tmp_path, message):
    with pytest.raises(UserError, match=r"misleading\.txt") as error:
        pairs_in(tmp_path, FAULTS[message])
    assert message in str(error.value)


@pytest.mark.parametrize("opening", ['{"prompt": "', '[{"prompt": "', "prompt\n"])
def test_a_row_over_the_limit_is_refused(tmp_path, opening):
    with pytest.raises(UserError, match="over the limit of 16,000,000"):
        list(read_rows(saved(tmp_path, opening + "a" * (MAX_ROW_SIZE + 1))))


def test_bombs_are_refused(tmp_path):
    with pytest.raises(UserError, match="unpacks to over 250 times"):
        next(read_rows(saved(tmp_path, gzip.compress(b"\n" * 10_000_000) * 1000)))
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 40_000_000)
    with pytest.raises(UserError, match="unpacks to over 250 times"):
        next(read_rows(tmp_path / "bomb.xlsx"))


def test_rows_keep_their_own_names_and_place(tmp_path):
    path = saved(tmp_path, "A title\n\nUser ID;Prompt;Response\n007;Hi;NA\n")
    (row,) = read_rows(path)
    assert (row.values, row.where) == ({"user_id": "007", "prompt": "Hi", "response": "NA"}, f"{path}, row 4")
    conversation = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "NA"}]
    as_read = {"User ID": "007", "Prompt": "Hi", "Response": "NA"}
    assert [(row.columns, row.conversations) for row in ItemReader(path)] == [(as_read, [conversation])]
    assert list(read_prompts(path)) == [(as_read, conversation[:1])]


def test_a_table_without_familiar_names(tmp_path):
    rows = read_rows(saved(tmp_path, "Umfrage\nFrage;Note;Ort\nWie, bitte?;1,5;Ulm\n"))
    assert [row.values for row in rows] == [{"frage": "Wie, bitte?", "note": "1,5", "ort": "Ulm"}]


def test_a_single_column_of_prompts(tmp_path):
    prompts = read_prompts(saved(tmp_path, 'prompt\nOne; two; three\n"Four, five"\n'))
    assert [prompt[0]["content"] for _, prompt in prompts] == ["One; two; three", "Four, five"]


def test_parquet_adds_no_keys_to_messages(tmp_path):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {key: 1}}} for key in "xy"]
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    (row,) = ItemReader(saved(tmp_path, parquet([{"messages": turns}])))
    assert row.conversations == [turns]
