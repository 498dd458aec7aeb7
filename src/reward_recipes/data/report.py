"""A manifest in words. Plain text, so that nothing in a user's names is taken for markup."""

from pathlib import Path
from typing import Any

_FINDINGS = {
    "duplicates": "Duplicates",
    "contradictions": "Pairs that contradict each other",
    "empty": "With an empty response",
    "repeated-roles": "With two turns running from one role",
    "shared-prompts": "In train, with a validation prompt",
    "benchmark": "With a benchmark's prompt",
}


def report(manifest: dict[str, Any], out: Path) -> str:
    kind, rows, audit = manifest["kind"], manifest["rows"], manifest["audit"]
    lines = {
        "Source": manifest["source"],
        "Files": ", ".join(f"{file['name']} (sha256 {file['sha256'][:12]})" for file in manifest["inputs"]["files"]),
        "Files not read": ", ".join(manifest["unread_files"]),
        "Columns not used": ", ".join(map(repr, manifest["unused_columns"])),
        "Rows": f"{rows['read']:,} read = {rows['kept']:,} kept + {rows['read'] - rows['kept']:,} dropped",
        "Rows dropped": _counts(rows["dropped"]),
        "Pairs dropped": _counts(manifest["examples_dropped"])
        if manifest["examples_dropped"] != rows["dropped"]
        else "",
        "Invalid rows": f"see {out / 'rejects.jsonl'}" if "invalid" in rows["dropped"] else "",
        "Splits": f"{_counts(manifest['splits'])} ({manifest['validation']})",
        "Attributes": ", ".join(manifest.get("attributes", [])),
        "By strength": _counts(manifest["by_strength"]),
        "Dropped, by strength": _counts(manifest["dropped_by_strength"]),
        "Winner's position": _counts(audit.get("winner_position", {})),
    }
    if audit.get("longer_wins") is not None:
        lines["The longer response wins"] = f"{audit['longer_wins']:.1%}"
    if (votes := audit.get("votes")) and votes["agreement"] is not None:
        lines["Two votes agree"] = f"{votes['agreement']:.1%} of the time, over {votes['pairs']:,} pairs"
    for name, title in _FINDINGS.items():
        if (finding := audit.get(name)) and (kind == "pairs" or name != "contradictions"):
            fate = "dropped" if finding["dropped"] else f"kept; --drop {name} removes them"
            examples = finding["examples"]
            lines[title] = f"{examples:,} ({fate}), first at {finding['first'][0]}" if examples else "0"
    for split, tokens in audit.get("tokens", {}).items():
        lost = f"; --max-length loses {tokens['share_lost']:.1%}" if "share_lost" in tokens else ""
        lines[f"Tokens in {split}"] = _counts({name: n for name, n in tokens.items() if name != "share_lost"}) + lost
    width = max(len(title) for title, text in lines.items() if text)
    body = [f"  {title:<{width}}  {text}" for title, text in lines.items() if text]
    return "\n".join([f"Prepared {sum(manifest['splits'].values()):,} {kind} in {out}", *body])


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())
