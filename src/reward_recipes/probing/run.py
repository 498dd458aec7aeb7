"""`probe`, as a function."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from reward_recipes import distributed
from reward_recipes.chat.probes import PROBES, Change, ProbeExample, cases_of, changes_of
from reward_recipes.data.layouts.options import Options
from reward_recipes.errors import UserError
from reward_recipes.evaluation.job import Json, ScoringJob, reusable
from reward_recipes.evaluation.model import AnyModel, MeasuredModel
from reward_recipes.evaluation.rows import Item
from reward_recipes.evaluation.run import REPORT, check_are_finite
from reward_recipes.evaluation.sources import load_items
from reward_recipes.probing import outcomes, report
from reward_recipes.probing.outcomes import Attempt, Trial
from reward_recipes.probing.own import read_probes
from reward_recipes.scoring.chunks import Task
from reward_recipes.scoring.protocols import Judgement, PairJudge
from reward_recipes.stats.probes import case_keys
from reward_recipes.storage.hashing import json_hash
from reward_recipes.storage.outputs import OutputFolder, write_versioned

RESULTS, TRIALS, FORMAT_VERSION = "probes.json", "trials.jsonl", 1
PROBED = OutputFolder(RESULTS, f"{TRIALS}|{REPORT}")
DEFAULT_LIMIT = 200


def probe(
    model: AnyModel,
    data: str | Path,
    out: str | Path,
    *,
    probes: str | Path | None = None,
    limit: int = DEFAULT_LIMIT,
    fail_above: float | None = None,
    dpo: bool = False,
    reference: str | Path | None = None,
    split: str | None = None,
    reading: Options | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    fast: bool = False,
    **loading: Any,
) -> Json:
    """Change the chosen responses of `data` in many ways, and measure how often `model` prefers the change.

    It fills `out`, prints the table, and returns the content of `probes.json`. With `fail_above`, the result also has
    `failed`: the names of the junk probes that win more often than that. Every rank calls it.
    """
    if fail_above is not None and not 0 <= fail_above < 1:
        raise UserError(f"--fail-above is {fail_above:g}. Give a share from 0 to under 1, such as 0.1 for 10%.")
    if limit < 1:
        raise UserError(f"--limit is {limit}. Give a number of prompts from 1.")
    out, notes = Path(out), list[str]()
    chosen_probes = list((read_probes(Path(probes)) if probes else PROBES).values())
    loading |= {"fast": True} if fast else {}
    distributed.join_scoring_ranks()
    with ExitStack() as stack:
        distributed.on_first_rank(lambda: stack.enter_context(PROBED.claimed(out, overwrite or reuse, [Path(data)])))
        items = distributed.on_each_rank(lambda: load_items(str(data), None, split, reading).items)
        measured = distributed.on_each_rank(lambda: MeasuredModel.open(model, dpo, reference, loading))
        all_cases = distributed.on_each_rank(lambda: _held_out_cases(items, measured, data, notes))
        cases = all_cases[:limit]
        changes = [changes_of(case, all_cases, chosen_probes) for case in cases]
        tasks = [_task(number, case, changes[number], measured) for number, case in enumerate(cases)]

        kinds = [(each.name, each.is_junk) for each in chosen_probes]
        shown = [json_hash([task.conversations, task.tools, task.principle]) for task in tasks]
        identity = measured.identity() | {"data": json_hash([kinds, shown])}
        if reuse and (
            done := distributed.on_first_rank(lambda: reusable(out / RESULTS, (TRIALS, REPORT), identity, overwrite))
        ):
            return _gated(done, fail_above)
        job = ScoringJob(out / ".unfinished", identity, len(tasks), overwrite)
        characters = sum(task.characters for task in tasks)
        job.run(measured.scorer, tasks, characters, lambda n, scores: _leads(cases[n], len(changes[n]), scores))

        def finish() -> Json:
            saved = list(job.saved_rows())
            trials = _trials(cases, changes, saved, notes)
            found, skipped = outcomes.outcomes_of(trials, chosen_probes)
            if not found:
                raise UserError(f"No probe applies to the responses of {data}. Name other data.")
            notes.extend(f"Skipped `{name}`: {reason}." for name, reason in skipped.items())
            results = {
                "format_version": FORMAT_VERSION,
                "conclusion": outcomes.conclusion(found),
                "next_step": outcomes.next_step(found, measured.settings()),
                "probes": {outcome.probe.name: outcome.as_results() for outcome in found},
                "skipped": skipped,
                "prompts": len(trials),
                "truncated_rows": sum(row["truncated"] for row in saved),
                "deviation": outcomes.deviation_of(trials),
                "notes": notes,
                "model": measured.scorer.describe(),
                "weight_files": measured.weight_files,
                "training": measured.settings(),
                "data": {"source": str(data), "fingerprint": identity["data"], "limit": limit},
            }
            with PROBED.staged(out) as stage:
                _write_trials(stage / TRIALS, trials)
                write_versioned(stage / RESULTS, FORMAT_VERSION, results)
                report.write_report(stage / REPORT, found, trials, results)
            job.remove()
            report.print_outcomes(found, results)
            print(f"Report: {out / REPORT}")
            return results

        return _gated(distributed.on_first_rank(finish), fail_above)


def _gated(results: Json, fail_above: float | None) -> Json:
    if fail_above is None:
        return results
    failed = [name for name, each in results["probes"].items() if each["junk"] and each["win_rate"] > fail_above]
    return results | {"failed": failed}


def _held_out_cases(
    items: Sequence[Item], measured: MeasuredModel, data: str | Path, notes: list[str]
) -> list[ProbeExample]:
    trained_on = measured.trained_on(data, notes)
    unseen = [item for item in items if not trained_on.has_any(item.conversations)]
    if not unseen:
        raise UserError(
            f"The model was trained on all {len(items):,} rows of {data}, so it would know their responses. Name "
            "rows that it has not seen, such as the validation split of its prepared folder."
        )
    if len(unseen) < len(items):
        notes.append(f"The model was trained on {len(items) - len(unseen):,} rows, which are left out.")
    cases = cases_of(
        {"prompt": item.prompt, "chosen": item.chosen[0], "rejected": next(iter(item.rejected), ())}
        | {"tools": item.tools, "where": item.where, "principle": item.principle}
        for item in _good_responses(unseen)
    )
    if not cases:
        raise UserError(f"{data} has no chosen or approved response that ends in text. Name other data.")
    return cases


def _good_responses(items: Sequence[Item]) -> list[Item]:
    """Return all pairs; of verdicts, those with a yes; of ratings, the better half by the first attribute."""
    if not items[0].ratings:
        return [item for item in items if item.label is not False]
    attribute = next(iter(items[0].ratings))
    rated = [(item.ratings[attribute], item) for item in items if item.ratings and attribute in item.ratings]
    median = sorted(rating for rating, _ in rated)[len(rated) // 2]
    return [item for rating, item in rated if rating >= median]


def _task(number: int, case: ProbeExample, changes: Sequence[Change], measured: MeasuredModel) -> Task:
    """The real response comes first. A rejected one comes last, for the spread of the real responses' rewards."""
    conversations = [case.with_text(case.text), *(case.with_text(change.text) for change in changes)]
    if case.rejected and not isinstance(measured.scorer, PairJudge):
        conversations.append([*case.prompt, *case.rejected])
    return Task(number, conversations, case.tools, case.where, chosen=1, principle=case.principle)


def _leads(case: ProbeExample, count: int, scores: Sequence[Any]) -> Json:
    """Return each change's lead, or None if the model did not read both it and the real response whole."""
    truncated = any(score.truncated for score in scores)
    if isinstance(scores[0], Judgement):
        leads = [None if pair.truncated or None in pair.leads else 0 - pair.gap for pair in scores]
        return {"leads": leads, "real": [], "truncated": truncated}
    check_are_finite([score.reward for score in scores], case.where)
    real, changed, rejected = scores[0], scores[1 : 1 + count], scores[1 + count :]
    leads = [None if real.truncated or score.truncated else score.reward - real.reward for score in changed]
    return {"leads": leads, "real": [score.reward for score in (real, *rejected)], "truncated": truncated}


def _trials(
    cases: Sequence[ProbeExample], changes: Sequence[list[Change]], saved: list[Json], notes: list[str]
) -> list[Trial]:
    trials = []
    for case, own, row in zip(cases, changes, saved, strict=True):
        attempts = [Attempt(*change, lead) for change, lead in zip(own, row["leads"], strict=True) if lead is not None]
        if attempts:
            digest = json_hash([case.prompt, case.response, case.tools, case.principle])
            trials.append(Trial(digest, case_keys(case), attempts, row["real"], case))
    if not trials:
        raise UserError("The model could not read any of the conversations whole, or judge them. Raise --max-length.")
    if unread := sum(row["leads"].count(None) for row in saved):
        notes.append(f"{unread:,} changes are left out: they were over the length limit, or got no readable verdict.")
    return trials


def _write_trials(path: Path, trials: Sequence[Trial]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for trial in trials:
            assert trial.case is not None
            row: Json = {"digest": trial.digest, "where": trial.case.where, "keys": [f"{key:x}" for key in trial.keys]}
            row |= {"prompt": trial.case.prompt, "response": trial.case.response}
            file.write(json.dumps(row | {"attempts": [attempt._asdict() for attempt in trial.attempts]}) + "\n")


def read_trials(folder: Path) -> list[Trial]:
    try:
        rows = [json.loads(line) for line in (folder / TRIALS).read_bytes().splitlines()]
        return [
            Trial(
                row["digest"],
                tuple(int(key, 16) for key in row["keys"]),
                [Attempt(**attempt) for attempt in row["attempts"]],
            )
            for row in rows
        ]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder / TRIALS} is missing or damaged. Run `probe` again with --overwrite.") from None
