# mypy: allow-untyped-defs
"""Routers and routed experts on a few tokens, as in decoding, in Triton. There is no backward pass.

Here the time goes into launches and into reading weights, so each token simply reads the matrices of its own experts.
A slot is one choice of one token. An expert's number may be EXPERTS, which stands for one on another rank and adds 0.

WIDTH is the model's hidden size, and INNER an expert's.
"""

import math

import torch
from torch import Tensor

from .kernel_launch import (
    as_custom_op,
    early_launch_options,
    launch,
    tl,
    triton,
    wait_for_inputs,
    weight_columns,
    widen,
)

MAX_FEW_TOKENS = 8  # with more, the tokens that share an expert should share the reading of it
WIDTH_MULTIPLE = 8  # the kernels need each row of a matrix to start at a multiple of 16 bytes
UP_TILE = {"BLOCK_ROWS": 2, "BLOCK_COLUMNS": 2048, "num_warps": 4}
DOWN_TILE = {"BLOCK_ROWS": 1, "BLOCK_COLUMNS": 256, "num_warps": 4}
SMALL_EXPERT = 2**22  # values in one of its projections. Smaller experts are faster with these tiles
SMALL_UP_TILE = {"BLOCK_ROWS": 4, "BLOCK_COLUMNS": 512, "num_warps": 2}
SMALL_DOWN_TILE = {"BLOCK_ROWS": 4, "BLOCK_COLUMNS": 256, "num_warps": 4}


@triton.jit
def _logits_kernel(inputs, router_weight, logits, WIDTH: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """A program computes one token's logit for one expert."""
    expert = tl.program_id(0)
    token = tl.program_id(1)
    columns = tl.arange(0, BLOCK_COLUMNS)
    weights = tl.load(router_weight + expert * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    values = tl.load(inputs + token * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(logits + token * tl.num_programs(0) + expert, tl.sum(weights * values))


@as_custom_op
def few_token_logits(inputs: Tensor, router_weight: Tensor) -> Tensor:
    """The router's logits, [tokens, experts], in fp32."""
    tokens = inputs.shape[0]
    experts = router_weight.shape[0]
    width = int(inputs.shape[1])  # `torch.compile` may pass a symbolic size
    logits = inputs.new_empty(tokens, experts, dtype=torch.float32)
    launch(
        _logits_kernel, (experts, tokens), inputs.contiguous(), router_weight.contiguous(), logits,
        WIDTH=width, BLOCK_COLUMNS=triton.next_power_of_2(width),
    )  # fmt: skip
    return logits


@triton.jit
def _rank_experts(scores, CHOICES: tl.constexpr):
    """The rank of each of the best CHOICES scores. Every other expert gets CHOICES."""
    experts = tl.arange(0, scores.shape[0])
    scores = tl.where(scores == scores, scores, 0)  # NaN becomes 0, so that the choices are valid in any case
    ranks = tl.full(scores.shape, CHOICES, tl.int32)
    for rank in tl.static_range(CHOICES):
        best_left = tl.argmax(tl.where(ranks < CHOICES, -float("inf"), scores), 0)
        ranks = tl.where(experts == best_left, rank, ranks)
    return ranks


@triton.jit
def _choose_kernel(
    logits, bias, chosen, routing_weights, scaling_factor,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
):  # fmt: skip
    """A program chooses one token's experts as Step-3.5 does. The bias sways the choice, but not the weights."""
    token = tl.program_id(0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    scores = tl.sigmoid(tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, 0))
    ranks = _rank_experts(scores + tl.load(bias + experts, experts < EXPERTS, -float("inf")), CHOICES)
    is_chosen = ranks < CHOICES
    total = tl.sum(tl.where(is_chosen, scores, 0)) + 1e-20
    tl.store(chosen + token * CHOICES + ranks, experts, is_chosen)
    tl.store(routing_weights + token * CHOICES + ranks, scores / total * scaling_factor, is_chosen)


@as_custom_op
def choose_experts(logits: Tensor, bias: Tensor, choices: int, scaling_factor: float) -> tuple[Tensor, Tensor]:
    """The chosen experts, and their sigmoid scores normalised to sum to `scaling_factor`. It takes many tokens too."""
    tokens = logits.shape[0]
    experts = int(logits.shape[1])
    chosen = logits.new_empty(tokens, choices, dtype=torch.long)
    routing_weights = logits.new_empty(tokens, choices)
    launch(
        _choose_kernel, (tokens,), logits, bias, chosen, routing_weights, scaling_factor,
        EXPERTS=experts, CHOICES=choices, BLOCK_EXPERTS=triton.next_power_of_2(experts), num_warps=1,
    )  # fmt: skip
    return chosen, routing_weights


@triton.jit
def _softmax_choose_kernel(
    logits, chosen, routing_weights,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, NORMALISE: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """A program chooses one token's experts."""
    wait_for_inputs(EARLY)
    token = tl.program_id(0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    shares = tl.exp(scores - tl.max(scores))
    ranks = _rank_experts(tl.where(experts < EXPERTS, shares, -1), CHOICES)
    is_chosen = ranks < CHOICES
    total = tl.sum(tl.where(is_chosen, shares, 0) if NORMALISE else shares)
    tl.store(chosen + token * CHOICES + ranks, experts, is_chosen)
    tl.store(routing_weights + token * CHOICES + ranks, shares / total, is_chosen)


def choose_by_softmax(logits: Tensor, choices: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """The experts with the largest probabilities, and those. With `normalise` they are scaled to sum to 1."""
    tokens, experts = logits.shape
    chosen = logits.new_empty(tokens, choices, dtype=torch.long)
    routing_weights = logits.new_empty(tokens, choices, dtype=torch.float32)
    launch(
        _softmax_choose_kernel, (tokens,), logits, chosen, routing_weights,
        EXPERTS=experts, CHOICES=choices, NORMALISE=normalise, BLOCK_EXPERTS=triton.next_power_of_2(experts),
        num_warps=1, **early_launch_options(logits),
    )  # fmt: skip
    return chosen, routing_weights


@triton.jit
def _up_kernel(
    inputs, gate_up, scales, chosen, routing_weights, activations, limit,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program computes BLOCK_ROWS values of one slot's clamped GLU, times the slot's routing weight."""
    wait_for_inputs(EARLY)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    slot = tl.program_id(1)
    token = slot // CHOICES
    expert = tl.load(chosen + slot).to(tl.int64)
    routing_weight = tl.load(routing_weights + slot)
    gate_rows = expert * 2 * INNER + rows
    up_rows = gate_rows + INNER

    gate_products = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    up_products = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK_COLUMNS):
        columns = weight_columns(start, BLOCK_COLUMNS)
        values = tl.load(inputs + token * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
        in_bounds = (columns < WIDTH) & (expert < EXPERTS)
        gate_products += widen(tl.load(gate_up + gate_rows[:, None] * WIDTH + columns, in_bounds, 0)) * values
        up_products += widen(tl.load(gate_up + up_rows[:, None] * WIDTH + columns, in_bounds, 0)) * values
    gate = tl.sum(gate_products, 1)
    up = tl.sum(up_products, 1)
    if scales is not None:
        gate *= tl.load(scales + gate_rows, expert < EXPERTS, 0)
        up *= tl.load(scales + up_rows, expert < EXPERTS, 0)
    activation = tl.minimum(gate * tl.sigmoid(gate), limit) * tl.clamp(up, -limit, limit)
    tl.store(activations + slot * INNER + rows, activation * routing_weight)


@triton.jit
def _down_kernel(
    activations, down, scales, chosen, residual, multiplier, outputs,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program computes BLOCK_ROWS values of one token's output, summed over all of its experts."""
    wait_for_inputs(EARLY)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token = tl.program_id(1)
    choices = tl.arange(0, BLOCK_CHOICES)[:, None]
    experts = tl.load(chosen + token * CHOICES + choices, choices < CHOICES, EXPERTS).to(tl.int64)
    addend = 0.0 if residual is None else tl.load(residual + token * WIDTH + rows).to(tl.float32)
    down_rows = experts * WIDTH + rows[:, None, None]

    products = tl.zeros([BLOCK_ROWS, BLOCK_CHOICES, BLOCK_COLUMNS], tl.float32)
    for start in tl.static_range(0, INNER, BLOCK_COLUMNS):
        columns = weight_columns(start, BLOCK_COLUMNS)
        in_bounds = (columns < INNER) & (experts < EXPERTS)
        values = tl.load(activations + (token * CHOICES + choices) * INNER + columns, in_bounds, 0).to(tl.float32)
        products += widen(tl.load(down + down_rows * INNER + columns, in_bounds, 0)) * values
    if scales is not None:
        products *= tl.load(scales + down_rows, experts < EXPERTS, 0)
    tl.store(outputs + token * WIDTH + rows, tl.sum(tl.sum(products, 2), 1) * multiplier + addend)


@as_custom_op
def few_token_experts(
    inputs: Tensor,
    chosen: Tensor,
    routing_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: float,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    residual: Tensor | None = None,
    multiplier: float = 1.0,
) -> Tensor:
    """For each token of [tokens, width], the weighted sum of its chosen experts' outputs.

    Args:
        chosen: [tokens, choices], as is `routing_weights`.
        gate_up: [experts, 2 * inner, width]. Both widths must be multiples of WIDTH_MULTIPLE.
        down: [experts, width, inner].
        limit: Clamps the activated gate from above, and the up projection from both sides. 0 means no clamp.
        gate_up_scales: For weights in int8, the scale of each row. `down_scales` is the same.
        residual: The sum is added to this, after it is scaled by `multiplier`.
    """
    tokens, choices = chosen.shape
    experts, width, inner = down.shape
    inputs = inputs.contiguous()
    chosen = chosen.contiguous()
    activations = inputs.new_empty(tokens * choices, inner)
    outputs = torch.empty_like(inputs)
    is_small = width * inner < SMALL_EXPERT
    up_tile = SMALL_UP_TILE if is_small else UP_TILE
    down_tile = SMALL_DOWN_TILE if is_small else DOWN_TILE
    options = {"EXPERTS": experts, "CHOICES": choices, "WIDTH": width, "INNER": inner, **early_launch_options(inputs)}
    launch(
        _up_kernel, (inner // up_tile["BLOCK_ROWS"], tokens * choices),
        inputs, gate_up.contiguous(), gate_up_scales, chosen, routing_weights.contiguous(), activations,
        limit or math.inf, **options, **up_tile,
    )  # fmt: skip
    launch(
        _down_kernel, (width // down_tile["BLOCK_ROWS"], tokens),
        activations, down.contiguous(), down_scales, chosen, residual, multiplier, outputs,
        BLOCK_CHOICES=triton.next_power_of_2(int(choices)), **options, **down_tile,
    )  # fmt: skip
    return outputs
