"""A language model grades a response from 1 to 5, by a rubric."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reward_recipes.chat.messages import Conversation, text_of
from reward_recipes.clients.cache import CallCache
from reward_recipes.clients.generator import Generator, Reply
from reward_recipes.clients.sampling import sample
from reward_recipes.errors import UserError
from reward_recipes.storage.settings import read_text

TRIAL = 8  # calls that show whether the judge has room to answer, before the rest are made
REMINDER = "That has no grade that I can read. Reply with one line, `Grade: N`, where N is a whole number from 1 to 5."
_COLON = r"""["*_`]*\s*[:=][\s"*_`\[]{0,12}"""
_LINE_START = r"""^[ \t*_`#{"-]{0,12}(?:final |overall )?"""
# A label counts at the start of a line or at the very end, where it is no quotation. Other words only without `grade`.
_LABELS = [
    re.compile(rf"{_LINE_START}grade{_COLON}|(?<![\"'\w])grade{_COLON}(?=[\d/ *\].]{{1,12}}\Z)", re.I | re.M),
    re.compile(rf"{_LINE_START}(?:score|rating){_COLON}", re.I | re.M),
]
# Not the start of 10, 4.5, 3-4, 1 to 5 or 4/10.
_GRADE = r"([1-5])(?:\.0)?(?:[*( ]*(?:/|out of) *5)?(?![.,]?\d|\w|[*( ]{0,4}(?:[-–/]|to|or|out of) *\d)"


@dataclass(frozen=True)
class Judge:
    name: str
    generator: Generator
    rubric: str
    attempts: int

    def grades(self, cache: CallCache, conversations: Sequence[Conversation]) -> list[int | None]:
        """Return each grade, or None if no attempt gave a readable one. A retry shows the judge its own reply."""
        grades: list[int | None] = [None] * len(conversations)
        asking = {
            index: [{"role": "user", "content": self._filled(turns)}] for index, turns in enumerate(conversations)
        }
        for attempt in range(self.attempts):
            requests = [(messages, 0) for messages in asking.values()]
            if self.generator.url and not attempt:
                self._sample(cache, requests[:TRIAL], is_first=True)
            replies = self._sample(cache, requests, is_first=not attempt)
            for (index, messages), reply in zip(list(asking.items()), replies, strict=True):
                grades[index] = read_grade(reply) if reply else None
                if reply is None or reply.pending or grades[index] or _has_no_answer(reply):
                    del asking[index]
                else:
                    messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": REMINDER}]
            if not asking:
                break
        return grades

    def _sample(self, cache: CallCache, requests: list[tuple[Any, int]], is_first: bool) -> list[Reply | None]:
        replies = sample(cache, self.name, self.generator, requests)
        still_thinking = sum(_has_no_answer(reply) and not reply.cut_off_by for reply in replies if reply)
        if is_first and 2 * still_thinking > len(replies):
            raise UserError(
                f"The judge {self.generator.model} ran out of tokens while still reasoning, in {still_thinking} of "
                f"{len(replies)} calls. Raise its `max_tokens`, or lower its reasoning effort under `extra`."
            )
        return replies

    def _filled(self, conversation: Conversation) -> str:
        """Fill in the rubric in one pass, so that braces in a prompt stay text."""
        *prompt, response = conversation
        turns = "\n\n".join(f"{message['role'].capitalize()}: {text_of([message])}" for message in prompt)
        values = {"conversation": turns, "response": text_of([response])}
        return re.sub(r"\{(conversation|response)\}", lambda match: values[match[1]], self.rubric)


def _has_no_answer(reply: Reply) -> bool:
    """Whether it was cut off before any answer. Asking again would only be cut off again."""
    return not reply.finished and not reply.with_reasoning_apart().text.strip()


def read_rubric(path: Path) -> str:
    text = read_text(path).replace("\r\n", "\n").strip()
    if absent := [name for name in ("{conversation}", "{response}") if name not in text]:
        raise UserError(f"The rubric {path} lacks {absent[0]}. Put that where the judge should read it.")
    return text


def read_grade(reply: Reply) -> int | None:
    """Return the last `Grade: N`, or a lone N. From a reply that was cut off, take only a complete first line."""
    text = reply.with_reasoning_apart().text.rpartition("</think>")[2].strip(" \t\r\n*`#")
    labels = list(_LABELS[0].finditer(text)) or list(_LABELS[1].finditer(text))
    grade = None
    if labels:
        rest = text[labels[-1].end() :]
        is_complete_first_line = labels[-1].start() == 0 and "\n" in rest
        if reply.finished or is_complete_first_line:
            grade = re.match(_GRADE, rest)
    elif reply.finished:
        grade = re.fullmatch(rf"\[*{_GRADE}\]*\.?", text)
    return int(grade[1]) if grade else None
