"""Counts experts' tokens over two ranks, and shares a vision tower's work between them."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import tiny
import torch
from transformers import Trainer, TrainingArguments

from oblivion import BalanceExperts

arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=1,
    per_device_train_batch_size=1,
    optim="sgd",
    learning_rate=0.005,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_strategy="no",
    remove_unused_columns=False,
    report_to="none",
    ddp_find_unused_parameters=False,  # though towers and draft layers may be idle
)
model, balancer = tiny.step3p5(), BalanceExperts(0.01)
moe = model.model.layers[1].moe
want = tiny.expert_counts(model, moe, [tiny.rank_batch(model, rank)["input_ids"][0] for rank in (0, 1)])
Trainer(model, arguments, lambda ranks: tiny.rank_batch(model, ranks[0]), [0, 1], callbacks=[balancer]).train()
assert torch.equal(balancer.loads["model.layers.1.moe"], want)

torch.manual_seed(0)
model = tiny.muse_spark()
for pictures in ([(56, 84)], [(28, 28), (112, 140), (56, 56), (84, 28)]):  # with one picture, a rank is idle
    pixels, seen = [tiny.ids(3, *size) / 100 for size in pictures], []
    with (
        torch.no_grad(),
        model.model.vision_tower.ln_pre.register_forward_hook(lambda _, x, y, seen=seen: seen.append(len(y))),
    ):
        model.balance_vision(enabled=False)
        want = model.model.encode(pixels)["image"].pooler_output
        model.balance_vision()
        tiny.close(model.model.encode(pixels)["image"].pooler_output, want)
    assert seen[1:] == {1: [[24], []], 4: [[80], [32]]}[len(pictures)][arguments.process_index]
print("agreed")
torch.distributed.destroy_process_group()
