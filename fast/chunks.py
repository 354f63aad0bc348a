"""RNJ-1's chunked attention as two cuDNN passes, for batches that consist of whole chunks.

In chunked attention a token sees its own chunk up to itself, and the whole chunk before that. The near pass attends
each chunk to itself, and the far pass to the chunk before. Their outputs are joined by their log-sum-exps (lse). Given
the joined output and lse, the backward pass of each gives exactly its share of the gradients.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base_masks import Segments
from .masks import FastMask
from .switch import HOPPER, gpu_generation

MIN_CHUNK_TOKENS = 512  # cuDNN takes 0.1 s to plan each new shape, which smaller chunks would not repay
CHUNK_MULTIPLE = 128
HEAD_SIZES = (64, 128)


class FarPass(NamedTuple):
    """The far pass of one document, as indices of chunks."""

    queries: slice  # all its chunks but the first
    keys: slice  # all but the last


def two_passes_apply(query: Tensor, lengths: list[int]) -> bool:
    """Whether cuDNN is the fastest way through segments of these lengths. It is on Hopper, if they are all alike."""
    if len(set(lengths)) != 1 or lengths[0] < MIN_CHUNK_TOKENS or lengths[0] % CHUNK_MULTIPLE != 0:
        return False
    return gpu_generation(query) == HOPPER and query.shape[-1] in HEAD_SIZES and torch.backends.cuda.cudnn_sdp_enabled()


def _cudnn_forward(query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool) -> tuple[Tensor, Tensor]:
    output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, attn_bias=None, compute_log_sumexp=True, dropout_p=0.0, is_causal=is_causal, scale=scale
    )
    return output, lse


def _cudnn_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    unread = query.new_empty((), dtype=torch.long)  # the random state matters only with dropout
    chunk_tokens = query.shape[2]
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad,
        query,
        key,
        value,
        output,
        lse,
        philox_seed=unread,
        philox_offset=unread,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=chunk_tokens,
        max_k=chunk_tokens,
        dropout_p=0.0,
        is_causal=is_causal,
        scale=scale,
    )


class _TwoPasses(torch.autograd.Function):
    """Tensors are [chunks, heads, tokens in a chunk, head size]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, far_passes: list[FarPass], scale: float) -> Tensor:
        output, lse = _cudnn_forward(query, key, value, scale, is_causal=True)
        for later, earlier in far_passes:
            far_output, far_lse = _cudnn_forward(query[later], key[earlier], value[earlier], scale, is_causal=False)
            far_share = torch.sigmoid(far_lse - lse[later])
            output[later].lerp_(far_output, far_share.to(output.dtype))
            lse[later] = torch.logaddexp(lse[later], far_lse)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.far_passes = far_passes
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, output, lse = ctx.saved_tensors
        if grad.stride() != output.stride():  # cuDNN wants one layout for both
            grad = torch.empty_like(output).copy_(grad)
        query_grad, key_grad, value_grad = _cudnn_backward(
            grad, query, key, value, output, lse, ctx.scale, is_causal=True
        )
        for later, earlier in ctx.far_passes:
            far_inputs = query[later], key[earlier], value[earlier]
            far_query_grad, far_key_grad, far_value_grad = _cudnn_backward(
                grad[later], *far_inputs, output[later], lse[later], ctx.scale, is_causal=False
            )
            query_grad[later].add_(far_query_grad)
            key_grad[earlier].add_(far_key_grad)
            value_grad[earlier].add_(far_value_grad)
        return query_grad, key_grad, value_grad, None, None


def attend_in_two_passes(query: Tensor, key: Tensor, value: Tensor, lookbacks: list[int], scale: float) -> Tensor:
    """Attention on [tokens, heads, head size], which is cut into one equal chunk for each of `lookbacks`.

    A chunk's lookback is how many keys before it its tokens see. So a document begins at each 0.
    """
    chunks = len(lookbacks)
    document_starts = [index for index, lookback in enumerate(lookbacks) if lookback == 0]
    far_passes = []
    for start, end in pairwise([*document_starts, chunks]):
        if end - start > 1:
            far_passes.append(FarPass(queries=slice(start + 1, end), keys=slice(start, end - 1)))
    by_chunk = [states.contiguous().unflatten(0, (chunks, -1)).transpose(1, 2) for states in (query, key, value)]
    return _TwoPasses.apply(*by_chunk, far_passes, scale).transpose(1, 2).flatten(0, 1)


class FastChunkedMask(FastMask):
    """RNJ-1's mask, which tries the two passes before the kernels of its base class."""

    def attend_in_place(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor | None:
        has_padding = segments.keys is not None
        has_cached_keys = len(key) != len(query)
        if not has_padding and not has_cached_keys and two_passes_apply(query, segments.lengths):
            return attend_in_two_passes(query, key, value, segments.lookbacks, scale)
        return super().attend_in_place(query, key, value, segments, scale)
