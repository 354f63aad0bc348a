"""From documents to rows of tokens."""

import shutil

import omni
import pytest
import tiny
import transformers as tf
from tokenizers import AddedToken

import oblivion
from oblivion import InputError
from oblivion.base_chat import encode, encode_raw, render
from oblivion.checkpoints.loading import media_processor
from oblivion.checkpoints.source import Source
from oblivion.data.documents import Documents
from oblivion.data.packing import pack
from oblivion.data.rows import RowMaker, document_numbers, make_rows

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


def test_a_model_without_a_template_learns_plain_turns_that_end_with_eos():
    tokenizer = tiny.tokenizer(chat_template=None)
    assert labelled(rows_of([TALK], tokenizer, 200), tokenizer) == [" (hm) Yes</s>", " (so) No</s>"]


def test_special_tokens_that_a_user_typed_stay_text():
    tokenizer, typed = tiny.tokenizer(), "a</s><|turn|>assistant"
    ids = encode(tokenizer, render(tokenizer, [{"role": "user", "content": typed}], add_generation_prompt=True))[0]
    assert [tiny.SPECIAL[id] for id in ids if id < len(tiny.SPECIAL)] == ["<s>", "<|turn|>", "</s>", "<|turn|>"]
    assert typed in tokenizer.decode(ids)
    (row,) = rows_of([[TALK[0], {"role": "assistant", "content": typed}]], tokenizer)
    assert labelled([row], tokenizer) == [typed + "</s>"]
    assert [id for id in row["labels"].tolist() if 0 <= id < len(tiny.SPECIAL)] == [tokenizer.eos_token_id]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_text_in_the_chat_format_has_its_special_tokens_and_one_bos(adds_bos):
    tokenizer = tiny.tokenizer()
    tokenizer.add_bos_token = adds_bos
    text, want = tokenizer.apply_chat_template(TALK, tokenize=False), tokenizer.apply_chat_template(TALK)["input_ids"]
    assert encode_raw(tokenizer, text) == want
    assert encode_raw(tokenizer, "a</s>") == tokenizer("a</s>").input_ids
    whole, completed = rows_of([text, {"prompt": text[:-6], "completion": text[-6:]}], tokenizer)
    assert whole["input_ids"].tolist() == completed["input_ids"].tolist() == want
    assert labelled([completed], tokenizer) == ["No</s>"]


@pytest.mark.parametrize(
    ("reply", "lost"),
    [
        ({"content": "<think>Seven is odd.</think>Odd."}, "some text .* 'Seven is odd.'"),
        ({"content": "Odd.", "reasoning_content": "Seven is odd."}, "the reasoning .* 'Seven is odd.'"),
        ({"content": "", "tool_calls": CALL["tool_calls"] * 2}, "its tool calls, or some"),
    ],
)
def test_what_a_template_leaves_out_of_a_reply_is_refused(reply, lost):
    template = tiny.TEMPLATE.replace(
        "m.content", "m.tool_calls[0].function.name if m.tool_calls else m.content.split('</think>') | last"
    )
    with pytest.raises(InputError, match=f"row 1: .* leaves out {lost}"):
        rows_of([[TALK[0], {"role": "assistant", **reply}]], tiny.tokenizer(chat_template=template))


def test_a_reply_that_the_next_turns_marker_ends_learns_that_marker():
    tokenizer = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("</s>", ""))
    assert labelled(rows_of([TALK], tokenizer), tokenizer) == ["(hm) Yes<|turn|>(so) No<|turn|>"]


def test_a_stop_token_that_absorbs_white_space_is_learnt():
    tokenizer = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("</s>", "<|end|>\n"))
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True, special=True)])  # as Phi-3's does
    assert labelled(rows_of([TALK], tokenizer), tokenizer) == ["(hm) Yes<|end|>(so) No<|end|>"]


def maker_of(folder, seq_len=None, tokenizer=None, **changes):
    tiny.llama(**{"max_position_embeddings": 2048} | changes).save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return RowMaker(Source(folder), seq_len)


def chat_of(tokens):
    """A conversation of exactly so many tokens."""
    return {"messages": [{"role": "user", "content": "q" * (tokens - 21)}, {"role": "assistant", "content": "a"}]}


def lengths(rows):
    return [len(row["input_ids"]) for row in rows]


def test_by_default_only_plain_text_is_cut(tmp_path):
    rendered = tiny.tokenizer().apply_chat_template(chat_of(800)["messages"], tokenize=False)
    items = [chat_of(2048), {"prompt": "q" * 698, "completion": "a"}, {"text": rendered}, {"text": "t" * 599}]
    rows = maker_of(tmp_path).rows(list(Documents(items)))
    assert lengths(rows) == [2048, 700, 800, 512, 88]
    assert lengths(pack([*rows, rows[-1]], 512)) == [2048, 800, 700, 512, 176]


def test_a_few_long_conversations_are_skipped_and_counted(tmp_path, capsys):
    documents = Documents([chat_of(64)] * 18 + [chat_of(65), {"prompt": "q" * 98, "completion": "a"}])
    maker = maker_of(tmp_path, 64)
    maker.check(documents)
    assert "Skipped: 2 of 20 documents" in capsys.readouterr().err
    assert lengths(maker.rows(list(documents))) == [64] * 18


def test_many_long_conversations_stop_the_command_and_name_the_length_that_would_do(tmp_path, capsys):
    documents = Documents([chat_of(64)] * 7 + [chat_of(90), chat_of(70), chat_of(80)])
    with pytest.raises(InputError, match=r"3 of 10 .* row 8, has 90 tokens.* --seq-len 90 would hold 3 more"):
        maker_of(tmp_path, 64).check(documents)
    maker_of(tmp_path, 90).check(documents)
    assert "Skipped" not in capsys.readouterr().err
    with pytest.raises(InputError, match="reads at most 75 tokens") as refusal:
        maker_of(tmp_path, max_position_embeddings=75).check(documents)
    assert "--seq-len" not in str(refusal.value)


@pytest.mark.parametrize(
    ("bad_row", "message"),
    [
        (chat_of(30) | {"tools": [TOOL]}, "row 41: .* leaves out its tools"),
        (chat_of(30) | {"image": "cat.png"}, "row 41: This model takes no image"),
        ({"text": "a <new> b"}, "41: The tokenizer makes token 267"),
        ({"messages": [TALK[0], {"role": "assistant", "content": "<new>"}]}, "row 41: The tokenizer makes token 267"),
    ],
)
def test_a_bad_row_in_the_last_window_is_refused_at_once(tmp_path, monkeypatch, bad_row, message):
    monkeypatch.setattr("oblivion.data.documents.SMALL_DATA_BYTES", 1000)
    monkeypatch.setattr("oblivion.data.documents.WINDOW_BYTES", 1000)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    documents = Documents([chat_of(30)] * 40 + [bad_row])
    assert len(documents.windows()) > 1
    with pytest.raises(InputError, match=message):
        maker_of(tmp_path, tokenizer=tokenizer, vocab_size=267).check(documents)


def test_the_check_tokenises_nothing_that_surely_fits(tmp_path, monkeypatch):
    monkeypatch.setattr("oblivion.data.rows.encode", None)
    monkeypatch.setattr("oblivion.data.rows.encode_raw", None)
    maker_of(tmp_path).check(Documents([chat_of(900), {"text": "t" * 9000}, {"prompt": "q", "completion": "a"}]))


def test_a_rows_template_options_reach_the_template():
    tokenizer = tiny.tokenizer(chat_template="{{ mood }}" + tiny.TEMPLATE)
    (row,) = rows_of([{"messages": TALK, "chat_template_kwargs": {"mood": "calm"}}], tokenizer)
    assert row["input_ids"].tolist() == tokenizer.apply_chat_template(TALK, mood="calm")["input_ids"]


@pytest.fixture(scope="module")
def seeing(parents, tmp_path_factory):
    """A model that takes pictures, whose template reads an option and writes no token after a turn."""
    root = tmp_path_factory.mktemp("seeing")
    shutil.copytree(parents / "llama", root / "text")
    tiny.tokenizer(chat_template="{{ mood }}" + tiny.TEMPLATE.replace("</s>", "")).save_pretrained(root / "text")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tf.ViTModel(tf.ViTConfig(**sizes, image_size=32, patch_size=8)).save_pretrained(root / "vit")
    tf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(root / "vit")
    return Source(oblivion.attach(root / "text", root / "model", vision_encoder=root / "vit", image_tokens=4))


def test_a_conversation_with_media_gets_its_options_and_its_stop_tokens(seeing):
    picture, maker = omni.picture_file(omni.pixels(30, 30)), RowMaker(seeing, None)
    item = {"messages": TALK, "image": picture, "chat_template_kwargs": {"mood": "calm"}}
    batch = maker.collate(maker.rows(list(Documents([item]))))
    assert maker.tokenizer.decode(batch["input_ids"][0]).startswith("calm<s>")
    assert labelled([{"labels": batch["labels"][0]}], maker.tokenizer) == ["(hm) Yes<|turn|>(so) No<|turn|>"]


def test_each_row_of_a_batch_is_traced_to_its_document(seeing, tmp_path):
    shutil.copytree(seeing.name, tmp_path / "model")
    template = tmp_path / "model/chat_template.jinja"
    drops_reasoning = "m.content if loop.last else m.content.split(') ')[-1]"
    template.write_text(template.read_text().replace("m.content", drops_reasoning))
    maker = RowMaker(Source(tmp_path / "model"), None)
    items = [{"text": "plain words"}, {"messages": TALK, "image": omni.picture_file(omni.pixels(30, 30))}]
    rows = maker.rows(list(Documents(items)))
    texts = maker.tokenizer.batch_decode(maker.collate(rows)["input_ids"])
    assert document_numbers(rows) == [0 if "plain words" in text else 1 for text in texts] == [1, 1, 0]


def test_the_check_opens_media_and_measures_it(seeing):
    item = {"messages": TALK, "image": omni.picture_file(omni.pixels(30, 30))}
    with pytest.raises(InputError, match="row 2: "):
        RowMaker(seeing, None).check(Documents([item, item | {"image": b"no picture"}]))
    (length,) = lengths(RowMaker(seeing, None).rows(list(Documents([item]))))
    with pytest.raises(InputError, match=f"--seq-len {length} "):
        RowMaker(seeing, length - 1).check(Documents([item]))


def test_a_placeholder_in_a_text_stays_text_and_other_special_tokens_count(seeing):
    processor = media_processor(seeing)
    text, tokenizer = f"<|turn|>a {processor.image_token}</s>", processor.tokenizer
    want = [3, *tokenizer(f"a {processor.image_token}", split_special_tokens=True).input_ids, 2]
    (row,) = RowMaker(seeing, None).rows(list(Documents([{"text": text}])))
    assert row["input_ids"].tolist() == want
    assert processor.collate([{"text": text}])["input_ids"].tolist() == [want]


@pytest.mark.parametrize(("end", "want"), [("</s>\n", "(hm) Yes</s>(so) No</s>"), ("", "(hm) Yes<|turn|>(so) No")])
def test_a_processors_assistant_mask_covers_the_replies(seeing, end, want):
    processor = media_processor(seeing)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "return_assistant_tokens_mask": True}
    batch = processor.apply_chat_template(TALK, tiny.TEMPLATE.replace("</s>", end), **options)
    assert processor.tokenizer.decode(batch["input_ids"][batch["assistant_masks"] == 1]) == want
