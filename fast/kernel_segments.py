# mypy: allow-untyped-defs
"""Attention over segments of any lengths, in Triton: the fast twin of `base_masks.attend_by_segment`.

Tiles start where their segment does, so that only the tiles on the diagonal need a mask. The backward pass has a
kernel for the queries and one for the keys, and uses no atomics. Scores and log-sum-exps are in base 2.
"""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..base_masks import Segments
from .kernel_launch import Tiled, launch, rehearsed, tl, triton

# A program owns a TILE of rows, and walks over the other side a STEP at a time.
FORWARD = {"TILE": 64, "STEP": 64, "num_warps": 4, "num_stages": 3}
QUERIES = {"TILE": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}
KEYS = {"TILE": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}


@triton.jit
def _rows(tiled, head, row):
    block = tiled.load([head, row, 0])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def _entry(table):
    entry = table + 4 * tl.program_id(0)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def _store(out, rows, end, values):
    """Into [tokens, heads, d], at this program's head."""
    at = (rows.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * values.shape[1]
    tl.store(out + at[:, None] + tl.arange(0, values.shape[1]), values.to(out.dtype.element_ty), (rows < end)[:, None])


@triton.jit
def _forward(Q, K, V, out, lse, table, tokens, scale, GROUP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    row, end, first_key, own_key = _entry(table)
    head, offsets = tl.program_id(1), tl.arange(0, TILE)
    q = _rows(Q, head, row)
    top, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    edge = own_key - (own_key - first_key) % STEP
    for masked in tl.static_range(2):
        for key in range(
            edge if masked else first_key, own_key + tl.minimum(TILE, end - row) if masked else edge, STEP
        ):
            scores = tl.dot(q, _rows(K, head // GROUP, key).T)
            if masked:
                scores = tl.where(key + tl.arange(0, STEP) <= own_key + offsets[:, None], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(q.dtype), _rows(V, head // GROUP, key), mixed * fade[:, None])
    _store(out, row + offsets, end, mixed / total[:, None])
    tl.store(lse + head * tokens + row + offsets, top + tl.log2(total), row + offsets < end)


@triton.jit
def _backward_queries(
    Q, K, V, Out, Grad, dq_out, lse, delta, table, tokens, scale,
    GROUP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row, end, first_key, own_key = _entry(table)
    head, offsets = tl.program_id(1), tl.arange(0, TILE)
    q, grad = _rows(Q, head, row), _rows(Grad, head, row)
    at, real = head * tokens + row + offsets, row + offsets < end
    own_lse = tl.load(lse + at, real, float("inf"))
    own_delta = tl.sum(grad.to(tl.float32) * _rows(Out, head, row).to(tl.float32), 1)
    tl.store(delta + at, own_delta, real)
    dq = tl.zeros(q.shape, tl.float32)
    edge = own_key - (own_key - first_key) % STEP
    for masked in tl.static_range(2):
        for key in range(
            edge if masked else first_key, own_key + tl.minimum(TILE, end - row) if masked else edge, STEP
        ):
            k = _rows(K, head // GROUP, key)
            scores, dweights = tl.dot(q, k.T), tl.dot(grad, _rows(V, head // GROUP, key).T)
            weights = tl.exp2(scores * scale - own_lse[:, None])
            if masked:
                weights = tl.where(key + tl.arange(0, STEP) <= own_key + offsets[:, None], weights, 0.0)
            dq = tl.dot((weights * (dweights - own_delta[:, None])).to(q.dtype), k, dq)
    _store(dq_out, row + offsets, end, dq * (scale * 0.6931471805599453))


@triton.jit
def _backward_keys(
    Q, K, V, Grad, dk_out, dv_out, lse, delta, table, tokens, scale,
    GROUP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row, end, stop, _ = _entry(table)
    rows = row + tl.arange(0, TILE)
    k, v = _rows(K, tl.program_id(1), row), _rows(V, tl.program_id(1), row)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for masked in tl.static_range(2):
        first = row if masked else row + TILE
        steps = tl.cdiv((tl.minimum(row + TILE, stop) if masked else tl.maximum(first, stop)) - first, STEP)
        for step in range(GROUP * steps):  # one loop over heads and queries keeps the loads flowing
            head, query = tl.program_id(1) * GROUP + step // steps, first + step % steps * STEP
            q, grad, queries = _rows(Q, head, query), _rows(Grad, head, query), query + tl.arange(0, STEP)
            at, real = head * tokens + queries, queries < stop
            scores, dweights = tl.dot(k, q.T), tl.dot(v, grad.T)
            weights = tl.exp2(scores * scale - tl.load(lse + at, real, float("inf")))
            if masked:
                weights = tl.where(rows[:, None] <= queries, weights, 0.0)
            dv = tl.dot(weights.to(k.dtype), grad, dv)
            dk = tl.dot((weights * (dweights - tl.load(delta + at, real, 0.0))).to(k.dtype), q, dk)
    _store(dk_out, rows, end, dk * (scale * 0.6931471805599453))
    _store(dv_out, rows, end, dv)


class Tiles:
    """The tiles of some segments, as tables on the device. Layers that share segments share these.

    Segments stay where they are among the padding: `ends` and `key_starts` count that too.
    """

    def __init__(
        self, ends: list[int], lengths: list[int], lookbacks: list[int], key_starts: list[int], device: torch.device
    ) -> None:
        # A segment's keys are seen to its end, or to the end of the next one if that looks back.
        stops = [
            end + length * (back > 0)
            for end, length, back in zip(ends, [*lengths[1:], 0], [*lookbacks[1:], 0], strict=True)
        ]
        self.segments = list(zip(ends, lengths, lookbacks, key_starts, stops, strict=True))
        self.device, self.tables = device, dict[tuple, Tensor]()

    def blank(self, like: Tensor) -> Tensor:
        """A tensor for a result. Padding, which no tile writes, gets zeros."""
        whole = sum(segment[1] for segment in self.segments) == len(like)
        return like.new_empty(like.shape) if whole else like.new_zeros(like.shape)

    def table(self, size: int, of_keys: bool) -> Tensor:
        """For each tile: its row and its segment's end, then its first and own key, or where its queries stop."""
        if (size, of_keys) not in self.tables:
            entries = [
                (end - length + at, end, stop if of_keys else first, first + lookback + at)
                for end, length, lookback, first, stop in self.segments
                for at in range(0, length, size)
            ]
            # Within a segment the longest tiles go first, so that no long one is left to run alone.
            self.tables[size, of_keys] = torch.tensor(
                entries[:: 1 if of_keys else -1], dtype=torch.int32, device=self.device
            )
        return self.tables[size, of_keys]


def tiles_of(segments: Segments) -> Tiles | None:
    """The segments as the kernels read them, in place. None if padding interrupts one."""
    lasts, firsts = torch.tensor(list(accumulate(segments.lengths))) - 1, torch.tensor(segments.key_starts)
    if segments.keys is not None:
        places, spans = segments.keys.cpu(), torch.tensor(segments.key_lengths) - 1
        if (places[firsts + spans] - places[firsts] != spans).any():
            return None
        firsts = places[firsts]
    ends = 1 + (lasts if segments.queries is None else segments.queries.cpu()[lasts])
    return Tiles(ends.tolist(), segments.lengths, segments.lookbacks, firsts.tolist(), segments.device)


def _by_head(rows: int, *tensors: Tensor) -> list[Tiled]:
    return [Tiled(x.transpose(0, 1), [1, rows, x.shape[-1]]) for x in tensors]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scale: float) -> Tensor:
        (tokens, heads, _), table = q.shape, tiles.table(FORWARD["TILE"], False)
        out, lse = tiles.blank(q), q.new_empty(heads, tokens, dtype=torch.float32)
        ctx.tiles, ctx.scalars = tiles, (tokens, scale * math.log2(math.e), heads // k.shape[1])
        tiled = *_by_head(FORWARD["TILE"], q), *_by_head(FORWARD["STEP"], k, v)
        launch(_forward, (len(table), heads), *tiled, out, lse, table, *ctx.scalars, **FORWARD)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (q, k, v, out, lse), grad = ctx.saved_tensors, grad.contiguous()
        dq, dk, dv, delta = *map(ctx.tiles.blank, (q, k, v)), torch.empty_like(lse)
        tile, step = QUERIES["TILE"], QUERIES["STEP"]
        table = ctx.tiles.table(tile, False)
        tiled = (*_by_head(tile, q), *_by_head(step, k, v), *_by_head(tile, out, grad))
        launch(_backward_queries, (len(table), q.shape[1]), *tiled, dq, lse, delta, table, *ctx.scalars, **QUERIES)
        tile, step = KEYS["TILE"], KEYS["STEP"]
        table, tiled = ctx.tiles.table(tile, True), (*_by_head(step, q), *_by_head(tile, k, v), *_by_head(step, grad))
        launch(_backward_keys, (len(table), k.shape[1]), *tiled, dk, dv, lse, delta, table, *ctx.scalars, **KEYS)
        return dq, dk, dv, None, None


def tiles_apply(query: Tensor, key: Tensor) -> bool:
    """Whether the kernels can take this call. Their backward pass knows no keys from a cache."""
    return query.shape[-1] in (64, 128) and (len(query) == len(key) or not torch.is_grad_enabled())


@rehearsed
def attend_in_tiles(query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, scale: float) -> Tensor:
    """Attention on [tokens, heads, head size]."""
    return _Attention.apply(query, key, value, tiles, scale)
