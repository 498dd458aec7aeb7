"""Chat templates: the built-in ones, what we fix in any of them, and the spellings that each one reads."""

import datetime
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from reward_recipes.chat.messages import REASONING_KEYS, Message
from reward_recipes.errors import UserError

# For models that have none. An encoder gets [CLS] and [SEP]; the closing line keeps a pad token from ending the text.
PLAIN_TEMPLATE = (
    "{{ cls_token or bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}{{ sep_token or eos_token or '' }}"
    "{{ '' if sep_token else '\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# The same, with every part that a message can have. A trained model keeps its template, so `plain` cannot change.
PLAIN_FULL_TEMPLATE = (
    "{% set end = sep_token or (eos_token or '') + '\\n' %}{{ cls_token or bos_token or '' }}"
    "{% if tools %}Tools: {{ tools | tojson }}{{ end }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.reasoning_content %} <think>{{ message.reasoning_content }}</think>{% endif %} {{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ end }}{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
BUILT_IN = {"plain": PLAIN_TEMPLATE, "plain_full": PLAIN_FULL_TEMPLATE}
FIXED_DATE = datetime.datetime(2024, 7, 26)  # the date that Llama 3.1's template prints
RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)  # a template is a program
PRINCIPLE_END = "{#- principle #}"  # closes the lines with which an export's template asks about its principle
_KWARGS_END = "{#- chat_template_kwargs #}"
_PAIR_MARK = "{#- question and answer #}"
_QUESTION, _ANSWER = "Is it far?", "Ten miles"
ASKED: Message = {"role": "user", "content": "Well?"}
ANSWERED: Message = {"role": "assistant", "content": "Yes."}


def fix_date(template: str) -> str:
    call = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
    fixed = call.sub(lambda match: f"{match[1]}{FIXED_DATE.strftime(match[2])}{match[1]}", template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise UserError("The chat template prints the date (strftime_now) in a way that cannot be fixed. Give another.")
    return fixed


def ending_as_openrlhf(template: str) -> str:
    """Return a template that ends a conversation as OpenRLHF does when it trains a reward model: on the EOS."""
    return (
        "{% set rendered %}" + template.removesuffix("\n") + "{% endset %}"
        "{% set text = rendered.rstrip('\\n') %}"
        "{{ rendered if add_generation_prompt else text if text.endswith(eos_token) else text ~ ' ' ~ eos_token }}"
    )


def concatenating_template(tokenizer: Any) -> str:
    """Return the template of a model that TRL trained on plain text: the prompt, the response and the EOS, joined."""
    plain = tokenizer.encode(_ANSWER, add_special_tokens=False)
    wrapped = tokenizer.encode(_ANSWER)
    start = wrapped.index(plain[0])
    added = wrapped[:start], wrapped[start + len(plain) :]  # the special tokens that the tokenizer puts around any text
    before, after = (json.dumps("".join(tokenizer.convert_ids_to_tokens(ids))) for ids in added)
    eos = json.dumps(tokenizer.eos_token or "")
    return (
        "{% set text = messages | map(attribute='content') | join %}"
        f"{{{{ {before} ~ text }}}}"
        f"{{% if not add_generation_prompt %}}{{{{ ('' if text.endswith({eos}) else {eos}) ~ {after} }}}}{{% endif %}}"
    )


def bind_kwargs(template: str, kwargs: dict[str, Any]) -> str:
    """Write `kwargs` into the template, in place of any earlier ones, so that every program that loads it has them."""
    settings = "".join(f"{{%- set {name} = {value!r} %}}" for name, value in kwargs.items())
    return f"{settings}{_KWARGS_END}{template.rpartition(_KWARGS_END)[2]}"


@dataclass(frozen=True)
class Dialect:
    """Where a template departs from the usual form of a message."""

    reasoning_key: str = REASONING_KEYS[0]
    arguments_as_text: bool = False
    developer_role: str = "developer"

    def spell(self, message: Message) -> Message:
        if message.get("role") == "developer":
            message = message | {"role": self.developer_role}
        if message.get("reasoning_content"):
            message = message | {self.reasoning_key: message["reasoning_content"]}
        if self.arguments_as_text and isinstance(message.get("tool_calls"), list):
            message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
        return message


def shows(template: str, *messages: Message) -> bool:
    """Whether the template renders these messages, and keeps the word "Ostend" that one of their parts holds."""
    try:
        rendered, _ = render_jinja_template([list(messages)], chat_template=template, bos_token="", eos_token="")
    except RENDER_ERRORS:
        return False
    return "Ostend" in rendered[0]


@lru_cache
def dialect_of(template: str) -> Dialect:
    """Find the spellings that a template reads, by rendering one message in each of them."""
    call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Ostend"}}}
    as_object = shows(template, ASKED, ANSWERED | {"content": "", "tool_calls": [call]})
    as_text = shows(template, ASKED, ANSWERED | {"content": "", "tool_calls": [_with_text_arguments(call)]})
    key = next((key for key in REASONING_KEYS if shows(template, ASKED, ANSWERED | {key: "Ostend"})), REASONING_KEYS[0])
    role = "developer" if shows(template, {"role": "developer", "content": "Ostend"}, ASKED, ANSWERED) else "system"
    return Dialect(key, as_text and not as_object, role)


def _with_text_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": dict(arguments)} as function}:
            return call | {"function": function | {"arguments": json.dumps(arguments, ensure_ascii=False)}}
    return call


def pair_template(tokenizer: Any) -> str:
    """Return the template that gives the tokens of `tokenizer(question, answer)`, on which some encoders train.

    The answer is the last message, and the question is all the others.
    """
    ids = tokenizer(_QUESTION, _ANSWER)["input_ids"]
    runs = [""]  # the special tokens before, between and after the two texts
    for token in ids:
        if token in tokenizer.all_special_ids and token != tokenizer.unk_token_id:
            runs[-1] += tokenizer.convert_ids_to_tokens(token)
        elif runs[-1]:
            runs.append("")
    text = f"{runs[0]}{_QUESTION}{runs[1]}{_ANSWER}{runs[2]}" if len(runs) == 3 else ""
    if tokenizer(text, add_special_tokens=False)["input_ids"] != ids:
        raise UserError(f"`pair` cannot reproduce how {tokenizer.name_or_path} encodes two texts. Try `plain`.")
    before, between, after = map(json.dumps, runs)
    question = "messages[:-1] | map(attribute='content') | join('\\n\\n')"
    return f"{_PAIR_MARK}{{{{ {before} ~ ({question}) ~ {between} ~ messages[-1].content ~ {after} }}}}"


def encodes_pairs(tokenizer: Any) -> bool:
    return _PAIR_MARK in str(tokenizer.chat_template)


def mark_second_segment(model: Any, tokenizer: Any) -> None:
    """With that template, give the tokens after the first separator type 1, if the tokenizer would."""
    if not encodes_pairs(tokenizer) or 1 not in tokenizer(_QUESTION, _ANSWER).get("token_type_ids", ()):
        return

    def add_types(_: Any, arguments: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        ids: torch.Tensor = arguments[0] if arguments else inputs["input_ids"]
        separators = (ids == tokenizer.sep_token_id).long()
        return arguments, inputs | {"token_type_ids": (separators.cumsum(dim=1) > separators).long()}

    model.base_model.register_forward_pre_hook(add_types, with_kwargs=True)
