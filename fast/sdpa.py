"""An attention backend that is Transformers' `sdpa`, but builds no tokens-by-tokens mask for a long prompt on a GPU.

With a mask, SDPA scores every pair of tokens, however narrow the sliding window.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ..base_masks import SHORT, LazyMask
from .masks import FastMask
from .switch import BACKEND, FAMILIES, fast_paths_on, flash_applies

SCORES = 2**28  # how many a block of `_InBlocks` holds
UNPLANNED = 2048  # cuDNN plans each new length for 40 ms, which so few keys do not repay
_choosing = threading.Lock()


def kernels_apply(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether there are kernels that skip what a mask would hide."""
    half = dtype != torch.float32 or torch.is_autocast_enabled("cuda")
    return torch.device(device).type == "cuda" and half and fast_paths_on()


def _is_step(inputs: dict[str, Any]) -> bool:
    """Whether the plain causal rule is asked for, over a cache of fixed size that has dropped nothing."""
    if inputs.get("allow_is_causal_skip", True) or inputs.get("mask_function") is not causal_mask_function:
        return False
    whole = isinstance(inputs["kv_offset"], int) and not inputs["kv_offset"]
    return whole and inputs["attention_mask"].shape[1] == inputs["kv_length"] and fast_paths_on()


def _mask(**inputs: Any) -> Tensor | LazyMask | None:
    rows, tokens, past, real = (inputs[name] for name in ("batch_size", "q_length", "q_offset", "attention_mask"))
    if tokens == 1 and real is not None and _is_step(inputs):  # in 3 kernels, where stock takes 14
        return (real & (torch.arange(real.shape[1], device=real.device) <= past))[:, None, None]
    # Transformers allows the skip only if nothing, such as packing or a picture's block, is laid over the plain rule.
    plain = inputs.get("allow_is_causal_skip", False) and not torch.compiler.is_compiling() and tokens > SHORT
    if not (plain and kernels_apply(inputs["device"], inputs["dtype"])) or (
        real is not None and real.shape[1] != past + tokens
    ):
        return sdpa_mask(**inputs)
    if real is not None and (real.int().diff(prepend=real[:, :1] * 0) == 1).sum(1).max() > 1:
        return sdpa_mask(**inputs)  # stock's window counts the padding between two runs of tokens
    window, real = inputs.get("local_size"), None if real is None or real.all() else real
    if real is None and past == 0 and tokens < (window or tokens + 1):
        return None
    return FastMask(None, torch.empty(rows, tokens, device=inputs["device"]), real, int(past), False, window)


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each block of tokens: its queries [rows * groups, heads * tokens, size], and their weights in fp32."""
    rows, heads, tokens, size = query.shape
    step = max(16, min(512, SCORES // (rows * heads * tokens)))
    hidden = torch.ones(step, step, dtype=torch.bool, device=query.device).triu(1)
    for start in range(0, tokens, step):
        count, end = min(step, tokens - start), min(start + step, tokens)
        block, seen = query[:, :, start:end].reshape(len(key), -1, size), key[:, :end].mT
        scores = block @ seen if query.dtype == torch.float32 else torch.bmm(block, seen, torch.float32)
        scores.view(-1, count, end)[..., start:].masked_fill_(hidden[:count, :count], -torch.inf)
        yield slice(start, end), block, scores.softmax(-1)


class _InBlocks(torch.autograd.Function):
    """Causal attention as plain products, for heads too wide for the fused kernels: Gemma 4's global ones.

    The query is scaled already. Keys and values are [rows * groups, tokens, size].
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        out = torch.empty_like(query)
        for span, _, weights in _blocks(query, key):
            out[:, :, span] = (weights.to(value.dtype) @ value[:, : span.stop]).view_as(query[:, :, span])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        query, key, value = ctx.saved_tensors
        d_query, (d_key, d_value) = torch.empty_like(query), key.new_zeros(2, *key.shape, dtype=torch.float32)
        for span, block, weights in _blocks(query, key):
            incoming, weights = grad[:, :, span].reshape(block.shape), weights.to(value.dtype)
            d_scores = torch._softmax_backward_data(incoming @ value[:, : span.stop].mT, weights, -1, weights.dtype)
            d_query[:, :, span] = (d_scores @ key[:, : span.stop]).view_as(query[:, :, span])
            d_key[:, : span.stop] += d_scores.mT @ block
            d_value[:, : span.stop] += weights.mT @ incoming
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    with _choosing:  # the setting is the whole process's
        was_on = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_on)


def attend_without_mask(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The backend, with the arguments of Transformers' attention interface."""
    scaling, dropout = kwargs.get("scaling") or query.shape[-1] ** -0.5, kwargs.get("dropout", 0.0)
    if isinstance(attention_mask, LazyMask):
        query, key = query.to(value.dtype), key.to(value.dtype)
        return attention_mask.attend(
            sdpa_attention_forward, module, query, key, value, scaling=scaling, dropout=dropout
        )
    wide = attention_mask is None and query.shape[-1] > 256 and query.shape[2] > SHORT and key.shape == value.shape
    simple = wide and module.is_causal and not (dropout or torch.compiler.is_compiling())
    if simple and kernels_apply(query.device, query.dtype):
        query, key = (query if scaling == 1 else query * scaling).to(value.dtype), key.to(value.dtype)
        with torch.autocast(query.device.type, enabled=False):
            return _InBlocks.apply(query, key.flatten(0, 1), value.flatten(0, 1)).transpose(1, 2), None
    brief = query.shape[2] > 1 and key.shape[2] <= UNPLANNED and not torch.is_grad_enabled()
    with _without_cudnn() if brief and not torch.compiler.is_compiling() and flash_applies(query) else nullcontext():
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


def prefer_backend(config: PreTrainedConfig) -> None:
    """Move a text stack that got `sdpa` by default to this backend, if its family is known to suit it."""
    suits = config.model_type in FAMILIES and not getattr(config, "num_kv_shared_layers", 0)
    if suits and config._attn_implementation == "sdpa":
        config._attn_implementation_internal = BACKEND


AttentionInterface.register(BACKEND, attend_without_mask)
AttentionMaskInterface.register(BACKEND, _mask)
