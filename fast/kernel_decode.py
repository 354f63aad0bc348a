# mypy: allow-untyped-defs
"""One step of decoding in Triton. A step is bound by reading weights, and each launch between two reads costs 2 µs.

Axes: B rows, H query heads, G key and value heads, S slots of a cache, d head size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .graphs import GraphCacheLayer
from .kernel_launch import launch, tl, triton
from .kernel_rows import activate

PRODUCT = {"ROWS": 1, "SPAN": 2048, "num_warps": 4}
WIDE = {"ROWS": 2, "SPAN": 2048, "num_warps": 8}  # for rows of more than 8,192 values
GATED = {"ROWS": 2, "SPAN": 512, "num_warps": 2}
PROGRAMS, MOST_SPLITS = 384, 128  # attention is split along the keys until it has about this many programs


@triton.jit
def _product_kernel(
    x, out, W0, W1, W2, W3, limit, END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS
    matrix = W0 + row * WIDTH
    if row >= END2:
        matrix = W3 + (row - END2) * WIDTH
    elif row >= END1:
        matrix = W2 + (row - END1) * WIDTH
    elif row >= END0:
        matrix = W1 + (row - END0) * WIDTH
    rows = tl.arange(0, ROWS)
    totals, ups = tl.zeros([ROWS, SPAN], tl.float32), tl.zeros([ROWS, SPAN], tl.float32)
    for start in tl.static_range(0, WIDTH, SPAN):
        columns = start + tl.arange(0, SPAN)
        inputs, at = tl.load(x + columns, columns < WIDTH, 0).to(tl.float32), rows[:, None] * WIDTH + columns
        totals += tl.load(matrix + at, columns < WIDTH, 0, eviction_policy="evict_first").to(tl.float32) * inputs
        if KIND is not None:
            ups += (
                tl.load(W1 + row * WIDTH + at, columns < WIDTH, 0, eviction_policy="evict_first").to(tl.float32)
                * inputs
            )
    total = tl.sum(totals, 1)
    if KIND is not None:
        gate, _ = activate(total, KIND)
        total = tl.where(gate > limit, limit, gate) * tl.clamp(tl.sum(ups, 1), -limit, limit)
    tl.store(out + row + rows, total)


def project(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """One token times up to four matrices. Their heights must be multiples of 8."""
    heights = [len(weight) for weight in weights]
    out, ends = x.new_empty(*x.shape[:-1], sum(heights)), [sum(heights[: n + 1]) for n in range(3)]
    tile = WIDE if x.shape[-1] > 8192 else PRODUCT
    grid, four = (sum(heights) // tile["ROWS"],), (weights * 4)[:4]
    launch(_product_kernel, grid, x.contiguous(), out, *four, 0.0, *ends, x.shape[-1], None, **tile)
    return out.split(heights, dim=-1)


def project_gated(x: Tensor, gate: Tensor, up: Tensor, kind: str, limit: float) -> Tensor:
    """`kernel_rows.glu` of one token's two projections."""
    out, sizes = x.new_empty(*x.shape[:-1], len(gate)), (*[len(gate)] * 3, x.shape[-1], kind)
    launch(
        _product_kernel,
        (len(gate) // GATED["ROWS"],),
        x.contiguous(),
        out,
        gate,
        up,
        up,
        up,
        limit or math.inf,
        *sizes,
        **GATED,
    )
    return out


class Norm(NamedTuple):
    """An RMS norm over each head, times `offset + weight`. Without `eps` there is none."""

    weight: Tensor | None = None
    eps: float | None = None
    offset: float = 0.0


@triton.jit
def _prepared(heads, real, weight, eps, offset, cos, sin, D: tl.constexpr, ROTATED: tl.constexpr):
    """Loads [heads, d] from a column of pointers, norms it, and rotates its first dimensions."""
    columns = tl.arange(0, D)
    partners = tl.where(columns < ROTATED // 2, columns + ROTATED // 2, tl.maximum(columns - ROTATED // 2, 0))
    x, other = tl.load(heads + columns, real, 0).to(tl.float32), tl.load(heads + partners, real, 0).to(tl.float32)
    if eps is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        x, other = x * scale, other * scale
    if weight is not None:
        x = x * (tl.load(weight + columns).to(tl.float32) + offset)
        other = other * (tl.load(weight + partners).to(tl.float32) + offset)
    if ROTATED:
        c = tl.load(cos + columns, columns < ROTATED, 1).to(tl.float32)
        s = tl.load(sin + columns, columns < ROTATED, 0).to(tl.float32)
        x = x * c + tl.where(columns < ROTATED // 2, -other, other) * s
    return x


@triton.jit(do_not_specialize=["kept", "slots", "mask_stride"])
def _attend_kernel(
    Q, K, V, keys, values, mask, step, partial, lse, cos, sin, kept, slots, mask_stride, table_stride, scale,
    q_weight, q_eps, q_offset, k_weight, k_eps, k_offset, v_weight, v_eps, v_offset,
    Q_STRIDE: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """Attends to one share of the slots. The program whose share holds the new slot fills it first."""
    split, row = tl.program_id(0), tl.program_id(2)
    group = (row * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    heads, columns, one = tl.arange(0, ROWS)[:, None], tl.arange(0, D), tl.zeros([1, 1], tl.int32)
    keys, values, slot = keys + group * slots * D, values + group * slots * D, kept + tl.load(step).to(tl.int32)
    if ROTATED:
        cos, sin = cos + row * table_stride, sin + row * table_stride
    q = _prepared(
        Q + (group * GROUP + heads) * Q_STRIDE, heads < GROUP, q_weight, q_eps, q_offset, cos, sin, D, ROTATED
    )
    share = tl.cdiv(slot + 1, tl.num_programs(0) * STEP) * STEP
    if slot // share == split:
        tl.store(
            keys + slot * D + one + columns,
            _prepared(K + group * D + one, one == 0, k_weight, k_eps, k_offset, cos, sin, D, ROTATED),
        )
        tl.store(
            values + slot * D + one + columns,
            _prepared(V + group * D + one, one == 0, v_weight, v_eps, v_offset, cos, sin, D, 0),
        )
    tl.debug_barrier()

    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, D], tl.float32)
    for start in range(split * share, tl.minimum(split * share + share, slot + 1), STEP):
        at = start + tl.arange(0, STEP)
        k = tl.load(keys + at[:, None] * D + columns, at[:, None] <= slot, 0.0)
        v = tl.load(values + at[:, None] * D + columns, at[:, None] <= slot, 0.0)
        visible = tl.load(mask + row * mask_stride + at, at <= slot, 0) != 0
        scores = tl.where(visible, tl.dot(q.to(k.dtype), k.T) * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None])
    spot, total = (group * GROUP + heads) * tl.num_programs(0) + split, tl.maximum(total, 1e-30)
    tl.store(partial + spot * D + columns, mixed / total[:, None], heads < GROUP)
    tl.store(lse + spot, (top + tl.log(total))[:, None], heads < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _join_kernel(
    partial, lse, gate, out, splits, HEAD_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    D: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    shares = tl.arange(0, SPLITS)[:, None]
    logs = tl.load(lse + head * splits + shares, shares < splits, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    mixed = tl.sum(weights * tl.load(partial + (head * splits + shares) * D + columns, shares < splits, 0), 0) / tl.sum(
        weights
    )
    if gate is not None:
        mixed *= tl.sigmoid(tl.load(gate + head * HEAD_STRIDE + columns * COLUMN_STRIDE).to(tl.float32))
    tl.store(out + head * D + columns, mixed)


def attend(
    new: list[Tensor],
    norms: list[Norm],
    rotary: tuple[Tensor, Tensor] | None,
    layer: GraphCacheLayer,
    mask: Tensor,
    scale: float,
    gate: Tensor | None,
) -> Tensor:
    """Norms and rotates one token for each row, stores it in the cache, attends, and gates. Returns [B, 1, H * d].

    Args:
        new: The query [B, H, d], and the key and value [B, G, d]. The query may be every other d of a tensor.
        layer: The cache's.
        mask: [B, 1, 1, S], true where a slot is visible.
        gate: None, or what goes through a sigmoid to scale the result: [B, H, d] or [B, H, 1].
    """
    (rows, heads, size), (groups, slots) = new[0].shape, layer.keys.shape[1:3]
    step = 32 if size > 128 else 64
    splits = min(MOST_SPLITS, -(-PROGRAMS // (rows * groups)), -(-slots // step))
    out = new[0].new_empty(rows, 1, heads * size)
    partial, lse = (out.new_empty(rows * heads * splits * n, dtype=torch.float32) for n in (size, 1))
    cos, sin = (None, None) if rotary is None else (table.contiguous() for table in rotary)
    rotated, mask = 0 if cos is None else cos.shape[-1], mask.expand(rows, -1, -1, -1)
    launch(
        _attend_kernel,
        (splits, groups, rows),
        *(*new, layer.keys, layer.values, mask, layer.step, partial, lse, cos, sin),
        *(layer.kept, slots, mask.stride(0), rotated * (cos is not None and len(cos) > 1), scale),
        *(field for norm in norms for field in norm),
        *(new[0].stride(1), heads // groups, max(16, triton.next_power_of_2(heads // groups)), size, rotated, step),
        num_stages=2 if size > 256 else 3,
    )
    strides = (0, 0) if gate is None else (gate.stride(1), int(gate.shape[2] > 1))
    lanes, span = (16, size) if rows * groups * 16 >= PROGRAMS else (MOST_SPLITS, min(size, 32))
    launch(_join_kernel, (rows * heads, size // span), partial, lse, gate, out, splits, *strides, size, lanes, span)
    return out
