"""Solves a head map: a linear map from the donor's residual stream to the host's, from their two LM heads alone.

The host is the model that a fusion is built on, and the donor is the model that is fused into it. A donor state that
raises the donor's logit for a token should map to a host state that raises the host's logit for that token. So the map
is a regression between the rows of the two heads, over the tokens that both vocabularies spell alike.

That covers words which a short training run never meets. `fuse` stores the map, and `train` offers it to the layer
that writes the donor's output into the host, as one more direction in which to move. `scan` uses it to find the host
layers at which a donor can help.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..oblivion_seam import rms_norm
from ..utils.token_bytes import REPLACEMENT_CHARACTER
from .alignment import AlignedText, count_host_tokens
from .ridge import Ridge
from .streams import read_last_stream, text_logits
from .vocabulary import Vocabulary

PENALTY = 0.3
ROWS_PER_CHUNK = 8192  # of a head, widened to fp32 at one time
PSEUDOCOUNT = 0.05  # gives some weight to tokens that the texts lack


class _SharedTokens(NamedTuple):
    """The ids, in each vocabulary, of the tokens that both spell alike."""

    host_ids: Tensor
    donor_ids: Tensor


def solve_head_map(
    host: PreTrainedModel,
    host_tokenizer: PreTrainedTokenizerBase,
    donor: PreTrainedModel,
    donor_tokenizer: PreTrainedTokenizerBase,
    texts: list[AlignedText],
) -> Tensor | None:
    """The map, [host width, donor width], or None if the heads cannot determine one.

    Tokens that are common in `texts` weigh more in the fit.
    """
    longest = max(texts, key=lambda text: len(text.host_ids))
    host_norm = _measure_final_norm(host, longest.host_ids)
    donor_norm = _measure_final_norm(donor, longest.donor_ids)
    if host_norm is None or donor_norm is None or not host_norm.any():
        return None

    host_size = len(host.get_output_embeddings().weight)
    donor_size = len(donor.get_output_embeddings().weight)
    shared = _shared_tokens(Vocabulary(host_tokenizer, host_size), Vocabulary(donor_tokenizer, donor_size))
    if len(shared.host_ids) < len(host_norm):  # fewer samples than the stream is wide
        return None

    counts = count_host_tokens(texts, host_size)
    weights = (counts[shared.host_ids] + PSEUDOCOUNT).sqrt()
    host_chunks = _head_rows(host, host_norm, shared.host_ids, weights)
    donor_chunks = _head_rows(donor, donor_norm, shared.donor_ids, weights)
    ridge = Ridge(len(host_norm), len(donor_norm))
    for host_rows, donor_rows, row_weights in zip(
        host_chunks, donor_chunks, weights.split(ROWS_PER_CHUNK), strict=True
    ):
        ridge.add(host_rows, donor_rows, row_weights)
    # The fit gives W with donor_row = W host_row. A donor state s then has the logit s·(W host_row), which is the
    # logit of the host state Wᵀs. So states are mapped by the transpose.
    return ridge.solve(PENALTY).T.contiguous()


def _shared_tokens(host: Vocabulary, donor: Vocabulary) -> _SharedTokens:
    host_ids = []
    donor_ids = []
    for spelling, host_id in host.id_of.items():
        is_whole_characters = REPLACEMENT_CHARACTER not in spelling.decode(errors="replace")
        if is_whole_characters and spelling in donor.id_of:
            host_ids.append(host_id)
            donor_ids.append(donor.id_of[spelling])
    return _SharedTokens(torch.tensor(host_ids), torch.tensor(donor_ids))


def _measure_final_norm(model: PreTrainedModel, ids: list[int]) -> Tensor | None:
    """The final norm's weight, [width], or None if the head does not read states of the stream's width.

    Families store that weight in different ways, so it is measured: it is the slope of each channel of the head's
    input against the same channel of the normalised stream.
    """
    head_inputs = []

    def record(head: nn.Module, args: tuple) -> None:
        head_inputs.append(args[0][0])

    with model.get_output_embeddings().register_forward_pre_hook(record):
        text_logits(model, ids)
    head_input = head_inputs[0].float().cpu()
    normed = rms_norm(read_last_stream(model, ids))
    if normed.shape != head_input.shape:
        return None
    centred = normed - normed.mean(0)
    return (centred * head_input).sum(0) / centred.square().sum(0).clamp_min(1e-12)


def _head_rows(model: PreTrainedModel, norm_weight: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Tensor]:
    """Chunks of the head's rows for these tokens, with the final norm's weight folded in.

    The rows' weighted mean is taken off. It moves all logits alike, so a softmax ignores it.
    """
    head = model.get_output_embeddings()
    with align_module_device(head, "cpu"):
        chunks = head.weight[ids].split(ROWS_PER_CHUNK)
    weighted_chunks = zip(weights.split(ROWS_PER_CHUNK), chunks, strict=True)
    mean = sum(row_weights @ rows.float() for row_weights, rows in weighted_chunks) / weights.sum()
    return ((rows.float() - mean) * norm_weight for rows in chunks)
