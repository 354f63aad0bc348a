# mypy: allow-untyped-defs
"""One step of decoding in a Gated DeltaNet, from the convolution's result to the input of the output projection.

Each head has a state S of [key size, value size]. With q and k scaled to unit length, a token does this:

    S = decay S
    S = S + k (beta (v - k S))'
    output = rms_norm(q S / sqrt(key size)) * silu(output gate)
"""

import torch
from torch import Tensor

from .kernel_launch import launch, tl, triton


@triton.jit
def _delta_step_kernel(
    qkv, output_gate, beta_logits, decay_logits, log_decay_rate, decay_bias, norm_weight, states, outputs, norm_eps,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
):  # fmt: skip
    """A program takes one value head of one row, and holds its whole state."""
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    row = tl.program_id(1)
    row_head = row.to(tl.int64) * heads + head
    key_columns = tl.arange(0, KEY_SIZE)[:, None]
    value_columns = tl.arange(0, VALUE_SIZE)

    # A row of `qkv` holds all queries, then all keys, then all values. Several value heads may share a key head.
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    qkv += row * (2 * KEY_WIDTH + heads * VALUE_SIZE)
    key_head = head // (heads // KEY_HEADS)
    query_pointers = qkv + key_head * KEY_SIZE + key_columns
    query = tl.load(query_pointers).to(tl.float32)
    key = tl.load(query_pointers + KEY_WIDTH).to(tl.float32)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
    value = tl.load(qkv + 2 * KEY_WIDTH + head * VALUE_SIZE + value_columns).to(tl.float32)

    decay_logit = tl.load(decay_logits + row_head).to(tl.float32) + tl.load(decay_bias + head).to(tl.float32)
    softplus = tl.where(decay_logit > 20, decay_logit, tl.log(1 + tl.exp(decay_logit)))
    rate = softplus * tl.exp(tl.load(log_decay_rate + head).to(tl.float32))

    state_pointers = states + (row_head * KEY_SIZE + key_columns) * VALUE_SIZE + value_columns
    state = tl.load(state_pointers).to(tl.float32) * tl.exp(-rate)
    recalled = tl.sum(state * key, 0)
    beta = tl.sigmoid(tl.load(beta_logits + row_head).to(tl.float32))
    state += key * ((value - recalled) * beta)
    tl.store(state_pointers, state)

    read = tl.sum(state * query, 0)
    gate = tl.load(output_gate + row_head * VALUE_SIZE + value_columns).to(tl.float32)
    normed = read * tl.rsqrt(tl.sum(read * read) / VALUE_SIZE + norm_eps)
    normed *= tl.load(norm_weight + value_columns).to(tl.float32)
    tl.store(outputs + row_head * VALUE_SIZE + value_columns, normed * gate * tl.sigmoid(gate))


def delta_step(
    qkv: Tensor,
    output_gate: Tensor,
    beta_logits: Tensor,
    decay_logits: Tensor,
    log_decay_rate: Tensor,
    decay_bias: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    key_heads: int,
    state: Tensor,
) -> Tensor:
    """The first four arguments are [rows, 1, width]. `state` is [rows, heads, key size, value size], and is updated.

    The decay is `exp(-exp(log_decay_rate) * softplus(decay_logits + decay_bias))`, and beta is a sigmoid.
    """
    rows, heads, key_size, value_size = state.shape
    outputs = torch.empty_like(output_gate)
    launch(
        _delta_step_kernel, (heads, rows),
        qkv, output_gate, beta_logits, decay_logits, log_decay_rate, decay_bias, norm_weight, state, outputs, norm_eps,
        KEY_HEADS=key_heads, KEY_SIZE=key_size, VALUE_SIZE=value_size, num_warps=8,
    )  # fmt: skip
    return outputs
