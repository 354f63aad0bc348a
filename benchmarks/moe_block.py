"""One full-size Step-3.5 expert block on a GPU, beside Transformers' own, with the same random weights."""

import shapes
import torch
from harness import card, graphed, milliseconds, peak_gib, relative_error, report, share_of_copy_rate
from transformers import Step3p7TextConfig
from transformers.models.step3p7.modeling_step3p7 import Step3p7SparseMoeBlock

from oblivion.fast.install import install_fast_paths
from oblivion.modeling_step3p5 import Step3p5DecoderLayer

TOKENS = 16_384


def build():
    config = shapes.step3p5(1, dense=0)
    stock_config = Step3p7TextConfig.from_dict(config.published_fields())
    config._experts_implementation, stock_config._experts_implementation = "oblivion", "auto"
    with torch.device("cuda"):
        ours = Step3p5DecoderLayer(config, 0).bfloat16()
    with torch.device("meta"):
        stock = Step3p7SparseMoeBlock(stock_config, 0)
    for weight in ours.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.02)
    install_fast_paths(ours)
    stock.gate.weight = ours.moe.gate.weight
    for name, linear in ours.share_expert.named_children():
        setattr(stock.shared_experts, name, linear)
    stock.experts.gate_up_proj, stock.experts.down_proj = ours.moe.experts.gate_up_proj, ours.moe.experts.down_proj
    stock.gate.e_score_correction_bias = ours.moe.router_bias.data
    return ours, stock


def training(ours, blocks, routing):
    x, grad = torch.randn(2, 1, TOKENS, 4096, device="cuda").bfloat16()
    weights = [x.requires_grad_(), *(w for w in blocks["stock"].parameters() if w.requires_grad)]
    steps = {name: lambda f=f: (y := f(x), *torch.autograd.grad(y, weights, grad)) for name, f in blocks.items()}
    loads = ours.moe.gate(x[0], ours.moe.router_bias)[0].flatten().bincount(minlength=288).float()
    times = milliseconds(steps)
    # The median token, since stock routes in bf16 and so sends a few tokens elsewhere.
    got, want = (steps[name]()[:2] for name in ("oblivion", "stock"))
    error = max(
        ((a - b).float().norm(dim=-1) / b.float().norm(dim=-1)).median().item() for a, b in zip(got, want, strict=True)
    )
    del got, want
    report(
        f"{TOKENS} tokens, {routing} routing",
        busiest_over_mean=round((loads.max() / loads.mean()).item(), 1),
        with_backward_ms=times,
        speedup={name: round(times[name] / times["oblivion"], 3) for name in ("stock", "compiled")},
        peak_gib={name: peak_gib(step) for name, step in steps.items()},
        error=round(error, 4),
    )


@torch.no_grad()
def decoding(ours, stock):
    # 32 different tokens in turn, so that no routed expert is found in the card's cache.
    tokens = torch.randn(32, 1, 1, 4096, device="cuda").bfloat16()
    blocks = {"oblivion": ours.feed_forward, "stock": stock}
    works = {name: lambda f=f: [f(x) for x in tokens] for name, f in blocks.items()}
    works |= {f"{name}, graph": graphed(work) for name, work in works.items()}
    times = {name: round(ms / len(tokens), 4) for name, ms in milliseconds(works).items()}
    read = 9 * sum(x.nbytes for x in ours.share_expert.parameters()) + ours.moe.gate.weight.nbytes
    error = sorted(map(relative_error, works["oblivion"](), works["stock"]()))[len(tokens) // 2]
    report("one token", ms=times, share_of_copy_rate=share_of_copy_rate(read, times["oblivion, graph"]), error=error)


if __name__ == "__main__":
    report("card", **card())
    ours, stock = build()
    decoding(ours, stock)
    blocks = {"oblivion": ours.feed_forward, "stock": stock, "compiled": torch.compile(stock)}
    training(ours, blocks, "even")
    ours.moe.router_bias.normal_(std=0.08)
    training(ours, blocks, "skewed")
