import gc
import os
import shutil
from functools import cache
from pathlib import Path

import pytest
import typer.main
from ranks import start_warm_parent

from reward_recipes.cli import main

ROOT = Path(__file__).parents[1]

# Tests run side by side on tiny models, where more threads only wait for one another.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1")
# They run on the CPU. One that needs a GPU starts a process of its own with this environment.
WITH_GPUS = dict(os.environ)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
for secret in ("OPENAI_API_KEY", "REWARD_RECIPES_TOKEN"):
    os.environ.pop(secret, None)


def pytest_collection_finish():
    # Every training run collects garbage, which takes half a second if it has to walk through the imported libraries.
    gc.freeze()
    start_warm_parent()
    # Typer would build the command line anew for each of thousands of commands.
    typer.main.get_command = cache(typer.main.get_command)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data that may lie beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture
def with_gpus():
    """The environment of a process that sees this machine's GPUs."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("there is no GPU")
    return WITH_GPUS


@pytest.fixture
def cli(capsys):
    """Run `reward-recipes ...` in this process, check its exit status, and return all that it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert (stop.value.code or 0) == status, printed
        return printed

    return run


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    from tiny import tiny_model

    return tiny_model(tmp_path_factory.mktemp("language_model"))


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    from tiny import tiny_model

    return tiny_model(tmp_path_factory.mktemp("reward_model"), head=True)


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """`pairs`, `ratings` and `binary` verdicts of nine training and nine validation prompts."""
    from runs import prepare_both, prepare_verdicts

    return prepare_verdicts(prepare_both(tmp_path_factory.mktemp("prepared")))


@pytest.fixture
def recipe(tmp_path, reward_model, prepared):
    """Write a recipe whose plain SGD at a rate of 1 makes each change in the weights equal to the gradient."""
    from runs import SGD, write_recipe

    def write(name="run", **keys):
        paths = {"model_name_or_path": reward_model, "dataset": prepared / "pairs", "output_dir": tmp_path / name}
        return write_recipe(tmp_path / f"{name}.yaml", paths | SGD | keys)

    return write


@pytest.fixture
def train(cli, recipe, tmp_path):
    """Train such a recipe in this process, and return its output folder."""

    def run(name="run", **keys):
        cli("train", recipe(name, **keys))
        return tmp_path / name

    return run


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        yield browser
        browser.close()


@pytest.fixture
def endpoint(monkeypatch):
    """A scripted OpenAI-compatible server on loopback, and short pauses before retries."""
    from servers import ScriptedEndpoint

    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.005)
    with ScriptedEndpoint() as server:
        yield server


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback that serves the folders under `hub.root`, and an empty cache for it."""
    from hub import LoopbackHub

    server = LoopbackHub(tmp_path / "hub")
    settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub_cache"), "HF_HUB_OFFLINE": False}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)  # PEFT asks this client
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it would keep an earlier test's address
    yield server
    server.go_down()
