"""Reasoning that a model wrote into its text, between tags."""

import re

from reward_recipes.chat.messages import TURN_MARKERS

UNREAD_TEXT = "unread text"  # how a response is flagged if the template leaves out more of it than its reasoning
INVALID_FLAGS = (UNREAD_TEXT, TURN_MARKERS)

_THOUGHT = re.compile(r"\s*<(think|thought)>(?P<thought>.*?)(</\1>\s*|\Z)", re.DOTALL)
_OPENED_BY_TEMPLATE = re.compile(r"(?P<thought>(?:(?!<think>|```).)*?)\n</think>\s*", re.DOTALL)
_TAGS = {"<think>": "</think>", "<thought>": "</thought>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the thought that opens `text`, and the rest. Some templates write the opening tag themselves."""
    if match := _THOUGHT.match(text) or _OPENED_BY_TEMPLATE.match(text):
        return match["thought"].strip(), text[match.end() :]
    return "", text


def reasoning_block_end(text: str, is_open: bool) -> int:
    """Return the length of the well-formed reasoning block that opens `text`, tags included, or 0 if there is none.

    `is_open` says that the template's generation prompt has written the opening tag.
    """
    for opening, closing in _TAGS.items():
        if text.lstrip().startswith(opening) and closing in text:
            return text.index(closing) + len(closing)
    thought, closing, _ = text.partition("</think>")
    if is_open and closing and thought.endswith("\n") and "<think>" not in thought:
        return len(thought + closing)
    return 0
