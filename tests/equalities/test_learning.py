import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments

from oblivion import base_loss
from oblivion.data.rows import collate

ROWS = [{"input_ids": tiny.ids(n, seed=n), "labels": tiny.ids(n, seed=n)} for n in (3, 17, 8, 12)]


def trained(model, folder, resume=None, **options):
    fixed = {"learning_rate": 0.05, "optim": "sgd", "max_steps": 1, "save_strategy": "no", "max_grad_norm": 0}
    arguments = TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **fixed | options)
    model = copy.deepcopy(model)
    Trainer(model, arguments, collate, ROWS).train(resume_from_checkpoint=resume)
    return model


def test_labels_give_next_token_cross_entropy(model):
    ids = tiny.ids(2, 12)
    labels = ids.masked_fill(ids % 3 == 0, -100)
    output = model(ids, labels=labels)
    tiny.close(output.loss, F.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:]))


def test_the_loss_in_pieces_equals_the_plain_loss(model, monkeypatch):
    if getattr(model.config, "head", {}) is None:
        model.config.head = {"scale": 1.0, "softcap": None}
    ids = tiny.ids(2, 12)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, -100)}
    want, rows = tiny.gradients(model, **inputs), []
    votes = any(seam.votes for seam in getattr(model.config, "seams", []))
    monkeypatch.setattr(base_loss, "LOGITS_PER_CHUNK", 5 * tiny.VOCAB * (8 if votes else 1))
    model.get_output_embeddings().register_forward_hook(lambda _, args, out: rows.append(out.numel() // tiny.VOCAB))
    tiny.close(tiny.gradients(model, **inputs), want)
    assert max(rows) == 5
    assert model(**inputs).logits is None
    assert model(**inputs, logits_to_keep=0).logits.shape == (2, 12, tiny.VOCAB)
    tiny.close(model(**inputs, logits_to_keep=2).loss, want["loss"])


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_documents_equal_separate_ones(model, use_cache, mask):
    documents = [tiny.ids(1, n, seed=n) for n in (7, 1, 14, 5)]
    positions = torch.cat([torch.arange(x.shape[1]) for x in documents])[None]
    inputs = {"input_ids": torch.cat(documents, dim=1), "position_ids": positions, "use_cache": use_cache}
    inputs["attention_mask"] = torch.ones_like(positions) if mask else None
    if getattr(model, "is_recurrent", False):
        with pytest.raises(ValueError, match="one packed document into the next"):
            model(**inputs)
    else:
        tiny.close(model(**inputs).logits, torch.cat([model(x).logits for x in documents], dim=1))


def test_accumulated_steps_equal_one_batch(model, tmp_path):
    whole = trained(model, tmp_path, per_device_train_batch_size=4)
    parts = trained(model, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    tiny.close(parts.state_dict(), whole.state_dict(), 1e-5)
    assert (whole.get_output_embeddings().weight - model.get_output_embeddings().weight).abs().max() > 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient(model, reentrant):
    batch, calls = collate(ROWS), []
    want = tiny.gradients(model.train(), **batch)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for name, module in model.named_modules():
        if name.endswith("input_layernorm"):
            module.register_forward_hook(lambda *_, name=name: calls.append(name))
    tiny.close(tiny.gradients(model, **batch), want, 1e-5)
    assert {calls.count(name) for name in calls} == {2}


def test_a_resumed_run_equals_an_unbroken_one(model, tmp_path):
    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 3, "per_device_train_batch_size": 2}
    unbroken = trained(model, tmp_path, save_strategy="steps", save_steps=2, **options)
    resumed = trained(tiny.scramble(model, seed=5), tmp_path, resume=str(tmp_path / "checkpoint-2"), **options)
    tiny.close(resumed.state_dict(), unbroken.state_dict(), 0)


def test_lora_trains_saves_and_merges(model, tmp_path):
    base, ids = copy.deepcopy(model), tiny.ids(1, 14)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "o_proj"])
    adapted = trained(get_peft_model(model, config), tmp_path, learning_rate=2.0, activation_checkpointing=True).eval()
    want = adapted(ids).logits
    assert (want - base(ids).logits).abs().max() > 0.01
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tiny.close(PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()(ids).logits, want, 1e-3)
