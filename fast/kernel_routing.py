# mypy: allow-untyped-defs
"""The router and the experts on a few tokens, as in decoding, where time goes into launches and reading weights.

These are twins of the forward passes in `step3p5_experts`, and have no backward pass.
"""

import torch
from torch import Tensor

from .kernel_launch import launch, opaque, tl, triton

FEW = 8  # beyond this many tokens, those that share an expert should share the reading of it
UP = {"ROWS": 2, "SPAN": 2048, "num_warps": 4}
DOWN = {"ROWS": 1, "SPAN": 256, "num_warps": 4}


@triton.jit
def _score_kernel(x, router, logits, D: tl.constexpr, SPAN: tl.constexpr):
    expert, token, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, SPAN)
    row = tl.load(router + expert * D + columns, columns < D, 0).to(tl.float32)
    logit = tl.sum(row * tl.load(x + token * D + columns, columns < D, 0).to(tl.float32))
    tl.store(logits + token * tl.num_programs(0) + expert, logit)


@triton.jit
def _choose_kernel(logits, bias, chosen, weights, factor, E: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr):
    token, experts = tl.program_id(0), tl.arange(0, SPAN)
    scores = tl.sigmoid(tl.load(logits + token * E + experts, experts < E, 0))
    ranking = scores + tl.load(bias + experts, experts < E, -float("inf"))
    ranking = tl.where(ranking == ranking, ranking, 0)  # so that even a NaN leaves K valid choices
    place = tl.full([SPAN], K, tl.int32)
    for choice in tl.static_range(K):
        place = tl.where(experts == tl.argmax(tl.where(place < K, -float("inf"), ranking), 0), choice, place)
    total = tl.sum(tl.where(place < K, scores, 0)) + 1e-20
    tl.store(chosen + token * K + place, experts, place < K)
    tl.store(weights + token * K + place, scores / total * factor, place < K)


@triton.jit
def _up_kernel(
    x, gate_up, chosen, weights, out, limit,
    E: tl.constexpr, K: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    slot, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = tl.load(chosen + slot).to(tl.int64)
    matrix = gate_up + (expert * 2 * WIDTH + rows[:, None]) * D
    gates, ups = tl.zeros([ROWS, SPAN], tl.float32), tl.zeros([ROWS, SPAN], tl.float32)
    for start in tl.static_range(0, D, SPAN):
        columns = start + tl.arange(0, SPAN)
        inputs = tl.load(x + slot // K * D + columns, columns < D, 0).to(tl.float32)
        inside = (columns < D) & (expert < E)
        gates += tl.load(matrix + columns, inside, 0).to(tl.float32) * inputs
        ups += tl.load(matrix + WIDTH * D + columns, inside, 0).to(tl.float32) * inputs
    gate, up = tl.sum(gates, 1), tl.sum(ups, 1)
    activation = tl.minimum(gate * tl.sigmoid(gate), limit) * tl.clamp(up, -limit, limit)
    tl.store(out + slot * WIDTH + rows, activation * tl.load(weights + slot))


@triton.jit
def _down_kernel(
    activations, down, chosen, out, E: tl.constexpr, K: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    CHOICES: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    token, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    choices = tl.arange(0, CHOICES)[:, None]
    experts = tl.load(chosen + token * K + choices, choices < K, E).to(tl.int64)
    totals = tl.zeros([ROWS, CHOICES, SPAN], tl.float32)
    for start in tl.static_range(0, WIDTH, SPAN):
        columns = start + tl.arange(0, SPAN)
        inside = (columns < WIDTH) & (experts < E)
        inputs = tl.load(activations + (token * K + choices) * WIDTH + columns, inside, 0).to(tl.float32)
        totals += (
            tl.load(down + (experts * D + rows[:, None, None]) * WIDTH + columns, inside, 0).to(tl.float32) * inputs
        )
    tl.store(out + token * D + rows, tl.sum(tl.sum(totals, 2), 1))


@opaque
def choose(logits: Tensor, bias: Tensor, choices: int, factor: float) -> tuple[Tensor, Tensor]:
    """The chosen experts and their weights, for sigmoid scores that are normalised. This one takes many tokens too."""
    tokens, experts = logits.shape[0], int(logits.shape[1])
    chosen, weights = logits.new_empty(tokens, choices, dtype=torch.long), logits.new_empty(tokens, choices)
    sizes = experts, choices, triton.next_power_of_2(experts)
    launch(_choose_kernel, (tokens,), logits, bias, chosen, weights, factor, *sizes, num_warps=1)
    return chosen, weights


@opaque
def score_few(x: Tensor, router: Tensor) -> Tensor:
    """The router's logits in fp32."""
    logits, width = x.new_empty(x.shape[0], router.shape[0], dtype=torch.float32), int(x.shape[1])
    launch(
        _score_kernel,
        logits.shape[::-1],
        x.contiguous(),
        router.contiguous(),
        logits,
        width,
        triton.next_power_of_2(width),
    )
    return logits


@opaque
def few_experts(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, limit: float) -> Tensor:
    """As `kernel_experts.sorted_experts`. Both widths must be multiples of 8."""
    (tokens, choices), (experts, width, inner) = chosen.shape, down.shape
    x, chosen, weights, gate_up, down = (tensor.contiguous() for tensor in (x, chosen, weights, gate_up, down))
    activations = x.new_empty(tokens * choices, inner)
    out = torch.empty_like(x)
    sizes = (experts, choices, width, inner)
    grid = inner // UP["ROWS"], tokens * choices
    launch(_up_kernel, grid, x, gate_up, chosen, weights, activations, limit or float("inf"), *sizes, **UP)
    grid = width // DOWN["ROWS"], tokens
    launch(_down_kernel, grid, activations, down, chosen, out, *sizes, triton.next_power_of_2(int(choices)), **DOWN)
    return out
