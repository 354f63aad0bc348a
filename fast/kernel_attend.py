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
def _paired(start, real, D: tl.constexpr, ROTATED: tl.constexpr):
    """[heads, d] from a column of pointers, and the same with the halves of its first dimensions swapped."""
    columns = tl.arange(0, D)
    partners = tl.where(columns < ROTATED // 2, columns + ROTATED // 2, tl.maximum(columns - ROTATED // 2, 0))
    if ROTATED % 16 == 0:
        partners = tl.max_contiguous(tl.multiple_of(partners, 8), 8)
    return tl.load(start + columns, real, 0).to(tl.float32), tl.load(start + partners, real, 0).to(tl.float32)


@triton.jit
def _gains(weight, offset, cos, sin, real, D: tl.constexpr, ROTATED: tl.constexpr):
    """What multiplies each of `_paired`, for a norm's weight and then the rotation."""
    columns, own, other = tl.arange(0, D) + tl.zeros(real.shape, tl.int32), 1.0, 1.0
    if weight is not None:
        own, other = _paired(weight + tl.zeros(real.shape, tl.int32), real, D, ROTATED)
        own, other = own + offset, other + offset
    if ROTATED:
        own *= tl.load(cos + columns, columns < ROTATED, 1).to(tl.float32)
        other *= tl.load(sin + columns, columns < ROTATED, 0).to(tl.float32) * tl.where(columns < ROTATED // 2, -1, 1)
    return own, other * (ROTATED > 0)


@triton.jit
def _prepared(pair, gains, eps):
    """Normed and rotated. Loading is apart from this, since loads that follow a sum would each wait in turn."""
    x = pair[0] * gains[0] + pair[1] * gains[1]
    return x if eps is None else x * tl.rsqrt(tl.sum(pair[0] * pair[0], 1, keep_dims=True) / x.shape[1] + eps)


@triton.jit
def _held(keys, values, places, at, end, STRIDE: tl.constexpr, D: tl.constexpr):
    """The keys and values of a tile of slots."""
    where = (at if places is None else tl.load(places + at, at < end, 0))[:, None] * STRIDE + tl.arange(0, D)
    return tl.load(keys + where, at[:, None] < end, 0.0), tl.load(values + where, at[:, None] < end, 0.0)


@triton.jit
def _mix(q, k, v, visible, scale, top, total, mixed):
    """One more tile of a running softmax."""
    scores = tl.where(visible != 0, tl.dot(q.to(k.dtype), k.T) * scale, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    return new_top, total * fade + tl.sum(weights, 1), tl.dot(weights.to(v.dtype), v, mixed * fade[:, None])


@triton.jit(do_not_specialize=["kept", "slots", "mask_stride"])
def _attend_kernel(
    Q, K, V, keys, values, mask, step, partial, lse, cos, sin, places, firsts,
    kept, slots, mask_stride, table_stride, scale, STRIDE: tl.constexpr,
    q_weight, q_eps, q_offset, k_weight, k_eps, k_offset, v_weight, v_eps, v_offset,
    Q_STRIDE: tl.constexpr, GROUP: tl.constexpr, FEW: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr,
    ROTATED: tl.constexpr, STEP: tl.constexpr, TOKENS: tl.constexpr, LOOPS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Attends to one share of the earlier slots. The first program has the new token for its share, and stores it."""
    split, row = tl.program_id(0), tl.program_id(2)
    group = (row * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    heads, columns, one = tl.arange(0, ROWS)[:, None], tl.arange(0, D), tl.zeros([1, 1], tl.int32)
    if EARLY:  # the products after this then load their weights beside our keys
        tl.extra.cuda.gdc_launch_dependents()
    if TOKENS > 1:  # the launch before this one stores the tokens
        await_inputs(EARLY)
    slot, first, held = kept + row % TOKENS + tl.load(step).to(tl.int32), 0, tl.program_id(1).to(tl.int64)
    if places is None:
        held = (row // TOKENS * tl.num_programs(1) + held) * slots
    else:
        places, first = places + row.to(tl.int64) * slots, tl.load(firsts + row).to(tl.int32)
    keys, values, mask = keys + held * D, values + held * D, mask + row * mask_stride
    if ROTATED:
        cos, sin = cos + row * table_stride, sin + row * table_stride
    spot, real = (group * GROUP + heads) * tl.num_programs(0) + split, heads < GROUP
    share = tl.cdiv(slot - first, tl.maximum(tl.num_programs(0) - 1, 1) * STEP) * STEP if LOOPS else STEP
    begin = first + (split - 1) * share
    end, at = tl.minimum(begin + share, slot), begin + tl.arange(0, STEP)
    if split == 0:
        place = (slot if places is None else tl.load(places + slot)) * STRIDE + one + columns
        few = tl.arange(0, FEW)[:, None]
        await_inputs(EARLY)
        queries = _paired(Q + (group * GROUP + few) * Q_STRIDE, few < GROUP, D, ROTATED)
        new_key = _paired(K + group * D + one, one == 0, D, ROTATED)
        new_value = _paired(V + group * D + one, one == 0, D, 0)
        query_gains = _gains(q_weight, q_offset, cos, sin, few < GROUP, D, ROTATED)
        key_gains = _gains(k_weight, k_offset, cos, sin, one == 0, D, ROTATED)
        value_gains, sees = _gains(v_weight, v_offset, cos, sin, one == 0, D, 0), tl.load(mask + slot) != 0
        key, value = _prepared(new_key, key_gains, k_eps), _prepared(new_value, value_gains, v_eps)
        score = tl.sum(_prepared(queries, query_gains, q_eps) * key, 1, keep_dims=True) * scale
        own = (group * GROUP + few) * tl.num_programs(0)
        tl.store(keys + place, key)
        tl.store(values + place, value)
        tl.store(partial + own * D + columns, value, few < GROUP)
        tl.store(lse + own, tl.where(sees, score, -1e30), few < GROUP)
        return
    if begin >= end:
        await_inputs(EARLY)
        tl.store(lse + spot, -float("inf"), real)
        return
    if not LOOPS:  # earlier tokens were stored long ago, so they can be read while the products before this run
        k, v = _held(keys, values, places, at, end, STRIDE, D)
    await_inputs(EARLY)
    visible, pair = tl.load(mask + at, at < end, 0), _paired(Q + (group * GROUP + heads) * Q_STRIDE, real, D, ROTATED)
    q = _prepared(pair, _gains(q_weight, q_offset, cos, sin, real, D, ROTATED), q_eps)
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, D], tl.float32)
    if LOOPS:
        for start in range(begin, end, STEP):
            at = start + tl.arange(0, STEP)
            k, v = _held(keys, values, places, at, end, STRIDE, D)
            top, total, mixed = _mix(q, k, v, tl.load(mask + at, at < end, 0), scale, top, total, mixed)
    else:
        top, total, mixed = _mix(q, k, v, visible, scale, top, total, mixed)
    total = tl.maximum(total, 1e-30)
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
    parts = tl.load(partial + (head * splits + shares) * D + columns, shares < splits, 0)
    mixed = tl.sum(tl.where(weights == 0, 0, weights * parts), 0) / tl.sum(weights)  # an empty share wrote nothing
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
    if card_for(layer.keys) == 8:  # with as little as 99 KiB of shared memory
        step, stages = min(64, 8192 // size), 2
    programs = PROGRAMS if layer.paging[0] is None else 2 * PROGRAMS  # pages hold rows of unlike lengths
    shares, tile = min(MOST_SPLITS - 1, -(-programs // (rows * groups))), 2 * step if size <= 128 else step
    step = step if (loops := shares * tile < slots) else tile
    splits, few = 1 + min(shares, -(-slots // step)), triton.next_power_of_2(heads // groups)
    out = new[0].new_empty(len(layer.keys), tokens := rows // len(layer.keys), heads * size)
    partial, lse = (out.new_empty(rows * heads * splits * n, dtype=torch.float32) for n in (size, 1))
    cos, sin = (x.contiguous().expand(*out.shape[:2], -1).flatten(0, 1) for x in rotary) if rotary else (None, None)
    rotated, mask = 0 if cos is None else cos.shape[-1], mask.expand(len(out), -1, -1, -1).reshape(rows, -1)
    for count in [splits] if tokens == 1 else [1, splits]:  # several see each other, so all are stored first
        launch(
            _attend_kernel,
            (count, groups, rows),
            *(*new, layer.keys, layer.values, mask, layer.step, partial, lse, cos, sin, *layer.paging),
            *(layer.kept, slots, mask.stride(0), 0 if cos is None else cos.stride(0), scale, layer.keys.stride(2)),
            *(field for norm in norms for field in norm),
            *(new[0].stride(1), heads // groups, few, max(16, few), size, rotated, step, tokens, loops),
            **early(out) | {"num_stages": stages, "num_warps": 4 if loops else 8},
        )
    strides = (0, 0) if gate is None else (gate.stride(1), int(gate.shape[2] > 1))
    lanes, span = (4 if splits <= 4 else 16, size) if splits <= 16 else (64 if splits <= 64 else MOST_SPLITS, 16)
    arguments = partial, lse, gate, out, splits, *strides, size, lanes, span
    launch(_join_kernel, (rows * heads, size // span), *arguments, num_warps=-(-lanes * span // 1024), **early(out))
    return out
