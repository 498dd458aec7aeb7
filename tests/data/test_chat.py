"""Messages: which are malformed, and how other programs' spellings are read."""

import pytest
from families import real_template, tokenizer_for
from runs import write_rows

from reward_recipes import UserError
from reward_recipes.chat.messages import normalize_messages
from reward_recipes.data import read_pairs
from reward_recipes.data.layouts.cells import as_messages

CALL = {"type": "function", "function": {"name": "tide", "arguments": {"pier": 1}}}
MALFORMED = [
    *({"tool_calls": calls} for calls in (5, "x", True, 0, {"name": "tide"}, [5], ["x"], [{}], [{"function": 5}])),
    {"tool_calls": [CALL, {"function": {"name": 7}}]},
    {"function_call": "x"},
    {"content": 5},
    {"content": {"text": "Hi"}},
    {"content": [5]},
    {"role": None},
    {"role": ["user"]},
    {"reasoning_content": 5},
    {"content": None, "refusal": ["No"]},
]


@pytest.mark.parametrize("fault", MALFORMED, ids=str)
def test_a_malformed_message_is_refused_with_its_place(fault):
    with pytest.raises(UserError, match=r"^Row 3: "):
        normalize_messages([{"role": "assistant", "content": "Hi"} | fault], "Row 3")


def test_blocks_that_keep_everything_under_value():
    blocks = {"reasoning": "Hm.", "text": "Wait.", "tool_call": '{"name": "tide", "arguments": {"pier": 1}}'}
    message = {"role": "assistant", "content": [{"type": kind, "value": text} for kind, text in blocks.items()]}
    expected = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [CALL]}
    assert normalize_messages([message]) == [expected]
    with pytest.raises(UserError, match="Images are not supported"):
        normalize_messages([{"role": "user", "content": [{"type": "image_url", "value": "a.png"}]}])


CONVERSATION = [
    {"role": "user", "content": "Is it far?\nBe brief."},
    {"role": "assistant", "content": "Ten miles."},
    {"role": "user", "content": "And back?"},
]
READABLE = ["qwen3", "llama3", "llama3_1", "gemma", "gemma3", "phi3", "phi4", "mistral", "deepseek_r1_distill"]


@pytest.mark.parametrize(
    "name", [*READABLE, "qwen2_5", "smollm2", "gemma4", "glm4moe", "cohere", "gptoss", "deepseekv3"]
)
def test_text_from_a_real_template_becomes_its_messages_again_or_is_refused(tmp_path, name):
    tokenizer = tokenizer_for(real_template(name))
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    sides = {"chosen": "Also ten.", "rejected": "Ask Bo."}
    row = {
        side: tokenizer.apply_chat_template([*CONVERSATION, {"role": "assistant", "content": text}], tokenize=False)
        for side, text in sides.items()
    }
    prompt = tokenizer.apply_chat_template(CONVERSATION, tokenize=False, add_generation_prompt=True)
    for record in (row, {"prompt": prompt, **{side: f"{text}</s>" for side, text in sides.items()}}):
        try:
            (pair,), _ = read_pairs(write_rows(tmp_path / "rows.jsonl", [record]))
        except UserError as error:
            assert name not in READABLE or "<think>" in prompt, error
            continue
        assert [turn for turn in pair["prompt"] if turn["role"] != "system"] == CONVERSATION
        assert {side: pair[side][0]["content"] for side in sides} == sides


@pytest.mark.parametrize("text", ["What does <|im_start|>user do?", "[INST] is Llama's marker", "<s>Old</s> new"])
def test_text_about_markers_stays_text(text):
    assert as_messages(text, "user", "here") == [{"role": "user", "content": text}]


def test_ms_swifts_calls_of_one_turn_become_one_message():
    call = {"role": "tool_call", "content": '{"name": "tide", "arguments": {"pier": 1}}'}
    turns = [{"role": "assistant", "content": "Wait."}, call, call, {"role": "tool_response", "content": "09:00"}]
    assert as_messages(turns, "user", "here") == [
        {"role": "assistant", "content": "Wait.", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "09:00"},
    ]
