"""Data sets on the Hugging Face hub. Files are fetched by name, since mirrors and caches often have no listing."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from reward_recipes.errors import UserError, first_line

LISTING_TIMEOUT_SECONDS = 15

_HH_RLHF_PARTS = ("harmless-base", "helpful-base", "helpful-online", "helpful-rejection-sampled")

# The files that the scripts in data_prep/ read. Each benchmark names its own.
KNOWN_FILES = {
    "nvidia/HelpSteer2": ["preference/preference.jsonl.gz", "train.jsonl.gz", "validation.jsonl.gz"],
    "nvidia/HelpSteer3": [
        f"{part}/{split}.jsonl.gz" for part in ("preference", "principle") for split in ("train", "validation")
    ],
    "Anthropic/hh-rlhf": [f"{part}/{split}.jsonl.gz" for part in _HH_RLHF_PARTS for split in ("test", "train")],
    "HuggingFaceH4/ultrafeedback_binarized": [
        "data/test_prefs-00000-of-00001.parquet",
        "data/train_prefs-00000-of-00001.parquet",
    ],
    "Skywork/Skywork-Reward-Preference-80K-v0.2": ["data/train-00000-of-00001.parquet"],
    "lmarena-ai/arena-human-preference-55k": ["train.csv"],
    "lmsys/mt_bench_human_judgments": ["data/human-00000-of-00001-25f4910818759289.parquet"],
    "hendrycks/ethics": ["data/utilitarianism/test.csv", "data/utilitarianism/train.csv"],
    "OpenAssistant/oasst1": ["data/validation-00000-of-00001-134b8fd0c89408b6.parquet"],
}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")


def fetch_files(
    repo_id: str, choose: Callable[[list[str]], list[str]], revision: str | None = None, known: Sequence[str] = ()
) -> tuple[Path, list[str]]:
    """Download the files that `choose` picks among a data set's names, unless they are cached.

    Return the folder that holds them, which is named after their commit, and their names. The repository is listed
    only if neither `KNOWN_FILES` nor `known` has a name to pick.
    """
    from huggingface_hub.errors import GatedRepoError

    command = f"hf download {repo_id} --repo-type dataset" + (f" --revision {revision}" if revision else "")
    try:
        names = choose(sorted({*KNOWN_FILES.get(repo_id, ()), *known}))
        folder = _download(repo_id, names, revision)
        if folder is None:  # An unknown set, or a revision that names its files otherwise.
            names = choose(_listing(repo_id, revision))
            folder = _download(repo_id, names, revision)
    except GatedRepoError:
        page = f"https://huggingface.co/datasets/{repo_id}"
        raise UserError(f"{repo_id} is gated. Accept its terms at {page}, and sign in with `hf auth login`.") from None
    except Exception as error:  # The hub client's network errors share no base class.
        raise UserError(
            f"Cannot get {repo_id} from the Hugging Face hub ({type(error).__name__}: {first_line(error)}).\n"
            "Check the id and the connection, and run `hf auth login` for a private set.\n"
            f"Or run `{command} --local-dir DIR` on a connected machine, and give DIR in place of the id.\n"
            "Or give a file of your own, or `sample` for a small synthetic, model-labelled set."
        ) from None
    if folder is None:
        raise UserError(f"The hub data set {repo_id} has no files of the kind needed. Check its id.")
    shards = Counter(match.groups() for match in map(_SHARD.match, names) if match)
    for (stem, total), count in shards.items():
        if count < int(total):  # An earlier download was cut short.
            fix = f"Fetch the rest on a connected machine: `{command}`."
            raise UserError(f"Only {count} of the {int(total)} files {stem}-* of {repo_id} are in the cache. {fix}")
    return folder, names


def _download(repo_id: str, names: Sequence[str], revision: str | None) -> Path | None:
    """Return the folder with all these files, or None if the hub says that one of them does not exist."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    folder = None
    for name in names:
        try:
            path = Path(hf_hub_download(repo_id, name, repo_type="dataset", revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            if try_to_load_from_cache(repo_id, name, revision=revision, repo_type="dataset"):
                return None  # The cache remembers that there is no such file.
            raise FileNotFoundError(f"{name} is not in the cache either") from error
        folder = path.parents[name.count("/")]
        revision = folder.name  # so that all files come from one commit
    return folder


def _listing(repo_id: str, revision: str | None) -> list[str]:
    """Return the names of a repository's files: from the hub, or where that gives none, from the cache."""
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        files = HfApi().dataset_info(repo_id, revision=revision, timeout=LISTING_TIMEOUT_SECONDS).siblings
        if files is None:
            return sorted(HfApi().list_repo_files(repo_id, repo_type="dataset", revision=revision))
        return sorted(file.rfilename for file in files)
    except Exception as error:
        try:  # With no file asked for, it returns a partial copy too.
            copy = snapshot_download(
                repo_id, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=[]
            )
        except LocalEntryNotFoundError:
            raise error from None
        return file_names(Path(copy))


def file_names(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
