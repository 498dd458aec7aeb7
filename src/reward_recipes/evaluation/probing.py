"""`probe`, as a function: a model and held-out rows to a folder of results. `probes/` has the test itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reward_recipes import distributed
from reward_recipes.data.files.memory import Data
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.reading import Item
from reward_recipes.errors import UserError
from reward_recipes.evaluation.job import AnyModel, MeasuredModel, ScoringJob, check_are_finite, held_by_first_rank
from reward_recipes.evaluation.probe_report import PROBED, RESULTS, TRIALS, as_results, read_trials, report
from reward_recipes.evaluation.sources import Source, load_items, path_of
from reward_recipes.probes.changes import PROBES, Attempt, ProbeExample, changes_of, examples_of, read_probes
from reward_recipes.probes.tally import Trial, tally
from reward_recipes.reports import Json
from reward_recipes.scoring.chunks import Task
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.scoring.protocols import Judgement
from reward_recipes.storage.earlier_releases import progress_folder
from reward_recipes.storage.hashing import json_hash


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
