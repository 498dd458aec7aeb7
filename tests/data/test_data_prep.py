"""Prepared folders: accounts, splits, the audit, ratings, the scripts, and what other libraries make of them."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from families import real_template, tokenizer_for

from reward_recipes import UserError
from reward_recipes.data import read_pairs
from reward_recipes.data.prepared import load_split, read_manifest

SCRIPTS = Path(__file__).parents[2] / "data_prep"


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def pair(prompt, chosen="good", rejected="bad", **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def everything(folder):
    return load_split(folder, "train") + load_split(folder, "validation")


def prompts(folder, split):
    return {row["prompt"][-1]["content"] for row in load_split(folder, split)}


@pytest.fixture
def prep(cli, tmp_path, out):
    def run(rows, *flags, status=0):
        return cli("prep", write(tmp_path / "in.jsonl", rows), "--out", out, *flags, status=status)

    return run


def test_real_helpsteer2_and_its_overlap_with_rewardbench(cli, real_data, out):
    source, benchmark = real_data / "helpsteer2/preference_690.jsonl.gz", real_data / "rewardbench/filtered.jsonl.gz"
    cli("prep", source, "--out", out, "--benchmark", benchmark)
    assert read_manifest(out)["rows"] == {"read": 690, "kept": 689, "dropped": {"benchmark": 1}}
    cli("prep", source, "--out", out, "--overwrite")
    manifest, pairs = read_manifest(out), everything(out)
    assert (len(pairs), sum(manifest["ties"].values())) == (511, 179)
    assert not any(pair.keys() & {"probability", "weight"} for pair in pairs)
    assert manifest["by_strength"] == {"1": 231, "2": 176, "3": 104}
    assert "<extra_id_1>" not in json.dumps(pairs)
    rows = map(json.loads, gzip.decompress(source.read_bytes()).splitlines())
    winners = [row[f"response_{1 + (s > 0)}"] for row in rows if (s := row["preference_strength"])]
    assert sorted(pair["chosen"][0]["content"] for pair in pairs) == sorted(winners)


@pytest.mark.slow
def test_real_hh_rlhf_is_accounted_for(script, real_data, out):
    script("hh_rlhf.py", real_data / "hh_rlhf/harmless-base_test.jsonl.gz")
    manifest = read_manifest(out)
    dropped = {"transcripts differ before the last turn": 5, "repeated-roles": 4}
    assert manifest["rows"] == {"read": 2312, "kept": 2303, "dropped": dropped}
    for template in ("gemma3", "mistral"):  # these raise an error unless the roles alternate
        conversations = [pair["prompt"] + pair[side] for pair in everything(out) for side in ("chosen", "rejected")]
        assert len(tokenizer_for(real_template(template)).apply_chat_template(conversations, tokenize=False)) == 4606
    assert manifest["audit"]["empty"]["examples"] == 4
    assert not any("\n\nHuman:" in turn["content"] for pair in everything(out) for turn in pair["prompt"])


def test_a_benchmark_loses_no_row(real_data):
    pairs, dropped = read_pairs(real_data / "rewardbench/filtered.jsonl.gz")
    assert (len(pairs), dropped, len({pair["subset"] for pair in pairs})) == (2985, {}, 23)


def test_carving_is_by_prompt_seeded_and_blind_to_order(prep, out):
    rows = [pair(f"Q{n}", chosen) for n in range(20) for chosen in "xy"]
    prep(rows, "--validation-share", 0.2)
    held_out = prompts(out, "validation")
    assert read_manifest(out)["splits"] == {"train": 32, "validation": 8}
    assert held_out.isdisjoint(prompts(out, "train"))
    prep(rows[::-1], "--validation-share", 0.2, "--overwrite")
    assert prompts(out, "validation") == held_out
    prep(rows, "--validation-share", 0.2, "--overwrite", "--seed", 1)
    assert prompts(out, "validation") != held_out


def test_whatever_is_not_train_is_validation(prep, out, tmp_path):
    prep([pair(label, split=label) for label in ("train", "Train", "val", "validation")])
    assert prompts(out, "validation") == {"val", "validation"}
    assert read_pairs(out) == read_pairs(tmp_path / "in.jsonl", "validation") == (load_split(out, "validation"), {})
    assert len(read_pairs(tmp_path / "in.jsonl")[0]) == 4


def test_the_audit_and_its_drops(prep, out, tmp_path):
    rows = [
        pair("a"),
        pair("a"),
        pair("b", "long", "no"),
        pair("b", "no", "long"),
        pair("c", "same", "same "),
        pair("d", ""),
        pair("HELD  out", "fine", "no"),
        pair("held out", split="val"),
        pair("on the test"),
    ]
    benchmark = ("--benchmark", write(tmp_path / "benchmark.jsonl", [{"prompt": "On the test "}]))
    prep(rows, *benchmark)
    audit = read_manifest(out)["audit"]
    faults = {"duplicates": 1, "contradictions": 2, "empty": 1, "shared-prompts": 1, "benchmark": 1}
    assert {name: audit[name]["examples"] for name in faults} == faults
    assert audit["longer_wins"] == 5 / 7
    assert audit["duplicates"]["first"] == [f"{tmp_path / 'in.jsonl'}, row 2"]
    prep(rows, *benchmark, "--drop", ",".join(faults), "--overwrite")
    assert read_manifest(out)["rows"] == {"read": 9, "kept": 2, "dropped": faults | {"identical responses": 1}}
    assert prompts(out, "train") == {"a"}


def test_bad_rows_leave_earlier_output_or_go_to_rejects(cli, prep, out, tmp_path):
    prep([pair("a"), pair("b")])
    before = read_manifest(out)
    assert "--overwrite" in prep([pair("a"), pair("b")], status=2)
    source = write(tmp_path / "bad.jsonl", [pair("c"), pair("[red]d", None), pair("e")])
    source.write_text(source.read_text() + "{cut\n")
    assert "bad.jsonl, row 2, column `chosen`" in cli("prep", source, "--out", out, "--overwrite", status=2)
    assert read_manifest(out) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.jsonl", "in.jsonl", "out"]
    cli("prep", source, "--out", out, "--overwrite", "--skip-invalid")
    assert read_manifest(out)["rows"] == {"read": 4, "kept": 2, "dropped": {"invalid": 2}}
    rejects = [json.loads(line) for line in (out / "rejects.jsonl").read_text().splitlines()]
    assert [reject["row"] for reject in rejects] == [pair("[red]d", None), {"unread": "{cut"}]


def test_overwrite_deletes_only_what_prep_wrote(cli, prep, out):
    prep([pair("a"), pair("b"), {"prompt": "c"}], "--skip-invalid")
    assert "would replace" in cli("prep", out, "--out", out, "--overwrite", status=2)
    (out / "notes.txt").touch()
    assert (out / "rejects.jsonl").exists()
    prep([pair("a"), pair("b")], "--overwrite")
    assert (out / "notes.txt").exists() and not (out / "rejects.jsonl").exists()


def test_mixed_sources_need_a_rule_for_strength(cli, out, tmp_path):
    graded = write(tmp_path / "graded.jsonl", [pair("a", strength=3), pair("b", strength=1, split="val")])
    command = ("prep", graded, write(tmp_path / "plain.jsonl", [pair("b", "fine"), pair("c")]), "--out", out)
    assert "2 of 4 pairs have no strength" in cli(*command, status=2)
    cli(*command, "--default-strength", 1, "--margins", "1=0.5,3=2")
    assert [(row["strength"], row["margin"]) for row in everything(out)] == [(3, 2), (1, 0.5), (1, 0.5), (1, 0.5)]
    assert prompts(out, "train") == {"a", "c"}
    cli(*command, "--no-strength", "--overwrite")
    assert all(row.keys() == {"prompt", "chosen", "rejected", "source"} for row in everything(out))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--column", "promt=x"], "Did you mean `prompt`?"),
        (["--column", "id=x"], "there is no such column"),
        (["--margins", "2=1"], "no entry for strength 1"),
        (["--labels", "0,1"], "--labels has no effect"),
        (["--drop", "benchmark"], "needs --benchmark"),
        (["--max-length", "9"], "needs --tokenizer"),
        (["--validation-share", "1"], "between 0 and 1"),
    ],
)
def test_flags_that_cannot_take_effect(prep, flags, message):
    assert message in prep([pair("a", strength=1), pair("b", strength=1)], *flags, status=2)


def test_no_split_is_empty(prep):
    assert "The validation split of" in prep([pair("a"), pair("a")], status=2)


def test_reading_what_is_missing_or_edited(cli, out, tmp_path):
    with pytest.raises(UserError, match=r"does not exist\. Run the script of data_prep/"):
        read_manifest(out)
    cli("prep", "sample", "--out", out / "pairs")
    with pytest.raises(UserError, match="parent of the prepared data"):
        read_manifest(out)
    cli("prep", out / "pairs", "--out", tmp_path / "again")
    assert read_manifest(tmp_path / "again")["fingerprint"] == read_manifest(out / "pairs")["fingerprint"]
    write(out / "pairs/train.jsonl", load_split(out / "pairs", "train")[1:])
    for read in (read_manifest, lambda folder: load_split(folder, "train")):
        with pytest.raises(UserError, match="was edited"):
            read(out / "pairs")


RATINGS = """Row ID;Prompt;Response;Tone;Label;Note
1;a;x;4,5;1;ok
2;b;x;;2;
3;a;y;2;NA;hm
4;b;y;1;5;
5;c;z;;;
6;d;x;3;1;
"""


def test_own_ratings_with_gaps(cli, out, tmp_path):
    (tmp_path / "r.csv").write_text(RATINGS)
    cli("prep", tmp_path / "r.csv", "--out", out)
    manifest = read_manifest(out)
    assert (manifest["kind"], manifest["attributes"]) == ("ratings", ["tone", "label"])
    assert (manifest["rows"]["dropped"], manifest["unused_columns"]) == ({"no rating": 1}, ["Note", "Row ID"])
    assert {(row["tone"], row["label"]) for row in everything(out)} == {(4.5, 1), (None, 2), (2, None), (1, 5), (3, 1)}
    (tmp_path / "r.csv").write_text(RATINGS.replace("4,5", "four"))
    assert "row 2, column `Tone`" in cli("prep", tmp_path / "r.csv", "--out", out, "--overwrite", status=2)


def test_pairs_from_a_rating_difference(cli, out, tmp_path):
    (tmp_path / "r.csv").write_text(RATINGS + "7;d;y;4;1;\n8;e;x;1;1;\n")
    cli("prep", tmp_path / "r.csv", "--out", out, "--pairs-from", "Tone")
    made = {(row["prompt"][0]["content"], row["chosen"][0]["content"], row["strength"]) for row in everything(out)}
    assert made == {("a", "x", 2.5), ("d", "y", 1)}
    assert read_manifest(out)["rows"] == {"read": 8, "kept": 4, "dropped": {"no rating": 2, "only one response": 2}}


def test_helpsteer2_script_on_the_sample(script, out, tmp_path, capsys):
    assert "synthetic, model-labelled" in script("helpsteer2.py", "sample")
    assert prompts(out / "pairs", "validation") <= prompts(out / "ratings", "validation")
    assert len(read_manifest(out / "ratings")["attributes"]) == 5
    assert all(row["justification"] for row in everything(out / "pairs"))
    assert script("helpsteer2.py", "sample").count("is up to date") == 2
    other = write(tmp_path / "other.jsonl", [pair("a"), pair("b")])
    with pytest.raises(SystemExit, match="2"):
        script("helpsteer2.py", other)
    assert "--overwrite" in capsys.readouterr().err
    script("helpsteer2.py", other, "--overwrite")
    assert [path.name for path in out.iterdir()] == ["pairs"]


def test_ratings_follow_a_split_carved_from_the_pairs(script, out, tmp_path):
    names = ("helpfulness", "correctness", "coherence", "complexity", "verbosity")
    write(tmp_path / "copy/preference/preference.jsonl", [pair(f"Q{n}") for n in range(40)])
    write(
        tmp_path / "copy/train.jsonl",
        [{"prompt": f"Q{n}", "response": "A", **dict.fromkeys(names, 1)} for n in range(50)],
    )
    script("helpsteer2.py", tmp_path / "copy")
    assert len(prompts(out / "pairs", "validation")) == 2
    known = {f"Q{n}" for n in range(40)}
    assert prompts(out / "ratings", "validation") & known == prompts(out / "pairs", "validation")


def test_known_prompts_keep_their_split_and_new_ones_get_the_usual_share(cli, prep, out, tmp_path):
    old = tmp_path / "old"
    cli("prep", write(tmp_path / "old.jsonl", [pair(f"Old {n}") for n in range(40)]), "--out", old, "--seed", 7)
    prep(
        [pair(f"{age} {n}") for age in ("Old", "New") for n in range(40 if age == "Old" else 100)], "--split-like", old
    )
    new = {prompt for prompt in prompts(out, "validation") if prompt.startswith("New")}
    assert (prompts(out, "validation") - new, len(new)) == (prompts(old, "validation"), 5)


def test_a_mix_of_prepared_folders_keeps_their_sources(cli, out, tmp_path):
    files = [write(tmp_path / f"{name}.jsonl", [pair(f"{name} {n}") for n in range(4)]) for name in "abc"]
    cli("prep", *files[:2], "--out", tmp_path / "jan")
    cli("prep", files[2], "--out", tmp_path / "feb")
    cli("prep", tmp_path / "jan", tmp_path / "feb", "--out", out)
    sources = {(row["prompt"][0]["content"][0], row["source"]) for row in everything(out)}
    assert sources == {("a", "a.jsonl"), ("b", "b.jsonl"), ("c", "feb")}
    assert all(str(file) in read_manifest(out)["source"] for file in files)


@pytest.mark.parametrize("order", [1, -1])
def test_sources_of_different_kinds_are_named(cli, out, tmp_path, order):
    pairs = write(tmp_path / "pairs.jsonl", [pair("a"), pair("b")])
    thumbs = write(tmp_path / "thumbs.jsonl", [{"prompt": "a", "response": "x", "label": bool(n)} for n in (0, 1)])
    printed = cli("prep", *[pairs, thumbs][::order], "--out", out, status=2)
    assert f"{pairs} holds pairs" in printed and f"{thumbs} holds binary labels" in printed


@pytest.mark.parametrize(
    ("name", "train", "validation", "others"),
    [
        ("helpsteer3.py", "preference/train", "preference/validation", ["edit/train", "feedback/validation"]),
        ("ultrafeedback.py", "data/train_prefs-0", "data/test_prefs-0", ["data/train_sft-0", "data/test_gen-0"]),
        ("hh_rlhf.py", "helpful-base/train", "helpful-base/test", ["red-team-attempts/red_team_attempts"]),
    ],
)
def test_scripts_pick_their_files(script, out, tmp_path, name, train, validation, others):
    for file in (train, validation, *others):
        write(tmp_path / "copy" / f"{file}.jsonl", [pair(file)])
    script(name, tmp_path / "copy")
    assert (prompts(out, "train"), prompts(out, "validation")) == ({train}, {validation})


@pytest.mark.slow
def test_prep_and_help_do_not_import_torch(out):
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
    code += "; import reward_recipes.cli; reward_recipes.cli.main()"
    for arguments in (["--help"], ["prep", "sample", "--out", str(out)]):
        done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
        assert done.stdout.endswith("False\n")


@pytest.mark.slow
def test_the_script_to_copy_runs_anywhere(tmp_path):
    shutil.copy(SCRIPTS / "my_data.py", tmp_path)
    (tmp_path / "my_preferences.csv").write_text("Question,Draft,Rewrite,Better\na,x,y,new\nb,y,z,Old\nc,x,y,same\n")
    subprocess.run([sys.executable, "my_data.py"], cwd=tmp_path, check=True, capture_output=True)
    assert [row["chosen"][0]["content"] for row in everything(tmp_path / "data/my_data")] == ["y", "y"]


@pytest.mark.slow
def test_datasets_gives_back_what_was_written(prep, out, tmp_path):
    import datasets

    calls = [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
    called = [{"role": "assistant", "content": "", "tool_calls": calls}]
    rows = [
        pair("2024-01-02", "007", "null", id="007"),
        pair("b", called, tools=[{"name": "f"}]),
        pair("c", split="val"),
    ]
    prep([*rows, pair("d", None)], "--skip-invalid")
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    assert list(loaded) == ["train", "validation"]
    for split, rows in loaded.items():
        assert [{k: v for k, v in row.items() if v is not None} for row in rows] == load_split(out, split)


@pytest.mark.slow
def test_datasets_does_not_serve_the_rows_that_a_folder_held_before(prep, out, tmp_path):
    import datasets

    for prompt in ("old", "new"):
        prep([pair(prompt), pair("held out", split="val")], "--overwrite")
        (row,) = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))["train"]
        assert row["prompt"][0]["content"] == prompt


@pytest.mark.slow
def test_token_lengths(prep, out, tmp_path):
    from tiny import chat, tiny_tokenizer

    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    lengths = [len(tokenizer.apply_chat_template(chat("Q", "z" * n))["input_ids"]) for n in (10, 20, 30, 40)]
    rows = [pair("Q", "a", "z" * n) for n in (10, 20, 30, 40)] + [pair("V", split="val")]
    prep(rows, "--tokenizer", tmp_path / "tokenizer", "--max-length", lengths[2])
    tokens = read_manifest(out)["audit"]["tokens"]["train"]
    assert (tokens["p50"], tokens["p100"], tokens["share_lost"]) == (lengths[1], lengths[3], 0.25)


@pytest.mark.slow
def test_token_lengths_include_reasoning_that_the_template_knows_by_another_name(prep, out, tmp_path):
    tokenizer = tokenizer_for(real_template("gptoss"))
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    answer, thoughts = {"role": "assistant", "content": "Ten."}, "Let me think. " * 40
    rows = [pair("Q", [answer | {"reasoning_content": thoughts}]), pair("V", split="val")]
    prep(rows, "--tokenizer", tmp_path / "tokenizer")
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "Q"}, answer | {"thinking": thoughts}])
    assert read_manifest(out)["audit"]["tokens"]["train"]["p100"] == pytest.approx(len(expected["input_ids"]), abs=5)


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
def test_stock_reward_trainer_trains_on_it(cli, request, out, tmp_path, real):
    import datasets
    from tiny import tiny_model
    from trl import RewardConfig, RewardTrainer

    source = request.getfixturevalue("real_data") / "helpsteer2/preference_690.jsonl.gz" if real else "sample"
    cli("prep", source, "--out", out)
    data = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    settings = {"max_steps": 2, "per_device_train_batch_size": 1, "max_length": None, "save_strategy": "no"}
    config = RewardConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, report_to="none", **settings)
    trainer = RewardTrainer(str(tiny_model(tmp_path / "model")), config, train_dataset=data["train"])
    first, row = load_split(out, "train")[0], trainer.train_dataset[0]
    expected = trainer.processing_class.apply_chat_template(first["prompt"] + first["chosen"])["input_ids"]
    assert (row["chosen_ids"], row["margin"]) == (expected, first["margin"])
    assert len(trainer.train_dataset) == read_manifest(out)["splits"]["train"]
    before = trainer.model.score.weight.detach().clone()
    assert 0 < trainer.train().training_loss < 10
    assert not trainer.model.score.weight.equal(before)
