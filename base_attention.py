"""What all attention shares: rotary positions, and packed documents, each marked by a restart of `position_ids`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.utils.generic import is_flash_attention_requested
from transformers.utils.import_utils import is_tracing

NO_PACKING = "Recurrent layers would carry one packed document into the next. Give each document a row of its own."


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on as many of the first dimensions of `x` as the tables have, which broadcast against it."""
    first, second = x[..., : cos.shape[-1]].chunk(2, dim=-1)
    turned = x[..., : cos.shape[-1]] * cos + torch.cat([-second, first], dim=-1) * sin
    return turned if cos.shape[-1] == x.shape[-1] else torch.cat([turned, x[..., cos.shape[-1] :]], dim=-1)


def text_positions(position_ids: Tensor | None) -> Tensor | None:
    """Models with time, row and column axes put plain text positions first, as a fourth. Without those, None."""
    if position_ids is None or position_ids.ndim == 2:
        return position_ids
    return position_ids[0].long() if len(position_ids) == 4 else None


def document_starts(position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """True at each token, [rows, tokens], that directly follows a token of another document."""
    starts = position_ids.diff(dim=-1) != 1
    if attention_mask is not None:
        real = attention_mask[:, -position_ids.shape[-1] :].to(starts.device, torch.bool)
        starts = starts & real[:, 1:] & real[:, :-1]
    return F.pad(starts, (1, 0))


def is_packed(
    position_ids: Tensor | None, attention_mask: Tensor | None, cache: Cache | None, recurrent: bool = False
) -> bool:
    """Whether some row holds several documents, which a `recurrent` model refuses.

    The call must then go on without a mask or a cache, since with either one the stock masks ignore documents.
    Padding needs no mask there: it comes last, or a restart follows it. A graph cannot look at values, so
    in one the answer is whether the rows could be packed.
    """
    if position_ids is None or position_ids.shape[-1] == 1:
        return False
    if is_tracing():
        if recurrent:
            torch._assert_async(~document_starts(position_ids, attention_mask).any(), NO_PACKING)
        return attention_mask is None and cache is None
    packed = bool(document_starts(position_ids, attention_mask).any())
    if packed and recurrent:
        raise ValueError(NO_PACKING)
    if packed and cache is not None:
        raise ValueError("Packed documents cannot share a cache. Leave out `cache`, or give each a row of its own.")
    return packed


def document_bounds(config: PreTrainedConfig, position_ids: Any, rows: int) -> dict[str, Any]:
    """Where packed documents begin, for flash-attn. By itself Transformers finds that only in a batch of one row."""
    if not is_flash_attention_requested(requested_attention_implementation=config._attn_implementation):
        return {}
    starts = document_starts(position_ids.expand(rows, -1))
    starts[:, 0] = True
    bounds = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
    longest = int(bounds.diff().max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def require_narrow_heads(model: torch.nn.Module) -> None:
    """flash-attn would fail only at the first call, and without naming the layer."""
    for name, module in model.named_modules():
        backend = getattr(getattr(module, "config", None), "_attn_implementation", None) or ""
        if getattr(module, "head_dim", 0) > 256 and hasattr(module, "o_proj") and "flash" in backend:
            raise ValueError(f"{name} has heads of size {module.head_dim}, and {backend} takes up to 256. Use sdpa.")
