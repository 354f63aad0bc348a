"""A head map: the linear map from the donor's stream to the host's that best carries a vote for a token across.

It is solved from the two heads, over the tokens that both vocabularies spell alike. That covers words which a short
training run never meets, so training offers it to the output stitch as one more direction in which to move.
"""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from transformers import PreTrainedModel

from ..oblivion_seam import rms_norm
from .alignment import AlignedText, run, streams
from .ridge import Ridge
from .vocabulary import Vocabulary

PENALTY = 0.3
ROWS = 8192  # of the heads, at a time


def _is_text(spelling: bytes) -> bool:
    return "\ufffd" not in spelling.decode(errors="replace")


def _final_gains(model: PreTrainedModel, ids: list[int]) -> Tensor | None:
    """The final norm's weights, measured since families keep them differently. None if the head has another width."""
    depth, read = model.config.get_text_config().num_hidden_layers, []
    with model.get_output_embeddings().register_forward_pre_hook(lambda head, args: read.append(args[0][0])):
        run(model, ids)
    x, y = rms_norm(streams(model, ids, [depth])[depth]), read[0].float().cpu()
    if x.shape != y.shape:
        return None
    x = x - x.mean(0)
    return (x * y).sum(0) / x.square().sum(0).clamp_min(1e-12)


def _votes(model: PreTrainedModel, gains: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Tensor]:
    """The head's rows for these tokens as they act on the stream, less their mean, which no softmax sees."""
    with align_module_device(head := model.get_output_embeddings(), "cpu"):
        rows = head.weight[ids]
    mean = sum(w @ part.float() for w, part in zip(weights.split(ROWS), rows.split(ROWS), strict=True)) / weights.sum()
    return ((part.float() - mean) * gains for part in rows.split(ROWS))


def solve_head_map(models: tuple[Any, Any], tokenizers: tuple[Any, Any], texts: list[AlignedText]) -> Tensor | None:
    """[host width, donor width], or None if the parents give nothing to go by. Each pair is host, then donor."""
    longest = max(texts, key=lambda aligned: len(aligned.host_ids))
    gains = [_final_gains(*pair) for pair in zip(models, (longest.host_ids, longest.donor_ids), strict=True)]
    sizes = [len(model.get_output_embeddings().weight) for model in models]
    host_ids, donor_ids = (Vocabulary(*pair).id_of for pair in zip(tokenizers, sizes, strict=True))
    shared = torch.tensor(
        [(id, donor_ids[text]) for text, id in host_ids.items() if text in donor_ids and _is_text(text)]
    )
    host_gains, donor_gains = gains
    if host_gains is None or donor_gains is None or not host_gains.any() or len(shared) < len(host_gains):
        return None
    counts = torch.tensor([id for aligned in texts for id in aligned.host_ids]).bincount(minlength=sizes[0])
    weights = (counts[shared[:, 0]] + 0.05).sqrt()
    ridge = Ridge(len(host_gains), len(donor_gains))
    votes = _votes(models[0], host_gains, shared[:, 0], weights), _votes(models[1], donor_gains, shared[:, 1], weights)
    for samples in zip(*votes, weights.split(ROWS), strict=True):
        ridge.add(*samples)
    return ridge.solve(PENALTY).T.contiguous()
