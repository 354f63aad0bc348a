"""Chunked attention on a GPU, beside compiled FlexAttention: 65,536 tokens, chunks of 4,096, 32/8 heads of 128."""

import random
from types import SimpleNamespace

import torch
from harness import card, milliseconds, relative_error, report
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from oblivion.fast.chunks import FastChunkedMask

TOKENS, CHUNK = 65_536, 4096
flex = torch.compile(flex_attention, dynamic=False)


def packed(mean):
    """One row of documents whose lengths are uniform around `mean`."""
    lengths = random.Random(0).choices(range(mean // 8, 15 * mean // 8), k=TOKENS // mean * 2)
    return torch.cat([torch.arange(length) for length in lengths])[None, :TOKENS]


def ragged():
    """Four rows, padded on the left. Padding has negative positions."""
    return torch.arange(TOKENS // 4) - torch.tensor([[0], [1500], [5000], [9300]])


def rule(positions, layout):
    """The cheapest statement of each layout's mask, so that Flex pays for nothing that it does not need."""
    if layout == "one document":
        return lambda row, head, query, key: (key <= query) & (query // CHUNK - key // CHUNK <= 1)
    reach = positions % CHUNK + CHUNK * (positions >= CHUNK)
    first = (torch.arange(positions.shape[1], device="cuda") - reach.where(positions >= 0, -1)).int()
    return lambda row, head, query, key: (key <= query) & (key >= first[row, query])


def contenders(layout, positions):
    positions = positions.cuda()
    (rows, tokens), real = positions.shape, positions >= 0
    q, k, v, grad = (
        torch.randn(rows, tokens, n, 128, device="cuda").bfloat16().transpose(1, 2) for n in (32, 8, 8, 32)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    # Both sides plan once, as a model does for all its layers.
    mask = create_block_mask(rule(positions, layout), rows, None, tokens, tokens)
    visibility = FastChunkedMask(CHUNK, positions, None if real.all() else real, 0, layout.startswith("packed"))
    module = SimpleNamespace(config=SimpleNamespace(_attn_implementation="sdpa"))
    forward = {
        "oblivion": lambda: visibility.attend(None, module, *inputs, scaling=128**-0.5, dropout=0)[0].transpose(1, 2),
        "flex": lambda: flex(*inputs, block_mask=mask, enable_gqa=True),
    }
    both = {
        name: lambda work=work: (out := work(), *torch.autograd.grad(out, inputs, grad))
        for name, work in forward.items()
    }
    return forward, both


LAYOUTS = {
    "one document": torch.arange(TOKENS)[None],
    "packed, mean 1,500": packed(1500),
    "packed, mean 9,000": packed(9000),
    "ragged": ragged(),
}

if __name__ == "__main__":
    report("card", **card())
    for layout, positions in LAYOUTS.items():
        forward, both = contenders(layout, positions)
        error = max(map(relative_error, both["oblivion"](), both["flex"]()))
        times = milliseconds(both)
        speedup = round(times["flex"] / times["oblivion"], 3)
        report(layout, forward_ms=milliseconds(forward), with_backward_ms=times, speedup=speedup, error=error)
