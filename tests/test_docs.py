"""The manual's links and commands, and its tutorial as an installed package runs it."""

import os
import re
import shlex
import shutil
import sys
from importlib.metadata import version

import pytest
from markdown_it import MarkdownIt
from ranks import forked
from runs import BIN, ROOT, run_command
from typer.main import get_command

from reward_recipes.cli import app
from reward_recipes.methods import RECIPES

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "benchmarks/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
COMMANDS = get_command(app).commands


def tokens(page):
    return MarkdownIt("js-default").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_flag_file_and_target_exists(page):
    parsed = tokens(page)
    inline = [child for token in parsed for child in token.children or ()]
    for link in filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in inline)):
        name, _, anchor = link.partition("#")
        if "://" not in name:
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), link
    code = [token.content for token in [*parsed, *inline] if token.type == "code_inline" or token.info == "sh"]
    keys = {f"--{key}" for recipe in RECIPES.values() for key in recipe.accepted_keys()}
    for line in "\n".join(code).replace("\\\n", " ").splitlines():
        for path in re.findall(r"(?<![\w/])(?:recipes|data_prep|benchmarks|tests|\w+_configs)/[\w/]+\.\w+", line):
            assert (ROOT / path).exists(), line
        for target in re.findall(r"\bmake ([\w-]+)", line):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text(), line
        if called := re.match(r"\s*(?:reward-recipes (\w[\w-]*)|accelerate launch recipes/\S+)(.*)", line):
            command = COMMANDS[called[1] or "train"]
            flags = {flag for option in command.params for flag in option.opts + option.secondary_opts} | {"--help"}
            used = {word for word in shlex.split(called[2], comments=True) if word.startswith("--")}
            assert used <= flags | (keys if command.context_settings.get("allow_extra_args") else set()), line


def test_what_init_writes_and_what_errors_say_need_no_checkout(tmp_path, cli):
    cli("init", tmp_path)
    texts = [path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.*")]
    assert not [text for text in texts if re.search(r"docs/\w+\.md|(`|#  +)make \w", text)]
    texts += [path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py")]
    assert not [text for text in texts if re.search(r"`make \w|See docs/", text)]
    for page in set(re.findall(r"`reward-recipes docs (\w+)`", "".join(texts))):
        assert cli("docs", page).startswith("# ")
    assert "docs keys" in cli("train", "--help") and "tutorial" in cli("docs")
    assert cli("--version") == f"reward-recipes {version('reward-recipes')}\n"


def tutorial_blocks():
    return [token for token in tokens(ROOT / "docs" / "tutorial.md") if token.info in ("sh", "python")]


def check_tutorial(folder, printed):
    assert "On validation, the model" in printed and "rewards/mine/mean" in printed
    for name in ("plain_eval/report.html", "compared/report.html", "mine_export/config.json"):
        assert (folder / "my-rewards" / "outputs" / name).exists()


@pytest.fixture
def workplace(tmp_path, language_model):
    """A folder with the model's name takes its place."""
    shutil.copytree(language_model, tmp_path / "my-rewards" / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    return tmp_path


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(workplace):
    folder, printed = workplace, ""
    for block in tutorial_blocks():
        is_shell = block.info == "sh"
        for words in map(shlex.split, block.content.splitlines()) if is_shell else [["python", "-c", block.content]]:
            if words[0] == "cd":
                folder /= words[1]
            else:
                printed += forked(*words, cwd=folder)
    check_tutorial(workplace, printed)


def install(folder, origin):
    """Install the package from a wheel or from git, and return the environment that uses that copy."""
    pip, site = [sys.executable, "-m", "pip", "--quiet"], folder / "site"
    if origin == "wheel":
        run_command(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    package = next(folder.glob("*.whl"), f"git+{ROOT.as_uri()}")
    run_command(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    return os.environ | {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}:{BIN}:{os.environ['PATH']}"}


@pytest.mark.slow
def test_a_wheel_has_every_file_of_the_source_with_the_starter_and_the_manual(tmp_path, cli):
    script = "reward-recipes init installed; reward-recipes docs recipes"
    script += "; python -c 'import reward_recipes; print(reward_recipes.__file__)'"
    printed = run_command("bash", "-ec", script, cwd=tmp_path, env=install(tmp_path, "wheel"))
    assert str(tmp_path / "site") in printed and "# Recipes" in printed

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    cli("init", tmp_path / "checked_out")
    assert files(tmp_path / "installed") == files(tmp_path / "checked_out")
    assert files(tmp_path / "site/reward_recipes") >= files(ROOT / "src/reward_recipes")


@pytest.mark.exhaustive
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_runs_the_tutorial_in_a_shell(workplace, origin):
    script = "".join(
        block.content if block.info == "sh" else f"python <<'END'\n{block.content}END\n" for block in tutorial_blocks()
    )
    check_tutorial(workplace, run_command("bash", "-ec", script, cwd=workplace, env=install(workplace, origin)))
