import itertools

import pytest
import tiny
import torch
from transformers import Trainer, TrainingArguments

from oblivion import BalanceExperts, InputError, plan_placement


def padded(rows):
    batch = dict(tiny.tokenizer().pad(rows, pad_to_multiple_of=32, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(model, callback, rows, folder, **options):
    fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0}
    rows = [{"input_ids": ids.tolist()} for ids in rows]
    trainer = Trainer(model, TrainingArguments(folder, **fixed | options), padded, rows, rows, callbacks=[callback])
    trainer.train()
    return trainer


@pytest.mark.parametrize("build", [tiny.step3p5, tiny.own_parents])
def test_the_bias_moves_once_a_step_by_the_counts_of_real_training_tokens(build, tmp_path):
    model, rows = build(), [tiny.ids(n, seed=n) for n in (3, 17, 8, 12)]
    want = {name: tiny.expert_counts(model, moe, rows) for name, moe in model.named_modules() if name.endswith(".moe")}
    before = {name: model.get_submodule(name).router_bias.clone() for name in want}
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "activation_checkpointing": True}
    train(model, callback := BalanceExperts(0.001), rows, tmp_path, max_steps=1, eval_on_start=True, **options)
    tiny.close(callback.loads, want, 0)
    for name, counts in want.items():
        moved = model.get_submodule(name).router_bias - before[name]
        tiny.close(moved, 0.001 * (counts.double().mean() - counts).sign().float(), 1e-6)


def test_a_skewed_router_evens_out(tmp_path):
    model = tiny.step3p5()
    model.model.layers[1].moe.router_bias[:2] += 0.6
    trainer = train(model, BalanceExperts(0.01), tiny.ids(256, 32), tmp_path, max_steps=80, logging_steps=4)
    loads = [entry["expert_load_max"] for entry in trainer.state.log_history if "loss" in entry]
    assert loads[0] > 2.5
    assert loads[-1] < 1.15


def test_a_model_without_experts_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no Step-3\.5 experts"):
        train(tiny.rnj1(), BalanceExperts(), tiny.ids(2, 5), tmp_path)


def test_placement_comes_close_to_the_best():
    for seed in range(10):
        loads = torch.rand(12, generator=torch.Generator().manual_seed(seed)).pow(3).tolist()
        halves = (sum(half) for half in itertools.combinations(loads, 6))
        best, placed = min(max(half, sum(loads) - half) for half in halves), plan_placement(loads, 2)
        assert sorted(placed[0] + placed[1]) == list(range(12))
        assert len(placed[0]) == 6
        assert max(sum(loads[expert] for expert in rank) for rank in placed) < 1.03 * best
    with pytest.raises(InputError, match="5 ranks"):
        plan_placement(loads, 5)
