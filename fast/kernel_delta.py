# mypy: allow-untyped-defs
"""Gated DeltaNet's delta rule over many tokens, a chunk at a time, in Triton.

Each head has a state S of [key size, value size]. A token decays it, writes `k (beta (v - k S))'` into it, and reads
`q S`. For a chunk of tokens that starts from S, with G the running sum of the log decay, that comes to:

    decays  = exp(G_i - G_j) for j <= i, and else 0
    inverse = (I + the strictly lower part of (beta k k' * decays)) ^ -1
    scores  = q k' * decays

    errors  = beta (v - exp(G) k S)
    updates = inverse errors
    output  = exp(G) q S + scores updates
    next S  = exp(G_last) S + (exp(G_last - G) k)' updates

The first three do not depend on S, so `_prepare_chunk_kernel` computes them for all chunks at once. `_scan_kernel` then
carries S through the chunks in turn. Several value heads, a group, may share one head of queries and keys.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel_launch import launch, tl, triton, try_backward_first
from .kernel_rows import rms_norm

CHUNK_LEVELS = 6
CHUNK = 2**CHUNK_LEVELS  # tokens
SCAN_COLUMNS = 32  # of the state, for one program
NORM_EPS = 1e-6  # added to the squared length of a query or key


class Chunks(NamedTuple):
    """What the scan reads, forwards and backwards. Each is [rows, heads, chunks, CHUNK, ...]."""

    query: Tensor
    key: Tensor
    summed_log_decay: Tensor  # G
    beta: Tensor
    inverse: Tensor
    scores: Tensor


@triton.jit
def _matrix_pointers(tensor, index, ROWS: tl.constexpr, WIDTH: tl.constexpr, columns):
    """Pointers to some columns of matrix number `index`, in a tensor of [matrices, ROWS, WIDTH]."""
    return tensor + (index * ROWS + tl.arange(0, ROWS)[:, None]) * WIDTH + columns


@triton.jit
def _prepare_chunk_kernel(
    queries, keys, summed_log_decays, betas, inverses, all_scores,
    GROUP_SIZE: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr, KEY_SIZE: tl.constexpr,
):  # fmt: skip
    """A program computes `inverse` and `scores` for one chunk of one value head."""
    chunk = tl.program_id(0)
    chunks = tl.num_programs(0)
    head = tl.program_id(1).to(tl.int64)  # among the value heads of all rows
    value_chunk = head * chunks + chunk
    key_chunk = head // GROUP_SIZE * chunks + chunk
    tokens = tl.arange(0, CHUNK)
    key_columns = tl.arange(0, KEY_SIZE)

    query = tl.load(_matrix_pointers(queries, key_chunk, CHUNK, KEY_SIZE, key_columns))
    key = tl.load(_matrix_pointers(keys, key_chunk, CHUNK, KEY_SIZE, key_columns))
    summed = tl.load(summed_log_decays + value_chunk * CHUNK + tokens)
    decays = tl.exp(tl.where(tokens[:, None] >= tokens, summed[:, None] - summed, -float("inf")))
    tl.store(_matrix_pointers(all_scores, value_chunk, CHUNK, CHUNK, tokens), tl.dot(query, key.T) * decays)
    lower = tl.dot(key, key.T) * decays * tl.load(betas + value_chunk * CHUNK + tokens)[:, None]

    # The inverse of [[A, 0], [C, B]] has -B^-1 C A^-1 in its corner. So each level joins the inverses of pairs of
    # diagonal blocks, whose size doubles from 1 to the whole chunk.
    inverse = (tokens[:, None] == tokens).to(tl.float32)
    for level in tl.static_range(LEVELS):
        blocks_are_a_pair = (tokens[:, None] >> level) ^ (tokens >> level) == 1
        corners = tl.where(blocks_are_a_pair, lower, 0)
        if level == 0:  # the inverse so far is the identity
            inverse -= corners
        else:
            inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    tl.store(_matrix_pointers(inverses, value_chunk, CHUNK, CHUNK, tokens), inverse)


@triton.jit(do_not_specialize=["chunks"])
def _scan_kernel(
    queries, keys, summed_log_decays, betas, inverses, all_scores, values, carried, outputs, kept_states, kept_updates,
    chunks, BACKWARD: tl.constexpr, GROUP_SIZE: tl.constexpr, CHUNK: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program carries some columns of one head's state through all chunks. The columns do not affect each other.

    BACKWARD, it goes from the last chunk to the first, and its variables hold gradients: `value` that of the output,
    `state` that of the next S, and `updates` that of the errors.
    """
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    head = tl.program_id(1).to(tl.int64)  # among the value heads of all rows
    tokens = tl.arange(0, CHUNK)
    key_columns = tl.arange(0, KEY_SIZE)
    state = tl.load(_matrix_pointers(carried, head, KEY_SIZE, VALUE_SIZE, columns))  # in fp32
    for step in range(chunks):
        chunk = chunks - 1 - step if BACKWARD else step
        value_chunk = head * chunks + chunk
        key_chunk = head // GROUP_SIZE * chunks + chunk
        query = tl.load(_matrix_pointers(queries, key_chunk, CHUNK, KEY_SIZE, key_columns))
        key = tl.load(_matrix_pointers(keys, key_chunk, CHUNK, KEY_SIZE, key_columns))
        inverse = tl.load(_matrix_pointers(inverses, value_chunk, CHUNK, CHUNK, tokens))
        scores = tl.load(_matrix_pointers(all_scores, value_chunk, CHUNK, CHUNK, tokens))
        value = tl.load(_matrix_pointers(values, value_chunk, CHUNK, VALUE_SIZE, columns))
        summed = tl.load(summed_log_decays + value_chunk * CHUNK + tokens)[:, None]
        beta = tl.load(betas + value_chunk * CHUNK + tokens)[:, None]
        summed_at_end = tl.load(summed_log_decays + value_chunk * CHUNK + CHUNK - 1)

        rounded_state = state.to(key.dtype)  # for the tensor cores
        if kept_states is not None:
            tl.store(_matrix_pointers(kept_states, value_chunk, KEY_SIZE, VALUE_SIZE, columns), rounded_state)
        decay_from_start = tl.exp(summed)
        decay_to_end = tl.exp(summed_at_end - summed)
        chunk_decay = tl.exp(summed_at_end)
        # The third argument of `tl.dot` is added to the product.
        if BACKWARD:
            updates_grad = tl.dot(scores.T, value, decay_to_end * tl.dot(key, rounded_state))
            updates = tl.dot(inverse.T, updates_grad.to(key.dtype))
            state = tl.dot(query.T, (decay_from_start * value).to(key.dtype), chunk_decay * state)
            state = tl.dot(key.T, (-beta * decay_from_start * updates).to(key.dtype), state)
        else:
            errors = beta * (value - decay_from_start * tl.dot(key, rounded_state))
            updates = tl.dot(inverse, errors.to(key.dtype))
            state = tl.dot(key.T, (decay_to_end * updates).to(key.dtype), chunk_decay * state)
            output = tl.dot(scores, updates.to(key.dtype), decay_from_start * tl.dot(query, rounded_state))
            tl.store(_matrix_pointers(outputs, value_chunk, CHUNK, VALUE_SIZE, columns), output)
        if kept_updates is not None:
            tl.store(_matrix_pointers(kept_updates, value_chunk, CHUNK, VALUE_SIZE, columns), updates)
    tl.store(_matrix_pointers(carried, head, KEY_SIZE, VALUE_SIZE, columns), state)


def _prepare_chunks(query: Tensor, key: Tensor, summed_log_decay: Tensor, beta: Tensor, dtype: torch.dtype) -> Chunks:
    rows, heads, chunk_count, _ = beta.shape
    inverse, scores = beta.new_empty(2, *beta.shape, CHUNK, dtype=dtype)
    chunks = Chunks(query, key, summed_log_decay, beta, inverse, scores)
    launch(
        _prepare_chunk_kernel, (chunk_count, rows * heads), *chunks,
        GROUP_SIZE=heads // key.shape[1], CHUNK=CHUNK, LEVELS=CHUNK_LEVELS, KEY_SIZE=key.shape[-1],
    )  # fmt: skip
    return chunks


def _empty_history(chunks: Chunks, value: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the state at the start of each chunk, and for each chunk's updates."""
    rows, heads, chunk_count, _, value_size = value.shape
    return value.new_empty(rows, heads, chunk_count, chunks.key.shape[-1], value_size), torch.empty_like(value)


def _scan(
    chunks: Chunks, value: Tensor, state: Tensor, output: Tensor | None, states: Tensor | None, updates: Tensor | None
) -> None:
    """Update `state`, and fill those of the last three that are given. Without an `output`, the scan runs backwards."""
    rows, heads, chunk_count, _, value_size = value.shape
    block_columns = min(SCAN_COLUMNS, value_size)
    launch(
        _scan_kernel, (value_size // block_columns, rows * heads),
        *chunks, value, state, output, states, updates, chunk_count,
        BACKWARD=output is None, GROUP_SIZE=heads // chunks.key.shape[1], CHUNK=CHUNK,
        KEY_SIZE=chunks.key.shape[-1], VALUE_SIZE=value_size, BLOCK_COLUMNS=block_columns, num_stages=2,
    )  # fmt: skip


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True, dtype=torch.float32)


class _DeltaRule(torch.autograd.Function):
    """Tensors are [rows, heads, chunks, CHUNK, ...]. No gradient passes through `state`, which is updated in place."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        summed_log_decay: Tensor,
        beta: Tensor,
        state: Tensor,
        needs_backward: bool,
    ) -> Tensor:
        chunks = _prepare_chunks(query, key, summed_log_decay, beta, value.dtype)
        output = torch.empty_like(value)
        states, updates = _empty_history(chunks, value) if needs_backward else (None, None)
        _scan(chunks, value, state, output, states, updates)
        ctx.save_for_backward(value, states, updates, *chunks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, None, None]:
        value, states, updates, *chunk_tensors = ctx.saved_tensors
        chunks = Chunks(*chunk_tensors)
        grad = grad.contiguous()

        # Only these two gradients need a scan. Given them, the chunks are independent, and the rest is plain products.
        next_states_grad, errors_grad = _empty_history(chunks, grad)
        last_state_grad = torch.zeros_like(states[:, :, 0], dtype=torch.float32)
        _scan(chunks, grad, last_state_grad, None, next_states_grad, errors_grad)

        key_heads = chunks.key.shape[1]
        group_size = value.shape[1] // key_heads
        query = chunks.query.repeat_interleave(group_size, dim=1)
        key = chunks.key.repeat_interleave(group_size, dim=1)
        beta = chunks.beta[..., None]
        summed = chunks.summed_log_decay[..., None]
        decays = (summed - summed.mT).tril_().exp_().tril_()
        decay_from_start = summed.exp()
        decay_to_end = (summed[..., -1:, :] - summed).exp()

        # Within a chunk: the gradients of `q k'`, and of `beta k k'`.
        query_key_grad = decays * (grad @ updates.mT)
        key_key_grad = (decays * (errors_grad @ updates.mT)).tril_(-1).neg_()
        # Through the state, before their decays: the query that reads, the key that recalls, and the key that writes.
        reading_grad = grad @ states.mT
        recalling_grad = errors_grad @ states.mT
        writing_grad = updates @ next_states_grad.mT

        # A factor exp(G) passes on to G its own term's value times that term's gradient.
        key_key_terms = key_key_grad * (key @ key.mT)
        pair_terms = (query_key_grad * (query @ key.mT)).addcmul_(key_key_terms, beta)
        writing_terms = decay_to_end * _row_dots(writing_grad, key)
        recalling_terms = decay_from_start * _row_dots(recalling_grad, key)
        reading_terms = decay_from_start * _row_dots(reading_grad, query)
        state_terms = decay_from_start[..., -1, :] * _row_dots(next_states_grad.flatten(-2), states.flatten(-2))
        pair_sums = (pair_terms - pair_terms.mT).sum(-1, keepdim=True)
        summed_grad = pair_sums + reading_terms - beta * recalling_terms - writing_terms
        summed_grad[..., -1, :] += writing_terms.sum(-2) + state_terms  # these two hold G_last
        beta_grad = _row_dots(errors_grad, value) - recalling_terms + key_key_terms.sum(-1, keepdim=True)

        query_key_grad = query_key_grad.to(key.dtype)
        key_key_grad = (beta * key_key_grad).to(key.dtype)
        query_grad = (query_key_grad @ key).addcmul_(reading_grad, decay_from_start)
        key_grad = query_key_grad.mT @ query + (key_key_grad + key_key_grad.mT) @ key
        key_grad.addcmul_(recalling_grad, -beta * decay_from_start)
        key_grad.addcmul_(writing_grad, decay_to_end)

        query_grad = query_grad.unflatten(1, (key_heads, group_size)).sum(2)
        key_grad = key_grad.unflatten(1, (key_heads, group_size)).sum(2)
        value_grad = errors_grad.mul_(beta)
        return query_grad, key_grad, value_grad, summed_grad[..., 0], beta_grad[..., 0], None, None


def _in_chunks(tensor: Tensor) -> Tensor:
    """From [rows, tokens, heads, ...] to [rows, heads, chunks, CHUNK, ...]. Zeros fill the last chunk."""
    missing_tokens = -tensor.shape[1] % CHUNK
    if missing_tokens:
        later_axes = (0, 0) * (tensor.ndim - 2)
        tensor = F.pad(tensor, (*later_axes, 0, missing_tokens))
    return tensor.transpose(1, 2).contiguous().unflatten(2, (-1, CHUNK))


def _rescale_heads(heads: Tensor, rms: float) -> Tensor:
    """Give each head this root mean square: an RMS norm with a weight of zeros, and `rms` as the weight's offset."""
    head_size = heads.shape[-1]
    return rms_norm(heads, heads.new_zeros(head_size), NORM_EPS / head_size, rms)


@try_backward_first
def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the last state. Inputs are [rows, tokens, heads, ...], and queries and keys are not normalised."""
    rows, tokens, heads, value_size = value.shape
    key_size = key.shape[-1]
    query = _rescale_heads(_in_chunks(query), key_size**-1.0)  # to a length of 1 / sqrt(key size)
    key = _rescale_heads(_in_chunks(key), key_size**-0.5)  # to a length of 1
    if state is None:
        state = value.new_zeros(rows, heads, key_size, value_size, dtype=torch.float32)
    else:
        state = state.float().contiguous().clone()
    with torch.autocast(value.device.type, enabled=False):
        summed_log_decay = _in_chunks(log_decay.float()).cumsum(-1)
        output = _DeltaRule.apply(
            query, key, _in_chunks(value), summed_log_decay, _in_chunks(beta.float()), state, torch.is_grad_enabled()
        )
    return output.flatten(2, 3).transpose(1, 2)[:, :tokens], state
