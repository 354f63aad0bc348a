# mypy: allow-untyped-defs
"""The attention of one step of decoding, in Triton.

Axes: B rows, T new tokens, H query heads, G key and value heads, S slots of a cache, d head size.
"""

import torch
from torch import Tensor

from .graph_cache import GraphCacheLayer
from .kernel_decode import Norm
from .kernel_launch import await_inputs, early, launch, tl, triton
from .switch import card_for

PROGRAMS, MOST_SPLITS = 384, 128  # attention is split along the keys until it has about this many programs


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
    Q, K, V, keys, values, mask, step, partial, lse, cos, sin, places, firsts,
    kept, slots, mask_stride, table_stride, scale, PLACE_STRIDE: tl.constexpr,
    q_weight, q_eps, q_offset, k_weight, k_eps, k_offset, v_weight, v_eps, v_offset,
    Q_STRIDE: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr,
    STEP: tl.constexpr, TOKENS: tl.constexpr, FILLS: tl.constexpr, ATTENDS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Attends to one share of the slots. The program whose share holds the new slot fills it first."""
    split, row = tl.program_id(0), tl.program_id(2)
    group = (row * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    heads, columns, one = tl.arange(0, ROWS)[:, None], tl.arange(0, D), tl.zeros([1, 1], tl.int32)
    await_inputs(EARLY)
    slot = kept + row % TOKENS + tl.load(step).to(tl.int32)
    if places is None:
        held = (row // TOKENS * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * slots * D
        first, place = 0, slot * D
    else:
        places, held = places + row.to(tl.int64) * slots, tl.program_id(1) * D
        first, place = tl.load(firsts + row).to(tl.int32), tl.load(places + slot) * PLACE_STRIDE
    keys, values = keys + held, values + held
    if ROTATED:
        cos, sin = cos + row * table_stride, sin + row * table_stride
    q = _prepared(
        Q + (group * GROUP + heads) * Q_STRIDE, heads < GROUP, q_weight, q_eps, q_offset, cos, sin, D, ROTATED
    )
    share = tl.cdiv(slot + 1 - first, tl.num_programs(0) * STEP) * STEP
    if FILLS and (slot - first) // share == split:
        tl.store(
            keys + place + one + columns,
            _prepared(K + group * D + one, one == 0, k_weight, k_eps, k_offset, cos, sin, D, ROTATED),
        )
        tl.store(
            values + place + one + columns,
            _prepared(V + group * D + one, one == 0, v_weight, v_eps, v_offset, cos, sin, D, 0),
        )
    if not ATTENDS:
        return
    tl.debug_barrier()

    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, D], tl.float32)
    for start in range(first + split * share, tl.minimum(first + split * share + share, slot + 1), STEP):
        at = start + tl.arange(0, STEP)
        where = at * D if places is None else tl.load(places + at, at <= slot, 0) * PLACE_STRIDE
        k = tl.load(keys + where[:, None] + columns, at[:, None] <= slot, 0.0)
        v = tl.load(values + where[:, None] + columns, at[:, None] <= slot, 0.0)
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
    D: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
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
    """Norms and rotates T tokens for each row, stores them in the cache, attends, and gates. Returns [B, T, H * d].

    Args:
        new: The query [B T, H, d], and the key and value [B T, G, d]. The query may be every other d of a tensor.
        layer: The cache's.
        mask: [B, 1, T, S], true where a slot is visible.
        gate: None, or what goes through a sigmoid to scale the result: [B T, H, d] or [B T, H, 1].
    """
    (rows, heads, size), groups, slots = new[0].shape, layer.keys.shape[1], layer.max_cache_len
    step, stages = 32 if size > 128 else 64, 2 if size > 256 else 3
    stages += 2 * (layer.paging[0] is not None and size <= 128)  # the slots are fetched ahead of their keys
    if card_for(layer.keys) == 8:  # with as little as 99 KiB of shared memory
        step, stages = min(64, 8192 // size), 2
    splits = min(MOST_SPLITS, -(-PROGRAMS // (rows * groups)), -(-slots // step))
    out = new[0].new_empty(len(layer.keys), tokens := rows // len(layer.keys), heads * size)
    partial, lse = (out.new_empty(rows * heads * splits * n, dtype=torch.float32) for n in (size, 1))
    cos, sin = (
        (None, None) if rotary is None else (x.contiguous().expand(*out.shape[:2], -1).flatten(0, 1) for x in rotary)
    )
    rotated, mask = 0 if cos is None else cos.shape[-1], mask.expand(len(out), -1, -1, -1).reshape(rows, -1)
    for fills, attends in [(True, True)] if tokens == 1 else [(True, False), (False, True)]:  # they see each other
        launch(
            _attend_kernel,
            (splits if attends else 1, groups, rows),
            *(*new, layer.keys, layer.values, mask, layer.step, partial, lse, cos, sin, *layer.paging),
            *(layer.kept, slots, mask.stride(0), 0 if cos is None else cos.stride(0), scale, layer.keys.stride(2)),
            *(field for norm in norms for field in norm),
            *(new[0].stride(1), heads // groups, max(16, triton.next_power_of_2(heads // groups)), size, rotated, step),
            *(tokens, fills, attends),
            num_stages=stages,
            **early(out),
        )
    strides = (0, 0) if gate is None else (gate.stride(1), int(gate.shape[2] > 1))
    lanes, span = (16, size) if rows * groups * 16 >= PROGRAMS else (MOST_SPLITS, min(size, 32))
    launch(
        _join_kernel,
        (rows * heads, size // span),
        partial,
        lse,
        gate,
        out,
        splits,
        *strides,
        size,
        lanes,
        span,
        **early(out),
    )
    return out
