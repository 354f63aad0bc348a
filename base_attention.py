"""Helpers that the attention of all our models shares: rotary positions and packed documents.

A row is packed when it holds several documents end to end. As in Transformers, a new document begins wherever
`position_ids` does not go up by one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers.modeling_flash_attention_utils import FlashAttentionKwargs
from transformers.utils.generic import is_flash_attention_requested
from transformers.utils.import_utils import is_tracing

MAX_FLASH_HEAD_DIM = 256
RECURRENT_PACKING_ERROR = (
    "Recurrent layers would carry one packed document into the next. Give each document a row of its own."
)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions to queries or keys. `cos` and `sin` must broadcast against `states`.

    If the tables are narrower than a head, only the head's first dimensions are rotated.
    """
    rotary_dim = cos.shape[-1]
    to_rotate = states[..., :rotary_dim]
    first_half, second_half = to_rotate.chunk(2, dim=-1)
    rotated = to_rotate * cos + torch.cat([-second_half, first_half], dim=-1) * sin
    if rotary_dim == states.shape[-1]:
        return rotated
    return torch.cat([rotated, states[..., rotary_dim:]], dim=-1)


def text_positions(position_ids: Tensor | None) -> Tensor | None:
    """The plain text positions, [rows, tokens], or None if `position_ids` does not hold them.

    Multimodal models such as Qwen's take positions on three axes (time, height, width), as [3, rows, tokens]. When the
    text positions come too, they are the first of four axes.
    """
    if position_ids is None or position_ids.ndim == 2:
        return position_ids
    if len(position_ids) == 4:
        return position_ids[0].long()
    return None


def document_starts(position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """[rows, tokens], true at each token that directly follows a token of another document.

    So it is false at the start of a row, and where a document follows padding.
    """
    restarts = position_ids.diff(dim=-1) != 1
    if attention_mask is not None:
        num_tokens = position_ids.shape[-1]
        is_real = attention_mask[:, -num_tokens:].to(restarts.device, torch.bool)
        restarts = restarts & is_real[:, 1:] & is_real[:, :-1]
    return F.pad(restarts, (1, 0))


def is_packed(
    position_ids: Tensor | None, attention_mask: Tensor | None, cache: Cache | None, recurrent: bool = False
) -> bool:
    """Whether some row holds several documents. That is refused with a cache, and in a `recurrent` model.

    If so, the caller must go on without an attention mask or a cache, because with either one Transformers' masks
    ignore the documents. Padding then needs no mask: it either ends the row or is followed by a new document.

    A traced graph cannot branch on values, so there the answer is whether the rows could be packed.
    """
    if position_ids is None or position_ids.shape[-1] == 1:
        return False
    if is_tracing():
        if recurrent:
            torch._assert_async(~document_starts(position_ids, attention_mask).any(), RECURRENT_PACKING_ERROR)
        return attention_mask is None and cache is None

    if not document_starts(position_ids, attention_mask).any():
        return False
    if recurrent:
        raise ValueError(RECURRENT_PACKING_ERROR)
    if cache is not None:
        raise ValueError("Packed documents cannot share a cache. Leave out `cache`, or give each a row of its own.")
    return True


def document_bounds(config: PreTrainedConfig, position_ids: Tensor | None, rows: int) -> FlashAttentionKwargs:
    """The arguments that tell flash-attn where packed documents begin. Other backends get none.

    Transformers works them out by itself only for a batch of one row.
    """
    uses_flash = is_flash_attention_requested(requested_attention_implementation=config._attn_implementation)
    if position_ids is None or not uses_flash:
        return {}
    is_start = document_starts(position_ids.expand(rows, -1))
    is_start[:, 0] = True
    offsets = is_start.flatten().nonzero()[:, 0]
    bounds = F.pad(offsets, (0, 1), value=is_start.numel()).int()
    longest = int(bounds.diff().max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def check_flash_head_sizes(model: nn.Module) -> None:
    """Refuse heads that are too wide for flash-attn, which would fail only at the first call and name no layer."""
    for name, module in model.named_modules():
        is_attention = hasattr(module, "o_proj") and hasattr(module, "config")
        if not is_attention:
            continue
        backend = getattr(module.config, "_attn_implementation", None) or ""
        if "flash" in backend and getattr(module, "head_dim", 0) > MAX_FLASH_HEAD_DIM:
            raise ValueError(
                f"{name} has heads of size {module.head_dim}, and {backend} takes up to {MAX_FLASH_HEAD_DIM}. Use sdpa."
            )
