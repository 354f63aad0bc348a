"""Unfinished runs that earlier versions left, and runs whose data now makes another number of steps."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers as tf
from safetensors.torch import load_file

import oblivion
from oblivion import InputError
from oblivion.training import migration, schedule
from oblivion.training.run_folder import checkpoints_in

RELEASED = Path(__file__).parents[1] / "released"
RUNS = {1: RELEASED / "8cafc01", 2: RELEASED / "082526c", 3: RELEASED / "eeb53b5"}  # each stopped after step 3 of 7
OPTIONS = {"tokens": 1500, "seq_len": 64, "save_minutes": 1e-9}


def copy_run(version, folder):
    """Returns a function that resumes the copy."""
    release = RUNS[version]
    settings = shutil.copytree(release / "trained.run", folder / "out.run") / "run.json"
    settings.write_text(settings.read_text().replace('"FUSED"', json.dumps(str((release / "fused").resolve()))))

    def resume(data=release / "data.jsonl", **options):
        return oblivion.train(release / "fused", data, folder / "out", **OPTIONS | options)

    return resume


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def log_of(folder):
    return [json.loads(line) for line in (folder / "training" / "log.jsonl").read_text().splitlines()]


def with_rows_repeated(monkeypatch, times):
    """As if a new version made `times` as many rows of the same data."""
    arrange = schedule.Schedule.arrange

    def changed(self, model):
        self.tokens *= times
        arrange(self, model)

    monkeypatch.setattr(schedule.Schedule, "arrange", changed)


def stop(*args, **kwargs):
    raise KeyboardInterrupt


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_run_becomes_one_of_todays_with_all_that_it_had(version, tmp_path, monkeypatch):
    resume, run = copy_run(version, tmp_path), tmp_path / "out.run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tf.Trainer, "training_step", stop)
        resume()

    then, (now,) = RUNS[version] / "trained.run" / "checkpoint-3", checkpoints_in(run)
    assert json.loads((run / "run.json").read_text())["format_version"] == 4
    assert (now / "optimizer-0.safetensors").read_bytes() == (then / "optimizer-0.safetensors").read_bytes()
    old, new = (load_file(x / "trained-0.safetensors") for x in (then, now))
    tiny.close({name: new[name] for name in old}, old, 0)
    added = {name.removeprefix("seams.llama.") for name in new.keys() - old.keys()}
    assert added - {"output_stitch.log_scale"} == {"gate_stitch.weight", "gate_stitch.bias"}
    assert ("output_stitch.log_scale" in added) == (version == 1)
    assert not any(new[name].any() for name in new.keys() - old.keys())

    with pytest.raises(InputError, match="different anchor"):
        resume(anchor=False)
    out = resume()
    assert load_file(out / "model.safetensors")["seams.llama.gate_stitch.weight"].any()
    assert "seen_loss" in log_of(out)[-1]  # its first steps trained on every row


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("change", "named"), [({"data": [{"text": "other"}]}, "data"), ({"seed": 1}, "seed"), ({"batch_size": 2}, "batch")]
)
def test_another_command_leaves_an_old_run_as_it_is(change, named, version, tmp_path):
    resume = copy_run(version, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"different .*{named}"):
        resume(**change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("version", RUNS)
def test_an_old_run_goes_on_if_its_data_may_only_be_read_differently_now(version, tmp_path, monkeypatch, capsys):
    """No hash of these rows is the saved one, as if an earlier version had dropped their history."""
    data = [{"instruction": "Two?", "output": f"It is {n}.", "history": [["One?", "1"]]} for n in range(9)]
    resume, run = copy_run(version, tmp_path), tmp_path / "out.run"
    with pytest.raises(InputError, match=r"different seed\."):
        resume(data, seed=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tf.Trainer, "training_step", stop)
        resume(data)
    assert "Could not verify" in capsys.readouterr().err

    then, (now,) = RUNS[version] / "trained.run" / "checkpoint-3", checkpoints_in(run)
    for file in ("optimizer-0.safetensors", "trained-0.safetensors"):
        old, new = load_file(then / file), load_file(now / file)
        tiny.close({name: new[name] for name in old}, old, 0)
    state = json.loads((now / "trainer_state.json").read_text())
    assert state["global_step"] == 3 * state["max_steps"] // 7 > 0
    with pytest.raises(InputError, match=r"different data\."):  # from now on its data is known
        resume(data[1:])


@pytest.mark.parametrize("change", [{"tokens": 3000}, {"tokens": None, "epochs": 2}, {"seq_len": 32, "packing": False}])
def test_other_options_for_the_same_documents_are_told_from_another_reading(change, tmp_path):
    resume = copy_run(3, tmp_path)
    folder = tmp_path / "data"  # of which an earlier version may have read other files
    folder.mkdir()
    shutil.copy(RUNS[3] / "data.jsonl", folder)
    with pytest.raises(InputError, match="different data, tokens or seq_len"):
        resume(folder, **change)


def test_a_later_format_is_refused(tmp_path):
    resume, settings = copy_run(3, tmp_path), tmp_path / "out.run" / "run.json"
    settings.write_text(settings.read_text().replace('"format_version": 3', '"format_version": 5'))
    with pytest.raises(InputError, match="format_version 5"):
        resume()


@pytest.mark.parametrize(("times", "steps", "done"), [(2, 13, 5), (0.25, 2, 0)])
def test_progress_is_carried_over_as_a_share_of_the_run(times, steps, done, tmp_path, monkeypatch):
    taken, step = [], tf.Trainer.training_step

    def watched(trainer, *args):
        group = trainer.optimizer.param_groups[0]
        taken.append((trainer.state.global_step, pytest.approx(group["lr"] / group["initial_lr"])))
        return step(trainer, *args)

    with_rows_repeated(monkeypatch, times)
    monkeypatch.setattr(tf.Trainer, "training_step", watched)
    logged = [entry["step"] for entry in log_of(copy_run(3, tmp_path)())]
    assert taken == [(n, 1 - n / steps) for n in range(done, steps)]
    assert logged == sorted(logged) and logged[-1] == steps


def test_a_crash_at_any_point_of_the_migration_loses_nothing(tmp_path, monkeypatch):
    with_rows_repeated(monkeypatch, 0.5)  # so the checkpoint's number falls, below that of the one before it
    unbroken = load_file(copy_run(1, tmp_path / "unbroken")() / "model.safetensors")

    def cut_off(tensors, path):
        path.write_bytes(b"half")
        stop()

    resume, run = copy_run(1, tmp_path / "broken"), tmp_path / "broken" / "out.run"
    older = shutil.copytree(run / "checkpoint-3", run / "checkpoint-2")  # as a kill while saving leaves it
    (older / "trained-0.safetensors").unlink()
    crashes = [
        (migration, "save_file", cut_off),
        (migration, "write_text", stop),
        (migration, "checkpoint_path", stop),  # after the state is rewritten, and before its folder is renamed
        (migration, "write_run_file", stop),
    ]
    for crash in crashes:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*crash)
            resume()
    assert [path.name for path in checkpoints_in(run)] == ["checkpoint-1"]
    ended = load_file(resume() / "model.safetensors")
    assert ended.keys() == unbroken.keys() and all(torch.equal(ended[name], unbroken[name]) for name in ended)
