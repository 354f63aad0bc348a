# mypy: allow-untyped-defs
"""The attention of one step of decoding, in Triton: norms, rotary positions, the cache's update, attention and a gate.

A step has too few queries to fill the GPU, so the keys are split too. `_attend_kernel` gives each split's result and
log-sum-exp, and `_join_kernel` averages the splits. Split 0 holds just the new token, which it also stores.

The cache has a fixed number of slots, one for each token. A group is the query heads that share one key head.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .graph_cache import GraphCacheLayer
from .kernel_launch import MIN_DOT_SIZE, ceil_div, early_launch_options, launch, tl, triton, wait_for_inputs
from .kernel_rows import Norm
from .switch import AMPERE, gpu_generation

TARGET_PROGRAMS = 384  # the keys are split until there are about this many programs
MAX_SPLITS = 128
JOIN_VALUES_PER_WARP = 1024


class Heads(NamedTuple):
    """The projections of the new tokens, each [rows, tokens, heads, head size]."""

    query: Tensor  # its heads may lie apart, with their gates between them
    key: Tensor
    value: Tensor
    gate: Tensor | None  # its sigmoid scales the result. Its last axis may have a size of 1


class HeadNorms(NamedTuple):
    """The RMS norm over each head of the query, the key and the value."""

    query: Norm
    key: Norm
    value: Norm


@triton.jit
def _head_columns(HEAD_SIZE: tl.constexpr):
    """The columns of a head, padded to a power of two. Loads give 0 for the padding, and stores leave it out."""
    return tl.arange(0, triton.next_power_of_2(HEAD_SIZE))


@triton.jit
def _load_with_partners(head_starts, is_head, HEAD_SIZE: tl.constexpr, ROTATED: tl.constexpr):
    """Load heads from a column of pointers, twice: as they are, and with each column's partner in its place.

    Rotary positions turn the first ROTATED columns in pairs: each column of their first half with one of their second.
    """
    HALF: tl.constexpr = ROTATED // 2
    columns = _head_columns(HEAD_SIZE)
    partner_columns = tl.where(columns < HALF, columns + HALF, tl.maximum(columns - HALF, 0))
    if ROTATED % 16 == 0:  # tell the compiler that it can load 8 values at once
        partner_columns = tl.max_contiguous(tl.multiple_of(partner_columns, 8), 8)
    in_bounds = is_head & (columns < HEAD_SIZE)
    values = tl.load(head_starts + columns, in_bounds, 0).to(tl.float32)
    partners = tl.load(head_starts + partner_columns, in_bounds, 0).to(tl.float32)
    return values, partners


@triton.jit
def _load_factors(norm_weight, weight_offset, cos, sin, is_head, HEAD_SIZE: tl.constexpr, ROTATED: tl.constexpr):
    """What multiplies a value and its partner, to apply a norm's weight and then the rotation."""
    columns = _head_columns(HEAD_SIZE) + tl.zeros(is_head.shape, tl.int32)
    value_factors = 1.0
    partner_factors = 1.0
    if norm_weight is not None:
        weight_starts = norm_weight + tl.zeros(is_head.shape, tl.int32)  # the same weight for every head
        weights, partner_weights = _load_with_partners(weight_starts, is_head, HEAD_SIZE, ROTATED)
        value_factors = weights + weight_offset
        partner_factors = partner_weights + weight_offset
    if ROTATED:
        value_factors *= tl.load(cos + columns, columns < ROTATED, 1).to(tl.float32)
        sines = tl.load(sin + columns, columns < ROTATED, 0).to(tl.float32)
        partner_factors *= sines * tl.where(columns < ROTATED // 2, -1, 1)
    else:
        partner_factors *= 0
    return value_factors, partner_factors


@triton.jit
def _norm_and_rotate(loaded, factors, eps, HEAD_SIZE: tl.constexpr):
    """Combine what the two functions above loaded. They are apart because loads after a sum would each wait in turn."""
    values, partners = loaded
    value_factors, partner_factors = factors
    heads = values * value_factors + partners * partner_factors
    if eps is not None:
        heads *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HEAD_SIZE + eps)
    return heads


@triton.jit
def _load_cached(
    cached_keys, cached_values, page_slots, slots, end, SLOT_STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr
):
    """The keys and values of those of `slots` that lie before `end`, each [slots, HEAD_SIZE]."""
    stored_at = slots if page_slots is None else tl.load(page_slots + slots, slots < end, 0)
    columns = _head_columns(HEAD_SIZE)
    offsets = stored_at[:, None] * SLOT_STRIDE + columns
    in_bounds = (slots[:, None] < end) & (columns < HEAD_SIZE)
    keys = tl.load(cached_keys + offsets, in_bounds, 0.0)
    values = tl.load(cached_values + offsets, in_bounds, 0.0)
    return keys, values


@triton.jit
def _softmax_step(queries, keys, values, is_visible, scale, max_score, weight_sum, weighted_values):
    """Add one tile of keys to an online softmax, whose state is the last three arguments. Returns the new state."""
    scores = tl.where(is_visible != 0, tl.dot(queries.to(keys.dtype), keys.T) * scale, -float("inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights = tl.exp(scores - new_max[:, None])
    rescale = tl.exp(max_score - new_max)
    weight_sum = weight_sum * rescale + tl.sum(weights, 1)
    weighted_values = tl.dot(weights.to(values.dtype), values, weighted_values * rescale[:, None])
    return new_max, weight_sum, weighted_values


@triton.jit(do_not_specialize=["num_earlier", "slot_count", "mask_stride"])
def _attend_kernel(
    new_queries, new_keys, new_values, cached_keys, cached_values, mask, filled, split_results, split_lse,
    cos, sin, page_slots, first_columns, num_earlier, slot_count, mask_stride, rotary_stride, scale,
    query_weight, query_eps, query_offset, key_weight, key_eps, key_offset, value_weight, value_eps, value_offset,
    SLOT_STRIDE: tl.constexpr, QUERY_STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr, ROTATED: tl.constexpr,
    TOKENS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_GROUP: tl.constexpr, DOT_GROUP: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr, LOOPS: tl.constexpr, READS_NEW_KEYS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program attends one group of one new token to one split of the slots.

    BLOCK_GROUP is GROUP_SIZE rounded up to a power of two, and DOT_GROUP to the fewest rows that `tl.dot` takes. -1e30
    is a score that counts for nothing but, unlike -inf, gives no NaN if it is the only one.
    """
    split = tl.program_id(0)
    splits = tl.num_programs(0)
    key_head = tl.program_id(1)
    key_heads = tl.num_programs(1)
    token = tl.program_id(2)  # among the new tokens of all rows
    group = (token * key_heads + key_head).to(tl.int64)
    columns = _head_columns(HEAD_SIZE)
    in_head = columns[None, :] < HEAD_SIZE
    if EARLY:  # the products after this kernel then load their weights while it loads its keys
        tl.extra.cuda.gdc_launch_dependents()
    if READS_NEW_KEYS:  # the launch before this one stores the new tokens, which this one reads
        wait_for_inputs(EARLY)

    # Move the pointers to this token's row, and to this key head.
    own_slot = num_earlier + token % TOKENS + tl.load(filled).to(tl.int32)
    if page_slots is None:
        first_slot = 0
        head_start = (token // TOKENS * key_heads + key_head.to(tl.int64)) * slot_count
    else:  # all rows share one pool, in which a slot's heads lie side by side
        page_slots += token.to(tl.int64) * slot_count
        first_slot = tl.load(first_columns + token).to(tl.int32)
        head_start = key_head.to(tl.int64)
    cached_keys += head_start * HEAD_SIZE
    cached_values += head_start * HEAD_SIZE
    mask += token * mask_stride
    if ROTATED:
        cos += token * rotary_stride
        sin += token * rotary_stride

    # The splits from 1 on share the earlier slots, in whole tiles.
    split_length = BLOCK_SLOTS
    if LOOPS:
        split_length = tl.cdiv(own_slot - first_slot, tl.maximum(splits - 1, 1) * BLOCK_SLOTS) * BLOCK_SLOTS
    start = first_slot + (split - 1) * split_length
    end = tl.minimum(start + split_length, own_slot)

    if split == 0:  # store the new key and value, and attend to them alone
        one_head = tl.zeros([1, 1], tl.int32)
        is_one_head = one_head == 0
        stored_at = own_slot if page_slots is None else tl.load(page_slots + own_slot)
        cache_offsets = stored_at * SLOT_STRIDE + one_head + columns
        members = tl.arange(0, BLOCK_GROUP)[:, None]
        is_member = members < GROUP_SIZE
        member_heads = group * GROUP_SIZE + members

        wait_for_inputs(EARLY)
        raw_queries = _load_with_partners(new_queries + member_heads * QUERY_STRIDE, is_member, HEAD_SIZE, ROTATED)
        raw_key = _load_with_partners(new_keys + group * HEAD_SIZE + one_head, is_one_head, HEAD_SIZE, ROTATED)
        raw_value = _load_with_partners(new_values + group * HEAD_SIZE + one_head, is_one_head, HEAD_SIZE, 0)
        query_factors = _load_factors(query_weight, query_offset, cos, sin, is_member, HEAD_SIZE, ROTATED)
        key_factors = _load_factors(key_weight, key_offset, cos, sin, is_one_head, HEAD_SIZE, ROTATED)
        value_factors = _load_factors(value_weight, value_offset, cos, sin, is_one_head, HEAD_SIZE, 0)
        sees_itself = tl.load(mask + own_slot) != 0

        key = _norm_and_rotate(raw_key, key_factors, key_eps, HEAD_SIZE)
        value = _norm_and_rotate(raw_value, value_factors, value_eps, HEAD_SIZE)
        member_queries = _norm_and_rotate(raw_queries, query_factors, query_eps, HEAD_SIZE)
        score = tl.sum(member_queries * key, 1, keep_dims=True) * scale
        tl.store(cached_keys + cache_offsets, key, in_head)
        tl.store(cached_values + cache_offsets, value, in_head)
        tl.store(split_results + member_heads * splits * HEAD_SIZE + columns, value, is_member & in_head)
        tl.store(split_lse + member_heads * splits, tl.where(sees_itself, score, -1e30), is_member)
        return

    dot_rows = tl.arange(0, DOT_GROUP)[:, None]
    is_head = dot_rows < GROUP_SIZE
    heads = group * GROUP_SIZE + dot_rows
    result_rows = heads * splits + split
    if start >= end:  # this split is empty
        wait_for_inputs(EARLY)
        tl.store(split_lse + result_rows, -float("inf"), is_head)
        return

    slots = start + tl.arange(0, BLOCK_SLOTS)
    if not LOOPS:  # earlier tokens were stored long ago, so they can be read while the previous kernel runs
        keys, values = _load_cached(cached_keys, cached_values, page_slots, slots, end, SLOT_STRIDE, HEAD_SIZE)
    wait_for_inputs(EARLY)
    is_visible = tl.load(mask + slots, slots < end, 0)
    loaded = _load_with_partners(new_queries + heads * QUERY_STRIDE, is_head, HEAD_SIZE, ROTATED)
    factors = _load_factors(query_weight, query_offset, cos, sin, is_head, HEAD_SIZE, ROTATED)
    queries = _norm_and_rotate(loaded, factors, query_eps, HEAD_SIZE)

    max_score = tl.full([DOT_GROUP], -1e30, tl.float32)
    weight_sum = tl.zeros([DOT_GROUP], tl.float32)
    weighted_values = tl.zeros(queries.shape, tl.float32)
    if LOOPS:
        for tile_start in range(start, end, BLOCK_SLOTS):
            tile = tile_start + tl.arange(0, BLOCK_SLOTS)
            keys, values = _load_cached(cached_keys, cached_values, page_slots, tile, end, SLOT_STRIDE, HEAD_SIZE)
            tile_is_visible = tl.load(mask + tile, tile < end, 0)
            max_score, weight_sum, weighted_values = _softmax_step(
                queries, keys, values, tile_is_visible, scale, max_score, weight_sum, weighted_values
            )
    else:
        max_score, weight_sum, weighted_values = _softmax_step(
            queries, keys, values, is_visible, scale, max_score, weight_sum, weighted_values
        )
    weight_sum = tl.maximum(weight_sum, 1e-30)  # the mask may hide the whole split
    results = weighted_values / weight_sum[:, None]
    tl.store(split_results + result_rows * HEAD_SIZE + columns, results, is_head & in_head)
    tl.store(split_lse + result_rows, (max_score + tl.log(weight_sum))[:, None], is_head)


@triton.jit(do_not_specialize=["split_count"])
def _join_kernel(
    split_results, split_lse, gate, outputs, split_count,
    GATE_HEAD_STRIDE: tl.constexpr, GATE_COLUMN_STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program averages all splits for some columns of one head, weighted by their log-sum-exps, and gates them."""
    wait_for_inputs(EARLY)
    head = tl.program_id(0)  # among the heads of all new tokens
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    splits = tl.arange(0, BLOCK_SPLITS)[:, None]
    lse = tl.load(split_lse + head * split_count + splits, splits < split_count, -float("inf"))
    weights = tl.exp(lse - tl.max(lse))
    results = tl.load(split_results + (head * split_count + splits) * HEAD_SIZE + columns, splits < split_count, 0)
    weighted = tl.where(weights == 0, 0, weights * results)  # an empty split wrote no result, so it may hold NaN
    joined = tl.sum(weighted, 0) / tl.sum(weights)
    if gate is not None:
        joined *= tl.sigmoid(tl.load(gate + head * GATE_HEAD_STRIDE + columns * GATE_COLUMN_STRIDE).to(tl.float32))
    tl.store(outputs + head * HEAD_SIZE + columns, joined)


class _Plan(NamedTuple):
    """How `_attend_kernel` divides the slots."""

    splits: int  # with the one for the new token
    block_slots: int  # the slots in a tile
    loops: bool  # whether a split may have more than one tile
    stages: int
    warps: int


def _plan_splits(layer: GraphCacheLayer, groups: int, head_size: int) -> _Plan:
    """`groups` counts those of all new tokens."""
    loop_warps = 4
    if gpu_generation(layer.keys) == AMPERE:  # some of these cards have only 99 KiB of shared memory
        loop_tile = min(64, 8192 // head_size)
        stages = 2
    else:
        loop_tile = 32 if head_size > 128 else 64
        stages = 2 if head_size > 256 else 3
    single_tile = 2 * loop_tile if head_size <= 128 else loop_tile
    if groups >= TARGET_PROGRAMS and head_size <= 128:  # smaller programs, so that all of a large batch's run at once
        loop_tile = 32
        loop_warps = 2

    # Rows in pages differ in length, so many of their splits are empty.
    programs = TARGET_PROGRAMS if layer.paging is None else 2 * TARGET_PROGRAMS
    max_cached_splits = min(MAX_SPLITS - 1, ceil_div(programs, groups))
    loops = max_cached_splits * single_tile < layer.max_cache_len
    block_slots = loop_tile if loops else single_tile
    cached_splits = min(max_cached_splits, ceil_div(layer.max_cache_len, block_slots))
    return _Plan(1 + cached_splits, block_slots, loops, stages, warps=loop_warps if loops else 8)


def attend_step(
    heads: Heads,
    norms: HeadNorms,
    rotary_tables: tuple[Tensor, Tensor] | None,
    layer: GraphCacheLayer,
    mask: Tensor,
    scale: float,
) -> Tensor:
    """Norm and rotate the new tokens, store them in the cache, attend, and gate.

    Args:
        rotary_tables: cos and sin, each [rows or 1, tokens, rotated columns].
        mask: [rows or 1, 1, tokens, slots], true where a slot is visible.

    Returns:
        [rows, tokens, query heads * head size].
    """
    rows, tokens, query_heads, head_size = heads.query.shape
    key_heads = layer.keys.shape[1]
    group_size = query_heads // key_heads
    block_group = triton.next_power_of_2(group_size)
    all_tokens = rows * tokens
    plan = _plan_splits(layer, all_tokens * key_heads, triton.next_power_of_2(head_size))

    # The kernels see the tokens of all rows along one axis.
    query, key, value = (states.flatten(0, 1) for states in (heads.query, heads.key, heads.value))
    mask = mask.expand(rows, -1, -1, -1).reshape(all_tokens, -1)
    cos = sin = None
    rotated = rotary_stride = 0
    if rotary_tables is not None:
        cos, sin = (table.contiguous().expand(rows, tokens, -1).flatten(0, 1) for table in rotary_tables)
        rotated = cos.shape[-1]
        rotary_stride = cos.stride(0)
    page_slots, first_columns, rows_read_each_other = layer.paging or (None, None, False)

    outputs = query.new_empty(rows, tokens, query_heads * head_size)
    split_results = query.new_empty(all_tokens * query_heads, plan.splits, head_size, dtype=torch.float32)
    split_lse = query.new_empty(all_tokens * query_heads, plan.splits, dtype=torch.float32)
    # If new tokens see each other, a first launch runs only split 0, which stores them.
    reads_new_keys = tokens > 1 or rows_read_each_other
    splits_by_launch = [1, plan.splits] if reads_new_keys else [plan.splits]
    for splits in splits_by_launch:
        launch(
            _attend_kernel, (splits, key_heads, all_tokens),
            query, key, value, layer.keys, layer.values, mask, layer.filled_on_device, split_results, split_lse,
            cos, sin, page_slots, first_columns, layer.num_earlier, layer.max_cache_len, mask.stride(0), rotary_stride,
            scale, *norms.query, *norms.key, *norms.value,
            SLOT_STRIDE=layer.keys.stride(2), QUERY_STRIDE=query.stride(1), HEAD_SIZE=head_size, ROTATED=rotated,
            TOKENS=tokens, GROUP_SIZE=group_size, BLOCK_GROUP=block_group, DOT_GROUP=max(MIN_DOT_SIZE, block_group),
            BLOCK_SLOTS=plan.block_slots, LOOPS=plan.loops, READS_NEW_KEYS=reads_new_keys,
            num_stages=plan.stages, num_warps=plan.warps, **early_launch_options(outputs),
        )  # fmt: skip
    _join_splits(split_results, split_lse, heads.gate, outputs)
    return outputs


def _join_splits(split_results: Tensor, split_lse: Tensor, gate: Tensor | None, outputs: Tensor) -> None:
    all_heads, splits, head_size = split_results.shape
    # Only four block sizes are used, so that few versions are compiled. With many splits a head takes several programs.
    block_splits = min(size for size in (4, 16, 64, MAX_SPLITS) if size >= splits)
    block_columns = 16 if block_splits > 16 else math.gcd(head_size, triton.next_power_of_2(head_size))
    gate_head_stride = gate_column_stride = 0
    if gate is not None:
        gate = gate.flatten(0, 1)
        gate_head_stride = gate.stride(1)
        gate_column_stride = 1 if gate.shape[2] > 1 else 0
    launch(
        _join_kernel, (all_heads, head_size // block_columns), split_results, split_lse, gate, outputs, splits,
        GATE_HEAD_STRIDE=gate_head_stride, GATE_COLUMN_STRIDE=gate_column_stride, HEAD_SIZE=head_size,
        BLOCK_SPLITS=block_splits, BLOCK_COLUMNS=block_columns,
        num_warps=ceil_div(block_splits * block_columns, JOIN_VALUES_PER_WARP), **early_launch_options(outputs),
    )  # fmt: skip
