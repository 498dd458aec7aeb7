"""OpenRLHF's queries back to conversations, so that they get the reward that /score gives.

A query is the policy's prompt and response, decoded together. The prompt is in the policy's chat template, and its
start may have been cut. `prompts` holds it whole, which also shows where the response begins.

No template is described here. Its fixed parts are found by rendering a few messages and keeping what lies between.
"""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import trl
from transformers.utils.chat_template_utils import render_jinja_template

from reward_recipes.chat.messages import REASONING_KEYS, Message
from reward_recipes.errors import UserError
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
_SHORTEST_OVERLAP = 8  # characters of a cut prompt, which must be left for it to be recognised
_TEMPLATED = re.compile(r"<[|｜]|[|｜]>|<\w+_of_\w+>|\[/?INST\]|^\W*(assistant|response)\W*\Z", re.I | re.M)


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
        text, is_finished = _without_stop(generated, stops, padding)
        if self.around_reasoning:
            before, after = self.around_reasoning
            if text.startswith(before):
                reasoning, _, answer = text.removeprefix(before).partition(after)
                return {"role": "assistant", "content": answer, "reasoning_content": reasoning}, is_finished
        opened_thought = re.search(r"<think>\s*\Z", self.header)
        text = opened_thought[0] + text if opened_thought else text.removeprefix(self.lead)
        return {"role": "assistant", "content": text}, is_finished


@dataclass(frozen=True)
class Query:
    prompt: list[Message]
    response: Message
    is_finished: bool  # whether the policy ended its turn
    markers: list[str]  # the tokens that divide turns in the policy's template
    is_foreign: bool  # whether that template is not the reward model's


class QueryReader:
    def __init__(self, tokenizer: Any, policy_tokenizer: Any = None) -> None:
        """Without the policy's tokenizer, a query may be in the reward model's template or in a well-known one."""
        self.reward_templates = _parts_of(tokenizer)
        self.templates = _parts_of(policy_tokenizer) if policy_tokenizer else self.reward_templates + _well_known()
        if not self.templates:
            raise UserError("--policy-template writes nothing between turns, so its text cannot be read back.")
        tokenizers = [each for each in (tokenizer, policy_tokenizer) if each]
        self.stops = [each.eos_token for each in tokenizers if each.eos_token]
        pads = [re.escape(each.pad_token) for each in tokenizers if each.pad_token]
        self.padding = f"(?:{'|'.join([*pads, _ANY_PAD, _ANY_EOS])})"  # matches a token that may pad a query

    def read(self, query: str, prompt: str | None) -> Query:
        leading_padding = re.compile(rf"\A{self.padding}+")
        query = leading_padding.sub("", query)
        prompt = prompt and leading_padding.sub("", prompt)
        generated = _after_prompt(query, prompt) if prompt else None
        if prompt and generated is not None:
            if reading := self._best([(template, prompt, generated) for template in self.templates]):
                return reading
            if not _TEMPLATED.search(prompt):  # a base model was given the user's words alone
                text, is_finished = _without_stop(generated, self.stops, self.padding)
                response = {"role": "assistant", "content": text}
                return Query([{"role": "user", "content": prompt}], response, is_finished, [], is_foreign=True)
        if reading := self._best(self._splits_at_a_header(query, prompt or "")):
            return reading
        raise UserError(
            f"its messages cannot be recovered. It begins {query[:60]!r}. Send its whole prompt in `prompts`, and "
            "name the policy to the server: `reward-recipes serve MODEL --policy-template POLICY`."
        )

    def _splits_at_a_header(self, query: str, prompt: str) -> list[tuple[TemplateParts, str, str]]:
        """Split a query at the header that ends its prompt. If nothing shows which that is, take the last."""
        counts = [len(template.header_ends(prompt)) for template in self.templates]
        # Other clients send the user's words alone, which stand between two of the template's tokens.
        question = prompt.strip() and re.search(rf"[>\]](\w+\n)?\s*{re.escape(prompt.strip())}\s*[<\[]", query)
        splits = []
        for template, count in zip(self.templates, counts, strict=True):
            ends = template.header_ends(query)
            if any(counts):
                ends = ends[:count] if len(ends) >= count else []
            elif question and question.end() <= max(ends, default=0):
                ends = [min(end for end in ends if end >= question.end())]
            if ends:
                splits.append((template, query[: ends[-1]], query[ends[-1] :]))
        return splits

    def _best(self, splits: list[tuple[TemplateParts, str, str]]) -> Query | None:
        """Read by the template that accounts for the most text. A default system message is then not the user's."""
        readings = []
        for template, prompt_text, generated in splits:
            prompt = template.read_prompt(prompt_text)
            is_foreign = template not in self.reward_templates
            if prompt is None:
                continue
            text = "".join(message["content"] for message in prompt)
            # Such tokens are left by a kind of turn that the template lacks. The model's own template writes them back.
            if is_foreign and any(marker in text for marker in template.markers):
                continue
            response, is_finished = template.read_response(generated, self.padding)
            query = Query(prompt, response, is_finished, template.markers, is_foreign)
            readings.append((len(text) + len(response["content"]), query))
        return min(readings, key=lambda reading: reading[0])[1] if readings else None


def _after_prompt(query: str, prompt: str) -> str | None:
    """Return what follows the prompt, or the end of it, with which the query begins."""
    query = query.lstrip("\N{REPLACEMENT CHARACTER}")  # the cut may have split a character
    for spelling in (prompt, unicodedata.normalize("NFC", prompt)):  # some tokenizers normalise
        tail = spelling[-_SHORTEST_OVERLAP:]
        end = len(spelling)
        while (start := query.rfind(tail, 0, end)) >= 0:
            end = start + len(tail)
            if spelling.endswith(query[:end]):
                return query[end:]
            end -= 1
    return None


def _without_bos(text: str) -> str:
    """Some models begin a text with their end-of-sequence token, which cannot be told from padding."""
    return _ANY_BOS.sub("", re.sub(rf"\A{_ANY_EOS}+", "", text))


def _without_stop(generated: str, stops: list[str], padding: str) -> tuple[str, bool]:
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


def _parts_of(tokenizer: Any) -> list[TemplateParts]:
    return _find_parts(partial(tokenizer.apply_chat_template, tokenize=False))


@cache
def _well_known() -> list[TemplateParts]:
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
