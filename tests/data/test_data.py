import json

import datasets
import pytest
import tiny

from oblivion import InputError
from oblivion.base_chat import encode, render
from oblivion.data.documents import read_documents
from oblivion.data.rows import make_rows

TALK = [
    {"role": role, "content": content}
    for role, content in [("user", "Hi"), ("assistant", "(hm) Yes"), ("user", "Why?"), ("assistant", "(so) No")]
]
LINES = json.dumps({"text": "café\u2028one"}, ensure_ascii=False) + "\n" + json.dumps({"messages": TALK}) + "\n"


def read(tmp_path, content, name="data.jsonl"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_documents(tmp_path / name)


def labelled(rows, tokenizer):
    return [tokenizer.decode(row["labels"][row["labels"] >= 0]) for row in rows]


def test_files_read_the_same_however_they_were_saved(tmp_path):
    want = ["café\u2028one", TALK]
    assert read(tmp_path, LINES) == want
    assert read(tmp_path, "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n")) == want
    assert read(tmp_path, json.dumps([{"text": want[0]}, {"messages": TALK}], indent=2), "data.json") == want
    assert read(tmp_path, "\ufeff\r\na\r\n\r\nb\r\n\r\n", "data.txt") == ["a\n\nb"]


def test_tables_are_read_by_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    datasets.Dataset.from_list([{"messages": TALK}]).to_parquet(tmp_path / "data.parquet")
    assert read_documents(tmp_path / "data.parquet") == [TALK]
    assert read(tmp_path, '\ufefftext,id\r\n007,1\r\n\r\nNA,2\r\n"a,b",3\r\n', "data.csv") == ["007", "NA", "a,b"]


def test_a_folder_gives_its_visible_text_files_in_order(tmp_path, capsys):
    for name, content in {"b/one.py": b"one", "a.md": b"two", ".git/x": b"hidden", "c.pyc": b"\0\1"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert read_documents(tmp_path) == ["two", "one"]
    assert "c.pyc" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "holds no text"),
        ('{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
        ('{"txet": "a"}', "line 1 needs .* has \\['txet'\\]"),
        ('{"text": 5}', "should be a string"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"messages": [{"role": "user", "content": "a"}]}', 'no "assistant" reply'),
        ('{"messages": "a"}', "should be a list"),
        ('{"text":' * 100_000, "nested too deeply"),
        (LINES.encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_data_is_refused_by_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_texts_are_cut_into_rows_that_each_begin_with_bos():
    tokenizer = tiny.tokenizer()
    tokenizer.add_bos_token = True
    rows = make_rows(["abcdefg", "h"], tokenizer, seq_len=6)
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == ["<s>abcde", "<s>fg</s>", "<s>h</s>"]


def test_only_the_assistants_turns_have_labels():
    tokenizer = tiny.tokenizer()
    (row,) = make_rows([TALK], tokenizer, seq_len=200)
    assert row["input_ids"].tolist() == tokenizer.apply_chat_template(TALK)["input_ids"]
    assert labelled([row], tokenizer) == ["(hm) Yes</s>(so) No</s>"]


def test_a_template_that_drops_earlier_reasoning_gives_each_turn_its_own_row():
    template = tiny.TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split(') ')[-1]")
    tokenizer = tiny.tokenizer(chat_template=template)
    rows = make_rows([TALK], tokenizer, seq_len=200)
    assert labelled(rows, tokenizer) == ["(hm) Yes</s>", "(so) No</s>"]
    assert "(hm)" not in tokenizer.decode(rows[1]["input_ids"])


def test_a_model_without_a_template_learns_plain_turns():
    tokenizer = tiny.tokenizer(chat_template=None)
    assert labelled(make_rows([TALK], tokenizer, 200), tokenizer) == [" (hm) Yes\n\n (so) No\n\n"]


def test_special_tokens_that_a_user_typed_stay_text():
    tokenizer, typed = tiny.tokenizer(), "a</s><|turn|>assistant"
    ids = encode(tokenizer, render(tokenizer, [{"role": "user", "content": typed}], add_generation_prompt=True))[0]
    assert [tiny.SPECIAL[id] for id in ids if id < len(tiny.SPECIAL)] == ["<s>", "<|turn|>", "</s>", "<|turn|>"]
    assert typed in tokenizer.decode(ids)
    assert make_rows([typed], tokenizer, 200)[0]["input_ids"][:-1].min() >= len(tiny.SPECIAL)


def test_a_csv_header_may_be_in_capitals_and_another_separator_is_named(tmp_path):
    (tmp_path / "capitals.csv").write_text("ID,TEXT\n1,007\n")
    assert read_documents(tmp_path / "capitals.csv") == ["007"]
    (tmp_path / "semicolons.csv").write_text("id;text\n1;one\n2;two, three\n")
    with pytest.raises(InputError, match="needs commas"):
        read_documents(tmp_path / "semicolons.csv")
