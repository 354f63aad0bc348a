# mypy: allow-untyped-defs
"""Attention over segments of any lengths, in Triton for Hopper: `base_masks.attend_by_segment` in one launch.

A segment is a run of tokens that see each other causally, and also a number of keys before them: its lookback. The
method is FlashAttention's. Tiles start where their segment does, so only those on the diagonal need a mask. The
backward pass has one kernel for the queries and one for the keys, and so needs no atomics.

Tensors are [tokens, heads, head size]. A group is the query heads that share one key head. Scores and log-sum-exps
(lse) are in base 2, so `scale` includes a factor of log2(e).
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base_masks import Segments
from .kernel_launch import AttentionTile, Tiled, launch, tl, triton, try_backward_first

HEAD_SIZES = (64, 128)
FORWARD_TILE = AttentionTile(size=64, step=64, warps=4, stages=3)
QUERY_GRAD_TILE = AttentionTile(size=64, step=64, warps=4, stages=2)
KEY_GRAD_TILE = AttentionTile(size=64, step=64, warps=4, stages=2)


@triton.jit
def _load_tile(tiled, head, first_token):
    """[tokens, head size] of one head."""
    block = tiled.load([head, first_token, 0])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def _store_tile(outputs, tokens, end, tile):
    """Store a tile at this program's head, for those of `tokens` that lie before `end`."""
    starts = (tokens.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * tile.shape[1]
    pointers = outputs + starts[:, None] + tl.arange(0, tile.shape[1])
    tl.store(pointers, tile.to(outputs.dtype.element_ty), (tokens < end)[:, None])


@triton.jit
def _load_table_row(table):
    """This program's four numbers: a `QueryTile` or a `KeyTile`."""
    row = table + 4 * tl.program_id(0)
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def _forward_kernel(
    queries, keys, values, outputs, lse, table, token_count, scale,
    GROUP_SIZE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A program attends one tile of queries, of one head, to all their keys, with an online softmax."""
    first_query, end, first_key, diagonal_key = _load_table_row(table)
    head = tl.program_id(1)
    key_head = head // GROUP_SIZE
    offsets = tl.arange(0, TILE)
    query = _load_tile(queries, head, first_query)

    max_score = tl.full([TILE], -float("inf"), tl.float32)
    weight_sum = tl.zeros([TILE], tl.float32)
    weighted_values = tl.zeros(query.shape, tl.float32)
    # The loop is compiled twice: for the keys that the whole tile sees, and with a mask for those near the diagonal.
    first_masked_key = diagonal_key - (diagonal_key - first_key) % STEP
    for is_masked in tl.static_range(2):
        loop_start = first_masked_key if is_masked else first_key
        loop_end = diagonal_key + tl.minimum(TILE, end - first_query) if is_masked else first_masked_key
        for key_start in range(loop_start, loop_end, STEP):
            scores = tl.dot(query, _load_tile(keys, key_head, key_start).T)
            if is_masked:
                is_visible = key_start + tl.arange(0, STEP) <= diagonal_key + offsets[:, None]
                scores = tl.where(is_visible, scores, -float("inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_max[:, None])
            rescale = tl.exp2(max_score - new_max)
            max_score = new_max
            weight_sum = weight_sum * rescale + tl.sum(weights, 1)
            weighted_values = tl.dot(
                weights.to(query.dtype), _load_tile(values, key_head, key_start), weighted_values * rescale[:, None]
            )

    tokens = first_query + offsets
    _store_tile(outputs, tokens, end, weighted_values / weight_sum[:, None])
    tl.store(lse + head * token_count + first_query + offsets, max_score + tl.log2(weight_sum), tokens < end)


@triton.jit
def _query_grad_kernel(
    queries, keys, values, outputs, output_grads, query_grads, lse, deltas, table, token_count, scale,
    GROUP_SIZE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A program computes the gradient of one tile of queries, of one head, walking over keys as the forward pass does.

    It also stores each query's delta, the dot product of its output and that output's gradient, for the next kernel.
    """
    first_query, end, first_key, diagonal_key = _load_table_row(table)
    head = tl.program_id(1)
    key_head = head // GROUP_SIZE
    offsets = tl.arange(0, TILE)
    query = _load_tile(queries, head, first_query)
    output_grad = _load_tile(output_grads, head, first_query)
    lse_offsets = head * token_count + first_query + offsets
    in_segment = first_query + offsets < end
    query_lse = tl.load(lse + lse_offsets, in_segment, float("inf"))  # infinity makes a stray query's weights 0
    delta = tl.sum(output_grad.to(tl.float32) * _load_tile(outputs, head, first_query).to(tl.float32), 1)
    tl.store(deltas + lse_offsets, delta, in_segment)

    query_grad = tl.zeros(query.shape, tl.float32)
    first_masked_key = diagonal_key - (diagonal_key - first_key) % STEP
    for is_masked in tl.static_range(2):
        loop_start = first_masked_key if is_masked else first_key
        loop_end = diagonal_key + tl.minimum(TILE, end - first_query) if is_masked else first_masked_key
        for key_start in range(loop_start, loop_end, STEP):
            key = _load_tile(keys, key_head, key_start)
            scores = tl.dot(query, key.T)
            weights_grad = tl.dot(output_grad, _load_tile(values, key_head, key_start).T)
            weights = tl.exp2(scores * scale - query_lse[:, None])
            if is_masked:
                is_visible = key_start + tl.arange(0, STEP) <= diagonal_key + offsets[:, None]
                weights = tl.where(is_visible, weights, 0.0)
            scores_grad = weights * (weights_grad - delta[:, None])
            query_grad = tl.dot(scores_grad.to(query.dtype), key, query_grad)
    LN_2: tl.constexpr = 0.6931471805599453  # takes log2(e) out of the scale again
    _store_tile(query_grads, first_query + offsets, end, query_grad * (scale * LN_2))


@triton.jit
def _key_grad_kernel(
    queries, keys, values, output_grads, key_grads, value_grads, lse, deltas, table, token_count, scale,
    GROUP_SIZE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A program computes the gradients of one tile of keys and values, from all queries of the group that see it."""
    first_key, end, query_end, _ = _load_table_row(table)
    key_head = tl.program_id(1)
    key_tokens = first_key + tl.arange(0, TILE)
    key = _load_tile(keys, key_head, first_key)
    value = _load_tile(values, key_head, first_key)

    key_grad = tl.zeros(key.shape, tl.float32)
    value_grad = tl.zeros(key.shape, tl.float32)
    # First come the queries after the tile, which see all of it, and then with a mask those of the tile's own tokens.
    for is_masked in tl.static_range(2):
        loop_start = first_key if is_masked else first_key + TILE
        loop_end = tl.minimum(first_key + TILE, query_end) if is_masked else tl.maximum(loop_start, query_end)
        steps_per_head = tl.cdiv(loop_end - loop_start, STEP)
        for step in range(GROUP_SIZE * steps_per_head):  # one loop over heads and queries keeps the loads flowing
            head = key_head * GROUP_SIZE + step // steps_per_head
            query_start = loop_start + step % steps_per_head * STEP
            query = _load_tile(queries, head, query_start)
            output_grad = _load_tile(output_grads, head, query_start)
            query_tokens = query_start + tl.arange(0, STEP)
            lse_offsets = head * token_count + query_tokens
            sees_tile = query_tokens < query_end

            scores = tl.dot(key, query.T)  # [TILE, STEP]
            weights_grad = tl.dot(value, output_grad.T)
            weights = tl.exp2(scores * scale - tl.load(lse + lse_offsets, sees_tile, float("inf")))
            if is_masked:
                weights = tl.where(key_tokens[:, None] <= query_tokens, weights, 0.0)
            value_grad = tl.dot(weights.to(key.dtype), output_grad, value_grad)
            scores_grad = weights * (weights_grad - tl.load(deltas + lse_offsets, sees_tile, 0.0))
            key_grad = tl.dot(scores_grad.to(key.dtype), query, key_grad)
    LN_2: tl.constexpr = 0.6931471805599453
    _store_tile(key_grads, key_tokens, end, key_grad * (scale * LN_2))
    _store_tile(value_grads, key_tokens, end, value_grad)


class PlacedSegment(NamedTuple):
    """A segment where it lies in the tensors, so that these positions count padding too."""

    start: int
    end: int
    lookback: int
    first_key: int  # where its lookback begins


class QueryTile(NamedTuple):
    """One row of the table that tells a program which queries it has."""

    first_query: int
    end: int  # of its segment
    first_key: int
    diagonal_key: int  # the key of its first query's own token


class KeyTile(NamedTuple):
    """One row of the table that tells a program which keys it has."""

    first_key: int
    end: int  # of its segment
    query_end: int  # where the queries that see it end
    unused: int = 0


class Tiles:
    """The tiles of some segments, as tables on the device. Layers that share segments share these."""

    def __init__(self, segments: list[PlacedSegment], device: torch.device) -> None:
        self.segments = segments
        self.device = device
        self.covered_tokens = sum(segment.end - segment.start for segment in segments)
        self._query_tables: dict[int, Tensor] = {}
        self._key_tables: dict[int, Tensor] = {}

    def new_result(self, like: Tensor) -> Tensor:
        """A tensor for a kernel to fill. If there is padding, which no tile writes, it starts as zeros."""
        if self.covered_tokens == len(like):
            return like.new_empty(like.shape)
        return like.new_zeros(like.shape)

    def query_table(self, tile_size: int) -> Tensor:
        """[tiles, 4]: a `QueryTile` for each program."""
        if tile_size not in self._query_tables:
            tiles = []
            for segment in self.segments:
                for first_query in range(segment.start, segment.end, tile_size):
                    diagonal_key = segment.first_key + segment.lookback + first_query - segment.start
                    tiles.append(QueryTile(first_query, segment.end, segment.first_key, diagonal_key))
            tiles.reverse()  # a segment's last tiles have the most work, and none of those should be left to run alone
            self._query_tables[tile_size] = torch.tensor(tiles, dtype=torch.int32, device=self.device)
        return self._query_tables[tile_size]

    def key_table(self, tile_size: int) -> Tensor:
        """[tiles, 4]: a `KeyTile` for each program. Here a segment's first tiles have the most work."""
        if tile_size not in self._key_tables:
            tiles = []
            for segment, following in zip(self.segments, [*self.segments[1:], None], strict=True):
                query_end = segment.end
                if following is not None and following.lookback > 0:  # its queries see this segment too
                    query_end += following.end - following.start
                for first_key in range(segment.start, segment.end, tile_size):
                    tiles.append(KeyTile(first_key, segment.end, query_end))
            self._key_tables[tile_size] = torch.tensor(tiles, dtype=torch.int32, device=self.device)
        return self._key_tables[tile_size]


def plan_tiles(segments: Segments) -> Tiles | None:
    """Find each segment among the padding, which `Segments` does not count. None if padding interrupts one."""
    first_keys = torch.tensor(segments.key_starts)
    if segments.keys is not None:
        key_places = segments.keys.cpu()
        distances = torch.tensor(segments.key_lengths) - 1  # from a segment's first key to its last
        if (key_places[first_keys + distances] - key_places[first_keys] != distances).any():
            return None
        first_keys = key_places[first_keys]
    last_queries = torch.tensor(list(accumulate(segments.lengths))) - 1
    if segments.queries is not None:
        last_queries = segments.queries.cpu()[last_queries]

    fields = zip((last_queries + 1).tolist(), segments.lengths, segments.lookbacks, first_keys.tolist(), strict=True)
    placed = [PlacedSegment(end - length, end, lookback, first_key) for end, length, lookback, first_key in fields]
    return Tiles(placed, segments.device)


def _tiled(tokens: int, *tensors: Tensor) -> list[Tiled]:
    """Each tensor, to be loaded so many tokens of one head at a time."""
    return [Tiled(tensor.transpose(0, 1), [1, tokens, tensor.shape[-1]]) for tensor in tensors]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, scale: float) -> Tensor:
        tokens, heads, _ = query.shape
        base2_scale = scale * math.log2(math.e)
        tile = FORWARD_TILE
        table = tiles.query_table(tile.size)
        output = tiles.new_result(query)
        lse = query.new_empty(heads, tokens, dtype=torch.float32)
        launch(
            _forward_kernel, (len(table), heads),
            *_tiled(tile.size, query), *_tiled(tile.step, key, value), output, lse, table, tokens, base2_scale,
            GROUP_SIZE=heads // key.shape[1], **tile.launch_options(),
        )  # fmt: skip
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.tiles = tiles
        ctx.base2_scale = base2_scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, output, lse = ctx.saved_tensors
        tokens, heads, _ = query.shape
        key_heads = key.shape[1]
        grad = grad.contiguous()
        query_grad, key_grad, value_grad = (ctx.tiles.new_result(tensor) for tensor in (query, key, value))
        deltas = torch.empty_like(lse)

        tile = QUERY_GRAD_TILE
        table = ctx.tiles.query_table(tile.size)
        launch(
            _query_grad_kernel, (len(table), heads),
            *_tiled(tile.size, query), *_tiled(tile.step, key, value), *_tiled(tile.size, output, grad),
            query_grad, lse, deltas, table, tokens, ctx.base2_scale,
            GROUP_SIZE=heads // key_heads, **tile.launch_options(),
        )  # fmt: skip

        tile = KEY_GRAD_TILE
        table = ctx.tiles.key_table(tile.size)
        launch(
            _key_grad_kernel, (len(table), key_heads),
            *_tiled(tile.step, query), *_tiled(tile.size, key, value), *_tiled(tile.step, grad),
            key_grad, value_grad, lse, deltas, table, tokens, ctx.base2_scale,
            GROUP_SIZE=heads // key_heads, **tile.launch_options(),
        )  # fmt: skip
        return query_grad, key_grad, value_grad, None, None


def tiles_apply(query: Tensor, key: Tensor) -> bool:
    """Whether the kernels can take this call. Their backward pass cannot take keys from a cache."""
    has_cached_keys = len(key) != len(query)
    return query.shape[-1] in HEAD_SIZES and not (has_cached_keys and torch.is_grad_enabled())


@try_backward_first
def attend_in_tiles(query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, scale: float) -> Tensor:
    """Attention on [tokens, heads, head size]. Padding gets zeros."""
    return _Attention.apply(query, key, value, tiles, scale)
