"""`eval`, `probe`, `compare`, `score`, `best-of-n` and `serve`."""

from pathlib import Path
from typing import Any

from typer import Argument, Context, Exit, Option, echo
from typer.core import TyperCommand

from reward_recipes.cli import options
from reward_recipes.cli.options import HOST, MAX_CALLS, MODEL, OUT, OVERWRITE, loads_a_model, options_given
from reward_recipes.errors import UserError, printable
from reward_recipes.scoring.protocols import LoadOptions

_MODEL = "A run's output folder, an export, a hub id, or the URL of `serve`."
_DATA = "Prepared data, a file that prep reads, or rewardbench, rewardbench2, rmbench or judgebench."
_NORMALISE = "Scale rewards to mean 0 and standard deviation 1 on the run's validation data, or on DATA."
SPLIT = Option(None, help="train, validation or all. Default: all of a file, and a folder's validation split.")
REUSE = Option(False, "--reuse", help="Keep the result in --out if the model, settings and data are the same.")
reads_a_file = options.takes("reading", options.READING, options.data_options)


@reads_a_file
@loads_a_model("dpo", "reference", "fast")
def evaluate(
    context: Context,
    loading: LoadOptions,
    reading: Any,
    model: str | None = Argument(None, help=_MODEL),
    data: str | None = Option(None, help=_DATA),
    out: Path = Option(help="The folder for report.html, results.json and scores.jsonl."),
    scored: Path | None = Option(None, help="A file of rewards computed elsewhere, in place of MODEL and --data."),
    benchmark: str | None = Option(None, help="The benchmark in a file, or `none`. Default: found from its subsets."),
    split: str | None = SPLIT,
    prior_sets: bool = Option(False, "--prior-sets", help="Add RewardBench's Prior Sets."),
    limit: int | None = Option(None, min=1, help="Score only this many rows, drawn from every subset."),
    reuse: bool = REUSE,
    overwrite: bool = OVERWRITE,
) -> None:
    """Measure a model on a benchmark or on your own labelled data, and say whether it beats a length baseline."""
    from reward_recipes import evaluation

    if scored is not None:
        unused = sorted(options_given(context).keys() - {"scored", "out", "overwrite", "benchmark", "column"})
        if flags := " and ".join("MODEL" if name == "model" else f"--{name.replace('_', '-')}" for name in unused):
            raise UserError(f"--scored runs no model, so {flags} cannot take effect. Remove one or the other.")
        evaluation.evaluate_scored(scored, out, overwrite=overwrite, benchmark=benchmark, columns=dict(reading.columns))
    elif model is None or data is None:
        raise UserError("Give both MODEL and --data, or a file of scores as --scored.")
    else:
        rows: dict[str, Any] = {"benchmark": benchmark, "prior_sets": prior_sets, "limit": limit, "split": split}
        evaluation.evaluate(
            model, data, out, reading=reading, overwrite=overwrite, reuse=reuse, **rows, **loading.changed()
        )


@reads_a_file
@loads_a_model("dpo", "reference", "fast")
def probe(
    loading: LoadOptions,
    reading: Any,
    model: str = Argument(help=_MODEL),
    data: str = Option(help=_DATA),
    out: Path = Option(help="The folder for report.html, probes.json and trials.jsonl."),
    probes: Path | None = Option(None, help="A YAML file of your own probes, or variants of ours."),
    fail_above: float | None = Option(None, metavar="RATE", help="Exit with 1 if junk wins more often, such as 0.1."),
    limit: int = Option(200, min=1, help="The number of prompts. Each gets about 35 responses."),
    split: str | None = SPLIT,
    reuse: bool = REUSE,
    overwrite: bool = OVERWRITE,
) -> None:
    """Test for reward hacking: how often junk, padding or flattery gets a higher reward than a good response."""
    from reward_recipes import evaluation
    from reward_recipes.distributed import rank

    rows: dict[str, Any] = {"probes": probes, "limit": limit, "split": split, "reading": reading}
    results = evaluation.probe(
        model, data, out, fail_above=fail_above, overwrite=overwrite, reuse=reuse, **rows, **loading.changed()
    )
    if results.get("failed") and rank() == 0:
        rates = ", ".join(f"{name} {results['probes'][name]['win_rate']:.1%}" for name in results["failed"])
        _fail(f"junk wins more than {fail_above:.1%} of the time: {rates}")


def compare(
    folders: list[Path] = Argument(help="Folders that `train`, `eval` or `probe` wrote. The first is the baseline."),
    out: Path | None = Option(None, help="A folder for report.html and comparison.json."),
    fail_if_worse: bool = Option(False, "--fail-if-worse", help="Given OLD and NEW, exit with 1 on any regression."),
    overwrite: bool = OVERWRITE,
) -> None:
    """Put runs, evaluations or probe results side by side, and name the best and whatever is significantly worse."""
    from reward_recipes import comparison

    results = comparison.compare(folders, out, fail_if_worse=fail_if_worse, overwrite=overwrite)
    if results.get("failed"):
        _fail(f"{folders[1]} is significantly worse than {folders[0]} on {', '.join(results['failed'])}")


def _fail(reason: str) -> None:
    echo(printable(f"Failed: {reason}."), err=True)
    raise Exit(1)


@reads_a_file
@loads_a_model("normalise", "fast")
def score(
    loading: LoadOptions,
    reading: Any,
    model: str = MODEL,
    file: Path = Argument(help="Responses or pairs: prepared data, or a file that prep reads."),
    out: Path = Option(help="The JSON Lines file to write."),
    split: str = Option("all", help="train, validation or all."),
    pairs: bool = Option(False, "--pairs", help="If rows hold both a conversation and a pair, score the pair."),
    overwrite: bool = OVERWRITE,
) -> None:
    """Add a reward to each row of a file. If it is interrupted, the same command resumes."""
    from reward_recipes.evaluation.score_file import score_file

    score_file(model, file, out, loading, reading, split, pairs, overwrite)


@loads_a_model()
def best_of_n(
    context: Context,
    loading: LoadOptions,
    model: str = Argument(help="The reward model that picks: a folder, a hub id or a URL."),
    file: Path = Argument(help="A file of prompts. Without --generator, it must hold their responses too."),
    out: Path = OUT,
    generator: str | None = Option(None, help="The language model to sample from, or its name at --url."),
    n: int | None = Option(None, "-n", "--n", min=1, max=1024, help="Samples for each prompt. Default: 16."),
    pairs: bool = Option(False, "--pairs", help="Also write pairs of the best and the worst response, for prep."),
    referee: str | None = Option(None, help="An independent (gold) reward model, which checks the picks."),
    judge: Path | None = Option(None, help="A config of `collect`, whose LLM judge checks the picks."),
    against: str | None = Option(None, help="A reward model to compare with MODEL on the same samples."),
    url: str | None = Option(None, help="An OpenAI-compatible endpoint, such as http://HOST:8000/v1."),
    api_key_env: str | None = Option(None, help="The variable with the API key. Default for OpenAI: OPENAI_API_KEY."),
    extra: str | None = Option(None, help="A JSON object of further fields for each request."),
    system: str | None = Option(None, help="A system message that only the generator sees."),
    temperature: float | None = Option(None, help="The sampling temperature. Default: the endpoint's own, or 1."),
    top_p: float | None = Option(None, help="For nucleus sampling. Default: the endpoint's own, or 1."),
    max_tokens: int | None = Option(None, help="The most tokens to generate. Default: the endpoint's own, or 1,024."),
    concurrency: int = Option(8, help="The number of parallel requests, or a local generator's batch size."),
    timeout: float = Option(300, help="Seconds to wait for one request."),
    retries: int = Option(6, help="How often to retry a request that fails."),
    max_calls: int | None = MAX_CALLS,
    overwrite: bool = OVERWRITE,
) -> None:
    """Keep the best of N responses to each prompt, and with --referee or --judge measure the gain. It resumes.

    --chat-template, --principle and --reward-logit are for MODEL. The other loading options are for every reward model.
    """
    from reward_recipes.best_of_n.pick import BestOfNConfig, best_of_n

    config = BestOfNConfig(model, file, out, generator, n, pairs, referee, judge, against, max_calls, overwrite)
    best_of_n(config, loading, options_given(context))


class ServeCommand(TyperCommand):
    """Lets --normalise stand without a value, which Typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = []
        for word, following in zip(args, [*args[1:], "-"], strict=False):
            stands_alone = word in ("--normalise", "--normalize") and following.startswith("-")
            words += [word, ""] if stands_alone else [word]
        return super().parse_args(ctx, words)


@loads_a_model()
def serve(
    loading: LoadOptions,
    model: str = MODEL,
    host: str = HOST,
    port: int = Option(5000, min=0, max=65535, help="0 takes any free port."),
    no_token: bool = Option(False, "--no-token", help="Turn authentication off: answer anyone who can reach --host."),
    policy_template: str | None = Option(None, help="For /get_reward: the policy's folder, hub id or .jinja file."),
    normalise: str | None = Option(None, "--normalise", "--normalize", metavar="[DATA]", help=_NORMALISE),
    mean: float | None = Option(None, help="Subtract this mean from each reward."),
    deviation: float | None = Option(None, help="Then divide it by this standard deviation."),
    max_body_mib: float = Option(8, min=0.001, max=1024, help="The largest request. A larger one gets status 413."),
    max_queue: int = Option(4096, min=1, help="The most conversations that may wait. Further ones get status 429."),
    cache_gib: float | None = Option(
        None, min=0, max=4096, help="The size of the prefix (KV) cache. Default: a quarter of free GPU memory, or 1."
    ),
) -> None:
    """Serve rewards over HTTP: /score takes conversations, and /get_reward takes OpenRLHF's requests."""
    from reward_recipes.serving import app, startup, web

    token = None if no_token else web.token_for(host, ", or on a network that you trust pass --no-token")
    scale = startup.requested_scale(normalise, mean, deviation)
    limits = app.Limits(round(max_body_mib * 2**20), max_queue, None if cache_gib is None else round(cache_gib * 2**30))
    with web.reserve(host, port) as listener:
        service = startup.start_service(model, loading, limits, scale, policy_template)
        announcement = f"Serving {model} at {{url}}: POST /score or /get_reward. Ctrl-C stops it."
        web.run(app.build_app(service, host, token), listener, announcement)
