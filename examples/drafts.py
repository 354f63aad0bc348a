"""Train a small Step-3.5 on the bytes of Python's library, with draft layers and a skewed router.

Prints the router evening out, and then how many drafts `generate(use_mtp=True)` accepts on held-out prompts.
"""

import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import Trainer, TrainingArguments

from oblivion import BalanceExperts, Step3p5Config, Step3p5ForCausalLM, plan_placement

LENGTH, NEW = 96, 64


def build():
    sizes = {"hidden_size": 96, "intermediate_size": 192, "moe_intermediate_size": 48, "share_expert_dim": 48}
    heads = {"num_attention_heads": 4, "num_attention_groups": 2, "head_dim": 24, "sliding_window": 32}
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "moe_layers_enum": "1"}
    drafts = {"num_nextn_predict_layers": 3, "mtp_loss_weight": 0.3}
    torch.manual_seed(0)
    model = Step3p5ForCausalLM(
        Step3p5Config(vocab_size=256, moe_num_experts=8, moe_top_k=2, **sizes, **heads, **layers, **drafts)
    )
    model.model.layers[1].moe.router_bias[:2] += 0.5
    return model


def rows(paths):
    text = "\n".join(line.strip() for path in paths for line in path.read_text(encoding="utf-8").splitlines())
    ids = torch.tensor(list(text.encode()))
    return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


def main():
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    model = build()
    balancer = BalanceExperts(0.005)
    options = {"max_steps": 500, "per_device_train_batch_size": 12, "learning_rate": 4e-3, "logging_steps": 25}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, save_strategy="no", dataloader_pin_memory=False, report_to="none", **options
        )
        data = [{"input_ids": row, "labels": row} for row in rows(modules[8:])]
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[balancer])
        trainer.train()
    loads = [entry["expert_load_max"] for entry in trainer.state.log_history if "expert_load_max" in entry]
    print(f"The busiest expert had {loads[0]:.2f} times the mean load at first, and {loads[-1]:.2f} times at last.")
    print("Experts for two ranks:", plan_placement(balancer.loads["model.layers.1.moe"], 2))

    rounds = []
    for prompt in rows(modules[:8])[::40][:20, None].to(model.device):
        sizes = []
        streamer = SimpleNamespace(put=lambda tokens, sizes=sizes: sizes.append(tokens.numel()), end=lambda: None)
        drafted = model.eval().generate(prompt, max_new_tokens=NEW, use_mtp=True, streamer=streamer)
        assert torch.equal(drafted, model.generate(prompt, max_new_tokens=NEW))
        rounds += sizes[2:-1]  # the prompt and the first round have no drafts, and the last is cut short
    accepted = torch.tensor(rounds) - 1
    by_depth = ", ".join(f"{(accepted > depth).float().mean():.0%}" for depth in range(3))
    print(f"Accepted {accepted.sum() / (3 * len(rounds)):.0%} of drafts (by depth: {by_depth}).")


if __name__ == "__main__":
    main()
