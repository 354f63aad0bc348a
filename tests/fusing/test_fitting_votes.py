"""A fitted vote beside its parents, and what `eval` and `scan` say of them."""

import math

import pytest
import tiny
import torch
import transformers as tf

import oblivion

SUMS = [{"text": f"{n}+{n % 7}={n + n % 7};" * 3} for n in range(100, 200)]
WORDS = [
    {"text": " ".join(["a cat", "dogs run", "we swam"][(n + m * m) % 3] for m in range(2 + n % 4))} for n in range(100)
]
SEEN, UNSEEN = [*SUMS[:80], *WORDS[:80]], [*SUMS[80:], *WORDS[80:]]


@pytest.fixture(scope="module")
def experts(parents, tmp_path_factory):
    """A host that knows the sums, and a donor with another tokenizer that knows the words."""
    root, options = tmp_path_factory.mktemp("experts"), {"tokens": 12_000, "seq_len": 64, "learning_rate": 0.01}
    return [
        oblivion.train(parents / x, data[:80], root / x, **options) for x, data in (("gpt2", SUMS), ("llama", WORDS))
    ]


def recipe(host, donor):
    return {"host": host, "seams": [{"name": "v", "donor": donor}]}


def bits(result):
    return {model["role"]: model["bits_per_byte"] for model in result["models"]}


def test_a_fitted_vote_beats_both_parents_and_eval_shows_each_alone(experts, tmp_path, command):
    fused = oblivion.fuse(recipe(*experts), tmp_path / "fused", calibrate=SEEN)
    result = oblivion.eval(fused, UNSEEN)
    assert bits(result)["fusion"] < 0.6 * min(bits(result)["host"], bits(result)["donor"])
    for row, folder in zip(result["models"], experts, strict=False):
        model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
        rows = [torch.tensor([[*tokenizer(x["text"]).input_ids, 2]]) for x in UNSEEN]
        nats = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
        size = sum(len(tokenizer.decode(ids[0, 1:-1])) for ids in rows)
        assert row["bits_per_byte"] == pytest.approx(nats / size / math.log(2), rel=1e-4)
        assert row["parameters"] == model.num_parameters() and row["ms_per_token"] > 0
    assert "vote v: llama" in command("inspect", fused)


def test_training_fits_a_vote_too_and_a_control_gains_less(experts, tmp_path):
    fused = oblivion.fuse(recipe(*experts), tmp_path / "fused")
    runs = (
        oblivion.train(fused, SEEN, tmp_path / str(x), epochs=4, seq_len=64, control=x)
        for x in (None, "random-donor", "no-donor")
    )
    own, *controls = (oblivion.eval(run, UNSEEN) for run in runs)
    assert own["loss"] < min(x["loss"] for x in controls) - 0.5
    assert own["host_loss"] == pytest.approx(oblivion.eval(experts[0], UNSEEN)["loss"], abs=1e-5)


def test_scan_recommends_a_vote_the_donor_or_nothing(experts, parents, tmp_path):
    found = oblivion.scan(*experts, SEEN * 2, tmp_path / "best.yaml")
    low, high = found.choices["vote"].interval
    assert found.recommendation == "vote" and 0 < low < found.choices["vote"].gain < high
    assert (
        oblivion.OblivionConfig.from_pretrained(oblivion.fuse(tmp_path / "best.yaml", tmp_path / "out")).seams[0].votes
    )
    assert oblivion.scan(*experts, WORDS * 2).recommendation == "donor"
    assert oblivion.scan(*experts, SUMS * 2).recommendation == "nothing"


@pytest.mark.parametrize("names", [("gpt2", "llama"), ("llama", "mixtral"), ("mixtral", "gpt2")])
def test_two_random_models_have_nothing_to_offer_each_other(parents, names):
    assert "nothing to offer" in str(oblivion.scan(*(parents / name for name in names), SEEN))


def test_a_donor_that_has_moved_is_found_when_named_and_is_else_said_to_be_missing(tmp_path, parents):
    for part in (tiny.stock(tiny.llama(), seed=77), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "donor")
    fused = oblivion.fuse(recipe(parents / "gpt2", tmp_path / "donor"), tmp_path / "fused")
    moved = (tmp_path / "donor").rename(tmp_path / "moved")
    assert "problem" in oblivion.eval(fused, UNSEEN[:2])["models"][1]
    assert "bits_per_byte" in oblivion.eval(fused, UNSEEN[:2], parents=[moved])["models"][1]
