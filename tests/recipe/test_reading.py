import sys
from dataclasses import fields

import pytest
import trl
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import ROOT, run_command

from reward_recipes import UserError, train
from reward_recipes.methods import RECIPES, read_recipe
from reward_recipes.recipe.keys import trl_keys

DEMO = ROOT / "recipes" / "demo.yaml"
MINIMAL = "model_name_or_path: nowhere\ndataset: d\noutput_dir: o\n"


def read(tmp_path, text, *arguments):
    (tmp_path / "recipe.yaml").write_text(MINIMAL + text)
    return read_recipe(tmp_path / "recipe.yaml", arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", "Did you mean `learning_rate`?"),
        ("loss_type: margin", "Use `loss`."),
        ("gradient_accumulation_steps: 4", "Use `global_batch_size`"),
        ("method: ppo", "'bt', 'regression', 'binary'"),
        ("loss: sigmoid", "'regular', 'margin' or 'scaled'"),
        ("global_batch_size: 0", "greater than 0"),
        ("learning_rate: fast", "valid number"),
        ("max_steps: true", "valid integer"),
        ("lora_r: 8", "only with `use_peft: true`"),
        ("use_peft: true\nlora_task_type: CAUSAL_LM", "SEQ_CLS"),
        ("load_in_4bit: true", "Add `use_peft: true`"),
        ("save_steps: 5\nsave_strategy: epoch", "only with `save_strategy: steps`"),
        ("attn_implementation: eager", "only with `packing: false`"),
        ("overwrite: true", "Pass --overwrite once"),
        ("load_best_model_at_end: true\neval_steps: 1\nsave_steps: 2", "a checkpoint at each validation"),
        ("time_limit: 2h", "hours:minutes:seconds"),
        ("seed: 1\nseed: 2", 'line 5: found duplicate key "seed"'),
        ("seed: [1", "line 4"),
        ("seed: " + "[" * 5000, "line 4: it is nested more than 20 deep"),
        ("run_name: " + "x" * 2**20, "larger than 1 MiB"),
        ("a: &a [1, 1]\nb: [*a, *a]", "line 5: aliases are not allowed"),
    ],
    ids=lambda value: value[:25],
)
def test_a_mistake_is_named_with_its_cure(tmp_path, text, message):
    with pytest.raises(UserError) as error:
        read(tmp_path, text)
    assert message in str(error.value)
    assert "recipe.yaml" in str(error.value)


def test_faults_come_together_and_before_any_model_is_looked_for(cli):
    printed = cli("train", DEMO, "--model_name_or_path", "/nowhere", "--lora_alpa", 1, "--loss", "x", status=2)
    assert "2 problems" in printed
    assert "Did you mean `lora_alpha`?" in printed


def test_values_mean_what_they_look_like(tmp_path):
    text = "learning_rate: 1e-6\neval_strategy: no\ntime_limit: 3:30:00\nuse_peft: yes\nactivation_checkpointing: false"
    overrides = "--output_dir=007", "--max-steps", "-1", "--lora_target_modules", "q_proj", "v_proj", "--bf16"
    recipe = read(tmp_path, text, *overrides)
    assert recipe.upstream == {"learning_rate": 1e-6, "eval_strategy": "no", "max_steps": -1}
    assert (recipe.time_limit_seconds, recipe.output_dir) == (12600, "007")
    assert (recipe.use_peft, recipe.bf16, recipe.gradient_checkpointing) == (True, True, False)
    assert recipe.lora_target_modules == ["q_proj", "v_proj"]


@pytest.mark.parametrize("name", ["007", "0x1f", "2024-01-02", "12:00:00", "no", "1e5 runs"])
def test_a_name_that_looks_like_a_number_or_a_date_stays_text(tmp_path, name):
    assert (
        read(tmp_path, f"run_name: {name}").upstream
        == read(tmp_path, "", "--run_name", name).upstream
        == {"run_name": name}
    )


def test_a_switch_turned_off_on_the_command_line_sets_its_keys_aside():
    assert not [key for key in read_recipe(DEMO, ["--use_peft", "false"]).flat() if "lora" in key]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    original = ROOT / "recipes" / "llama70b_bt.yaml"
    (tmp_path / "copy.yaml").write_bytes(original.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    assert read_recipe(tmp_path / "copy.yaml") == read_recipe(original)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(0, 1), st.integers(1, 10**6), st.text("ab01e.-_/ ", min_size=1).filter(lambda text: text[:2] != "--"))
@pytest.mark.slow
def test_a_key_reads_the_same_from_the_file_and_the_command_line(tmp_path_factory, rate, size, folder):
    keys, path = (
        {"learning_rate": rate, "global_batch_size": size, "output_dir": folder},
        tmp_path_factory.mktemp("r") / "r",
    )
    path.write_text(yaml.safe_dump(read_recipe(DEMO).flat() | keys, default_style='"'))
    overridden = read_recipe(DEMO, [word for key, value in keys.items() for word in (f"--{key}", str(value))])
    assert overridden.flat() == read_recipe(path).flat()
    assert overridden.flat().items() >= keys.items()


def test_a_spawned_worker_that_runs_the_recipe_again_does_nothing():
    program = f"import runpy, sys; runpy.run_path({str(DEMO)!r}, run_name='__mp_main__'); print('torch' in sys.modules)"
    assert run_command(sys.executable, "-c", program).strip() == "False"


def test_data_in_memory_is_sent_to_prepare():
    with pytest.raises(UserError, match=r"`dataset` is a list.*prepare\(data, FOLDER\)"):
        train(DEMO, dataset=[{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}])


@pytest.mark.parametrize("command", ["plan", "train"])
def test_a_mistake_is_reported_before_torch_is_imported(command):
    words = "-X", "importtime", "-m", "reward_recipes", command, DEMO, "--learning_rat", 1, "--adam_epsilon", "x"
    printed = run_command(sys.executable, *words, succeeds=False)
    assert "Did you mean `learning_rate`?" in printed and "valid number" in printed
    assert "torch" not in printed.split()


@pytest.mark.parametrize("recipe", RECIPES.values())
def test_the_keys_that_are_read_from_trls_source_are_those_of_its_class(recipe):
    real = {each.name: each for each in fields(getattr(trl, recipe.trl_config))}
    read = trl_keys(recipe.trl_config)
    assert read.keys() == real.keys()
    for name in recipe.accepted_keys().keys() - recipe.own_keys().keys():
        assert read[name].default == real[name].default, name
        has_enum = "transformers." in str(real[name].type)
        assert read[name].hint in ((str, str | list[str]) if has_enum else (real[name].type,)), name
