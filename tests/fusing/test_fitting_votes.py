"""A fitted vote beside its parents, and what `eval` and `scan` say of them."""

import json
import math

import omni
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image

import oblivion
from oblivion.fusing.vote_fit import label_ballots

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


def test_scan_recommends_a_vote_the_donor_or_nothing(experts, tmp_path, command):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in SEEN * 2))
    options = ["--data", tmp_path / "data.jsonl", "--tokens", 6000, "--out", tmp_path / "best.yaml"]
    printed = command("scan", *experts, *options)
    assert printed.startswith("Fuse them, with ") and "cut" not in printed
    assert "a vote with gpt2 as the host" in printed and "a vote with llama as the host" in printed
    assert not (tmp_path / "best.svg").exists()
    config = oblivion.OblivionConfig.from_pretrained(oblivion.fuse(tmp_path / "best.yaml", tmp_path / "out"))
    assert config.seams[0].votes and printed.startswith(f"Fuse them, with {config.host} as the host")
    assert oblivion.scan(*experts, WORDS * 2, tokens=3000).recommendation == "donor"
    assert oblivion.scan(*experts, SUMS * 2, tokens=3000).recommendation == "nothing"


def test_scan_scores_what_eval_does_for_each_model_and_each_way_round(experts, tmp_path):
    turns = [{"role": "user", "content": "the thin?"}, {"role": "assistant", "content": "in the 101+3=104; we swam"}]
    chats = [{"messages": turns}] * 4  # all alike, so that any sample of them has the same mean
    loaded = [tf.AutoModelForCausalLM.from_pretrained(folder) for folder in experts]
    found = oblivion.scan(*loaded, chats)
    for key, host_key, pair in (("vote", "host", experts), ("reversed vote", "donor", experts[::-1])):
        expected = bits(oblivion.eval(oblivion.fuse(recipe(*pair), tmp_path / key), chats))
        assert found.choices[key].bits_per_byte == pytest.approx(expected["fusion"], rel=1e-4)
        assert found.choices[host_key].bits_per_byte == pytest.approx(expected["host"], rel=1e-4)
    assert not any(part._forward_hooks or part._forward_pre_hooks for model in loaded for part in model.modules())


def test_scan_fits_a_vote_where_an_even_mix_is_not_enough(experts):
    found = oblivion.scan(*experts, SUMS * 3 + WORDS[:30], tokens=16_000)
    scores = {key: choice.bits_per_byte for key, choice in found.choices.items()}
    assert scores["fitted vote"] < min(scores["host"], scores["vote"]), found
    assert found.recommendation == "vote" and "--calibrate" in found.verdict


def test_scan_shows_pictures_to_the_model_that_sees_and_prefers_it_as_the_host(parents, tmp_path):
    processor = tiny.glimmer_processor()
    processor.chat_template = omni.muse_processor().chat_template
    for part in (tiny.stock(tiny.glimmer()), processor):
        part.save_pretrained(tmp_path / "seeing")
    Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png")
    question = [{"type": "image", "image": str(tmp_path / "red.png")}, {"type": "text", "text": "what?"}]
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "a cat"}]
    choices = oblivion.scan(parents / "llama", tmp_path / "seeing", [{"messages": turns}] * 4).choices
    assert list(choices) == ["host", "donor", "reversed vote", "vote"] and "image" in choices["vote"].lost_media
    assert choices["reversed vote"].bits_per_byte == pytest.approx(choices["donor"].bits_per_byte)  # silent after media


def test_scan_says_what_a_donor_cannot_read(parents, tmp_path, capsys):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn.') }}{% endif %}" + tiny.TEMPLATE
    for part in (tiny.stock(tiny.llama()), tiny.tokenizer(chat_template=strict)):
        part.save_pretrained(tmp_path)
    turns = [{"role": role, "content": "we swam"} for role in ("system", "user", "assistant")]
    found = oblivion.scan(parents / "gpt2", tmp_path, [{"messages": turns}] * 4)
    assert list(found.choices) == ["host", "vote"]
    assert "cannot read 4 of the 4 passages" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("gpt2", "llama"), ("llama", "mixtral"), ("mixtral", "gpt2")])
def test_two_random_models_have_nothing_to_offer_each_other(parents, names):
    assert "nothing to offer" in str(oblivion.scan(*(parents / name for name in names), SEEN, tokens=3000))


def test_a_donor_that_has_moved_is_found_when_named_and_is_else_said_to_be_missing(tmp_path, parents):
    for part in (tiny.stock(tiny.llama(), seed=77), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "donor")
    fused = oblivion.fuse(recipe(parents / "gpt2", tmp_path / "donor"), tmp_path / "fused")
    moved = (tmp_path / "donor").rename(tmp_path / "moved")
    assert "problem" in oblivion.eval(fused, UNSEEN[:2])["models"][1]
    assert "bits_per_byte" in oblivion.eval(fused, UNSEEN[:2], parents=[moved])["models"][1]


def test_a_fit_on_questions_trusts_the_parent_that_answers_them_and_not_the_one_that_knows_their_style(
    parents, tmp_path, capsys
):
    def chats(reply):
        turns = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": reply}] for n in range(40)]
        return [{"messages": messages} for messages in turns]

    options = {"epochs": 8, "packing": False, "learning_rate": 0.01}
    stylist = oblivion.train(parents / "gpt2", chats("so we see\n#### 3"), tmp_path / "stylist", **options)
    solver = oblivion.train(parents / "llama", chats("It is 7."), tmp_path / "solver", **options)
    questions = [{"question": f"{n}?", "answer": "so we see\n#### 7"} for n in range(40)]

    def accuracy(name, data):
        fused = oblivion.fuse(recipe(stylist, solver), tmp_path / name, calibrate=data)
        return oblivion.eval(fused, questions[30:], max_new_tokens=20)["models"][-1]["accuracy"]

    assert accuracy("questions", questions[:30]) == 1
    assert "solver answers 30 of 30" in capsys.readouterr().err
    as_conversations = chats("so we see\n#### 7")[:30]  # the same text, with no way to tell who is right
    assert accuracy("conversations", as_conversations) < 1


def test_a_fit_on_questions_that_no_parent_answers_uses_their_own_answers(experts, tmp_path, capsys):
    oblivion.fuse(recipe(*experts), tmp_path / "fused", calibrate=[{"question": "why?", "answer": "because"}])
    assert "the fit uses the data's own answers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("host", "layers", "shares"),
    [("glimmer", 24, [0.8]), ("glimmer", 1, [0.5]), ("gpt2", 24, [0.5]), ("gpt2", 1, [1 / 2, 1 / 3])],
)
def test_with_no_data_shares_are_equal_unless_a_small_host_has_towers(parents, tmp_path, host, layers, shares):
    for part in (tiny.stock(tiny.llama(num_hidden_layers=layers)), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "donor")
    seams = [{"name": f"v{n}", "donor": tmp_path / "donor", "reads": "tokens"} for n in range(len(shares))]
    fused = oblivion.fuse({"host": parents / host, "seams": seams}, tmp_path / "fused")
    model, ids = oblivion.OblivionForCausalLM.from_pretrained(fused), tiny.ids(1, 5)
    [votes] = label_ballots(model, {"input_ids": ids, "labels": ids}, gates=1.0)
    assert [ballot.weight.mean().item() for ballot in votes.ballots.values()] == pytest.approx(shares)
