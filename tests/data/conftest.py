import re
import runpy
import shlex
import sys
from contextlib import suppress

import pytest
from runs import ROOT

from reward_recipes.cli import main

BLANK = re.compile(r"\b(FIELD|FIRST_WINS|SECOND_WINS|GOOD|BAD|N)\b")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def script(monkeypatch, capsys, out):
    """Run a script of data_prep/ in this process, into `out`, and return what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--out", str(out)])
        runpy.run_path(str(ROOT / "data_prep" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def follow(out, monkeypatch, capsys):
    """Run `prep` on a file, and then one command that its refusal prints. Return the refusal, if there was one.

    It takes the first command whose condition has the words `case` and is true of the user's rows, in which good
    responses begin with one of `good`. Its blanks are replaced by `fill`, in order.
    """

    def run(file, *flags, good=("GOOD", "BEST", "MAJORITY"), case="", fill=()):
        with suppress(SystemExit):
            main(["prep", str(file), "--out", str(out), *flags])
        refusal = capsys.readouterr().err
        offers = re.findall(r"(?m)^(.*)\n  ((?:reward-recipes|python) .*)$", refusal)
        offers = [offer for offer in offers if _is_true(offer[0], good) and case in offer[0]]
        answers = iter(fill)
        for _, command in offers[:1]:
            program, *words = (BLANK.sub(lambda _: str(next(answers)), word) for word in shlex.split(command))
            if program == "python":
                monkeypatch.setattr(sys, "argv", words)
                runpy.run_path(words[0], run_name="__main__")
            else:
                with pytest.raises(SystemExit) as stop:
                    main(words)
                assert not stop.value.code, f"The advice failed:\n{refusal}\n{capsys.readouterr().err}"
        return refusal

    return run


def _is_true(condition, good):
    claim = re.match(r"If '(.*?)' is (better than|a good|a bad)", condition)
    return claim is None or claim[1].startswith(good) == (claim[2] != "a bad")
