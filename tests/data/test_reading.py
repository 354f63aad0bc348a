"""What is read is exactly what the named files hold."""

import bz2
import gzip
import itertools
import json
import lzma
import sys

import datasets
import hub
import omni
import openpyxl
import pyarrow
import pytest
from processes import run

from oblivion import InputError
from oblivion.data import documents, files, json_stream
from oblivion.data.documents import Documents

TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
LINES = json.dumps({"text": "café\u2028one"}, ensure_ascii=False) + "\n" + json.dumps({"messages": TALK}) + "\n"
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def contents(data, *args, **options):
    return [x.text or x.messages for x in Documents(data, *args, **options)]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        content, path = content.encode() if isinstance(content, str) else content, tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(COMPRESSORS.get(path.suffix, bytes)(content))
        return path

    return write


@pytest.mark.parametrize("end", ["", *COMPRESSORS])
def test_files_read_the_same_however_they_were_saved(write, end):
    want = ["café\u2028one", TALK]
    assert contents(write(f"a.jsonl{end}", LINES)) == want
    assert contents(write(f"a.jsonl{end}", "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n"))) == want
    assert contents(write(f"a.json{end}", json.dumps([{"text": want[0]}, {"messages": TALK}], indent=2))) == want
    assert contents(write(f"a.txt{end}", "\ufeff\r\na\r\n\r\nb\r\n\r\n")) == ["a\n\nb"]
    assert contents(write(f"a.tsv{end}", "id\ttext\n1\ta,b\n")) == ["a,b"]


@pytest.mark.parametrize(
    "table",
    [
        '\ufefftext,id\r\n007,1\r\n\r\nNA,2\r\n"a,b",3\r\n',
        'ID, TEXT \n1, 007\n2, NA\n3, "a,b"\n',
        'My export,\n,\nid,text\n1,007\nid,text\n2,NA,\n3,"a,b"\n,\n',
        "id;text\n1;007\n2;NA\n3;a,b\n",
    ],
)
def test_a_csv_file_keeps_every_cell_as_text(write, table):
    assert contents(write("data.csv", table)) == contents(write("data.tsv", table)) == ["007", "NA", "a,b"]


@pytest.mark.parametrize("read_characters", [1, 7, 1000])
def test_a_json_array_gives_the_same_values_as_json_lines(write, monkeypatch, read_characters):
    monkeypatch.setattr(json_stream, "READ_CHARACTERS", read_characters)
    rows = [{"text": 'a], {"b"', "score": float("nan")}, {"messages": TALK, "tools": [{"most": 10**30, "least": 1.0}]}]
    want = Documents(write("a.jsonl", "\n".join(map(json.dumps, rows)))).digest
    assert Documents(write("a.json", json.dumps(rows, indent=2))).digest == want
    assert Documents(write("b.json", "\n".join(json.dumps(row, indent=2) for row in rows))).digest == want


def test_the_digest_is_the_one_that_unfinished_runs_have_stored():
    call = {"from": "function_call", "value": '{"name": "f", "arguments": "{}"}'}
    tool = {"type": "function", "function": {"name": "f"}}
    rows = [
        {"text": "é" * (2**19 + 1)},
        {"prompt": "2+2=", "completion": "4"},
        {"messages": [{"content": "Hi <image>", "role": "user"}, call], "image": "a.png", "tools": [tool]},
    ]
    assert Documents(rows).digest == "e45dae9ca267ebc27043069ad30474ca2209686e1831ccc523e72a48dcff0b92"


def test_a_parquet_files_name_is_no_pattern(tmp_path):
    for name in ("data1", "data[1]"):
        datasets.Dataset.from_list([{"text": name}]).to_parquet(tmp_path / "new")
        (tmp_path / "new").rename(tmp_path / f"{name}.parquet")
    assert contents(tmp_path / "data[1].parquet") == ["data[1]"]


def test_a_name_is_no_pattern_and_a_changed_file_is_read_anew(write):
    write("data1.csv", "text\nother\n")
    assert contents(write("data[1].csv", "text\nfirst\n")) == ["first"]
    assert contents(write("data[1].csv", "text\nlater\n")) == ["later"]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"instruction": "Hi", "input": "", "output": "Yes"},
        {"messages": json.dumps(TALK)},
        {"messages": TALK, "text": None},
    ],
    ids=lambda row: next(iter(row)),
)
def test_each_form_of_a_conversation_is_the_same_one(row, tmp_path):
    (table := datasets.Dataset.from_list([row])).to_parquet(tmp_path / "data.parquet")
    table.save_to_disk(tmp_path / "saved")
    for data in ([row], table, table.to_iterable_dataset(), tmp_path / "data.parquet", tmp_path / "saved"):
        assert contents(data) == [TALK]


def test_a_column_can_be_named_and_those_left_over_are_listed(write, capsys):
    assert contents(write("a.csv", "title,body\nx,one\ny,\n"), "body") == ["one"]
    said = capsys.readouterr().err
    assert "Read 1 documents" in said and "Skipped 1 blank" in said and "not read: title" in said


def test_a_column_of_pictures_goes_into_the_conversation(write, tmp_path):
    picture = write("pictures/a.png", omni.picture_file(omni.pixels(8, 8)))
    ((question, _),) = contents(write("a.jsonl", json.dumps({"messages": TALK, "images": ["pictures/a.png"]})))
    assert question["content"] == [{"type": "image", "path": str(picture)}, {"type": "text", "text": "Hi"}]
    table = datasets.Dataset.from_list([{"messages": TALK, "image": {"bytes": picture.read_bytes(), "path": None}}])
    table.cast_column("image", datasets.Image()).to_parquet(tmp_path / "a.parquet")
    ((question, _),) = contents(tmp_path / "a.parquet")
    assert question["content"][0]["path"].startswith("data:;base64,iVBOR")


def test_a_folder_gives_its_visible_text_files_in_order(write, tmp_path, capsys):
    for name, content in {"b/one.py": b"one", "a.md": b"two", ".git/x": b"hidden", "c.pyc": b"\0\1"}.items():
        write(name, content)
    assert contents(tmp_path) == ["two", "one"]
    assert "c.pyc" in capsys.readouterr().err
    assert contents([tmp_path / "b", tmp_path / "a.md"]) == ["one", "two"]


def test_a_downloaded_data_set_gives_one_split_and_not_its_readme(write, tmp_path):
    write("README.md", "About it")
    for name in ("train-00000", "train-00001", "test-00000"):
        write(f"data/{name}.jsonl.gz", json.dumps({"text": name}))
    assert contents(tmp_path) == contents(f"{tmp_path}@train", held_out=True) == ["train-00000", "train-00001"]
    assert contents(tmp_path, held_out=True) == ["test-00000"]
    with pytest.raises(InputError, match="has the splits"):
        contents(f"{tmp_path}@other")


def test_a_hub_data_set_is_read_by_its_configuration_and_split(write, tmp_path):
    names = [f"{config}/{split}" for config in ("a", "b") for split in ("train", "test")]
    for name in names:
        write(f"hub/words/{name}.jsonl", json.dumps({"text": name}))
    write(
        "hub/words/README.md",
        "---\nconfigs:\n" + "".join(f"- config_name: {x}\n  data_dir: {x}\n" for x in "ab") + "---\n",
    )
    write("hub/pictures/train/a.png", omni.picture_file(omni.pixels(8, 8)))
    write("hub/pictures/train/metadata.jsonl", json.dumps({"file_name": "a.png", "text": "Dots."}))
    script = """
from oblivion.data.documents import Documents, InputError
for name in "org/words:a", "org/words:b@test[:1]", "org/words:c", "org/absent":
    try: print(*(x.text for x in Documents(name)))
    except InputError as error: print(str(error)[:25])
print(*(x.messages[0]["content"][0]["path"][:18] for x in Documents("org/pictures")))
"""
    with hub.serving(tmp_path / "hub") as (endpoint, _):
        said = run(sys.executable, "-c", script, cwd=tmp_path, HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path / "home"))
    *words, picture = said.splitlines()
    assert words == ["a/train", "b/test", "org/words cannot be read ", "org/absent cannot be read"]
    assert picture == "data:;base64,iVBOR"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n \n", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
        ("a.jsonl", '{"txet": "a"}', "line 1 needs .* has \\['txet'\\]"),
        ("a.jsonl", '{"text": 5}', "should be a string"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', 'no "assistant" reply'),
        ("a.jsonl", '{"messages": "a"}', "should be a list"),
        ("a.jsonl", '{"text":' * 100_000, "nested too deeply"),
        ("a.jsonl", LINES.encode("utf-16"), "Save it as UTF-8"),
        ("a.json", '[{"text": "a"}, {"text": "b"', "item 2 is not valid JSON"),
        ("a.json", '[{"text": "a"} {"text": "b"}]', "item 2 is not valid JSON: a comma"),
        ("a.json", '[{"text": "a"}] {}', "goes on after its closing bracket"),
        ("a.json", '[{"text": "a"}, {"text": "x\\ud800y"}]', "item 2 holds half of a surrogate pair"),
        ("a.csv", "id,text\n1,a\n2\n", "row 2 has fewer cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n', "line 3 is not valid CSV"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", r"a\.csv.* line 3"),
        ("a.csv", "text,text\na,b\n", "two columns of one name"),
        ("a.tsv", 'He said "no". How many?\t18\n', "needs a header .* add a row above it"),
        ("a.tsv", 'text\n"a\nb"\n', "line 3: a quotation mark may"),
        ("a.xlsx", "oops", "cannot be read as an Excel workbook"),
        ("a.xls", "oops", "Save it as .xlsx"),
        ("a.parquet", "oops", r"a\.parquet cannot be read"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_data_is_refused_by_its_cause(write, name, content, message):
    with pytest.raises(InputError, match=message):
        contents(write(name, content))


def test_large_data_comes_in_windows_that_together_hold_all_of_it(write, monkeypatch):
    monkeypatch.setattr(documents, "SMALL_DATA_BYTES", 500)
    monkeypatch.setattr(documents, "WINDOW_BYTES", 400)
    monkeypatch.setattr(files, "PIECE_CHARACTERS", 100)
    text = "\n".join(f"line {n}" for n in range(300))
    read = Documents(write("long.txt", text))
    windows = read.windows(shuffled=True)
    assert read.count == 1 and len(windows) > 5 and max(map(read.share, windows)) < 0.2
    assert sorted(index for window in windows for index in window) == list(range(len(list(read))))
    assert "".join(piece.text for piece in read) == text


@pytest.mark.parametrize("end", COMPRESSORS)
def test_a_compressed_file_that_is_cut_off_is_refused(write, end):
    path = write(f"a.jsonl{end}", LINES * 50)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut off or damaged"):
        contents(path)


@pytest.mark.parametrize("texts", [['"Hello," she said.', "plain"], ['"It was late', "plain", 'so we left"', "last"]])
def test_a_tsv_files_quotation_marks_are_text_unless_they_enclose_its_cells(write, texts):
    assert contents(write("a.tsv", "text\tid\n" + "".join(f"{text}\t1\n" for text in texts))) == texts
    assert contents(write("b.tsv", 'text\tid\n"say ""a""\nb"\t1\nc\t2\n')) == ['say "a"\nb', "c"]


def test_a_workbook_is_read_by_its_sheets(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook = openpyxl.Workbook()
    for row in (["My texts"], [], ["id", "Text", "note"], [1, "007"], [2, 0.1 + 0.2], [3, 0.5]):
        workbook.active.append(row)
    workbook.active["B6"].number_format = "0%"
    other = workbook.create_sheet("More rows")
    other.append(["Notes, under no header"])
    workbook.save(path)
    assert contents(path) == contents(tmp_path) == ["007", "0.3", "50%"]
    other.append(["text"])
    other.append(["more"])
    workbook.save(path)
    assert contents(f"{path}@More rows") == ["more"]
    with pytest.raises(InputError, match="has the sheets"):
        contents(path)


@pytest.fixture
def folder_of(write, tmp_path):
    """Each file's text is its name."""

    def folder_of(*names):
        for name in names:
            write(name, name if name.endswith((".txt", ".py")) else json.dumps({"text": name}))
        return tmp_path

    return folder_of


@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        (["data.jsonl"], ["test.jsonl"]),
        (["train/eval_tips.jsonl"], ["test/training_tips.jsonl"]),
        (["data/train_sft-00000-of-00001.jsonl"], ["data/test_sft-00000-of-00001.jsonl"]),
        (["wiki.train.txt"], ["wiki.valid.txt"]),
        (["a.txt", "blood test.txt", "test/a.py", "training_tips.txt"], None),
    ],
)
def test_a_folders_splits_are_told_by_its_names(folder_of, trained, scored):
    folder = folder_of(*trained, *(scored or []))
    assert contents(folder) == trained
    assert contents(folder, held_out=True) == (scored or trained)


@pytest.mark.parametrize(
    ("names", "choice"),
    [
        (["data/train_prefs-00000-of-00001.jsonl", "data/train_sft-00000-of-00001.jsonl"], "@train_prefs"),
        (["main/train.jsonl", "socratic/train.jsonl"], ":main"),
        (["test.jsonl"], "@test"),
    ],
)
def test_a_folder_with_no_one_split_for_training_asks_for_a_name(folder_of, names, choice):
    folder = folder_of(*names)
    with pytest.raises(InputError, match=f"as in .*{choice}"):
        contents(folder)
    assert contents(f"{folder}{choice}") == names[:1]


def test_a_readme_declares_configurations_and_splits(folder_of, write):
    folder = folder_of("a.jsonl", "b.jsonl", "c/d.jsonl")
    splits = [{"split": "train", "path": "b.*"}, {"split": "test", "path": ["a.jsonl"]}]
    configs = [{"config_name": "x", "data_files": "c/**"}, {"config_name": "y", "data_files": splits, "default": True}]
    write("README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert contents(folder) == ["b.jsonl"]
    assert contents(folder, held_out=True) == ["a.jsonl"]
    assert contents(f"{folder}:x") == ["c/d.jsonl"]


def test_a_folder_of_pictures_gives_each_with_its_caption(write, tmp_path):
    picture = write("train/a.png", omni.picture_file(omni.pixels(8, 8)))
    write("train/metadata.csv", "file_name,caption\na.png,Dots.\n")
    ((question, answer),) = contents(tmp_path)
    assert question["content"][0] == {"type": "image", "path": str(picture)} and answer["content"] == "Dots."


@pytest.mark.parametrize("rows", [":3", "5:9", "-2:", ":25%", "50%:-1", "10:99"])
def test_a_slice_gives_the_rows_that_datasets_gives(write, tmp_path, rows):
    texts = [str(number) for number in range(14)]
    write("a.csv", "\n".join(["text", *texts[:7]]))
    write("b.csv", "\n".join(["text", *texts[7:]]))
    if rows == "50%:-1":  # `datasets` takes no mixed units
        want = texts[7:-1]
    else:
        (bounds,) = datasets.ReadInstruction.from_spec(f"train[{rows}]").to_absolute({"train": len(texts)})
        want = texts[bounds.from_ : bounds.to]
    assert contents(f"{tmp_path}@train[{rows}]") == want


def test_large_data_is_read_only_as_far_as_the_tokens_need(write, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MIN_PARTIAL_BYTES", 100)
    endless = datasets.IterableDataset.from_generator(lambda: ({"text": f"{n:10}"} for n in itertools.count()))
    read = Documents(endless, max_tokens=100)
    assert read.is_partial and 400 < sum(len(document.text) for document in read) < 1000
    assert read.digest == Documents(endless, max_tokens=100).digest

    for name, count in {"a": 300, "b": 100}.items():
        write(f"{name}.csv", "text\n" + f"{name * 10}\n" * count)
    texts = contents(tmp_path, max_tokens=100)
    assert texts.count("a" * 10) == pytest.approx(60, abs=2) and texts.count("b" * 10) == pytest.approx(20, abs=2)
    assert Documents(tmp_path, max_tokens=1000).digest == Documents(tmp_path).digest
