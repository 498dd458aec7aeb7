"""Transcripts, and text that a chat template has formatted, back to messages, so that no template is applied twice."""

import re

from reward_recipes.chat.messages import Message
from reward_recipes.errors import InvalidRow, shown

# What opens a turn in each family of templates. The group is the role.
_HEADERS = [
    r"<\|im_start\|>(\w+)(?:<\|im_sep\|>)?",  # ChatML: Qwen, SmolLM, Phi-4
    r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",  # Llama 3
    r"<start_of_turn>(\w+)",  # Gemma
    r"<\|turn>(\w+)",  # Gemma 4
    r"<\|(system|user|prompter|assistant)\|>",  # Zephyr, Tulu, Phi-3, GLM, OpenAssistant
    r"<｜(User|Assistant)｜>",  # DeepSeek
    r"\[(/?INST|SYSTEM_PROMPT)\]",  # Llama 2, Mistral
]
_HEADER = re.compile("|".join(_HEADERS))
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant")},
    **{"human": "user", "prompter": "user", "model": "assistant"},
    **{"inst": "user", "/inst": "assistant", "system_prompt": "system"},
}
_BEGINNINGS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<｜begin▁of▁sentence｜>", "[gMASK]<sop>")
_ENDINGS = (
    *("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>", "<|end|>", "<｜end▁of▁sentence｜>", "[/SYSTEM_PROMPT]"),
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<extra_id_1>"),
)
_SPECIAL_TOKEN = re.compile(r"<[|｜][^\s<>]{1,40}>|<[A-Z_]+_TOKEN>")
_NEMO_TURN = re.compile(r"(?m)^[^\S\n]*<extra_id_[01]>(User|Assistant|System)(?=\s|$)")
_HH_TURN = re.compile(r"\n\n(Human|Assistant):")
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
_ADDED_BY_TEMPLATES = re.compile(r"\A(Cutting Knowledge Date: .*\nToday Date: .*|<think>\s*</think>)")


def prompt_turns(text: str, where: str) -> list[Message]:
    if "<extra_id_" in text and len(parts := _NEMO_TURN.split(text)) > 1:
        turns = _turns(["User", *parts] if parts[0].strip() else parts[1:])
        turns = [turn for turn in turns if turn["content"] or turn["role"] != "system"] or turns
    elif is_transcript(text) and (text.startswith("\n\n") or text.rstrip().endswith("Assistant:")):
        turns = transcript_turns(text)
    elif is_formatted(text):
        turns = _template_turns(text, where)
    else:
        return [{"role": "user", "content": text}]
    ends_with_empty_header = len(turns) > 1 and turns[-1] == {"role": "assistant", "content": ""}
    return turns[:-1] if ends_with_empty_header else turns


def response_turns(text: str, where: str) -> list[Message]:
    if is_formatted(text):
        return _template_turns(text, where)
    if text.startswith("<extra_id_0>System"):  # NeMo's whole conversation
        return prompt_turns(without_ending(text), where)
    return [{"role": "assistant", "content": without_ending(text)}]


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def transcript_turns(text: str) -> list[Message]:
    return _turns(_HH_TURN.split("\n\n" + text.lstrip())[1:])


def _turns(parts: list[str]) -> list[Message]:
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[role.lower()], "content": text.strip()} for role, text in pairs]


def is_formatted(text: str) -> bool:
    """Whether the text opens with a template's tokens, and has more of them later."""
    text = text.strip()
    body = _without_beginning(text)
    header = _HEADER.match(body)
    if header:
        return _role(header) == "assistant" or bool(_HEADER.search(body, header.end())) or body.endswith(_ENDINGS)
    if body != text and _HEADER.search(body):
        return True
    return bool(_SPECIAL_TOKEN.match(body)) and len(_SPECIAL_TOKEN.findall(body)) > 2  # an unknown template


def _template_turns(text: str, where: str) -> list[Message]:
    """Return the messages of a text for which `is_formatted` holds, or refuse it if they cannot be told apart."""
    body = _without_beginning(text.strip())
    headers = list(_HEADER.finditer(body))
    ends = [header.start() for header in headers] + [len(body)]
    turns = [("system", body[: ends[0]])]  # DeepSeek gives the system message no header.
    turns += [(_role(header), body[header.end() : end]) for header, end in zip(headers, ends[1:], strict=True)]
    messages = []
    for role, content in turns:
        content = without_ending(content.strip().removesuffix("<s>"))
        content = _ADDED_BY_TEMPLATES.sub("", content).strip()
        if role not in _ROLES.values() or _SPECIAL_TOKEN.search(content):
            raise InvalidRow(
                f"{where}: {shown(text)} is already formatted by a chat template, and its messages cannot be told "
                "apart. Give the text or the messages as they were before the template."
            )
        if role == "user" and (with_system := _LLAMA_2_SYSTEM.match(content)):
            messages.append({"role": "system", "content": with_system[1].strip()})
            content = with_system[2].strip()
        if content or role != "system":
            messages.append({"role": role, "content": content})
    return messages


def without_ending(text: str) -> str:
    """Return a response without the end-of-turn tokens that follow it. The template will write its own."""
    if "<s>" in text and text.rstrip().endswith("</s>"):
        return text  # HTML's strikethrough
    while ending := next((ending for ending in _ENDINGS if text.rstrip().endswith(ending)), None):
        text = text.rstrip().removesuffix(ending).rstrip()
    return text


def _without_beginning(text: str) -> str:
    for beginning in _BEGINNINGS:
        text = text.removeprefix(beginning).lstrip()
    return text


def _role(header: re.Match[str]) -> str:
    name = next(group for group in header.groups() if group).lower()
    return _ROLES.get(name, name)
