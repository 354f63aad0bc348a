"""The host model's token ids, as the seams of a fusion see them.

A whole donor model has its own vocabulary, so it reads each host token through a `TokenMap`. Seams also need to know
which tokens follow a picture, video or sound, since a donor cannot see or hear those.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization
from transformers.cache_utils import CacheLayerMixin

from .base_loss import tokens_per_chunk
from .configuration_oblivion import SeamConfig

MAX_PIECES = 4  # the most donor tokens that stand for one host token
NO_PIECE = -1
LONG_AGO = -(2**40)  # an index before the start of any document


class TokenMap(nn.Module):
    """Embeds each host token for a donor, as the mean of the embeddings of the donor tokens (pieces) that spell it.

    Attributes:
        pieces: [host tokens + 1, MAX_PIECES], padded with `NO_PIECE`. `oblivion fuse` fills it from the tokenizers.
            The last row serves any token that is added to the host later.
    """

    pieces: Tensor

    def __init__(self, config: SeamConfig) -> None:
        super().__init__()
        self.donor_bos_id = config.opening
        self.donor_vocab_size = config.donor_config.vocab_size
        self.pieces = nn.Buffer(torch.empty(config.known_tokens + 1, MAX_PIECES, dtype=torch.int32))

    def reset_parameters(self) -> None:
        """Map each id to itself, as if host and donor had one tokenizer."""
        same_ids = torch.arange(len(self.pieces)).clamp_max(self.donor_vocab_size - 1)
        initialization.copy_(self.pieces, F.pad(same_ids[:, None], (0, MAX_PIECES - 1), value=NO_PIECE))

    def forward(self, ids: Tensor, positions: Tensor, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """[rows, tokens, donor width], for `ids` and `positions` of [rows, tokens]. `embed` is the donor's table."""
        known_ids = ids.clamp_max(len(self.pieces) - 1).to(self.pieces.device)
        pieces = self.pieces[known_ids].long()  # [rows, tokens, MAX_PIECES]
        if self.donor_bos_id is not None:
            starts_document = positions[..., None].to(pieces.device) == 0
            pieces = pieces.masked_fill(starts_document, self.donor_bos_id)
        embeddings = embed(pieces.clamp_min(0))
        is_piece = (pieces != NO_PIECE)[..., None].to(embeddings.device)
        return (embeddings * is_piece).sum(-2) / is_piece.sum(-2)


class HostTokens(NamedTuple):
    """The tokens of one call. Each field is [rows, tokens]."""

    ids: Tensor
    positions: Tensor  # within the token's own document, since a packed row holds several
    is_media: Tensor  # whether the token is a placeholder for media
    after_media: Tensor  # whether it is one, or follows one in its document


def find_media(ids: Tensor, media_token_ids: list[int]) -> Tensor:
    """Which of `ids` are placeholders for media."""
    is_media = torch.zeros_like(ids, dtype=torch.bool)
    for token_id in media_token_ids:
        is_media = is_media | (ids == token_id)
    return is_media


def default_positions(ids: Tensor, attention_mask: Tensor | None, cached_tokens: int | Tensor) -> Tensor:
    """Positions for a caller who gave none: they count from each row's first token that is not padding."""
    positions = torch.arange(ids.shape[1], device=ids.device) + cached_tokens
    if attention_mask is None:
        return positions
    left_padding = (attention_mask.cumsum(1) == 0).sum(1, keepdim=True)
    return (positions - left_padding.to(ids.device)).clamp_min(0)


def mark_after_media(is_media: Tensor, positions: Tensor, media_layer: CacheLayerMixin | None) -> Tensor:
    """Which tokens are media or follow media in their document. With a cache, this also adds them to `media_layer`."""
    index = torch.arange(is_media.shape[1], device=is_media.device)
    latest_media = index.where(is_media, LONG_AGO).cummax(1).values
    document_start = index - positions
    after_media = latest_media >= document_start
    if media_layer is None:
        return after_media

    # The marks are stored as the keys of one head of size 1, which every kind of cache can crop and reorder.
    new_marks = is_media[:, None, :, None].float()
    all_marks, _ = media_layer.update(new_marks, new_marks)
    has_cached_media = (all_marks.sum(2) > new_marks.sum(2))[:, 0]  # [rows, 1]
    return after_media | has_cached_media


@torch.no_grad()
def nearest_ids(embeddings: Tensor, embed: nn.Module, vocab_size: int) -> Tensor:
    """For a call with `inputs_embeds`, such as a soft prompt: the host tokens whose embeddings are most like them.

    A donor cannot read the host's embeddings, so it reads these tokens. `embed` is the host's table.
    """
    table = embed(torch.arange(vocab_size, device=embeddings.device))
    directions = F.normalize(table.float()).to(embeddings.device)
    chunks = embeddings.flatten(0, 1).float().split(tokens_per_chunk(vocab_size))
    ids = torch.cat([(chunk @ directions.T).argmax(1) for chunk in chunks])
    return ids.view(embeddings.shape[:2])
