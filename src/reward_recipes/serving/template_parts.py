"""A chat template in reverse: from the text that it writes back to the messages.

No template is described here. Its fixed parts are found by rendering a few messages and keeping what lies between.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import trl
from transformers.utils.chat_template_utils import render_jinja_template

from reward_recipes.chat.spellings import REASONING_KEYS, Message
from reward_recipes.tokens.templates import PLAIN_TEMPLATE, RENDER_ERRORS

Render = Callable[..., str]
"""Takes messages, and a template's arguments by name."""

# A template does not say how its model spells these two tokens, so any usual spelling is taken.
_ANY_BOS = re.compile(r"\A(<s>|<[|｜]?(bos|begin.of.(text|sentence)|startoftext|BOS_TOKEN)[|｜]?>|〈\|EOS\|〉)+")
_ANY_EOS = r"(?:</s>|<eos>|<end_of_turn>|<[|｜][\w▁]{0,20}(?i:eos|eot|eom|end|return)[\w▁]{0,20}[|｜]>)"
_ANY_PAD = r"<[|｜]?[\w▁]{0,20}(?i:pad)[\w▁]{0,20}[|｜]>|<(?i:pad)>|<unk>|\[PAD\]"
_EOS = "\0"
_DATE = r"\d{4}-\d\d-\d\d|\d\d [A-Z][a-z]{2} \d{4}"
_TOKEN = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{4,}\]")
# As a default system message, this cannot be told from one that a data set holds.
_COMMON_SYSTEM = re.compile(r"[\n>]You are a helpful (AI )?assistant\.?<")


@dataclass(frozen=True)
class TemplateParts:
    """The fixed text of a template, by where it stands."""

    opening: str  # before the first user message, with any default system message
    around_system: tuple[str, str] | None  # in place of `opening`, if a system message is given
    before_assistant: str
    before_user: str
    header: str  # after the last user message: the generation prompt
    lead: str  # between the header and a response without reasoning
    around_reasoning: tuple[str, str] | None  # in place of `lead`, if reasoning has a channel of its own
    ending: str

    @property
    def markers(self) -> list[str]:
        """The tokens that divide turns."""
        return [token for token in _TOKEN.findall(self.before_assistant + self.before_user) if "think" not in token]

    def header_ends(self, text: str) -> list[int]:
        return [match.end() for match in _pattern(self.header).finditer(text)]

    def read_prompt(self, text: str) -> list[Message] | None:
        """Return the messages of a text that ends in the generation prompt, or None if it has another template."""
        text = _without_bos(text).rstrip(" ")
        header = re.compile(_pattern(self.header.rstrip(" ")).pattern + r"\Z").search(text, max(len(text) - 500, 0))
        if not header:
            return None
        text = text[: header.start()]
        if opening := _pattern(self.opening).match(text):
            return self._turns(text[opening.end() :])
        if self.around_system:
            before = _pattern(self.around_system[0]).match(text)
            after = before and _pattern(self.around_system[1]).search(text, before.end())
            if before and after:
                system = {"role": "system", "content": text[before.end() : after.start()]}
                return [system, *self._turns(text[after.end() :])]
        return None

    def _turns(self, text: str) -> list[Message]:
        messages: list[Message] = []
        role, start = "user", 0
        while True:
            divider = _pattern(self.before_assistant if role == "user" else self.before_user).search(text, start)
            messages.append({"role": role, "content": text[start : divider.start() if divider else None]})
            if not divider:
                return messages
            role, start = "assistant" if role == "user" else "user", divider.end()

    def read_response(self, generated: str, padding: str) -> tuple[Message, bool]:
        """Return what was generated after the header as a message, and whether the policy ended it."""
        # Some policies end their turn with the token that opens the user's.
        stops = [self.ending, self.ending.rstrip(), *_TOKEN.findall(self.before_user)[:1]]
        text, is_finished = without_stop(generated, stops, padding)
        if self.around_reasoning:
            before, after = self.around_reasoning
            if text.startswith(before):
                reasoning, _, answer = text.removeprefix(before).partition(after)
                return {"role": "assistant", "content": answer, "reasoning_content": reasoning}, is_finished
        opened_thought = re.search(r"<think>\s*\Z", self.header)
        text = opened_thought[0] + text if opened_thought else text.removeprefix(self.lead)
        return {"role": "assistant", "content": text}, is_finished


def _without_bos(text: str) -> str:
    """Some models begin a text with their end-of-sequence token, which cannot be told from padding."""
    return _ANY_BOS.sub("", re.sub(rf"\A{_ANY_EOS}+", "", text))


def any_padding(tokenizers: list[Any]) -> str:
    """Return a pattern for a token that may pad a query: one of these tokenizers', or any usual one."""
    declared = [re.escape(tokenizer.pad_token) for tokenizer in tokenizers if tokenizer.pad_token]
    return f"(?:{'|'.join([*declared, _ANY_PAD, _ANY_EOS])})"


def without_stop(generated: str, stops: list[str], padding: str) -> tuple[str, bool]:
    """Remove any padding, and the token with which the policy ended its turn. Say whether there was such a token."""
    any_stop = "|".join(_pattern(stop).pattern for stop in stops if stop.strip())
    end = len(generated)
    last_token = _match_at_end(padding, generated, end)
    while last_token and generated.endswith(last_token, 0, end):
        end -= len(last_token)
    stop = _match_at_end(any_stop, generated, end)
    is_finished = bool(stop or re.fullmatch(_ANY_EOS, last_token) or _match_at_end(any_stop, generated, len(generated)))
    return generated[: end - len(stop)], is_finished


def _match_at_end(pattern: str, text: str, end: int) -> str:
    match = re.compile(rf"(?:{pattern})\Z").search(text, max(end - 200, 0), end)
    return match[0] if match else ""


@cache
def _pattern(fixed_text: str) -> re.Pattern[str]:
    """Match a template's fixed text on any day, and with any end-of-sequence token."""
    between_dates = [_ANY_EOS.join(map(re.escape, part.split(_EOS))) for part in re.split(_DATE, fixed_text)]
    return re.compile(f"(?:{_DATE})".join(between_dates))


def parts_of(tokenizer: Any) -> list[TemplateParts]:
    return _find_parts(partial(tokenizer.apply_chat_template, tokenize=False))


@cache
def well_known_templates() -> list[TemplateParts]:
    """Return the parts of the model families whose templates TRL ships, and those of `User: ...` as plain text."""
    templates = _find_parts(partial(_render, PLAIN_TEMPLATE, ""))
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja")):
        if "training" not in path.stem:
            templates += _find_parts(partial(_render, path.read_text(encoding="utf-8"), _EOS))
    return [template for template in dict.fromkeys(templates) if not _COMMON_SYSTEM.search(template.opening)]


def _render(template: str, eos: str, messages: list[Message], **arguments: Any) -> str:
    return render_jinja_template([messages], chat_template=template, bos_token="", eos_token=eos, **arguments)[0][0]


def _find_parts(render: Render) -> list[TemplateParts]:
    """Return the parts for each generation prompt that the template can write."""
    system, question, answer = ({"role": role, "content": f"zq{role}qz"} for role in ("system", "user", "assistant"))
    turns = _fixed_text(render, [question, answer, question], 3, add_generation_prompt=True)
    finished = _fixed_text(render, [question, answer], 2)
    if not turns or not finished or not all(text.strip() for text in turns[1:]):
        return []
    opening, before_assistant, before_user, _ = turns
    _, before_response, ending = finished
    with_system = _fixed_text(render, [system, question], 2, add_generation_prompt=True)
    reasoned = _fixed_text(render, [question, answer | dict.fromkeys(REASONING_KEYS[:2], "zqthoughtqz")], 3)

    headers = {before_assistant}
    for arguments in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
        headers.update(_fixed_text(render, [question], 1, add_generation_prompt=True, **arguments)[1:])
    templates = []
    for header in sorted(headers):
        # Reasoning between <think> tags stays in the text, where `reward_function` finds it too.
        has_channel = reasoned and reasoned[1].startswith(header) and "</think>" not in reasoned[2]
        template = TemplateParts(
            opening=opening,
            around_system=(with_system[0], with_system[1]) if with_system else None,
            before_assistant=before_assistant,
            before_user=before_user,
            header=header,
            lead=before_response.removeprefix(header) if before_response.startswith(header) else "",
            around_reasoning=(reasoned[1].removeprefix(header), reasoned[2]) if has_channel else None,
            ending=ending,
        )
        templates.append(template)
    return templates


def _fixed_text(render: Render, messages: list[Message], placeholders: int, **arguments: Any) -> list[str]:
    """Return the text around the placeholders, or nothing if the template refuses the messages or drops a part."""
    try:
        parts = re.split(r"zq[a-z]+?qz", _without_bos(render(messages, **arguments)))
    except RENDER_ERRORS:
        return []
    return parts if len(parts) == placeholders + 1 else []
