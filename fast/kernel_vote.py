# mypy: allow-untyped-defs
"""The arithmetic of a vote in Triton, without gradients. oblivion_vote.py explains it, and is its plain twin.

PyTorch takes some 25 passes over the vocabulary for this, and these kernels take six. A program takes one block of
one token's vocabulary. A sum over the vocabulary is stored as one part for each block, which the next kernel adds up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .kernel_launch import ceil_div, launch, tl, triton

BLOCK = 4096
SMALLEST = tl.constexpr(1e-30)  # `MIN_PROBABILITY` of the plain twin


@triton.jit
def _load_logits(logits, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """This program's token ids, and their logits."""
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row_start = tl.program_id(0).to(tl.int64) * VOCAB
    return ids, tl.load(logits + row_start + ids, ids < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _load_parts(parts, VOCAB: tl.constexpr, BLOCK: tl.constexpr, other):
    """What the blocks of this program's token have stored, padded with `other`."""
    PARTS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    numbers = tl.arange(0, triton.next_power_of_2(PARTS))
    return tl.load(parts + tl.program_id(0) * PARTS + numbers, numbers < PARTS, other)


@triton.jit
def _store_part(parts, value):
    tl.store(parts + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), value)


@triton.jit
def _log_sum_exp(values):
    largest = tl.maximum(tl.max(values), -1e30)  # all may be minus infinity
    return largest + tl.log(tl.sum(tl.exp(values - largest)))


@triton.jit
def _load_probabilities(logits, lse_parts, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    ids, values = _load_logits(logits, VOCAB, BLOCK)
    return ids, tl.exp(values - _log_sum_exp(_load_parts(lse_parts, VOCAB, BLOCK, -float("inf"))))


@triton.jit
def _lse_kernel(logits, lse_parts, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    _, values = _load_logits(logits, VOCAB, BLOCK)
    _store_part(lse_parts, _log_sum_exp(values))


@triton.jit
def _group_kernel(
    logits, lse_parts, groups, keeps, by_group, total_parts,
    GROUPS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add each probability to its group. The total is of the tokens in `keeps`, or without that, of all in a group."""
    ids, probabilities = _load_probabilities(logits, lse_parts, VOCAB, BLOCK)
    group = tl.load(groups + ids, ids < VOCAB, GROUPS)
    row = by_group + tl.program_id(0).to(tl.int64) * GROUPS
    tl.atomic_add(row + group, probabilities, group < GROUPS, sem="relaxed")
    counts = group < GROUPS if keeps is None else tl.load(keeps + ids, ids < VOCAB, 0) != 0
    _store_part(total_parts, tl.sum(tl.where(counts, probabilities, 0)))


@triton.jit
def _ratio_kernel(
    logits, lse_parts, groups, keeps, host_by_group, donor_by_group, kept_parts, donor_total_parts, min_total,
    ratios, confidence_parts, GROUPS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    ids, host = _load_probabilities(logits, lse_parts, VOCAB, BLOCK)
    available = 1 - tl.sum(_load_parts(kept_parts, VOCAB, BLOCK, 0))
    donor_total = tl.sum(_load_parts(donor_total_parts, GROUPS, BLOCK, 0))
    normaliser = tl.maximum(available, 0) / tl.maximum(donor_total, min_total)

    token = tl.program_id(0).to(tl.int64)
    group = tl.load(groups + ids, ids < VOCAB, GROUPS)
    donor_sum = tl.load(donor_by_group + token * GROUPS + group, group < GROUPS, 0)
    host_sum = tl.load(host_by_group + token * GROUPS + group, group < GROUPS, 1)
    ratio = tl.load(keeps + ids, ids < VOCAB, 0) + donor_sum / tl.maximum(host_sum, SMALLEST) * normaliser
    tl.store(ratios + token * VOCAB + ids, ratio, ids < VOCAB)

    donor = host * ratio
    programs = tl.num_programs(0) * tl.num_programs(1)
    _store_part(confidence_parts, tl.sum(host * host))
    _store_part(confidence_parts + programs, tl.sum(donor * donor))
    _store_part(confidence_parts + 2 * programs, tl.sum(host * donor))


@triton.jit
def _mix_kernel(logits, ratios, weights, mixed, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    ids, values = _load_logits(logits, VOCAB, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * VOCAB + ids
    weight = tl.load(weights + tl.program_id(0))
    factor = 1 - weight + weight * tl.load(ratios + offsets, ids < VOCAB, 0)
    tl.store(mixed + offsets, values + tl.log(tl.where(factor < SMALLEST, SMALLEST, factor)), ids < VOCAB)


class _Grouped(NamedTuple):
    lse_parts: Tensor  # [tokens, blocks]
    by_group: Tensor  # [tokens, groups]
    total_parts: Tensor  # [tokens, blocks]


def _grid(logits: Tensor) -> tuple[int, int]:
    return len(logits), ceil_div(logits.shape[1], BLOCK)


def _sum_by_group(logits: Tensor, groups: Tensor, keeps: Tensor | None, group_count: int) -> _Grouped:
    grid = _grid(logits)
    grouped = _Grouped(
        lse_parts=logits.new_empty(grid, dtype=torch.float32),
        by_group=logits.new_zeros(len(logits), group_count, dtype=torch.float32),
        total_parts=logits.new_empty(grid, dtype=torch.float32),
    )
    sizes = {"VOCAB": logits.shape[1], "BLOCK": BLOCK, "num_warps": 8}
    launch(_lse_kernel, grid, logits, grouped.lse_parts, **sizes)
    launch(
        _group_kernel, grid, logits, grouped.lse_parts, groups, keeps, grouped.by_group, grouped.total_parts,
        GROUPS=group_count, **sizes,
    )  # fmt: skip
    return grouped


def compare_predictions(
    host_logits: Tensor,
    donor_logits: Tensor,
    host_groups: Tensor,
    host_keeps: Tensor,
    donor_groups: Tensor,
    min_total: float,
) -> tuple[Tensor, Tensor]:
    """A vote's ratio, [tokens, host vocabulary], and its three confidences, [tokens, 3]. The logits are contiguous."""
    group_count = donor_logits.shape[1]
    host = _sum_by_group(host_logits, host_groups, host_keeps, group_count)
    donor = _sum_by_group(donor_logits, donor_groups, None, group_count)
    grid = _grid(host_logits)
    ratio = torch.empty_like(host_logits, dtype=torch.float32)
    confidence_parts = ratio.new_empty(3, *grid)
    launch(
        _ratio_kernel, grid, host_logits, host.lse_parts, host_groups, host_keeps, host.by_group, donor.by_group,
        host.total_parts, donor.total_parts, min_total, ratio, confidence_parts,
        GROUPS=group_count, VOCAB=host_logits.shape[1], BLOCK=BLOCK, num_warps=8,
    )  # fmt: skip
    return ratio, confidence_parts.sum(2).T


def mix_ballot(host_logits: Tensor, ratio: Tensor, weight: Tensor) -> Tensor:
    """`host_logits + log(1 - weight + weight * ratio)`, for contiguous tensors and a `weight` of [tokens, 1]."""
    mixed = torch.empty_like(host_logits)
    launch(
        _mix_kernel, _grid(host_logits), host_logits, ratio, weight, mixed,
        VOCAB=host_logits.shape[1], BLOCK=BLOCK, num_warps=8,
    )  # fmt: skip
    return mixed
