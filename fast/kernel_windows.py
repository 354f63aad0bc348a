# mypy: allow-untyped-defs
"""Attention within windows, in Triton for Hopper, for the head sizes of vision encoders. It has no backward pass.

A window is a run of tokens that all see each other, and nothing else. The method is FlashAttention's. Triton's blocks
must be powers of two, and a block of 128 would waste a quarter of the work or more on these heads. So each head is read
as a front of 64 columns and a back of 32.
"""

import math

import torch
from torch import Tensor

from .kernel_launch import AttentionTile, Tiled, launch, tl, triton

HEAD_SIZES = (72, 80, 88, 96)
FRONT = 64
BACK = 32
TILE = AttentionTile(size=128, step=64, warps=8, stages=3)


@triton.jit
def _window_kernel(
    query_fronts, query_backs, key_fronts, key_backs, value_fronts, value_backs, outputs, table, scale,
    HEAD_SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A program attends one tile of queries, of one head, to its whole window, with an online softmax in base 2."""
    table_row = table + 3 * tl.program_id(0)
    head = tl.program_id(1)
    first_query = tl.load(table_row)
    start = tl.load(table_row + 1)
    end = tl.load(table_row + 2)
    query_front = query_fronts.load([head, first_query, 0]).reshape(TILE, FRONT)
    query_back = query_backs.load([head, first_query, FRONT]).reshape(TILE, BACK)

    max_score = tl.full([TILE], -float("inf"), tl.float32)
    weight_sum = tl.zeros([TILE], tl.float32)
    output_front = tl.zeros([TILE, FRONT], tl.float32)
    output_back = tl.zeros([TILE, BACK], tl.float32)
    # The loop is compiled twice: for whole steps of keys, and with a mask for a last step that leaves the window.
    whole_steps_end = end - (end - start) % STEP
    for is_masked in tl.static_range(2):
        loop_start = whole_steps_end if is_masked else start
        loop_end = end if is_masked else whole_steps_end
        for key_start in range(loop_start, loop_end, STEP):
            scores = tl.dot(query_front, key_fronts.load([head, key_start, 0]).reshape(STEP, FRONT).T)
            scores = tl.dot(query_back, key_backs.load([head, key_start, FRONT]).reshape(STEP, BACK).T, scores)
            if is_masked:
                scores = tl.where(key_start + tl.arange(0, STEP) < end, scores, -float("inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_max[:, None])
            rescale = tl.exp2(max_score - new_max)
            max_score = new_max
            weight_sum = weight_sum * rescale + tl.sum(weights, 1)
            output_front *= rescale[:, None]
            output_back *= rescale[:, None]
            weights = weights.to(query_front.dtype)
            output_front = tl.dot(weights, value_fronts.load([head, key_start, 0]).reshape(STEP, FRONT), output_front)
            output_back = tl.dot(weights, value_backs.load([head, key_start, FRONT]).reshape(STEP, BACK), output_back)

    tokens = first_query + tl.arange(0, TILE)[:, None]
    back_columns = FRONT + tl.arange(0, BACK)
    head_starts = outputs + (tokens.to(tl.int64) * tl.num_programs(1) + head) * HEAD_SIZE
    tl.store(head_starts + tl.arange(0, FRONT), output_front / weight_sum[:, None], tokens < end)
    tl.store(head_starts + back_columns, output_back / weight_sum[:, None], (tokens < end) & (back_columns < HEAD_SIZE))


def window_tiles(lengths: list[int], device: torch.device) -> Tensor:
    """[tiles, 3]: for each tile of queries its first token, and the start and end of its window."""
    tiles = []
    start = 0
    for length in lengths:
        end = start + length
        tiles += [(first_query, start, end) for first_query in range(start, end, TILE.size)]
        start = end
    return torch.tensor(tiles, dtype=torch.int32, device=device)


def _front_and_back(states: Tensor, tokens: int) -> tuple[Tiled, Tiled]:
    by_head = states.transpose(0, 1)
    return Tiled(by_head, [1, tokens, FRONT]), Tiled(by_head, [1, tokens, BACK])


def attend_in_windows(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
    """Attention on [tokens, heads, head size], with a table from `window_tiles`."""
    _, heads, head_size = query.shape
    base2_scale = math.log2(math.e) / head_size**0.5
    output = query.new_empty(query.shape)
    launch(
        _window_kernel, (len(table), heads),
        *_front_and_back(query, TILE.size), *_front_and_back(key, TILE.step), *_front_and_back(value, TILE.step),
        output, table, base2_scale,
        HEAD_SIZE=head_size, FRONT=FRONT, BACK=BACK, **TILE.launch_options(),
    )  # fmt: skip
    return output
