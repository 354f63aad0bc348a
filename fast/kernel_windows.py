# mypy: allow-untyped-defs
"""Attention within windows for heads of 72 to 96, as the vision towers have: the twin of `Windows.attend`.

A head is read as 64 dimensions and 32, where a kernel for 128 would waste a quarter of its work or more. There is no
backward pass.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor

from .kernel_launch import Tiled, launch, tl, triton

TILES = {"TILE": 128, "STEP": 64, "num_warps": 8, "num_stages": 3}


@triton.jit
def _window_kernel(Q, Q2, K, K2, V, V2, out, table, scale, D: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    entry, head = table + 3 * tl.program_id(0), tl.program_id(1)
    row, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    q, q2 = Q.load([head, row, 0]).reshape(TILE, 64), Q2.load([head, row, 64]).reshape(TILE, 32)
    top, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    mixed, mixed2, edge = tl.zeros([TILE, 64], tl.float32), tl.zeros([TILE, 32], tl.float32), end - (end - start) % STEP
    for masked in tl.static_range(2):
        for key in range(edge if masked else start, end if masked else edge, STEP):
            scores = tl.dot(q, K.load([head, key, 0]).reshape(STEP, 64).T)
            scores = tl.dot(q2, K2.load([head, key, 64]).reshape(STEP, 32).T, scores)
            if masked:
                scores = tl.where(key + tl.arange(0, STEP) < end, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * fade + tl.sum(weights, 1)
            mixed, mixed2, weights = mixed * fade[:, None], mixed2 * fade[:, None], weights.to(q.dtype)
            mixed = tl.dot(weights, V.load([head, key, 0]).reshape(STEP, 64), mixed)
            mixed2 = tl.dot(weights, V2.load([head, key, 64]).reshape(STEP, 32), mixed2)
    rows, rest = row + tl.arange(0, TILE)[:, None], 64 + tl.arange(0, 32)
    out += (rows.to(tl.int64) * tl.num_programs(1) + head) * D
    tl.store(out + tl.arange(0, 64), mixed / total[:, None], rows < end)
    tl.store(out + rest, mixed2 / total[:, None], (rows < end) & (rest < D))


def window_tiles(lengths: list[int], device: torch.device) -> Tensor:
    """For each tile its first row, and its window's start and end."""
    windows = ((end - length, end) for end, length in zip(accumulate(lengths), lengths, strict=True))
    entries = [(row, start, end) for start, end in windows for row in range(start, end, TILES["TILE"])]
    return torch.tensor(entries, dtype=torch.int32, device=device)


def attend_in_windows(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
    """Attention on [tokens, heads, head size]."""
    out, (_, heads, size) = query.new_empty(query.shape), query.shape
    heights = (query, TILES["TILE"]), (key, TILES["STEP"]), (value, TILES["STEP"])
    tiled = [Tiled(x.transpose(0, 1), [1, rows, width]) for x, rows in heights for width in (64, 32)]
    launch(_window_kernel, (len(table), heads), *tiled, out, table, math.log2(math.e) / size**0.5, size, **TILES)
    return out
