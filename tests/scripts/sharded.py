"""Loads saved models as remote code on two ranks, sharded each way, and compares with one process."""

import sys
from pathlib import Path

sys.modules["oblivion"] = None

import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from torch.distributed.tensor import DTensor  # noqa: E402
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments  # noqa: E402
from transformers.distributed import DistributedConfig  # noqa: E402

WAYS = {
    "ddp": None,
    "fsdp": {"fsdp_size": 2},
    "tp": {"tp_size": 2},
    "fsdp_ep": {"fsdp_size": 2, "ep_size": 2},
    "tp_ep": {"tp_size": 2, "ep_size": 2},
}
RATE = 0.05


def load(model_class, folder, way=None):
    options = {"distributed_config": DistributedConfig(**WAYS[way])} if WAYS.get(way) else {}
    return model_class.from_pretrained(folder, **options)


def whole(tensors):
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in tensors.items()}


def plain_step(model, batches):
    """Accumulate gradients over the batches, and take a step of gradient descent. Returns the loss."""
    count, total = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches), 0.0
    for batch in batches:
        (loss := model.train()(**batch, num_items_in_batch=count).loss).backward()
        total += loss.item()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return total


def trainer_step(model, batches):
    """The same through `Trainer`, with a batch on each rank."""
    arguments = TrainingArguments(
        Path(sys.argv[1]).parent / "unused",
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,  # though towers and draft layers may be idle
        max_steps=1,
        per_device_train_batch_size=1,
        optim="sgd",
        learning_rate=RATE,
        max_grad_norm=0,
        save_strategy="no",
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    loss = torch.tensor(Trainer(model, arguments, lambda picked: batches[picked[0]], [0, 1]).train().training_loss)
    torch.distributed.all_reduce(loss)  # on CPUs, each rank reports its own
    return loss.item() / 2


def check(folder, way, batches, loss, want):
    model = load(type(want), folder, way)
    shards = [
        name for name, x in model.named_parameters() if isinstance(x, DTensor) and x.to_local().numel() < x.numel()
    ]
    for stack in ["", *(f"seams.{name}" for name in getattr(model, "seams", []))] * (way != "ddp"):
        assert any(name.startswith(stack) and "layers" in name for name in shards), stack
    assert not way.endswith("ep") or any(getattr(module, "_is_expert_parallel", False) for module in model.modules())

    # Accelerate refuses tensor parallelism on CPUs.
    got = (plain_step if way.startswith("tp") else trainer_step)(model, batches)
    assert abs(got - loss) < 1e-4, (got, loss)
    torch.testing.assert_close(whole(model.state_dict()), want.state_dict(), atol=5e-5, rtol=1e-4)

    saved, ids = folder.with_name(f"{folder.name}_{way}"), torch.arange(20, 29)[None]
    model.save_pretrained(saved, distributed_checkpoint=way != "ddp")
    torch.distributed.barrier()
    code, known = (
        {path.name: path.read_text() for path in each.glob("*.py")}
        for each in (saved, folder.parent / "code" / folder.name)
    )
    assert code == known
    for again in (load(type(want), saved, way), load(type(want), saved)):
        torch.testing.assert_close(whole(again.state_dict()), want.state_dict(), atol=5e-5, rtol=1e-4)
    assert torch.equal(model.eval().generate(ids, max_new_tokens=3), want.generate(ids, max_new_tokens=3))


def main():
    for folder in map(Path, sys.argv[1:]):
        batches = [load_file(folder / f"batch{rank}.tensors") for rank in (0, 1)]
        want = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        loss = plain_step(want, batches)
        for way in WAYS:
            if "ep_dispatch_experts" in want.ep_plan.values() or not way.endswith("ep"):
                check(folder, way, batches, loss, want.eval())
                print("agreed", folder.name, way, flush=True)
    torch.distributed.destroy_process_group()


main()
