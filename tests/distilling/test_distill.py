"""`distill`, from its loss to the folder that it writes."""

import json
import shutil

import omni
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image
from processes import run_script
from safetensors.torch import load_file

import oblivion
from oblivion import base_loss
from oblivion.base_errors import InputError
from oblivion.data.documents import Documents
from oblivion.data.prompts import PromptReader, is_prompt
from oblivion.evaluating.decoding import Decoder
from oblivion.training.distillation import DistillationObjective
from oblivion.training.objective import StepBatch
from oblivion.training.trainer import StepCallback

PROMPTS = [{"prompt": f"say {n}"} for n in range(40)]
QUICK = {"max_new_tokens": 6, "learning_rate": 0.01}


def chat(question, reply=None):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return {"messages": turns if reply else turns[:1]}


def vote(host, donor, out, **settings):
    return oblivion.fuse({"host": host, "seams": [{"name": "v", "donor": donor, **settings}]}, out)


@pytest.fixture(scope="module")
def teacher(parents, tmp_path_factory):
    """A fusion whose donor, which has another tokenizer, always says "we swam". Its host knows nothing."""
    root = tmp_path_factory.mktemp("teacher")
    rows = [chat(f"say {n}", "we swam") for n in range(60)]
    donor = oblivion.train(parents / "llama", rows, root / "donor", epochs=8, packing=False, learning_rate=0.01)
    return vote(parents / "mixtral", donor, root / "fused", weight=0.9)


@pytest.mark.parametrize("label_weights", [[0.0, 0.0], [0.3, 0.8]])
@pytest.mark.parametrize("name", ["voting", "flagship"])
def test_the_loss_in_chunks_has_the_value_and_gradients_of_the_formula(name, label_weights, monkeypatch):
    teacher, student = tiny.MODELS[name](), tiny.MODELS[name]().host
    ids = tiny.ids(2, 9)
    labels = ids.masked_fill(torch.arange(9) < torch.tensor([[2], [5]]), -100)
    learnt = labels[:, 1:] != -100
    wanted = teacher(ids).logits[:, :-1][learnt].softmax(-1).detach()
    predicted = student(ids).logits[:, :-1][learnt].log_softmax(-1)
    divergence = (wanted * (wanted.log() - predicted)).sum(-1)
    cross_entropy = -predicted.gather(1, labels[:, 1:][learnt][:, None])[:, 0]
    weights = torch.tensor([label_weights[0]] * 7 + [label_weights[1]] * 4)
    want = ((1 - weights) * divergence + weights * cross_entropy).mean()
    want.backward()
    gradients = {name: x.grad.clone() for name, x in student.named_parameters() if x.grad is not None}
    student.zero_grad()

    monkeypatch.setattr(base_loss, "LOGITS_PER_CHUNK", 8 * 3 * tiny.VOCAB)
    rows_at_once = []
    student.get_output_embeddings().register_forward_hook(lambda _, args, out: rows_at_once.append(out[..., 0].numel()))
    objective = DistillationObjective(student, teacher, torch.autocast("cpu", enabled=False))
    inputs = {"input_ids": ids, "labels": labels, "label_weights": torch.tensor(label_weights), "use_cache": False}
    got = objective.loss(StepBatch(student, inputs, learnt.sum(), None))
    got.backward()
    assert got.item() == pytest.approx(want.item(), rel=1e-4) and max(rows_at_once) == 3
    for name, gradient in gradients.items():
        tiny.close(student.get_parameter(name).grad, gradient)
    assert all(weight.grad is None for weight in teacher.parameters())


def test_from_prompts_alone_a_stock_model_learns_what_only_the_donor_knew(teacher, parents, tmp_path, command):
    held_out = [chat(f"say {n}", "we swam") for n in range(40, 52)]
    for name, rows in (("prompts", PROMPTS), ("held_out", held_out)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    before = {path.name: path.read_bytes() for path in teacher.glob("*.safetensors")}
    out = tmp_path / "plain"
    data = ["--data", tmp_path / "prompts.jsonl", "--eval-data", tmp_path / "held_out.jsonl"]
    command(
        "distill", teacher, "--out", out, *data, "--full", "--epochs=8", "--learning-rate=0.01", "--max-new-tokens=12"
    )

    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(out), tf.AutoTokenizer.from_pretrained(out)
    assert type(model) is tf.MixtralForCausalLM and not list(out.glob("*.py"))
    published = {key for path in (parents / "mixtral").glob("*.safetensors") for key in load_file(path)}
    assert set(load_file(out / "model.safetensors")) == published  # with each expert apart
    inputs = tokenizer.apply_chat_template(chat("say 45")["messages"], add_generation_prompt=True, return_tensors="pt")
    assert "we swam" in tokenizer.decode(model.generate(**inputs, max_new_tokens=12)[0])

    result = json.loads((out / "training/eval.json").read_text())
    bits = {model["role"]: model["bits_per_byte"] for model in result["models"]}
    assert bits["student"] < (bits["host"] + bits["fusion"]) / 2 and "of the fusion's lead" in result["verdict"]
    assert result["winner"]["role"] == "student"
    assert result["verdict"].startswith("The student is better than mixtral: ")
    card = (out / "README.md").read_text()
    assert "`mixtral`" in card and "`donor`" in card and "trust_remote_code" not in card and "custom_code" not in card
    assert (out / "training/loss.svg").exists() and not (tmp_path / "plain.distill").exists()
    assert before == {path.name: path.read_bytes() for path in teacher.glob("*.safetensors")}


def test_with_no_data_the_fusion_writes_the_prompts_too(parents, tmp_path, capsys):
    fused = vote(parents / "mixtral", parents / "llama", tmp_path / "fused")
    out = oblivion.distill(fused, tmp_path / "plain", tokens=600, **QUICK)
    assert "there is no verdict" in capsys.readouterr().err
    ids = tiny.ids(1, 9)
    student, host = (tf.AutoModelForCausalLM.from_pretrained(x)(ids).logits for x in (out, parents / "mixtral"))
    assert not torch.allclose(student, host, atol=1e-3)


@pytest.mark.parametrize(("given", "rate"), [(0, "0.00015"), (1, "0.00027"), (3, "0.0005")])
def test_sampled_replies_are_learnt_at_a_lower_rate(teacher, tmp_path, capsys, given, rate):
    rows = [chat(f"say {n}", "we swam" if n < given else None) for n in range(3)]
    oblivion.distill(teacher, tmp_path / "plain", data=rows, max_new_tokens=6)
    assert f"rate of {rate}." in capsys.readouterr().err


def test_in_mixed_data_only_the_users_own_replies_are_learnt_as_labels(teacher, tmp_path, monkeypatch):
    tokenizer = tf.AutoTokenizer.from_pretrained(teacher)
    seen = []

    def loss(self, batch):
        for ids, weight in zip(batch.inputs["input_ids"], batch.inputs["label_weights"], strict=True):
            seen.append(("my own" in tokenizer.decode(ids), weight.item()))
        return real_loss(self, batch)

    real_loss = DistillationObjective.loss
    monkeypatch.setattr(DistillationObjective, "loss", loss)
    rows = [chat(f"say {n}", None if n % 8 == 0 else "my own") for n in range(40)]  # two are held out
    oblivion.distill(teacher, tmp_path / "plain", data=rows, **QUICK)
    assert len(seen) == 38 and set(seen) == {(True, 0.75), (False, 0.0)}


def test_a_stopped_job_goes_on_without_sampling_again_and_ends_the_same(teacher, tmp_path, monkeypatch):
    options = {"data": PROMPTS, "save_minutes": 1e-9, **QUICK}
    whole = oblivion.distill(teacher, tmp_path / "whole", **options)

    def stop(self, args, state, control, **kwargs):
        if state.global_step == 4:
            raise KeyboardInterrupt
        begin(self, args, state, control, **kwargs)

    begin = StepCallback.on_step_begin
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepCallback, "on_step_begin", stop)
        oblivion.distill(teacher, tmp_path / "out", **options)
    with pytest.raises(InputError, match="different data"):
        oblivion.distill(teacher, tmp_path / "out", **{**options, "data": PROMPTS[1:]})
    monkeypatch.delattr(Decoder, "replies")
    resumed = oblivion.distill(teacher, tmp_path / "out", **options)
    for name, tensor in load_file(whole / "model.safetensors").items():
        tiny.close(load_file(resumed / "model.safetensors")[name], tensor)


@pytest.mark.parametrize("full", [False, True])
def test_two_ranks_equal_one_process(teacher, parents, tmp_path, full):
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS[:7]))
    words = ["--data", tmp_path / "prompts.jsonl", "--batch-size=1", "--max-new-tokens=6", "--learning-rate=0.001"]
    run_script("command.py", "distill", teacher, "--out", tmp_path / "two", *words, *["--full"] * full, ranks=2)
    options = {"batch_size": 2, "max_new_tokens": 6, "learning_rate": 0.001, "full": full}
    oblivion.distill(teacher, tmp_path / "one", data=PROMPTS[:7], **options)
    folders = (parents / "mixtral", tmp_path / "one", tmp_path / "two")
    start, one, two = (tf.AutoModelForCausalLM.from_pretrained(x).state_dict() for x in folders)
    moved, apart = (torch.cat([(x[name] - one[name]).flatten() for name in one]).norm() for x in (start, two))
    assert apart < 0.01 * moved


def test_a_host_keeps_its_towers_and_learns_from_prompts_with_pictures(parents, tmp_path):
    processor = tiny.glimmer_processor()
    processor.chat_template = omni.muse_processor().chat_template
    for part in (tiny.stock(tiny.glimmer()), processor):
        part.save_pretrained(tmp_path / "seeing")
    Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png")
    rows = [{"question": "what?", "image": str(tmp_path / "red.png")}, *PROMPTS[:3], chat("hello", "a cat")]
    fused = vote(tmp_path / "seeing", parents / "llama", tmp_path / "fused")
    out = oblivion.distill(fused, tmp_path / "plain", data=rows, **QUICK)

    host, student = (load_file(folder / "model.safetensors") for folder in (tmp_path / "seeing", out))
    changed = {name for name in host if not torch.equal(host[name], student[name])}
    assert changed and not any("vision" in name for name in changed)
    assert type(tf.AutoProcessor.from_pretrained(out)) is type(processor)
    assert "AutoModelForImageTextToText" in (out / "README.md").read_text()


def test_it_trains_over_4_bit_weights(teacher, parents, tmp_path):
    fused = vote(parents / "llama", teacher.parent / "donor", tmp_path / "fused")
    out = oblivion.distill(fused, tmp_path / "plain", data=PROMPTS[:8], quantize="4bit", **QUICK)
    host, student = (tf.AutoModelForCausalLM.from_pretrained(x) for x in (parents / "llama", out))
    assert torch.equal(student.lm_head.weight, host.lm_head.weight)
    assert not torch.equal(*(x.model.layers[0].mlp.up_proj.weight for x in (host, student)))


@pytest.mark.parametrize(
    ("row", "column", "asked"),
    [
        ({"prompt": "Why?"}, None, "Why?"),
        ({"prompt": "Why?", "completion": ""}, None, "Why?"),
        ({"prompt": chat("Why?")["messages"]}, None, "Why?"),
        (chat("Why?"), None, "Why?"),
        ({"conversations": [{"from": "human", "value": "Why?"}]}, None, "Why?"),
        ({"instruction": "Sum", "input": "1 2"}, None, "Sum\n\n1 2"),
        ({"question": "Which?", "choices": ["x", "y"]}, None, "Which?\nA. x\nB. y"),
        ({"question": "Why?", "answer": "So."}, "question", "Why?"),
        ({"question": "Why?", "answer": 0}, None, None),
        (chat("Why?", "So."), None, None),
        ({"text": "Why?"}, None, None),
        ({"text": "Why?"}, "text", None),
    ],
)
def test_a_row_without_its_reply_is_a_prompt(row, column, asked):
    [document] = Documents([row], column, reader=PromptReader)
    assert is_prompt(document) == (asked is not None)
    if asked:
        assert document.messages == [{"role": "user", "content": asked}]


def test_what_cannot_work_is_refused_before_anything_is_written(teacher, parents, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(InputError, match="not a fusion"):
        oblivion.distill(parents / "llama", out)
    with pytest.raises(InputError, match="Quantised"):
        oblivion.distill(teacher, out, full=True, quantize="4bit")
    with pytest.raises(InputError, match=r"missing\.jsonl"):
        oblivion.distill(teacher, out, eval_data=tmp_path / "missing.jsonl")
    assert not list(tmp_path.iterdir())
    shutil.copytree(parents / "llama", tmp_path / "out.distill")
    with pytest.raises(InputError, match="in the way"):
        oblivion.distill(teacher, out)
    assert (tmp_path / "out.distill/config.json").exists()
