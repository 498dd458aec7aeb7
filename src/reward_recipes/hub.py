"""Downloads from the Hugging Face hub, which fall back on its cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 15


def download(repo_id: str, repo_type: str, revision: str | None, patterns: Sequence[str], **options: Any) -> Path:
    """Return the snapshot folder, named after its commit, with the files that match `patterns`."""
    from huggingface_hub import get_session, snapshot_download

    (hooks := get_session().event_hooks["request"]).append(_limit_wait)
    try:
        options |= {"repo_type": repo_type, "revision": revision, "allow_patterns": list(patterns)}
        return Path(str(snapshot_download(repo_id, **options)))
    finally:
        hooks.remove(_limit_wait)


def _limit_wait(request: Any) -> None:
    """Give the hub client's API calls a time-out. They have none, so behind a firewall they would hang."""
    request.extensions["timeout"] = {
        key: wait or TIMEOUT_SECONDS for key, wait in request.extensions["timeout"].items()
    }
