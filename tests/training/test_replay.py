"""Training steps from graphs against eager ones. Without a GPU, a replay runs the step again."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file

import oblivion
from oblivion.training import replay

pytestmark = pytest.mark.filterwarnings("error:This model runs without")


@pytest.fixture(scope="module")
def cut(parents, tmp_path_factory):
    recipe = {"host": str(parents / "llama"), "seams": [tiny.seam("gemma", str(parents / "gemma"), 1, 2, 1)]}
    return oblivion.fuse(recipe, tmp_path_factory.mktemp("cut") / "model")


def losses(folder):
    log = map(json.loads, (folder / "training" / "log.jsonl").read_text().splitlines())
    return torch.tensor([entry["loss"] for entry in log if "loss" in entry])


@pytest.mark.parametrize("lora", [False, True])
def test_replayed_steps_learn_what_eager_ones_do(cut, lora, captures, monkeypatch, tmp_path):
    """The rows differ in length, and some are packed. The anchor's penalty is replayed too."""
    data = [{"text": f"the {number} thin things " * (1 + number % 5)} for number in range(60)]
    options = {"seq_len": 50, "batch_size": 2, "tokens": 2400, "lora": lora, "learning_rate": 1e-3}
    monkeypatch.setattr(replay, "LENGTH_MULTIPLE", 16)
    replayed = oblivion.train(cut, data, tmp_path / "replayed", **options)
    captures_with_graphs = len(captures)

    captures.clear()
    monkeypatch.setattr(replay, "_suits_graphs", lambda model: False)
    eager = oblivion.train(cut, data, tmp_path / "eager", **options)
    assert captures_with_graphs >= len(captures) + 2  # both sample the anchor from graphs

    tiny.close(losses(replayed), losses(eager), 1e-3)
    name = "seams.gemma.output_stitch.weight"
    got, want = (load_file(folder / "model.safetensors")[name] for folder in (replayed, eager))
    assert (got - want).norm() < 0.02 * want.norm()


def test_padding_stays_within_a_models_positions(captures):
    model = tiny.attention_only()  # it has 96 learned positions
    graphs = replay.LossGraphs(model, [], enabled=True)
    batch = graphs.pad({"input_ids": tiny.ids(1, 70), "labels": tiny.ids(1, 70)})
    assert batch["input_ids"].shape == (1, 96)
    assert (batch["labels"][:, 70:] == -100).all()
