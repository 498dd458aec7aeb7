"""The model card of a run, an export or an extrapolation."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from reward_recipes.errors import printable
from reward_recipes.models.source import ModelSource, find_model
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


def write_card(folder: Path, name: str, parent: ModelSource, summary: str, facts: Mapping[str, object]) -> None:
    """Describe the model in `folder`, which will be known as `name`. It inherits the licence of `parent`."""
    model = find_model(folder, trust_remote_code=parent.trust_remote_code)
    sections = [f"# {as_code(name)}", summary, *_usage(model, name, _RUN_USAGE)]
    if facts:
        sections += ["## Training", _table(["", ""], list(facts.items()))]
    _write(model, parent, {}, sections)


def write_export_card(
    folder: Path, name: str, parent: ModelSource, summary: str, evaluations: Sequence[Sequence[str]], reads_pairs: bool
) -> None:
    """An export's card also repeats what its parent's says of the training."""
    model = find_model(folder, trust_remote_code=parent.trust_remote_code)
    original = _read_card(parent.find_file("README.md"))
    opening = _OWN_PARTS.sub("", original.text).strip() or f"# {as_code(name)}"
    code = _EXPORT_USAGE.replace("{encode}", _ENCODE_PAIR if reads_pairs else _ENCODE_CHAT)
    sections = [opening, "## This export", summary, *_usage(model, name, code)]
    if evaluations:
        sections += ["## Evaluation", _table(["Data", "Rows", "Score", "95% interval"], evaluations)]
    _write(model, parent, original.data.to_dict(), sections)


def _write(model: ModelSource, parent: ModelSource, header: dict[str, Any], sections: list[str]) -> None:
    inherited = _lineage(parent)
    header |= inherited
    header["library_name"] = "peft" if model.adapter else "transformers"
    header["pipeline_tag"] = "text-classification" if model.has_head else "text-generation"
    if model.metadata.method:
        header["tags"] = ["reward-model" if model.has_head else model.metadata.method, "reward-recipes", "trl"]
    if datasets := [name for name in DATA_LICENCES if any(f"{name}@" in section for section in sections)]:
        header["datasets"] = datasets
    licence = inherited.get("license_name") or inherited.get("license")
    licences = [f"The base model's licence is {as_code(licence) if licence else 'not recorded'}."]
    licences += [f"{name} is under {DATA_LICENCES[name]}." for name in datasets]
    licences += ["Check the terms of every source of its data before you publish it."]
    body = "\n\n".join([*sections, "## Licences", " ".join(licences)])
    text = f"---\n{ModelCardData(**header).to_yaml()}\n---\n\n{body}\n"
    (model.folder / "README.md").write_text(text, encoding="utf-8")


def _lineage(source: ModelSource) -> dict[str, Any]:
    """Return the `base_model` and the licence keys for the card of a model that is made from `source`."""
    header = _read_card(source.find_file("README.md")).data.to_dict()
    if not header.get("license") and source.base:
        return _lineage(source.base)
    base: Any
    if source.revision and not source.adapter:
        base = source.name
    else:
        base = header.get("base_model") or (source.root.name if source.root.revision else None)
        if not header.get("license") and isinstance(base, str):
            header = _read_card(hub.fetch_file(base, "README.md", None)).data.to_dict()
    return {key: value for key, value in header.items() if key.startswith("license")} | {"base_model": base}


def _read_card(path: Path | None) -> ModelCard:
    """Return the card at `path`. It is empty if there is none, or if it cannot be read."""
    if path:
        with suppress(Exception):  # someone else's card is never worth failing for
            return ModelCard(path.read_text(encoding="utf-8"), ignore_metadata_errors=True)
    return ModelCard("---\n{}\n---\n")


def _usage(model: ModelSource, name: str, code: str) -> list[str]:
    """Return the section on how to use the model, and what its rewards mean. `code` is for a reward model."""
    metadata = model.metadata
    if metadata.judge:
        path = f"./{name}" if name.startswith("-") else name
        return ["## Usage", _JUDGE_USAGE.format(name=shlex.quote(printable(path)))]
    if not model.has_head:
        return ["## Usage", _POLICY_USAGE.format(name=repr(name))]
    trust = ", trust_remote_code=True" if any(model.folder.glob("*.py")) else ""
    bias = f" + {metadata.bias!r}  # the head's bias, which this class cannot hold" if metadata.bias else ""
    meaning = ["A higher reward means a better response. Rewards can be compared between responses to one prompt."]
    if metadata.principle:
        meaning.append(f"The model is asked whether the response meets the principle {as_code(metadata.principle)}.")
        meaning.append("In `RewardModel.load`, `principle=` asks about another.")
    if metadata.reward_mean is not None and metadata.reward_deviation:
        meaning.append(
            f"On its validation data the rewards have mean {metadata.reward_mean:.6g} and standard deviation "
            f"{metadata.reward_deviation:.6g}. To normalise a reward, subtract the first and divide by the second."
        )
    code = code.format(name=repr(name), conversation=_CONVERSATION, trust=trust, bias=bias)
    return ["## Usage", " ".join(meaning), code]


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
