import math
import shutil

import pytest
import tiny
import torch
import transformers as tf
from safetensors.torch import load_file

import oblivion
from oblivion import InputError
from oblivion.training import run_folder, trainer, whitening
from oblivion.training import train as training

OPTIONS = {"tokens": 2000, "seq_len": 64, "save_minutes": 1e-9}


def weights(folder):
    return load_file(folder / "model.safetensors")


def interrupted(monkeypatch, *args, writes, **options):
    """Train, and stop in the middle of writing a checkpoint."""
    left = iter(range(writes))

    def save_file(tensors, path):
        if next(left, None) is None:
            raise KeyboardInterrupt
        real(tensors, path)

    real = trainer.save_file
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "save_file", save_file)
        oblivion.train(*args, **options)


@pytest.fixture(scope="module")
def trained(fused, corpus, tmp_path_factory):
    return oblivion.train(fused, corpus, tmp_path_factory.mktemp("trained") / "model", **OPTIONS)


def test_the_stitches_alone_change_and_the_folder_is_complete(fused, trained):
    before, after = weights(fused), weights(trained)
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if "put_stitch" in name
    }
    assert {path.name for path in trained.iterdir()} == {path.name for path in fused.iterdir()} | {"training"}
    assert list(trained.parent.iterdir()) == [trained]
    assert tf.AutoModelForCausalLM.from_pretrained(trained, trust_remote_code=True).config.use_cache


def test_eval_agrees_with_the_stock_host_and_shows_the_gain(trained, parents, corpus):
    host = tf.AutoModelForCausalLM.from_pretrained(parents / "gpt2")
    rows = torch.tensor([*tiny.tokenizer()(corpus.read_text().strip()).input_ids, 2]).split(64)
    count = sum(len(row) - 1 for row in rows)
    want = sum(host(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in rows) / count
    result = oblivion.eval(trained, corpus, seq_len=64)
    assert (result["host_loss"], result["tokens"]) == (pytest.approx(want, abs=1e-5), count)
    assert result["loss"] < want - 0.3
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert oblivion.eval(parents / "gpt2", corpus, seq_len=64)["loss"] == pytest.approx(want, abs=1e-5)


def test_an_interrupted_run_resumes_to_the_same_weights(fused, trained, corpus, tmp_path, monkeypatch, capsys):
    out, run = tmp_path / "out", tmp_path / "out.run"
    interrupted(monkeypatch, fused, corpus, out, writes=7, **OPTIONS)
    assert not out.exists()
    (checkpoint,) = run_folder.checkpoints_in(run)
    assert {path.suffix for path in checkpoint.iterdir()} == {".safetensors", ".json"}
    assert set(load_file(checkpoint / run_folder.WEIGHTS_FILE.format(rank=0))) == {
        name for name in weights(fused) if "put_stitch" in name
    } | {
        f"seams.llama.{x}"
        for x in ("output_stitch.gain", "output_stitch.log_scale", "gate_stitch.weight", "gate_stitch.bias")
    }
    with pytest.raises(InputError, match="different batch_size"):
        oblivion.train(fused, corpus, out, batch_size=2, **OPTIONS)
    oblivion.train(fused, corpus, out, **OPTIONS)
    assert "Resuming from" in capsys.readouterr().err
    tiny.close(weights(out), weights(trained), 0)


def test_a_run_does_not_resume_onto_a_changed_model_or_from_a_damaged_state(
    fused, trained, corpus, tmp_path, monkeypatch
):
    model = shutil.copytree(fused, tmp_path / "model")
    interrupted(monkeypatch, model, corpus, tmp_path / "out", writes=7, **OPTIONS)
    shutil.copy(trained / "model.safetensors", model)
    with pytest.raises(InputError, match="different model"):
        oblivion.train(model, corpus, tmp_path / "out", **OPTIONS)
    next(tmp_path.glob("out.run/checkpoint-*/trainer_state.json")).write_bytes(b"")
    with pytest.raises(InputError, match="to start again"):
        oblivion.train(fused, corpus, tmp_path / "out", **OPTIONS)


def test_a_template_that_prints_the_date_resumes_on_another_day(fused, tmp_path, monkeypatch, capsys):
    model = shutil.copytree(fused, tmp_path / "model")
    tiny.tokenizer(chat_template='{{ strftime_now("%f") }}' + tiny.TEMPLATE).save_pretrained(model)  # ever later
    rows = [{"instruction": "Two?", "output": f"It is {n}."} for n in range(9)]
    interrupted(monkeypatch, model, rows, tmp_path / "out", writes=5, **OPTIONS)
    oblivion.train(model, rows, tmp_path / "out", **OPTIONS)
    assert "Resuming from" in capsys.readouterr().err


@pytest.mark.parametrize("after_moving", [False, True])
def test_a_run_killed_at_its_very_end_is_tidied_by_the_same_command(
    fused, trained, corpus, tmp_path, monkeypatch, after_moving
):
    def killed(out):
        if after_moving:
            (tmp_path / "out.run").rename(tmp_path / ".out.partial")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "remove_run_folder", killed)
        oblivion.train(fused, corpus, tmp_path / "out", **OPTIONS)
    for _ in range(2):
        tiny.close(weights(oblivion.train(fused, corpus, tmp_path / "out", **OPTIONS)), weights(trained), 0)
        assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    with pytest.raises(InputError, match="already exists"):
        oblivion.train(fused, corpus, tmp_path / "out", seed=1, **OPTIONS)


def test_a_whole_model_with_dropout_trains_and_resumes_in_bf16(corpus, tmp_path, monkeypatch):
    tiny.stock(tiny.llama(attention_dropout=0.3)).bfloat16().save_pretrained(source := tmp_path / "source")
    tiny.tokenizer().save_pretrained(source)
    options = OPTIONS | {"tokens": 1000, "learning_rate": 0.01}
    unbroken = weights(oblivion.train(source, corpus, tmp_path / "unbroken", **options))
    interrupted(monkeypatch, source, corpus, tmp_path / "resumed", writes=4, **options)
    tiny.close(weights(oblivion.train(source, corpus, tmp_path / "resumed", **options)), unbroken, 0)
    assert all(x.dtype == torch.bfloat16 and not torch.equal(x, weights(source)[name]) for name, x in unbroken.items())


def test_a_diverging_run_stops_and_writes_nothing(fused, corpus, tmp_path):
    with pytest.raises(InputError, match="not finite"):
        oblivion.train(fused, corpus, tmp_path / "out", learning_rate=1e30, full=True, tokens=2000)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_not_a_run_is_left_alone(fused, corpus, tmp_path):
    shutil.copytree(fused, tmp_path / "out.run")
    with pytest.raises(InputError, match="in the way"):
        oblivion.train(fused, corpus, tmp_path / "out")
    assert (tmp_path / "out.run" / "config.json").exists()


@pytest.mark.parametrize(("options", "message"), [({"tokens": 0}, "tokens must"), ({"seq_len": 97}, "at most 96")])
def test_bad_options_are_refused(fused, corpus, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        oblivion.train(fused, corpus, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_cached_hub_model_trains_offline(parents, corpus, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub" / "models--someone--llama", "c0ffee" * 6 + "abcd"
    shutil.copytree(parents / "llama", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    out = oblivion.train("someone/llama", corpus, tmp_path / "out", tokens=100, seq_len=64)
    assert oblivion.eval(out, corpus)["loss"] < oblivion.eval("someone/llama", corpus)["loss"]


def test_a_seam_before_the_first_layer_takes_its_rate_from_the_prompts_too():
    """At the tokens that have a target, the embeddings may all be the same."""
    model = tiny.fusion(tiny.llama(), {"name": "reader", "donor_config": tiny.llama(), "after_layer": -1})
    ids, labels = tiny.ids(6, 8), torch.full((6, 8), -100)
    ids[:, 4], labels[:, 5] = 30, ids[:, 5]
    found = whitening.measure(model, [{"input_ids": ids, "labels": labels}], {})["reader"]
    prompts = model.get_input_embeddings()(ids[:, :5]).flatten(0, 1)
    assert found.spread == pytest.approx(prompts.std(0, correction=0).median().item())
