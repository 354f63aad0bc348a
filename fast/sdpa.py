"""An attention backend that is Transformers' `sdpa`, but builds no tokens-by-tokens mask for a long prompt on a GPU.

Given a mask, SDPA scores every pair of tokens, however narrow the sliding window. So this backend's mask function
returns a `LazyMask` where it can: the rule itself, which kernels follow without scoring what it hides. install.py moves
a model to this backend with `prefer_backend`.
"""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ..base_masks import MAX_DENSE_TOKENS, LazyMask
from .masks import FastMask
from .proof import PROBE_TOKENS, agrees, attention_probes, hidden_states_from, proving, small_copy
from .switch import SDPA_BACKEND, fast_paths_on, flash_applies

MAX_FUSED_HEAD_SIZE = 256  # PyTorch's fast attention kernels take no wider heads
SCORES_PER_BLOCK = 2**28  # about how many scores `_BlockwiseAttention` holds at once
MIN_BLOCK_TOKENS = 16
MAX_BLOCK_TOKENS = 512
MAX_KEYS_WITHOUT_CUDNN = 2048  # cuDNN takes 40 ms to plan each new length, which so few keys do not repay
LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}  # the last kind has a mask of its own

_cudnn_setting_lock = threading.Lock()


def kernels_apply(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether there are kernels that skip what a mask would hide."""
    is_half_precision = dtype != torch.float32 or torch.is_autocast_enabled("cuda")
    return torch.device(device).type == "cuda" and is_half_precision and fast_paths_on()


def _create_mask(**arguments: Any) -> Tensor | LazyMask | None:
    """The backend's mask function. It takes the arguments of Transformers' `sdpa_mask`."""
    tokens = arguments["q_length"]
    past = arguments["q_offset"]
    is_real = arguments["attention_mask"]  # [rows, keys], false for padding, or None
    if _is_static_decoding_step(arguments):  # this takes 3 kernels, where the stock function takes 14
        is_written = torch.arange(is_real.shape[1], device=is_real.device) <= past
        return (is_real & is_written)[:, None, None]
    if not _can_be_lazy(arguments):
        return sdpa_mask(**arguments)

    if is_real is not None and is_real.all():
        is_real = None
    window = arguments.get("local_size")
    fits_in_window = not window or tokens < window
    if is_real is None and past == 0 and fits_in_window:
        return None  # SDPA's own `is_causal` does
    position_ids = torch.empty(arguments["batch_size"], tokens, device=arguments["device"])  # only the shape is read
    return FastMask(
        chunk=None, position_ids=position_ids, attention_mask=is_real, past=int(past), packed=False, window=window
    )


def _is_static_decoding_step(arguments: dict[str, Any]) -> bool:
    """Whether one token asks for the plain causal rule, over a cache of fixed size that has dropped nothing."""
    is_real = arguments["attention_mask"]
    if arguments["q_length"] != 1 or is_real is None or arguments.get("allow_is_causal_skip", True):
        return False
    if arguments.get("mask_function") is not causal_mask_function:
        return False
    first_key = arguments["kv_offset"]
    has_every_key = isinstance(first_key, int) and first_key == 0
    return has_every_key and is_real.shape[1] == arguments["kv_length"] and fast_paths_on()


def _can_be_lazy(arguments: dict[str, Any]) -> bool:
    # Transformers allows the skip only if nothing, such as packing or a picture's block, is laid over the plain rule.
    if not arguments.get("allow_is_causal_skip", False) or torch.compiler.is_compiling():
        return False
    if arguments["q_length"] <= MAX_DENSE_TOKENS or not kernels_apply(arguments["device"], arguments["dtype"]):
        return False
    is_real = arguments["attention_mask"]
    if is_real is None:
        return True
    if is_real.shape[1] != arguments["q_offset"] + arguments["q_length"]:
        return False
    # The stock sliding window counts the padding between two runs of tokens, and a lazy mask does not.
    starts_a_run = is_real.int().diff(prepend=is_real[:, :1] * 0) == 1
    return bool(starts_a_run.sum(1).max() <= 1)


class _Block(NamedTuple):
    """Some consecutive tokens. The query heads that share a key head are stacked along the tokens."""

    tokens: slice
    queries: Tensor  # [rows * key heads, group size * tokens, head size]
    weights: Tensor  # [rows * key heads, group size * tokens, keys up to the last token], in fp32


def _blocks(query: Tensor, key: Tensor) -> Iterator[_Block]:
    rows, heads, tokens, head_size = query.shape
    block_tokens = max(MIN_BLOCK_TOKENS, min(MAX_BLOCK_TOKENS, SCORES_PER_BLOCK // (rows * heads * tokens)))
    is_future = torch.ones(block_tokens, block_tokens, dtype=torch.bool, device=query.device).triu(1)
    for start in range(0, tokens, block_tokens):
        end = min(start + block_tokens, tokens)
        length = end - start
        queries = query[:, :, start:end].reshape(len(key), -1, head_size)
        keys = key[:, :end].mT
        scores = queries @ keys if query.dtype == torch.float32 else torch.bmm(queries, keys, torch.float32)
        scores.view(-1, length, end)[..., start:].masked_fill_(is_future[:length, :length], -torch.inf)
        yield _Block(slice(start, end), queries, scores.softmax(-1))


class _BlockwiseAttention(torch.autograd.Function):
    """Causal attention as plain products, for heads too wide for the fused kernels, such as Gemma 4's global ones.

    The query is [rows, heads, tokens, head size], and is scaled already. Keys and values are [rows * key heads, tokens,
    head size]. The backward pass computes each block's weights again, so that only one block's are held at a time.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        output = torch.empty_like(query)
        for tokens, _, weights in _blocks(query, key):
            values = value[:, : tokens.stop]
            output[:, :, tokens] = (weights.to(value.dtype) @ values).view_as(query[:, :, tokens])
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        key_grad, value_grad = key.new_zeros(2, *key.shape, dtype=torch.float32)
        for tokens, queries, weights in _blocks(query, key):
            seen = slice(0, tokens.stop)
            block_grad = output_grad[:, :, tokens].reshape(queries.shape)
            weights = weights.to(value.dtype)
            scores_grad = torch._softmax_backward_data(block_grad @ value[:, seen].mT, weights, -1, weights.dtype)
            query_grad[:, :, tokens] = (scores_grad @ key[:, seen]).view_as(query[:, :, tokens])
            key_grad[:, seen] += scores_grad.mT @ queries
            value_grad[:, seen] += weights.mT @ block_grad
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype)


def _needs_blocks(query: Tensor, key: Tensor, value: Tensor) -> bool:
    _, _, tokens, head_size = query.shape
    if head_size <= MAX_FUSED_HEAD_SIZE or tokens <= MAX_DENSE_TOKENS or key.shape != value.shape:
        return False
    return not torch.compiler.is_compiling() and kernels_apply(query.device, query.dtype)


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    if scaling != 1:
        query = query * scaling
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    with torch.autocast(query.device.type, enabled=False):
        return _BlockwiseAttention.apply(query, key.flatten(0, 1), value.flatten(0, 1)).transpose(1, 2)


def _is_faster_without_cudnn(query: Tensor, key: Tensor, has_mask: bool) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not flash_applies(query):
        return False
    if query.shape[2] == 1:
        return not has_mask  # then the cache grows, and every step has a new length
    return key.shape[2] <= MAX_KEYS_WITHOUT_CUDNN


@contextmanager
def _without_cudnn() -> Iterator[None]:
    with _cudnn_setting_lock:  # the setting belongs to the whole process
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def attend_without_mask(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The backend's attention function, with the arguments of Transformers' attention interface."""
    scaling = kwargs.get("scaling") or query.shape[-1] ** -0.5
    dropout = kwargs.get("dropout", 0.0)
    if isinstance(attention_mask, LazyMask):
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        return attention_mask.attend(
            sdpa_attention_forward, module, query, key, value, scaling=scaling, dropout=dropout
        )
    if attention_mask is None and not dropout and _needs_blocks(query, key, value) and module.is_causal:
        return _attend_in_blocks(query, key, value, scaling), None
    avoids_cudnn = _is_faster_without_cudnn(query, key, has_mask=attention_mask is not None)
    with _without_cudnn() if avoids_cudnn else nullcontext():
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


def prefer_backend(model: PreTrainedModel) -> None:
    """Move a text model that got `sdpa` by default to this backend, if it hands its masks on without reading them."""
    config = model.config
    if config._attn_implementation != "sdpa" or getattr(config, "num_kv_shared_layers", 0):
        return
    if not set(getattr(config, "layer_types", None) or []) <= LAYER_TYPES:
        return
    # FlexAttention's masks are no tensors, and FlashAttention's have two axes. So such a model's stack reads none.
    if not model._supports_flex_attn and not model._supports_flash_attn:
        return
    attention_by_class = {
        type(module): module
        for module in model.modules()
        if hasattr(module, "is_causal") and getattr(module, "config", None) is config
    }
    if attention_by_class and all(map(_takes_lazy_masks, attention_by_class.values())):
        config._attn_implementation_internal = SDPA_BACKEND


def _takes_lazy_masks(attention: nn.Module) -> bool:
    """Whether it gives the same under this backend with a lazy mask, as under `sdpa` with that mask as a tensor."""
    if not attention.is_causal or not all(hasattr(attention, name) for name in ("o_proj", "head_dim", "layer_idx")):
        return False
    with proving():
        stand_in = small_copy(attention)
        probe = attention_probes(stand_in)[0]
        lazy_mask = LazyMask(None, probe.kwargs["position_ids"], attention_mask=None, past=0, packed=False, window=4)
        probe.kwargs["attention_mask"] = lazy_mask.dense(PROBE_TOKENS, torch.device("cpu"))
        expected = hidden_states_from(stand_in.forward, probe)

        stand_in.config = copy.copy(stand_in.config)
        stand_in.config._attn_implementation_internal = SDPA_BACKEND
        probe.kwargs["attention_mask"] = lazy_mask
        return expected is not None and agrees(hidden_states_from(stand_in.forward, probe), expected)


AttentionInterface.register(SDPA_BACKEND, attend_without_mask)
AttentionMaskInterface.register(SDPA_BACKEND, _create_mask)
