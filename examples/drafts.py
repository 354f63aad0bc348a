"""Train a small Step-3.5 on the bytes of Python's library, to show its load balancing and its draft layers.

The router starts with a bias for two of its eight experts, and `BalanceExperts` evens that out during training. The
draft layers learn to predict several tokens ahead, and the script counts how many of their drafts
`generate(use_mtp=True)` accepts on held-out prompts.
"""

import sysconfig
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments
from transformers.generation import BaseStreamer

from oblivion import BalanceExperts, Step3p5Config, Step3p5ForCausalLM, plan_placement

ROW_LENGTH = 96
NEW_TOKENS = 64
DRAFT_LAYERS = 3
HELD_OUT_MODULES = 8


class TokenCounter(BaseStreamer):
    """Records how many tokens `generate` hands over each time: first the prompt, and then those of each round."""

    def __init__(self) -> None:
        self.counts: list[int] = []

    def put(self, value: Tensor) -> None:
        self.counts.append(value.numel())

    def end(self) -> None:
        pass


def build_model() -> Step3p5ForCausalLM:
    torch.manual_seed(0)
    config = Step3p5Config(
        vocab_size=256,
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=2,
        layer_types=["full_attention", "sliding_attention"],
        num_attention_heads=4,
        num_attention_groups=2,
        head_dim=24,
        sliding_window=32,
        moe_layers_enum="1",
        moe_num_experts=8,
        moe_top_k=2,
        moe_intermediate_size=48,
        share_expert_dim=48,
        num_nextn_predict_layers=DRAFT_LAYERS,
        mtp_loss_weight=0.3,
    )
    model = Step3p5ForCausalLM(config)
    model.model.layers[1].moe.router_bias[:2] += 0.5
    return model


def byte_rows(paths: list[Path]) -> Tensor:
    """The files' bytes, without indentation, as token ids of shape [rows, ROW_LENGTH]."""
    lines = []
    for path in paths:
        lines += [line.strip() for line in path.read_text(encoding="utf-8").splitlines()]
    ids = torch.tensor(list("\n".join(lines).encode()))
    row_count = len(ids) // ROW_LENGTH
    return ids[: row_count * ROW_LENGTH].view(row_count, ROW_LENGTH)


def train_and_report_loads(model: Step3p5ForCausalLM, rows: Tensor) -> None:
    balancer = BalanceExperts(rate=0.005)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=500,
            per_device_train_batch_size=12,
            learning_rate=4e-3,
            logging_steps=25,
            save_strategy="no",
            dataloader_pin_memory=False,
            report_to="none",
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[balancer])
        trainer.train()
    loads = [entry["expert_load_max"] for entry in trainer.state.log_history if "expert_load_max" in entry]
    print(f"The busiest expert had {loads[0]:.2f} times the mean load at first, and {loads[-1]:.2f} times at last.")
    print("Experts for two ranks:", plan_placement(balancer.loads["model.layers.1.moe"], ranks=2))


def report_accepted_drafts(model: Step3p5ForCausalLM, prompts: Tensor) -> None:
    model.eval()
    tokens_per_round = []
    for prompt in prompts.to(model.device).split(1):
        counter = TokenCounter()
        drafted = model.generate(prompt, max_new_tokens=NEW_TOKENS, use_mtp=True, streamer=counter)
        assert torch.equal(drafted, model.generate(prompt, max_new_tokens=NEW_TOKENS))
        # The prompt and the first round have no drafts, and the last round is cut short.
        tokens_per_round += counter.counts[2:-1]

    accepted = torch.tensor(tokens_per_round) - 1  # each round also gives one token that was not drafted
    overall = accepted.sum() / (DRAFT_LAYERS * len(accepted))
    by_depth = ", ".join(f"{(accepted > depth).float().mean():.0%}" for depth in range(DRAFT_LAYERS))
    print(f"Accepted {overall:.0%} of drafts (by depth: {by_depth}).")


def main() -> None:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    model = build_model()
    train_and_report_loads(model, byte_rows(modules[HELD_OUT_MODULES:]))
    held_out = byte_rows(modules[:HELD_OUT_MODULES])
    report_accepted_drafts(model, prompts=held_out[::40][:20])


if __name__ == "__main__":
    main()
