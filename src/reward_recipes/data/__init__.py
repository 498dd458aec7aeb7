"""Files and hub sets to validated pairs or ratings. Nothing here imports torch."""

from reward_recipes.data.files import file_fingerprint, read_rows
from reward_recipes.data.locations import hub_files, locate
from reward_recipes.data.messages import as_messages
from reward_recipes.data.options import Options
from reward_recipes.data.preparation import prepare
from reward_recipes.data.prepared import load_split, read_manifest
from reward_recipes.data.rows import Row
from reward_recipes.data.sources import read_candidates, read_pairs, read_prompts, read_responses
from reward_recipes.data.votes import NEITHER, Verdict, agreement, three_closest

__all__ = [
    "NEITHER",
    "Options",
    "Row",
    "Verdict",
    "agreement",
    "as_messages",
    "file_fingerprint",
    "hub_files",
    "load_split",
    "locate",
    "prepare",
    "read_candidates",
    "read_manifest",
    "read_pairs",
    "read_prompts",
    "read_responses",
    "read_rows",
    "three_closest",
]
