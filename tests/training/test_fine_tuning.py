"""The five models under PEFT, TRL, quantisers and lm-evaluation-harness, and under `oblivion train`'s options."""

import json
import random
import time

import pytest
import tiny
import torch
import transformers as tf
from processes import run_script, start_script
from safetensors.torch import load_file

import oblivion
from oblivion import InputError
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source
from oblivion.data.forms import Document
from oblivion.data.packing import keeps_documents_apart, pack
from oblivion.data.rows import collate, make_rows
from oblivion.training import train as training
from oblivion.training.run_folder import checkpoints_in


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_trl_peft_bitsandbytes_and_the_harness_take_each_model_as_remote_code(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = run_script("other_tools.py", *map(saved, tiny.FIVE))
    assert said.count("passed") == 4 * len(tiny.FIVE)


@pytest.mark.parametrize("name", [*tiny.FIVE, "attention_only"])
def test_lora_is_merged_into_a_complete_folder(name, saved, corpus, tmp_path, monkeypatch):
    live, save = [], training.save_trained
    monkeypatch.setattr(training, "save_trained", lambda *args: live.append(args[0]) or save(*args))
    out = oblivion.train(saved(name), corpus, tmp_path / "out", lora=True, lora_rank=2, seq_len=64, learning_rate=0.02)
    ids, before, after = tiny.ids(1, 9), weights(saved(name)), weights(out)
    tiny.close(load_model(Source(out))(ids).logits, live[0].eval()(ids).logits, 1e-3)
    changes = {name: after[name] - x for name, x in before.items() if not torch.equal(after[name], x)}
    ranks = {torch.linalg.matrix_rank(x, rtol=1e-3).item() for name, x in changes.items() if "stitch" not in name}
    assert max(ranks) == 2
    assert not [name for name in changes if "embed" in name or ".gate." in name or "vis" in name]
    assert any("output_stitch" in name for name in changes) == (name in ("flagship", "attention_only"))


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_stitches_train_over_quantised_layers_which_are_saved_as_they_were(quantize, fused, corpus, tmp_path):
    out = oblivion.train(fused, corpus, tmp_path / "out", quantize=quantize, tokens=3000, seq_len=64)
    before, after = weights(fused), weights(out)
    assert all(torch.equal(x, after[name]) != ("stitch" in name) for name, x in before.items())
    scores = oblivion.eval(out, corpus, seq_len=64)
    assert scores["loss"] < scores["host_loss"] - 0.3


@pytest.mark.parametrize("name", ["attention_only", "rnj1", "step3p5", "muse_spark", "qwen3_omni"])
def test_packed_rows_give_the_loss_and_gradients_of_separate_ones(name):
    model, rows = (
        tiny.MODELS[name](),
        make_rows([Document("a" * n + "bcd") for n in (1, 30, 7, 3, 12, 5)], tiny.tokenizer(), 34),
    )
    packed = pack(rows, 34)
    assert keeps_documents_apart(model, rows[1]["input_ids"])
    assert len(packed) == 3
    tiny.close(*(tiny.gradients(model, **collate(some), use_cache=False) for some in (packed, rows)))


def test_models_that_would_leak_are_not_packed():
    bloom = tiny.stock(tf.BloomConfig(**tiny.TOKENS, hidden_size=32, n_layer=2, n_head=4))
    assert not any(keeps_documents_apart(x, tiny.ids(9)) for x in (tiny.flagship(), tiny.stock(tiny.qwen()), bloom))


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights(recipe, corpus, tmp_path):
    fused, out = oblivion.fuse(recipe, tmp_path / "fused", calibrate=corpus), tmp_path / "out"
    options = {"tokens": 8000, "seq_len": 64, "save_minutes": 1e-9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    run, reached = tmp_path / "out.run", []
    for mid_write in (False, True):
        job = start_script("command.py", "train", fused, "--data", corpus, "--out", out, *flags)
        try:
            while checkpoints_in(run)[-1:] in ([], reached):
                assert job.is_alive()
                time.sleep(0.005)
            time.sleep(random.random() / 5)
            while mid_write and not any(run.glob(".checkpoint-*.partial")):
                assert job.is_alive()
        finally:
            job.kill()
            job.join()
        reached = checkpoints_in(run)[-1:]
        assert not out.exists()
    oblivion.train(fused, corpus, out, **options)
    tiny.close(weights(out), weights(oblivion.train(fused, corpus, tmp_path / "unbroken", **options)), 0)


def test_a_run_of_one_step_learns(fused, corpus, tmp_path):
    out, name = oblivion.train(fused, corpus, tmp_path / "out", tokens=1), "seams.llama.output_stitch.weight"
    assert weights(out)[name].any()


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(fused, corpus, tmp_path, monkeypatch):
    compute = tf.Trainer.compute_loss

    def spoilt(trainer, *args, **kwargs):
        return compute(trainer, *args, **kwargs) * (torch.nan if trainer.state.global_step == 3 else 1)

    monkeypatch.setattr(tf.Trainer, "compute_loss", spoilt)
    with pytest.raises(InputError, match=r"Step 4 .* not finite"):
        oblivion.train(fused, corpus, tmp_path / "out", tokens=2000, seq_len=64, save_minutes=1e-9)
    (checkpoint,) = checkpoints_in(tmp_path / "out.run")
    assert json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] == 3
    assert all(x.isfinite().all() for file in checkpoint.glob("*.safetensors") for x in load_file(file).values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"full": True, "lora": True}, "one of"),
        ({"full": True, "quantize": "4bit"}, "cannot be trained"),
        ({"quantize": "3bit"}, "4bit or 8bit"),
        ({"control": "none"}, "no-donor or random-donor"),
    ],
)
def test_options_that_cannot_be_met_are_refused(fused, corpus, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        oblivion.train(fused, corpus, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
