"""Trains each model for two steps on two ranks that see different things, and compares with one process."""

import copy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import omni
import tiny
import torch
from transformers import Trainer, TrainingArguments

from oblivion import BalanceExperts


def batch(model, rank):
    """Rank 0 has a picture if the model takes one. Rank 1 has one repeated token, so few experts."""
    inputs = {"input_ids": tiny.ids(1, 9) if rank == 0 else torch.full((1, 3), 77)}
    if "audio" in model.input_modalities:  # pictures and video on one rank, sound on the other
        return omni.processor_for(model).collate([{"messages": omni.mixed_chats()[rank]}], **omni.SMALL)
    if rank == 0 and "image" in model.input_modalities:
        picture = (tiny.ids(3, 28, 56)).to(torch.uint8)
        inputs = dict(tiny.glimmer_processor()(text="see <|patch|> now", images=picture, return_tensors="pt"))
    return inputs | {"labels": inputs["input_ids"]}


arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=2,
    per_device_train_batch_size=1,
    optim="sgd",
    learning_rate=0.005,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_strategy="no",
    remove_unused_columns=False,
    report_to="none",
)
for name, build in tiny.MODELS.items():
    torch.manual_seed(0)
    alone = copy.deepcopy(model := build()).train()
    arguments.ddp_find_unused_parameters = name in ("flagship", "own_parents")  # hosts that can leave weights idle
    Trainer(model, arguments, lambda ranks, model=model: batch(model, ranks[0]), [0, 1]).train()

    optimizer, batches = torch.optim.SGD(alone.parameters(), lr=0.005), [batch(alone, rank) for rank in (0, 1)]
    count = sum((inputs["labels"][:, 1:] != -100).sum() for inputs in batches)
    for _ in range(2):
        optimizer.zero_grad()
        sum(alone(**inputs, num_items_in_batch=count).loss for inputs in batches).backward()
        optimizer.step()
    tiny.close(model.state_dict(), alone.state_dict(), 5e-5)
    print("agreed", name, flush=True)

model, balancer = tiny.step3p5(), BalanceExperts(0.01)
arguments.max_steps, moe = 1, model.model.layers[1].moe
want = tiny.expert_counts(model, moe, [batch(model, rank)["input_ids"][0] for rank in (0, 1)])
arguments.ddp_find_unused_parameters = False  # the draft layers are idle
Trainer(model, arguments, lambda ranks: batch(model, ranks[0]), [0, 1], callbacks=[balancer]).train()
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
torch.distributed.destroy_process_group()
