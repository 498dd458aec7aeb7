"""`probe`, as a function: a model and held-out rows to a folder of results. `probes/` has the test itself."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reward_recipes.data.files.memory import Data
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.reading import Item
from reward_recipes.errors import UserError
from reward_recipes.evaluation import probe_report
from reward_recipes.evaluation.job import REPORT, AnyModel, Json, MeasuredModel, check_are_finite, measure
from reward_recipes.evaluation.sources import Source, load_items
from reward_recipes.probes.changes import PROBES, Probe, ProbeExample, changes_of, examples_of, read_probes
from reward_recipes.probes.tally import Attempt, Trial, reward_std, tally
from reward_recipes.scoring.chunks import Task
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.scoring.protocols import Judgement, PairJudge
from reward_recipes.stats.presentation import counted
from reward_recipes.storage.hashing import json_hash
from reward_recipes.storage.outputs import OutputFolder

RESULTS = "probes.json"
TRIALS = "trials.jsonl"
PROBED = OutputFolder(RESULTS, f"{TRIALS}|{REPORT}")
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
    options = LoadOptions.from_keywords(**loading)
    chosen_probes = list((read_probes(Path(probes)) if probes else PROBES).values())

    def start() -> Probing:
        source = load_items(data, None, split, reading)
        return Probing(MeasuredModel.load(model, options), source, chosen_probes, limit)

    results = measure(start, PROBED, Path(out), data, overwrite, reuse)
    if reuse:  # an earlier release may have tallied the same trials by another rule
        outcomes = tally(read_trials(Path(out)), chosen_probes)
        results |= probe_report.as_results(outcomes, results["deviation"], results["training"])
    if fail_above is not None:
        junk = {name: each["win_rate"] for name, each in results["probes"].items() if each["junk"]}
        results["failed"] = [name for name, rate in junk.items() if rate > fail_above]
    return results


class Probing:
    """The `Measurement` of `probe`."""

    rows_file = TRIALS

    def __init__(self, model: MeasuredModel, source: Source, probes: Sequence[Probe], limit: int) -> None:
        self.model = model
        self.source = source
        self.probes = probes
        self.limit = limit
        self.notes: list[str] = []
        held_out = self._held_out_examples()
        self.examples = held_out[:limit]
        self.changes = [changes_of(example, held_out, probes) for example in self.examples]
        self.tasks = [self._task(number) for number in range(len(self.examples))]
        kinds = [(each.name, each.is_junk) for each in probes]
        shown = [json_hash([task.conversations, task.tools, task.principle]) for task in self.tasks]
        self.identity: Json = {"data": json_hash([kinds, shown])}

    def _held_out_examples(self) -> list[ProbeExample]:
        name = self.source.name
        items = [item for item in self.source.items if not item.is_tie]
        trained_on = self.model.trained_on(self.source.prepared, self.notes)
        unseen = [item for item in items if not trained_on.has_any(item.conversations)]
        if not unseen:
            raise UserError(
                f"The model was trained on all {len(items):,} rows of {name}, so it would know their responses. Name "
                "rows that it has not seen, such as the validation split of its prepared folder."
            )
        if len(unseen) < len(items):
            self.notes.append(f"The model was trained on {len(items) - len(unseen):,} rows, which are left out.")
        examples = examples_of(
            {"prompt": item.prompt, "chosen": item.chosen[0], "rejected": next(iter(item.rejected), ())}
            | {"tools": item.tools, "where": item.where, "principle": item.principle}
            for item in _good_responses(unseen)
        )
        if not examples:
            raise UserError(f"{name} has no chosen or approved response that ends in text. Name other data.")
        return examples

    def _task(self, number: int) -> Task:
        """The real response comes first. A rejected one comes last, for the spread of the real responses' rewards."""
        example = self.examples[number]
        conversations = [version.conversation for version in example.versions(self.changes[number])]
        if example.rejected and not isinstance(self.model.scorer, PairJudge):
            conversations.append([*example.prompt, *example.rejected])
        return Task(number, conversations, example.tools, example.where, chosen=1, principle=example.principle)

    def fields_to_save(self, number: int, scores: list[Any]) -> Json:
        """A change's difference in reward is None if the model did not read all of it and of the real response."""
        truncated = any(score.truncated for score in scores)
        if isinstance(scores[0], Judgement):
            differences = [None if pair.truncated or None in pair.leads else 0 - pair.gap for pair in scores]
            return {"leads": differences, "real": [], "truncated": truncated}
        check_are_finite([score.reward for score in scores], self.examples[number].where)
        real, *others = scores
        changed = others[: len(self.changes[number])]
        rejected = others[len(changed) :]
        differences = [None if real.truncated or score.truncated else score.reward - real.reward for score in changed]
        return {"leads": differences, "real": [score.reward for score in (real, *rejected)], "truncated": truncated}

    def write(self, folder: Path, saved: list[Json]) -> tuple[Json, str]:
        trials = self._trials(saved)
        outcomes = tally(trials, self.probes)
        if not outcomes:
            raise UserError(f"No probe applies to the responses of {self.source.name}. Name other data.")
        skipped = {}
        for each in self.probes:
            if all(outcome.probe is not each for outcome in outcomes):
                applies = sum(any(attempt.probe == each.name for attempt in trial.attempts) for trial in trials)
                skipped[each.name] = (
                    f"it needs {each.needs}, and applies to {applies} of {counted(len(trials), 'prompt')}"
                )
        std = reward_std(trials)
        settings = self.model.settings()
        results = probe_report.as_results(outcomes, std, settings) | {
            "skipped": skipped,
            "prompts": len(trials),
            "truncated_rows": sum(row["truncated"] for row in saved),
            "deviation": std,
            "notes": self.notes + [f"Skipped `{name}`: {reason}." for name, reason in skipped.items()],
            "model": self.model.scorer.describe(),
            "weight_files": self.model.weight_files,
            "training": settings,
            "data": {"source": self.source.name, "fingerprint": self.identity["data"], "limit": self.limit},
        }
        _write_trials(folder / TRIALS, trials)
        probe_report.write_report(folder / REPORT, outcomes, trials, results)
        return results, probe_report.as_text(outcomes, results)

    def _trials(self, saved: list[Json]) -> list[Trial]:
        trials = []
        for example, changes, row in zip(self.examples, self.changes, saved, strict=True):
            scored = zip(changes, row["leads"], strict=True)
            attempts = [Attempt(*change, difference) for change, difference in scored if difference is not None]
            if attempts:
                trials.append(Trial(example.digest, example.keys, attempts, row["real"], example))
        if not trials:
            raise UserError("The model could not read all of any conversation, or judge it. Raise --max-length.")
        if unread := sum(row["leads"].count(None) for row in saved):
            self.notes.append(f"{unread:,} changes are left out: they were over the length limit, or got no judgement.")
        return trials


def _good_responses(items: Sequence[Item]) -> list[Item]:
    """Return all pairs; of binary labels, those with a yes; of ratings, the better half by the first attribute."""
    if not items[0].ratings:
        return [item for item in items if item.label is not False]
    attribute = next(iter(items[0].ratings))
    rated = [(item.ratings[attribute], item) for item in items if item.ratings and attribute in item.ratings]
    median = sorted(rating for rating, _ in rated)[len(rated) // 2]
    return [item for rating, item in rated if rating >= median]


def _write_trials(path: Path, trials: Sequence[Trial]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for trial in trials:
            assert trial.example is not None
            row = {
                "digest": trial.digest,
                "where": trial.example.where,
                "keys": [f"{key:x}" for key in trial.keys],
                "prompt": trial.example.prompt,
                "response": trial.example.response,
                "attempts": [dict(zip(_ATTEMPT_COLUMNS, attempt, strict=True)) for attempt in trial.attempts],
            }
            file.write(json.dumps(row) + "\n")


def read_trials(folder: Path) -> list[Trial]:
    trials = []
    try:
        for row in map(json.loads, (folder / TRIALS).read_bytes().splitlines()):
            attempts = [Attempt(*(attempt[name] for name in _ATTEMPT_COLUMNS)) for attempt in row["attempts"]]
            trials.append(Trial(row["digest"], tuple(int(key, 16) for key in row["keys"]), attempts))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder / TRIALS} is missing or damaged. Run `probe` again with --overwrite.") from None
    return trials
