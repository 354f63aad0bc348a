"""Calls that a chat template writes are read back as they were given, in the format that was learnt from it."""

import json
from pathlib import Path

import pytest
import tiny
import trl

from oblivion.base_tool_calls import ToolCallFormat, text_head

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
FAMILIES = [
    *("llama3_1", "llama3_2", "mistral_medium_3_5", "qwen2_5", "qwen3", "qwen3_coder", "qwen3_coder_v2"),
    *("qwen3_5_think", "gemma4", "gemma4_v2", "gemma4_v10", "olmo3_instruct", "gptoss", "glm4moe", "glm4_7"),
    *("lfm2_v2", "muse_glimmer", "nemotron_3_nano"),
]
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}CALLS</s>{% endfor %}"
TURNS += "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
# In the manner of Mistral's earlier models: one list, with ids.
LISTED = TURNS.replace(
    "CALLS",
    "{% for c in m.tool_calls or [] %}{{ '[TOOL_CALLS] [' if loop.first else ', ' }}{{ (c.function | tojson)[:-1] }}"
    ', "id": "{{ c.id }}"}{{ "]" if loop.last }}{% endfor %}',
)
# In the manner of SmolLM3: it tells the model the format, and writes no calls.
INSTRUCTED = "{{ tools | tojson ~ ' Put JSON in <tool_call></tool_call>.' if tools }}" + TURNS.replace("CALLS", "")

ARGUMENTS = {
    "text": 'Zoë said "a, b: (c)" {twice}\n  indented',
    "digits": "007",
    "count": -3,
    "ratio": 2.5e-7,
    "flag": True,
    "items": [1, "two", {"three": None}],
}
TYPES = ["string", "string", "integer", "number", "boolean", "array"]
PROPERTIES = {key: {"type": kind, "description": "It."} for key, kind in zip(ARGUMENTS, TYPES, strict=True)}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It.", "parameters": parameters}}
    for name, parameters in [
        ("math.do_it", {"type": "object", "properties": PROPERTIES}),
        ("clock", {"type": "object", "properties": {}}),
    ]
]
CALLS = [{"name": "math.do_it", "arguments": ARGUMENTS}, {"name": "clock", "arguments": {}}]


def tokenizer_of(name):
    template = LISTED if name == "listed" else (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    return tiny.tokenizer(chat_template=template)


def written(tokenizer, calls):
    """The assistant's turn, as the template writes it."""
    calls = [{"type": "function", "id": "abcdef123", "function": call} for call in calls]
    messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    prompt = tokenizer.apply_chat_template(messages[:1], tools=TOOLS, tokenize=False, add_generation_prompt=True)
    text = tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)
    return text[len(prompt) :] if text.startswith(prompt) else text.rpartition("QUESTION")[2]


@pytest.mark.parametrize("name", [*FAMILIES, "listed"])
def test_calls_come_back_as_they_were_given(name):
    tokenizer = tokenizer_of(name)
    call_format = ToolCallFormat.of(tokenizer)
    assert (call_format.next_head is None) == name.startswith(("llama", "gptoss"))
    cases = [CALLS[:1], CALLS[1:]] if call_format.next_head is None else [CALLS[:1], CALLS, CALLS[::-1]]
    for calls in cases:
        text = written(tokenizer, calls)
        assert call_format.parse(text, TOOLS).calls == calls
    text = written(tokenizer, CALLS[:1])
    assert call_format.parse(text[: text.rindex("two")], TOOLS).calls == []
    assert call_format.parse("It is {not} a call.") == ("It is {not} a call.", [])


@pytest.mark.parametrize("name", ["gemma3", "llama3", "smollm2", "phi3"])
def test_a_template_without_calls_has_no_format(name):
    assert ToolCallFormat.of(tokenizer_of(name)) is None


def test_a_template_may_only_tell_the_model_the_format():
    call_format = ToolCallFormat.of(tiny.tokenizer(chat_template=INSTRUCTED))
    text = "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in CALLS)
    assert call_format.parse(f"Look. {text}</s>") == ("Look.", CALLS)
    assert call_format.parse(call_format.write(CALLS)) == ("", CALLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>{"arguments":{"a":"</tool_call>"},"name":"f"}</tool_call><tool_call>{"name'),
        ("qwen2_5", '<tool_call>\n{"name": "f", "arguments": "{\\"a\\": \\"</tool_call>\\"}"}\n</tool_call>'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": "</tool_call>"}}<|eom_id|>'),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[CALL_ID]abcdef123[ARGS]{"a": "</tool_call>"}'),
        ("olmo3_instruct", "<function_calls>f(a = '</tool_call>')</function_calls>"),
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":"</tool_call>"}<|call|>'),
    ],
)
def test_models_may_write_a_call_otherwise_than_their_template(name, text):
    calls = ToolCallFormat.of(tokenizer_of(name)).parse(text).calls
    assert calls == [{"name": "f", "arguments": {"a": "</tool_call>"}}]


def test_a_stream_holds_back_only_what_may_be_a_call():
    call_format = ToolCallFormat.of(tokenizer_of("qwen2_5"))
    assert [call_format.find_start(x) for x in ("a <b", "a<tool", 'a<tool_call>{"')] == [4, 1, 1]
    heads = [text_head(tokenizer_of(name)) for name in ("qwen3", "gptoss", "muse_glimmer")]
    assert heads == ["", "<|channel|>final<|message|>", " to=user<|message|>"]
