"""The model card of a run, an export or an extrapolation."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from reward_recipes.errors import printable
from reward_recipes.models.source import ModelSource, RewardModelMetadata
from reward_recipes.storage import hub
from reward_recipes.storage.outputs import as_code

DATA_LICENCES = {
    "nvidia/HelpSteer2": "CC-BY-4.0",
    "nvidia/HelpSteer3": "CC-BY-4.0",
    "Anthropic/hh-rlhf": "MIT",
    "HuggingFaceH4/ultrafeedback_binarized": "MIT",
}
_CONVERSATION = '[{"role": "user", "content": "Is it far?"}, {"role": "assistant", "content": "Ten miles."}]'
_RUN_USAGE = """```python
from reward_recipes import RewardModel

model = RewardModel.load({name})
model.score([{conversation}])
```

`reward-recipes export` makes a folder that plain Transformers loads."""
_EXPORT_USAGE = """```python
from transformers import AutoModelForSequenceClassification, AutoTokenizer

name = {name}  # this folder, or its id on the hub
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name{trust})
conversation = {conversation}
inputs = {encode}
reward = model(**inputs).logits.item(){bias}
```"""
_ENCODE_CHAT = 'tokenizer.apply_chat_template(conversation, return_dict=True, return_tensors="pt")'
_ENCODE_PAIR = 'tokenizer(conversation[0]["content"], conversation[1]["content"], return_tensors="pt")'
_POLICY_USAGE = """```python
from transformers import pipeline

print(pipeline("text-generation", {name})([{{"role": "user", "content": "Is it far?"}}]))
```"""
_JUDGE_USAGE = """It compares two responses. This asks it in both orders, in the words that it was trained on:

```sh
reward-recipes score {name} pairs.jsonl --out verdicts.jsonl
```"""
# The parts of a card that hold only for its own folder. Cards of earlier releases have their usage under no heading.
_OWN_PARTS = re.compile(
    r"^## (Usage|This export|Evaluation|Licences)\n.*?(?=^## |\Z)"
    r"|```python\nfrom reward_recipes.*?Transformers loads\. ",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Card:
    name: str
    summary: str  # what the model is, and how it was made
    parent: ModelSource  # the model that it was made from, whose licence it inherits
    metadata: RewardModelMetadata
    is_policy: bool = False
    is_adapter: bool = False
    is_export: bool = False  # an export's card also repeats what its parent's says of the training
    encodes_pairs: bool = False
    notes: Sequence[str] = ()
    facts: Mapping[str, object] = field(default_factory=dict)
    evaluations: Sequence[Sequence[str]] = ()  # each with its data, rows, score and interval


def write_card(folder: Path, card: Card) -> None:
    summary = " ".join([card.summary, *card.notes])
    sections = [f"# {as_code(card.name)}", summary]
    header: dict[str, Any] = {}
    if card.is_export:
        original = _card_of(card.parent)
        header = original.data.to_dict()
        sections = [_OWN_PARTS.sub("", original.text).strip() or sections[0], "## This export", summary]
    sections += ["## Usage", *_usage(card, folder)]
    if card.facts:
        sections += ["## Training", _table(["", ""], list(card.facts.items()))]
    if card.evaluations:
        sections += ["## Evaluation", _table(["Data", "Rows", "Score", "95% interval"], card.evaluations)]

    inherited = lineage(card.parent)
    datasets = [name for name in DATA_LICENCES if any(f"{name}@" in section for section in sections)]
    sections += ["## Licences", _licences(inherited, datasets)]
    header |= inherited
    header["library_name"] = "peft" if card.is_adapter else "transformers"
    header["pipeline_tag"] = "text-generation" if card.is_policy else "text-classification"
    if card.metadata.method:
        header["tags"] = [card.metadata.method if card.is_policy else "reward-model", "reward-recipes", "trl"]
    if datasets:
        header["datasets"] = datasets
    body = "\n\n".join(sections)
    (folder / "README.md").write_text(f"---\n{ModelCardData(**header).to_yaml()}\n---\n\n{body}\n", encoding="utf-8")


def lineage(source: ModelSource) -> dict[str, Any]:
    """Return the `base_model` and the licence keys for the card of a model that is made from `source`."""
    header = _card_of(source).data.to_dict()
    if not header.get("license") and source.base:
        return lineage(source.base)
    base: Any
    if source.revision and not source.adapter:
        base = source.name
    else:
        base = header.get("base_model") or (source.root.name if source.root.revision else None)
        if not header.get("license") and isinstance(base, str):
            header = _read_card(hub.fetch_file(base, "README.md", None)).data.to_dict()
    return {key: value for key, value in header.items() if key.startswith("license")} | {"base_model": base}


def _card_of(source: ModelSource) -> ModelCard:
    return _read_card(source.find_file("README.md"))


def _read_card(path: Path | None) -> ModelCard:
    """Return the card at `path`. It is empty if there is none, or if it cannot be read."""
    if path:
        with suppress(Exception):  # someone else's card is never worth failing for
            return ModelCard(path.read_text(encoding="utf-8"), ignore_metadata_errors=True)
    return ModelCard("---\n{}\n---\n")


def _usage(card: Card, folder: Path) -> list[str]:
    """Return the paragraphs that say how to use the model, and what its rewards mean."""
    metadata = card.metadata
    if metadata.judge:
        path = f"./{card.name}" if card.name.startswith("-") else card.name
        return [_JUDGE_USAGE.format(name=shlex.quote(printable(path)))]
    name = repr(card.name)
    if card.is_policy:
        return [_POLICY_USAGE.format(name=name)]
    code = (_EXPORT_USAGE if card.is_export else _RUN_USAGE).format(
        name=name,
        conversation=_CONVERSATION,
        trust=", trust_remote_code=True" if any(folder.glob("*.py")) else "",
        encode=_ENCODE_PAIR if card.encodes_pairs else _ENCODE_CHAT,
        bias=f" + {metadata.bias!r}  # the head's bias, which this class cannot hold" if metadata.bias else "",
    )
    meaning = ["A higher reward means a better response. Rewards can be compared between responses to one prompt."]
    if metadata.principle:
        meaning.append(f"The model is asked whether the response meets the principle {as_code(metadata.principle)}.")
        meaning.append("The chat template asks the question." if card.is_export else "`principle=` asks about another.")
    if metadata.reward_mean is not None and metadata.reward_deviation:
        meaning.append(
            f"On its validation data the rewards have mean {metadata.reward_mean:.6g} and standard deviation "
            f"{metadata.reward_deviation:.6g}. To normalise a reward, subtract the first and divide by the second."
        )
    return [" ".join(meaning), code]


def _licences(inherited: dict[str, Any], datasets: list[str]) -> str:
    licence = inherited.get("license_name") or inherited.get("license")
    sentences = [f"The base model's licence is {as_code(licence) if licence else 'not recorded'}."]
    sentences += [f"{name} is under {DATA_LICENCES[name]}." for name in datasets]
    sentences += ["Check the terms of every source of its data before you publish it."]
    return " ".join(sentences)


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
