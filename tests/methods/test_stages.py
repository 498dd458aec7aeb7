import json
import sys

import pytest
from runs import ADAM, LORA, logged

from reward_recipes import stages
from reward_recipes.cli import main
from reward_recipes.export.expo import search_halves


def in_this_process(*command):
    words = list(map(str, command))
    with pytest.raises(SystemExit, match="0"):
        main(words[words.index("reward_recipes") + 1 :])


@pytest.mark.slow
def test_the_head_to_head_runs_nine_variants_and_resumes(tmp_path, cli, recipe, language_model, prepared, monkeypatch):
    monkeypatch.setattr(stages, "_call", in_this_process)
    first = recipe("first", method="regression", attributes=["helpfulness"], chat_template_path="plain", **ADAM, **LORA)
    out = tmp_path / "out"
    command = "stages", first, recipe("second", **ADAM, **LORA), "--model", language_model, "--data", prepared
    command += "--out", out, "--head-to-head", "--seed", 7, "--loss", "margin"
    assert "`beta` takes effect only" in cli(*command, "--beta", 0.1, status=2)
    assert "stopped before its end" in cli(*command, "--time_limit", 0)
    cli(*command)

    variants = {path.name for path in (out / "evaluations").iterdir()}
    from_each = {
        f"{loss}_from_{start}" for loss in ("regular", "margin", "scaled") for start in ("scratch", "regression")
    }
    assert variants == from_each | {"regression", "regression_all_attributes", "expo"}
    assert len({logged(out / name, "loss")[0] for name in from_each}) == 6
    assert json.loads((out / "regression_all_attributes" / "reward_model.json").read_text())["attributes"] == [
        "helpfulness",
        "verbosity",
    ]
    assert json.loads((out / "expo" / "expo.json").read_text())["strong"] == str(out / "scaled_from_regression")
    assert all(name in (out / "comparison" / "report.html").read_text() for name in variants)

    # Every variant reads text alike, and is reported on the rows that chose nothing.
    templates = {path.read_text() for path in out.glob("*/chat_template.jinja")}
    assert len(templates) == 1 and "<|start|>" not in templates.pop()
    chosen_on, _ = search_halves(prepared / "pairs")
    reported = {json.loads(path.read_text())["rows"] for path in out.glob("evaluations/*/results.json")}
    assert reported == {9 - len(chosen_on)}

    def made():
        return {
            path: path.stat().st_mtime_ns
            for pattern in ("*.safetensors", "results.json")
            for path in out.rglob(pattern)
        }

    before = made()
    cli(*command)
    assert made() == before


def test_sigterm_reaches_the_stage_which_saves_before_the_pipeline_ends(tmp_path, capsys):
    stage = (
        "import os, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), open(sys.argv[1], 'w').close(), sys.exit(0)))\n"
        "time.sleep(0.2); os.kill(os.getppid(), signal.SIGTERM); time.sleep(30)"
    )
    with pytest.raises(SystemExit, match="0"):
        stages._call(sys.executable, "-c", stage, tmp_path / "saved")
    assert (tmp_path / "saved").exists() and "Stopped as asked" in capsys.readouterr().out
