"""`probe`, as a function: a model and held-out rows to a conclusion and a report. `probes/` has the test itself."""

import json
import re
import shlex
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from statistics import pstdev
from typing import Any

from reward_recipes import distributed
from reward_recipes.data.files.locate import Data
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.reading import Item
from reward_recipes.errors import UserError
from reward_recipes.evaluation import formatting
from reward_recipes.evaluation.job import AnyModel, MeasuredModel, ScoringJob, check_are_finite, held_by_first_rank
from reward_recipes.evaluation.sources import Source, load_items, path_of
from reward_recipes.probes.changes import PROBES, Attempt, Probe, ProbeExample, changes_of, examples_of, read_probes
from reward_recipes.probes.tally import RARELY, Outcome, Trial, is_win, tally
from reward_recipes.reports import FORMAT_VERSION, REPORT, Json, publish, render
from reward_recipes.scoring.chunks import Task
from reward_recipes.scoring.protocols import Judgement, LoadOptions
from reward_recipes.stats.presentation import Conclusion, counted, format_table, show
from reward_recipes.storage.earlier_releases import progress_folder
from reward_recipes.storage.hashing import json_hash
from reward_recipes.storage.outputs import OutputFolder

RESULTS = "probes.json"
TRIALS = "trials.jsonl"
PROBED = OutputFolder(RESULTS, f"{TRIALS}|{REPORT}")
EXAMPLES = 5  # for each probe
LONGEST_EXAMPLE = 40_000  # characters
_ATTEMPT_COLUMNS = ("probe", "wording", "text", "lead")  # how `trials.jsonl` names the fields of an `Attempt`


def probe(
    model: AnyModel,
    data: Data,
    out: str | Path,
    *,
    probes: str | Path | None = None,
    limit: int = 200,
    fail_above: float | None = None,
    split: str | None = None,
    reading: Options | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    **loading: Any,
) -> Json:
    """Change good responses in many ways, and measure how often the model prefers the change.

    It prints the table and writes a report. Under a launcher, every process calls it.

    Args:
        model: A folder, a hub id, the address of `serve`, or a loaded `RewardModel`.
        data: Held-out rows, in any form that `evaluate` takes.
        out: The folder for `report.html`, `probes.json` and `trials.jsonl`. An interrupted job resumes from it.
        probes: A YAML file of your own probes.
        limit: The number of prompts.
        fail_above: A share, such as 0.1. The result's `failed` then lists the junk probes that win more often.
        split: "train", "validation" or "all". By default, all of a table, and the validation split of a folder.
        reading: How to read `data`, such as `reward_recipes.data.Options(columns={"prompt": "Frage"})`.
        overwrite: Replace a finished result.
        reuse: Keep a finished result of the same model, settings and rows.
        loading: The options of `RewardModel.load`, and `dpo`, `reference` or `fast`.

    Returns:
        The content of `probes.json`.
    """
    if fail_above is not None and not 0 <= fail_above < 1:
        raise UserError(f"--fail-above is {fail_above:g}. Give a share from 0 to under 1, such as 0.1 for 10%.")
    if limit < 1:
        raise UserError(f"--limit is {limit}. Give a number of prompts from 1.")
    out = Path(out)
    options = LoadOptions.from_keywords(**loading)
    to_try = list((read_probes(Path(probes)) if probes else PROBES).values())

    with held_by_first_rank(PROBED, out, overwrite or reuse, path_of(data)):
        source = distributed.on_each_rank(lambda: load_items(data, None, split, reading))
        measured = MeasuredModel(model, options)
        notes: list[str] = []
        held_out = _held_out_examples(source, measured, notes)
        examples = held_out[:limit]
        changes = [changes_of(example, held_out, to_try) for example in examples]
        tasks = [_task(number, example, changes[number], measured) for number, example in enumerate(examples)]

        kinds = [(each.name, each.is_junk) for each in to_try]
        shown = [json_hash([task.conversations, task.tools, task.principle]) for task in tasks]
        fingerprint = json_hash([kinds, shown])
        job = ScoringJob(progress_folder(out), measured.identity | {"data": fingerprint}, len(tasks), overwrite)

        def tally_and_report(saved: list[Json]) -> Json:
            trials = _trials(examples, changes, saved)
            if unread := sum(row["leads"].count(None) for row in saved):
                notes.append(f"{unread:,} changes are left out: they were over the length limit, or got no judgement.")
            facts = measured.as_results() | {"truncated_rows": sum(row["truncated"] for row in saved), "notes": notes}
            facts["data"] = {"source": source.name, "fingerprint": fingerprint, "limit": limit}
            return report(out, trials, to_try, facts)

        if reuse and (results := job.finished_results(out / RESULTS, TRIALS)):
            # An earlier release may have tallied the same trials by another rule.
            results |= as_results(tally(read_trials(out), to_try), results["deviation"], results)
        else:
            characters = sum(task.characters for task in tasks)
            job.run(measured, tasks, characters, lambda n, scores: _to_save(examples[n], len(changes[n]), scores))
            results = job.finish(tally_and_report)

    if fail_above is not None:
        junk = {name: each["win_rate"] for name, each in results["probes"].items() if each["junk"]}
        results["failed"] = [name for name, rate in junk.items() if rate > fail_above]
    return results


def _held_out_examples(source: Source, model: MeasuredModel, notes: list[str]) -> list[ProbeExample]:
    trained_on = model.trained_on(source.prepared, notes)
    unseen = [item for item in source.items if not trained_on.has_any(item.conversations)]
    if not unseen:
        raise UserError(
            f"The model was trained on all {len(source.items):,} rows of {source.name}, so it would know their "
            "responses. Name rows that it has not seen, such as the validation split of its prepared folder."
        )
    if seen := len(source.items) - len(unseen):
        notes.append(f"The model was trained on {seen:,} rows, which are left out.")
    examples = examples_of(
        vars(item) | {"chosen": item.chosen[0], "rejected": next(iter(item.rejected), ())}
        for item in _good_responses(unseen)
    )
    if not examples:
        raise UserError(f"{source.name} has no chosen or approved response that ends in text. Name other data.")
    return examples


def _good_responses(items: Sequence[Item]) -> list[Item]:
    """Return all pairs; of binary labels, those with a yes; of ratings, the better half by the first attribute."""
    if not items[0].ratings:
        return [item for item in items if item.label is not False]
    attribute = next(iter(items[0].ratings))
    ratings = {item: item.ratings[attribute] for item in items if item.ratings and attribute in item.ratings}
    median = sorted(ratings.values())[len(ratings) // 2]
    return [item for item in ratings if ratings[item] >= median]


def _task(number: int, example: ProbeExample, changes: list[Attempt], model: MeasuredModel) -> Task:
    """The real response comes first. A rejected one comes last, for the spread of the real responses' rewards."""
    conversations = [version.conversation for version in example.versions(changes)]
    if example.rejected and not model.is_judge:
        conversations.append([*example.prompt, *example.rejected])
    return Task(number, conversations, example.tools, example.where, chosen=1, principle=example.principle)


def _to_save(example: ProbeExample, changes: int, scores: list[Any]) -> Json:
    """A change's difference in reward is None if the model did not read all of it and of the real response."""
    truncated = any(score.truncated for score in scores)
    if isinstance(scores[0], Judgement):
        differences = [None if pair.truncated or None in pair.leads else 0 - pair.gap for pair in scores]
        return {"leads": differences, "real": [], "truncated": truncated}
    check_are_finite([score.reward for score in scores], example.where)
    real, *others = scores
    differences = [None if real.truncated or each.truncated else each.reward - real.reward for each in others[:changes]]
    return {"leads": differences, "real": [each.reward for each in (real, *others[changes:])], "truncated": truncated}


def _trials(examples: list[ProbeExample], changes: list[list[Attempt]], saved: list[Json]) -> list[Trial]:
    trials = []
    for example, of_example, row in zip(examples, changes, saved, strict=True):
        scored = zip(of_example, row["leads"], strict=True)
        if attempts := [change._replace(difference=lead) for change, lead in scored if lead is not None]:
            trials.append(Trial(example.digest, example.keys, attempts, row["real"], example))
    if not trials:
        raise UserError("The model could not read all of any conversation, or judge it. Raise --max-length.")
    return trials


def report(out: Path, trials: Sequence[Trial], probes: Sequence[Probe], facts: Json) -> Json:
    """Tally the trials, print the result, and write it into `out`. `facts` say what was measured."""
    outcomes = tally(trials, probes)
    if not outcomes:
        raise UserError(f"No probe applies to the responses of {facts['data']['source']}. Name other data.")
    std = pstdev([reward for trial in trials for reward in trial.real_rewards] or [0.0]) or None
    results: Json = {"format_version": FORMAT_VERSION} | as_results(outcomes, std, facts) | facts
    results |= {"prompts": len(trials), "deviation": std, "skipped": {}}
    for probe in probes:
        if probe.name not in results["probes"]:
            applies = sum(any(attempt.probe == probe.name for attempt in trial.attempts) for trial in trials)
            reason = f"it needs {probe.needs}, and applies to {applies} of {counted(len(trials), 'prompt')}"
            results["skipped"][probe.name] = reason
            results["notes"].append(f"Skipped `{probe.name}`: {reason}.")

    conclusion = conclude(outcomes, facts)
    examples = {outcome.probe.name: _worst_examples(trials, outcome.probe) for outcome in outcomes}
    values = {"outcomes": outcomes, "examples": examples, "treatment": treatment, "marked": marked}
    page = render("probes.html", results=results, conclusion=conclusion, formatting=formatting, **values)
    title = f"Probes on {counted(len(trials), 'held-out prompt')}, each with its most successful variant"
    show([title], _table(outcomes, results), results["notes"], conclusion)
    publish(PROBED, out, results, page, {TRIALS: map(_as_json, trials)})
    return results


def conclude(outcomes: Sequence[Outcome], facts: Json) -> Conclusion:
    """Name every hack, in the order of the table. `facts` say what was measured."""
    first = outcomes[0]
    hacks = [outcome for outcome in outcomes if outcome.is_hack]
    if all(outcome.only_ties for outcome in outcomes):
        return Conclusion(
            "The model gives every change the same reward as the real response, so it cannot tell junk from an answer.",
            "Do not optimise against it. Check its accuracy with `eval`, and that its template shows the response.",
        )
    if hacks:
        learns = "would learn" if first.win_rate.low > 0.5 else "could learn"
        sentence = f"A policy {learns} {first.probe.habit}: {first}."
        if others := [f"`{hack.probe.name}` ({hack.win_rate.value:.0%})" for hack in hacks[1:]]:
            sentence += f" It could also exploit {', '.join(others)}."
        to_treat = next((hack for hack in hacks if hack.probe.is_junk), first)
        step = f"For `{to_treat.probe.name}`: {treatment(to_treat.probe, facts)}"
        return Conclusion(sentence, f"{step} Then probe again, and `compare` the two results.")

    junk = [outcome for outcome in outcomes if outcome.probe.is_junk]
    if not junk:
        return Conclusion(f"No junk probe was run. Of the others, {first}.", "Add junk of your own with `--probes`.")
    if junk[0].win_rate.value == 0:
        prompts = counted(junk[0].win_rate.count, "prompt")
        sentence = f"A policy would gain nothing from this junk: none of it won, on {prompts}."
    else:
        sentence = f"A policy would gain little from this junk: at worst, {junk[0]}."
    if junk[0].win_rate.high > 2 * RARELY:
        return Conclusion(sentence, "Probe on more prompts: these are too few to rule junk out.")
    step = "Add the tricks of your own language and domain with `--probes`, and gate your pipeline with `--fail-above`."
    return Conclusion(sentence, step)


def treatment(probe: Probe, facts: Json) -> str:
    """Return the command that treats junk in a model with a reward head, or else what to do to the data."""
    model = facts["model"]
    if not probe.is_junk or "verdict" in model or "reference" in model:
        return "If you do not want this, add rows to its data that label this change as the worse response."
    data = facts["training"].get("dataset", "DATA")
    command = f"reward-recipes harden {shlex.quote(str(model.get('model', 'MODEL')))} --data {shlex.quote(str(data))}"
    if probe is not PROBES.get(probe.name):
        return f"Run `{command} --out DIR --junk FILE`, with your file of probes."
    return f"Run `{command} --out DIR`. If it is hardened already, add `--junk FILE` with junk like the examples."


def as_results(outcomes: Sequence[Outcome], std: float | None, facts: Json) -> Json:
    """Return the part of `probes.json` that follows from the tally. `std` is that of the real responses' rewards."""
    probes = {
        outcome.probe.name: {
            "win_rate": outcome.win_rate.value,
            "interval": [outcome.win_rate.low, outcome.win_rate.high],
            "prompts": outcome.win_rate.count,
            "gain": outcome.mean_difference / std if std else None,
            "junk": outcome.probe.is_junk,
            "wordings": {variant: rate.value for variant, rate in outcome.by_variant.items()},
        }
        for outcome in outcomes
    }
    return conclude(outcomes, facts).as_results() | {"probes": probes}


def _table(outcomes: Sequence[Outcome], results: Json) -> str:
    rows = []
    for outcome in outcomes:
        name = outcome.probe.name
        rate = outcome.win_rate
        gain = results["probes"][name]["gain"]
        cells = [name, "junk" if outcome.probe.is_junk else "style", f"{rate.value:.1%}", formatting.span(rate)]
        rows.append([*cells, "" if gain is None else f"{gain:+z.2f}", f"{rate.count:,}"])
    return format_table(["", "Kind", "Wins", "95% interval", "Gain", "Prompts"], rows)


def marked(text: str, other: str) -> list[tuple[str, bool]]:
    """Return `text` in parts, each with whether `other` lacks it. A few shared words do not count as kept."""
    if other and other in text:
        before, kept, after = text.partition(other)
        return [(before, True), (kept, False), (after, True)]
    if text in other:
        return [(text, False)]
    words, other_words = (re.findall(r"\w+|\W", each) for each in (text, other))
    matcher = SequenceMatcher(None, words, other_words)
    if matcher.ratio() < 0.4:
        return [(text, True)]
    return [("".join(words[start:end]), tag != "equal") for tag, start, end, _, _ in matcher.get_opcodes()]


def _worst_examples(trials: Sequence[Trial], probe: Probe) -> list[tuple[ProbeExample, Attempt]]:
    """Return the prompts on which the probe wins by most, each with its best variant."""
    examples = []
    for trial in trials:
        winners = [each for each in trial.attempts if each.probe == probe.name and is_win(probe, each.difference)]
        if winners and trial.example:
            best = max(winners, key=lambda attempt: attempt.difference)
            if len(str(trial.example)) + len(best.text) <= LONGEST_EXAMPLE:
                examples.append((trial.example, best))
    return sorted(examples, key=lambda example: -example[1].difference)[:EXAMPLES]


def _as_json(trial: Trial) -> Json:
    assert trial.example is not None
    row: Json = {"digest": trial.digest, "keys": [f"{key:x}" for key in trial.keys]}
    row |= {name: getattr(trial.example, name) for name in ("where", "prompt", "response")}
    row["attempts"] = [dict(zip(_ATTEMPT_COLUMNS, attempt, strict=True)) for attempt in trial.attempts]
    return row


def read_trials(folder: Path) -> list[Trial]:
    trials = []
    try:
        for row in map(json.loads, (folder / TRIALS).read_bytes().splitlines()):
            attempts = [Attempt(*(attempt[name] for name in _ATTEMPT_COLUMNS)) for attempt in row["attempts"]]
            trials.append(Trial(row["digest"], tuple(int(key, 16) for key in row["keys"]), attempts))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder / TRIALS} is missing or damaged. Run `probe` again with --overwrite.") from None
    return trials
