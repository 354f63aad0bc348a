"""What a run shows and keeps, on data of any size."""

import json
import re
import xml.etree.ElementTree as ElementTree
from collections import Counter

import pytest
import tiny
import torch
import transformers as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import oblivion
from oblivion import InputError
from oblivion.data import documents
from oblivion.data.rows import RowMaker
from oblivion.training.batches import Batches

ROWS = [{"text": f"the {n:03} thin tins"} for n in range(200)]


def log_of(folder):
    return [json.loads(line) for line in (folder / "training" / "log.jsonl").read_text().splitlines()]


@pytest.fixture
def trained_on(monkeypatch):
    """The numbers of the documents in each batch that training takes."""
    seen, collate = [], Batches.collate

    def watched(batches, rows):
        seen.extend(row["document"] for row in rows if row is not None and torch.is_grad_enabled())
        return collate(batches, rows)

    monkeypatch.setattr(Batches, "collate", watched)
    return seen


def test_a_run_shows_its_loss_and_keeps_its_log_its_curve_and_tensorboards(fused, tmp_path, capsys):
    out = oblivion.train(fused, ROWS[:180], tmp_path / "out", eval_data=ROWS[180:], report_to="tensorboard", seq_len=32)
    said, (first, *log, last) = capsys.readouterr().err, log_of(out)
    before, after = (oblivion.eval(x, ROWS[180:])["loss"] for x in (fused, out))
    assert (first["eval_loss"], last["eval_loss"]) == pytest.approx((before, after), abs=1e-4)
    assert f"Held-out loss: {before:.4f} before, {after:.4f} after" in said and "worse" not in said
    assert len(re.findall(r"Step \d+ of 45: loss", said)) >= 5
    (events,) = out.glob("training/runs/*")
    board = EventAccumulator(str(events)).Reload().Scalars("train/loss")
    assert [x.value for x in board] == pytest.approx([x["loss"] for x in log if "loss" in x])
    curve = ElementTree.parse(out / "training" / "loss.svg").getroot()
    assert len(curve.find("{*}polyline").get("points").split()) == len(board) == 45


def test_a_run_that_does_harm_says_so(parents, tmp_path, capsys):
    other = [{"text": "QZ#%&@XK" * 5}]
    oblivion.train(parents / "llama", ROWS, tmp_path / "out", eval_data=other, learning_rate=0.02)
    assert "made the model worse" in capsys.readouterr().err
    with pytest.raises(InputError, match="not among the installed"):
        oblivion.train(parents / "llama", ROWS, tmp_path / "again", report_to="tensorbored")


def test_each_epoch_takes_every_row_once_except_those_held_out(parents, tmp_path, trained_on):
    out = oblivion.train(parents / "llama", ROWS, tmp_path / "out", epochs=2, packing=False)
    assert set(Counter(trained_on).values()) == {2} and len(set(trained_on)) == 190
    unseen = [row for n, row in enumerate(ROWS) if n not in trained_on]
    assert log_of(out)[-1]["eval_loss"] == pytest.approx(oblivion.eval(out, unseen)["loss"], abs=1e-4)


def test_large_data_is_held_a_window_at_a_time(parents, tmp_path, trained_on, monkeypatch):
    monkeypatch.setattr(documents, "SMALL_DATA_BYTES", 1000)
    monkeypatch.setattr(documents, "WINDOW_BYTES", 1000)
    made, rows = [], RowMaker.rows
    monkeypatch.setattr(RowMaker, "rows", lambda *args, **more: made.append(len(trained_on)) or rows(*args, **more))
    oblivion.train(parents / "llama", ROWS, tmp_path / "out", packing=False, eval_data=[{"text": "other"}])
    assert sorted(trained_on) == list(range(200))
    assert len(set(made)) > 7  # each window is tokenised as training reaches it


def test_with_tokens_large_data_is_read_only_as_far_as_needed(parents, tmp_path, trained_on, monkeypatch, capsys):
    monkeypatch.setattr(documents, "MIN_PARTIAL_BYTES", 0)
    oblivion.train(parents / "llama", ROWS, tmp_path / "out", packing=False, tokens=100)
    assert "the rest was not read" in capsys.readouterr().err
    assert len(trained_on) == len(set(trained_on)) and max(trained_on) < 50


def test_frozen_layers_drop_nothing_and_the_result_keeps_their_settings(parents, corpus, tmp_path):
    sizes = {
        "hidden_size": 24,
        "word_embed_proj_dim": 24,
        "ffn_dim": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }
    results = []
    for rate in (0.0, 0.5):
        host = tiny.stock(tf.OPTConfig(**tiny.TOKENS, **sizes, dropout=rate, attention_dropout=rate, layerdrop=rate))
        recipe = {"host": (host, tiny.tokenizer()), "seams": [tiny.seam("cut", parents / "llama", 1, 2, 1)]}
        out = oblivion.train(
            oblivion.fuse(recipe, tmp_path / f"{rate}"), corpus, tmp_path / f"{rate}-out", tokens=600, seq_len=64
        )
        results.append(model := oblivion.OblivionForCausalLM.from_pretrained(out))
        assert model.config.host_config.dropout == rate
    tiny.close(*(model.state_dict() for model in results), 0)


def test_a_step_that_runs_out_of_memory_is_taken_in_parts_to_the_same_result(fused, tmp_path, monkeypatch, capsys):
    options = {"batch_size": 4, "seq_len": 64, "tokens": 1500}
    roomy, step = oblivion.train(fused, ROWS, tmp_path / "roomy", **options), tf.Trainer.training_step

    def cramped(trainer, model, batch, count):
        loss = step(trainer, model, batch, count)  # so the failure leaves gradients behind
        if trainer.state.global_step >= 2 and (len(batch["labels"]) > room or not model.is_activation_checkpointing):
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(tf.Trainer, "training_step", cramped)
    room = 0
    with pytest.raises(InputError, match="checkpoint is kept"):
        oblivion.train(fused, ROWS, tmp_path / "cramped", save_minutes=1e-9, **options)
    room = 1
    folders = roomy, oblivion.train(fused, ROWS, tmp_path / "cramped", **options)
    tiny.close(*(oblivion.OblivionForCausalLM.from_pretrained(x).state_dict() for x in folders), 1e-3)
    assert "Resuming from" in capsys.readouterr().err


def test_parts_weigh_each_label_alike_in_a_model_that_only_averages_its_own(parents, tmp_path, monkeypatch):
    rows = [{"text": "we swam " * length} for length in (1, 9, 2, 14, 5, 1, 11, 3)]
    options = {"batch_size": 4, "packing": False, "learning_rate": 0.01}
    whole = oblivion.train(parents / "llama", rows, tmp_path / "whole", **options)
    monkeypatch.setattr(tf.LlamaForCausalLM, "accepts_loss_kwargs", False, raising=False)  # as in Gemma 3 and Qwen-VL
    monkeypatch.setattr(Batches, "rows_at_once", lambda self, longest: 1)
    parts = oblivion.train(parents / "llama", rows, tmp_path / "parts", **options)
    tiny.close(*(tf.LlamaForCausalLM.from_pretrained(x).state_dict() for x in (whole, parts)), 1e-3)


def test_a_line_break_after_the_end_of_a_turn_is_not_scored():
    model, row = tiny.stock(tiny.llama()), {"instruction": "Two?", "output": "Four."}
    templates = tiny.TEMPLATE, tiny.TEMPLATE.replace("</s>", "</s>{{ '\\n' }}")
    assert [oblivion.eval((model, tiny.tokenizer(chat_template=x)), [row])["tokens"] for x in templates] == [6, 6]
