import subprocess
import sys

import pytest

from reward_recipes import UserError
from reward_recipes.scorers import load_scorer
from reward_recipes.scoring.protocols import LoadOptions


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("eval model --out out --data A --data B", "--data"),
        ("score model file --out=a --out b", "--out"),
        ("best-of-n model file --out out -n 2 --n 4", "--n"),
        ("export model --out out --check --no-check", "--no-check"),
        ("train recipe.yaml --learning_rate 1 --learning-rate 2", "--learning-rate"),
    ],
)
def test_a_flag_that_is_given_twice_is_refused(cli, words, flag):
    assert f"{flag} is given twice" in cli(*words.split(), status=2)


def test_an_option_that_cannot_take_effect_is_refused(reward_model, language_model):
    with pytest.raises(UserError, match="--fast is not for a reward model"):
        load_scorer(reward_model, LoadOptions(fast=True))
    with pytest.raises(UserError, match="--principle is for a reward model"):
        load_scorer(language_model, LoadOptions(dpo=True, principle="accuracy"))
    with pytest.raises(UserError, match="--dtype cannot take effect"):
        load_scorer(load_scorer(reward_model), LoadOptions(dtype="bfloat16"))
    with pytest.raises(UserError, match="Did you mean `normalise`"):
        LoadOptions.from_keywords(normalize=True)


def test_the_options_and_the_loader_do_not_import_torch():
    code = "import sys, reward_recipes.scorers; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
