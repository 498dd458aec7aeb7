"""The result of `prep`, and its manifest in words. Plain text, so that no name of a user's is taken for markup."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reward_recipes.data.prep.audit import LEAK
from reward_recipes.data.prepared import noun_for

LOPSIDED = 0.95
_FINDINGS = {
    LEAK: "Training rows repeated in validation",
    "duplicates": "Duplicates",
    "contradictions": "Labels that contradict each other",
    "empty": "With an empty response",
    "repeated-roles": "Consecutive messages from one role",
    "shared-prompts": "Training rows with a validation prompt",
    "benchmark": "With a benchmark's prompt",
}

Manifest = dict[str, Any]
Lines = Iterator[tuple[str, str]]  # A title and its text. A line without text is left out.


@dataclass(frozen=True)
class Prepared:
    """A prepared folder. It prints as the report, and serves as the folder's path."""

    folder: Path
    manifest: Manifest = field(repr=False)
    was_up_to_date: bool = False

    @property
    def kind(self) -> str:
        """`pairs`, `ratings` or `binary`."""
        return str(self.manifest["kind"])

    @property
    def splits(self) -> dict[str, int]:
        """The number of rows in `train` and in `validation`."""
        return dict(self.manifest["splits"])

    @property
    def dropped(self) -> dict[str, int]:
        """The number of source rows that were dropped, by reason."""
        return dict(self.manifest["rows"]["dropped"])

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return f"{self.folder} is up to date." if self.was_up_to_date else report(self.manifest, self.folder)


def report(manifest: Manifest, out: Path) -> str:
    parts = [_reading(manifest), _counts(manifest, out), _findings(manifest)]
    lines = [(title, text) for part in parts for title, text in part if text]
    width = max(len(title) for title, _ in lines)
    heading = f"Prepared {sum(manifest['splits'].values()):,} {noun_for(manifest['kind'])} in {out}"
    return "\n".join([heading, *(f"  {title:<{width}}  {text}" for title, text in lines), *_warnings(manifest)])


def _reading(manifest: Manifest) -> Lines:
    files = manifest["inputs"]["files"]
    yield "Source", manifest["source"]
    yield "Provenance", _listed(manifest.get("provenance", {}), quoted=True)
    yield "Files", ", ".join(f"{file['name']} (sha256 {file['sha256'][:12]})" for file in files)
    yield "Files not read", ", ".join(manifest["unread_files"])
    yield "Parts not read", " ".join(manifest["notes"])
    yield "Layout", ", ".join(manifest["layouts"])
    yield "Read as", ", ".join(f"{theirs!r} → {ours}" for theirs, ours in manifest["read_as"].items())
    for part, text in manifest["first_example"].items():
        yield f"First {part}", repr(text)
    yield "Columns not used", ", ".join(map(repr, manifest["unused_columns"]))


def _counts(manifest: Manifest, out: Path) -> Lines:
    rows, audit = manifest["rows"], manifest["audit"]
    yield "Rows", f"{rows['read']:,} read = {rows['kept']:,} kept + {rows['read'] - rows['kept']:,} dropped"
    yield "Rows dropped", _listed(rows["dropped"])
    if manifest["examples_dropped"] != rows["dropped"]:
        yield "Pairs dropped", _listed(manifest["examples_dropped"])
    if "invalid" in manifest["examples_dropped"]:
        yield "Invalid rows", f"see {out / 'rejects.jsonl'}"
    yield "Splits", f"{_listed(manifest['splits'])} ({manifest['validation']})"
    if any(manifest.get("ties", {}).values()):
        yield "Ties", f"{_listed(manifest['ties'])} (in files of their own; a recipe uses them with `ties: true`)"
    yield "Attributes", ", ".join(manifest.get("attributes", []))
    yield "Negated, since lower is better", ", ".join(manifest.get("negated", []))
    yield "Binary labels", _listed(manifest.get("verdicts", {}))
    yield "Most frequent principles", _listed(dict(list(manifest.get("principles", {}).items())[:5]), quoted=True)
    yield "By strength", _listed(manifest["by_strength"])
    yield "Dropped, by strength", _listed(manifest["dropped_by_strength"])
    yield "Winner's position", _listed(audit.get("winner_position", {}))
    if audit.get("longer_wins") is not None:
        yield "The longer response wins", f"{audit['longer_wins']:.1%}"
    votes = audit.get("votes")
    if votes and votes["agreement"] is not None:
        yield "Two votes agree", f"{votes['agreement']:.1%} of the time, over {votes['pairs']:,} pairs"


def _findings(manifest: Manifest) -> Lines:
    audit = manifest["audit"]
    for name, title in _FINDINGS.items():
        finding = audit.get(name)
        if finding and finding["examples"]:
            fate = "dropped" if finding["dropped"] else f"kept; --drop {name} removes them"
            yield title, f"{finding['examples']:,} ({fate}), first at {finding['first'][0]}"
        elif finding and (name != "contradictions" or manifest["kind"] != "ratings"):
            yield title, "0"
    for number, (ours, theirs) in enumerate(audit.get("benchmark", {}).get("matches", ()), 1):
        yield f"  Match {number}, here", repr(ours)
        yield f"  Match {number}, in the benchmark", repr(theirs)
    for name, source in manifest.get("by_source", {}).items():
        facts = [_listed(source["splits"])]
        if source["greatest_strength"]:
            facts.append(f"strengths up to {source['greatest_strength']:g}")
        if source["margin_scale"] != 1:
            facts.append(f"margins multiplied by {source['margin_scale']:.3g}, to match the first source's")
        if source["longer_wins"] is not None:
            facts.append(f"the longer wins {source['longer_wins']:.1%}")
        facts.append(_listed({finding: count for finding, count in source["findings"].items() if count}))
        yield f"From {name}", "; ".join(filter(None, facts))
    for split, tokens in audit.get("tokens", {}).items():
        lost = f"; --max-length loses {tokens['share_lost']:.1%}" if "share_lost" in tokens else ""
        yield f"Tokens in {split}", _listed({name: n for name, n in tokens.items() if name != "share_lost"}) + lost


def _warnings(manifest: Manifest) -> Iterator[str]:
    if manifest["inputs"]["options"]["order"]:
        return
    for name, audit in (manifest.get("by_source") or {"the source": manifest["audit"]}).items():
        positions = audit.get("winner_position", {})
        total, position = sum(positions.values()), max(positions, key=positions.get, default=None)
        if total >= 6 and positions[position] >= LOPSIDED * total:
            yield (
                f"WARNING: response {position} wins {positions[position]:,} of {total:,} pairs in {name}. Unless it is "
                "sorted so, the labels are being misread. Check the first pair above against the file."
            )


def _listed(counts: dict[str, int], quoted: bool = False) -> str:
    return ", ".join(f"{name!r}: {count:,}" if quoted else f"{name}: {count:,}" for name, count in counts.items())
