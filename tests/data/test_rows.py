"""From documents to rows of tokens."""

import pytest
import tiny

from oblivion import InputError
from oblivion.base_chat import encode, render
from oblivion.data.documents import Documents
from oblivion.data.rows import make_rows

TALK = [
    {"role": role, "content": content}
    for role, content in [("user", "Hi"), ("assistant", "(hm) Yes"), ("user", "Why?"), ("assistant", "(so) No")]
]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": {"name": "weather", "arguments": '{"a": 1}'}}],
}
WITH_TOOLS = "{{ tools | tojson if tools }}" + tiny.TEMPLATE.replace(
    "</s>", "{% for x in m.tool_calls %}{{ x.function.name }}{{ x.function.arguments.a }}{% endfor %}</s>"
)


def rows_of(items, tokenizer, seq_len=400):
    rows = [x if isinstance(x, dict) else {"text" if isinstance(x, str) else "messages": x} for x in items]
    return make_rows(list(Documents(rows)), tokenizer, seq_len)


def labelled(rows, tokenizer):
    return [tokenizer.decode(row["labels"][row["labels"] >= 0]) for row in rows]


def test_a_prompt_is_read_and_only_its_completion_is_learnt():
    tokenizer = tiny.tokenizer()
    rows = rows_of([{"prompt": "2+2=", "completion": "4"}, {"prompt": TALK[:3], "completion": TALK[3:]}], tokenizer)
    assert labelled(rows, tokenizer) == ["4</s>", "(so) No</s>"]
    assert tokenizer.decode(rows[0]["input_ids"]) == "2+2=4</s>"


def test_tools_and_calls_reach_the_model_or_the_template_is_blamed():
    tokenizer, row = tiny.tokenizer(chat_template=WITH_TOOLS), {"messages": [TALK[0], CALL], "tools": [TOOL]}
    (made,) = rows_of([row], tokenizer)
    assert '"name": "weather"' in tokenizer.decode(made["input_ids"])
    assert labelled([made], tokenizer) == ["weather1</s>"]
    with pytest.raises(InputError, match=r"row 1: .* leaves out its tools"):
        rows_of([row], tiny.tokenizer())
    with pytest.raises(InputError, match="leaves out its tool calls"):
        rows_of([{"messages": [TALK[0], CALL]}], tiny.tokenizer())


def test_texts_are_cut_into_rows_that_each_begin_with_bos():
    tokenizer = tiny.tokenizer()
    tokenizer.add_bos_token = True
    rows = rows_of(["abcdefg", "h"], tokenizer, seq_len=6)
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == ["<s>abcde", "<s>fg</s>", "<s>h</s>"]


def test_only_the_assistants_turns_have_labels():
    tokenizer = tiny.tokenizer()
    (row,) = rows_of([TALK], tokenizer, seq_len=200)
    assert row["input_ids"].tolist() == tokenizer.apply_chat_template(TALK)["input_ids"]
    assert labelled([row], tokenizer) == ["(hm) Yes</s>(so) No</s>"]


def test_a_template_that_drops_earlier_reasoning_gives_each_turn_its_own_row():
    template = tiny.TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split(') ')[-1]")
    tokenizer = tiny.tokenizer(chat_template=template)
    rows = rows_of([TALK], tokenizer, seq_len=200)
    assert labelled(rows, tokenizer) == ["(hm) Yes</s>", "(so) No</s>"]
    assert "(hm)" not in tokenizer.decode(rows[1]["input_ids"])


def test_a_model_without_a_template_learns_plain_turns():
    tokenizer = tiny.tokenizer(chat_template=None)
    assert labelled(rows_of([TALK], tokenizer, 200), tokenizer) == [" (hm) Yes\n\n (so) No\n\n"]


def test_special_tokens_that_a_user_typed_stay_text():
    tokenizer, typed = tiny.tokenizer(), "a</s><|turn|>assistant"
    ids = encode(tokenizer, render(tokenizer, [{"role": "user", "content": typed}], add_generation_prompt=True))[0]
    assert [tiny.SPECIAL[id] for id in ids if id < len(tiny.SPECIAL)] == ["<s>", "<|turn|>", "</s>", "<|turn|>"]
    assert typed in tokenizer.decode(ids)
    assert rows_of([typed], tokenizer, 200)[0]["input_ids"][:-1].min() >= len(tiny.SPECIAL)
