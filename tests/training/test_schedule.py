"""Which rows a run trains on and scores, and how often. Most tests need no training step."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import omni
import pytest
import tiny
import torch
import transformers as tf
from accelerate.data_loader import BatchSamplerShard
from safetensors.torch import load_file
from torch.utils.data import BatchSampler

import oblivion
from oblivion import InputError
from oblivion.checkpoints.source import Source
from oblivion.data import documents
from oblivion.data.rows import RowMaker
from oblivion.training import anchor, batches, judge, whitening
from oblivion.training import train as training
from oblivion.training.schedule import Schedule

ROWS = [{"text": f"the {n:03} thin tins"} for n in range(60)]


def chat(question, reply):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


def letters(count, seed):
    return "".join(random.Random(seed).choices("abcdefg", k=count))


def log_of(folder):
    return [json.loads(line) for line in (folder / "training" / "log.jsonl").read_text().splitlines()]


def schedule_of(folder, data, **options):
    settings = {"tokens": None, "epochs": None, "seq_len": None, "packing": True, "seed": 0, "eval_data": None}
    settings = SimpleNamespace(**settings | options, teaching=None)
    schedule = Schedule(documents.Documents(data), RowMaker(Source(folder), settings.seq_len), settings)
    schedule.arrange(tiny.stock(tiny.llama()))
    return schedule


def unpacked(rows):
    """How often the rows hold each sequence of tokens."""
    sequences = Counter()
    for row in rows:
        positions = row.get("position_ids", torch.arange(len(row["input_ids"])))
        starts = (positions == 0).nonzero().flatten()
        sequences.update(tuple(part.tolist()) for part in row["input_ids"].tensor_split(starts[1:]))
    return sequences


def rows_of(schedule):
    return [schedule[index] for index in range(len(schedule))]


def held_out_of(schedule):
    return schedule.survey.read(schedule.held_out.numbers)


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(documents, "SMALL_DATA_BYTES", 1000)
    monkeypatch.setattr(documents, "WINDOW_BYTES", 1000)


@pytest.fixture
def steps(monkeypatch):
    """The inputs of each forward and backward pass."""
    taken, step = [], tf.Trainer.training_step
    monkeypatch.setattr(tf.Trainer, "training_step", lambda *args: taken.append(dict(args[2])) or step(*args))
    return taken


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("epochs", [1, 3])
def test_a_pass_over_many_windows_is_each_row_once(parents, small_windows, packing, epochs):
    lengths = [round(random.Random(n).lognormvariate(3, 1)) + 8 for n in range(80)]
    data = [{"text": letters(length, n)} for n, length in enumerate(lengths)]
    data += [chat(letters(20, n), "yes") for n in range(20)]
    schedule = schedule_of(parents / "llama", data, packing=packing, epochs=epochs, seq_len=64)
    everything = unpacked(schedule.maker.rows(list(schedule.documents)))
    held_out = unpacked(held_out_of(schedule))
    assert len(schedule.survey.windows) > 5 and schedule.packs == packing and held_out
    assert unpacked(rows_of(schedule)) == {row: epochs * count for row, count in (everything - held_out).items()}


def test_a_pass_over_pictures_of_any_size_is_each_once(saved, small_windows):
    sides = [random.Random(n).choice([4, 4, 8, 40]) for n in range(40)]
    pictures = [omni.picture_file(omni.pixels(side, side, seed=n)) for n, side in enumerate(sides)]
    schedule = schedule_of(saved("attached"), [{"image": {"bytes": x}, "text": "noise"} for x in pictures])
    held_out = held_out_of(schedule)
    assert len(held_out) == 2  # the same caption under another picture is no duplicate
    assert sorted(row["document"] for row in rows_of(schedule) + held_out) == list(range(40))


@pytest.mark.parametrize("size", [1, 4])
def test_several_ranks_share_a_pass_without_repeating_a_row(parents, monkeypatch, size):
    schedule = schedule_of(parents / "llama", ROWS[:13], packing=False)
    monkeypatch.setenv("WORLD_SIZE", "3")
    places = batches.Batches(schedule, size)
    learnt = Counter()
    for rank in range(3):
        shard = list(BatchSamplerShard(BatchSampler(range(len(places)), size, drop_last=False), 3, rank))
        assert len(shard) == places.steps
        for indices in shard:
            batch = places.collate([places[index] for index in indices])
            learnt.update(tuple(labels.tolist()) for labels in batch["labels"] if labels.max() >= 0)
    assert list(learnt.values()) == [1] * 13


def test_no_held_out_row_has_a_copy_or_a_piece_of_its_document_in_training(parents, small_windows):
    texts = [{"text": letters(150, n)} for n in range(100)]
    schedule = schedule_of(parents / "llama", texts + texts[:80], packing=False, seq_len=64)
    trained, held_out = rows_of(schedule), held_out_of(schedule)
    assert len(held_out) == 27 and len(trained) == 3 * 180 - 27
    assert not unpacked(trained).keys() & unpacked(held_out).keys()
    assert not {row["document"] for row in trained} & {row["document"] for row in held_out}


def test_of_a_single_long_text_the_end_is_held_out(parents):
    schedule = schedule_of(parents / "llama", [{"text": letters(63 * 45, 0)}], seq_len=64)
    assert schedule.held_out.is_passage
    assert unpacked(held_out_of(schedule)) == unpacked(schedule.maker.rows(list(schedule.documents))[-2:])


def test_eval_data_that_is_trained_on_is_left_out_of_the_score(parents, tmp_path, capsys):
    out = oblivion.train(parents / "llama", ROWS[:8], tmp_path / "some", eval_data=ROWS[4:10])
    assert "4 of the 6 documents of --eval-data are also in the training data" in capsys.readouterr().err
    assert log_of(out)[-1]["eval_loss"] == pytest.approx(oblivion.eval(out, ROWS[8:10])["loss"], abs=1e-4)

    out = oblivion.train(parents / "llama", ROWS[:8], tmp_path / "all", eval_data=ROWS[:4])
    assert "Held-out loss" not in capsys.readouterr().err
    assert log_of(out)[-1].keys() == {"step", "seen_loss"}


def test_a_bad_row_anywhere_stops_the_command_before_the_model_loads(parents, small_windows, tmp_path, monkeypatch):
    good = [chat(f"Say {n}", str(n)) for n in range(40)]
    bad = [*good, chat("Look", "No") | {"tools": [{"type": "function", "function": {"name": "look"}}]}]
    monkeypatch.setattr(training, "load_model", None)
    monkeypatch.setattr("oblivion.training.place.load_model", None)
    for options in ({"data": bad, "tokens": 10}, {"data": ROWS, "eval_data": bad}):
        with pytest.raises(InputError, match=r"41.*leaves out its tools"):
            oblivion.train(parents / "llama", out=tmp_path / "out", **options)
    with pytest.raises(InputError, match="41"):
        oblivion.place(parents / "mixtral", tmp_path / "out", ranks=2, data=bad)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", ["scoring", "writing"])
def test_a_failure_after_the_last_step_loses_no_step(fused, tmp_path, monkeypatch, steps, failing):
    unbroken = oblivion.train(fused, ROWS[:20], tmp_path / "unbroken", seq_len=32)
    steps.clear()
    module, name = (judge, "score") if failing == "scoring" else (training, "save_trained")
    real = getattr(module, name)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(module, name, lambda *args, **more: 1 / 0 if steps else real(*args, **more))
        oblivion.train(fused, ROWS[:20], tmp_path / "out", seq_len=32)
    steps.clear()
    out = oblivion.train(fused, ROWS[:20], tmp_path / "out", seq_len=32)
    assert not steps
    tiny.close(*(load_file(folder / "model.safetensors") for folder in (out, unbroken)), 0)
    losses = [[entry["loss"] for entry in log_of(folder) if "loss" in entry] for folder in (out, unbroken)]
    assert losses[0] == losses[1]


def test_long_conversations_train_whole_and_size_the_batch_and_the_anchor(parents, tmp_path, monkeypatch, steps):
    recipe = {"host": parents / "llama", "seams": [tiny.seam("cut", parents / "llama", 1, 2, 1)]}
    anchors = []
    monkeypatch.setattr(anchor, "_sample_rows", lambda *args: anchors.append(args[3]) or tiny.ids(*args[2:]))
    data = [chat(letters(700, n), "heron") for n in range(4)]
    oblivion.train(oblivion.fuse(recipe, tmp_path / "fused"), data, tmp_path / "out", tokens=1000)
    whole = tiny.tokenizer([("t", "h"), ("th", "e"), ("i", "n")]).apply_chat_template(data[0]["messages"])["input_ids"]
    assert [step["input_ids"].shape for step in steps] == [(1, len(whole))] * 2
    assert anchors == [len(whole)]

    parts = training.TrainedParts(everything=True, lora=False, towers=False, stitches=False)
    assert [parts.default_batch_size(length) for length in (512, 2048, 4096, 30_000)] == [4, 4, 2, 1]


def test_short_rows_are_not_padded_to_a_very_long_one(parents, tmp_path, monkeypatch, steps):
    data = [chat(letters(1100, 0), "heron"), *(chat(letters(200, n), "otter") for n in range(3))]
    padded = oblivion.train(parents / "llama", data, tmp_path / "padded", packing=False)
    monkeypatch.setattr(batches, "MAX_STEP_TOKENS", 2048)
    in_parts = oblivion.train(parents / "llama", data, tmp_path / "in_parts", packing=False)
    assert [len(step["input_ids"]) for step in steps] == [4, 1, 1, 1, 1]
    for key in ("loss", "grad_norm"):
        assert log_of(in_parts)[1][key] == pytest.approx(log_of(padded)[1][key], rel=1e-4)


def test_whitening_measures_enough_replies_however_long_their_prompts():
    model = tiny.fusion(tiny.llama(), tiny.seam("cut", tiny.llama(), 1, 2, 1))
    wanted = whitening.TOKENS_PER_FEATURE * model.seams["cut"].output_stitch.in_features

    def rows(prompt, reply):
        ids = torch.ones(prompt + reply, dtype=torch.int32)
        return [{"input_ids": ids, "labels": ids.where(torch.arange(len(ids)) >= prompt, -100)}] * 1000

    assert len(whitening.rows_to_measure(model, rows(28, 4), 8)) == wanted / 4
    assert len(whitening.rows_to_measure(model, rows(0, 5000), 8)) == wanted / 8  # not one reply alone
    assert len(whitening.rows_to_measure(model, rows(63, 1), 8)) == wanted / 8  # and not all of the data

    ids, labels = tiny.ids(32, 6), torch.full((32, 6), -100)
    labels[:, 5] = ids[:, 5]
    singly = [{"input_ids": x[None], "labels": y[None]} for x, y in zip(ids, labels, strict=True)]
    apart, together = (whitening.measure(model, x, {})["cut"] for x in (singly, [{"input_ids": ids, "labels": labels}]))
    assert apart.spread == pytest.approx(together.spread, rel=1e-4) and together.spread > 0
