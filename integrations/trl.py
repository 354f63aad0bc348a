"""Lets TRL's trainers train a fusion in which donors vote, that is, mix their predictions into the host model's.

To save memory, TRL replaces a model's `forward` with one that multiplies the final hidden states by the head's matrix
itself, a chunk at a time. That would leave the votes out. So a voting fusion swaps in the `forward` below, which
returns the same per-token statistics, computed through the votes.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ..base_loss import IGNORED
from ..oblivion_vote import VoteInputs, tokens_per_vote_chunk

# The per-token fields of TRL's output, in the order of the columns that `_token_statistics` returns.
STATISTICS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def adapt_trl_forward(model: PreTrainedModel, forward: Callable) -> Callable:
    """The `forward` to set on `model`: the given one, unless it is TRL's, which takes `fused_lm_head`."""
    trl_forward = getattr(forward, "__func__", None)
    if not inspect.isfunction(trl_forward):
        return forward
    if "fused_lm_head" not in inspect.signature(trl_forward, follow_wrapped=False).parameters:
        return forward

    # TRL keeps these two in its function's closure and module, and offers no other way to them.
    temperature = inspect.getclosurevars(trl_forward).nonlocals.get("temperature")
    output_class = trl_forward.__globals__.get("FusedCausalLMOutput")
    if temperature is None or output_class is None:
        raise NotImplementedError(
            "This version of TRL applies the model's head in a way that would leave this fusion's votes out. Use TRL "
            "1.20, Transformers' own Trainer, or `oblivion train`."
        )

    @wraps(trl_forward)
    def voting_forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> ModelOutput:
        if not fused_lm_head:
            return trl_forward(self, *args, **kwargs)
        return output_class(**_fused_forward(self, temperature, *args, **kwargs))

    return MethodType(voting_forward, model)


def _fused_forward(
    model: PreTrainedModel,
    temperature: float,
    *args: Any,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    router_aux_loss_coef: float | None = None,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    **kwargs: Any,
) -> dict[str, Tensor | None]:
    """The fields of TRL's output: the loss, and each statistic as [rows, tokens], with 0 where there is no label."""
    if support_ids is not None or score_ids is not None:
        raise ValueError("A voting fusion takes neither support_ids nor score_ids.")
    kwargs["use_cache"] = False
    body = model.base_model(*args, **kwargs)

    if shift_labels is not None:
        targets = shift_labels
    elif labels is not None:
        targets = labels[:, 1:]
    else:
        raise ValueError("fused_lm_head needs labels or shift_labels.")
    has_label = targets != IGNORED

    def labelled(tensor: Tensor) -> Tensor:
        return tensor[:, : targets.shape[1]][has_label.to(tensor.device)]

    # With every vote's gate closed, the body returns plain hidden states.
    inputs = labelled(body.last_hidden_state) if body.vote_inputs is None else body.vote_inputs.map(labelled)
    chunk_size = tokens_per_vote_chunk(model.config.vocab_size)
    chunks = zip(inputs.split(chunk_size), labelled(targets).split(chunk_size), strict=True)
    statistics_of = partial(_token_statistics, model, temperature)
    statistics = torch.cat([checkpoint(statistics_of, *chunk, use_reentrant=False) for chunk in chunks])
    has_label = has_label.to(statistics.device)

    count = has_label.sum().clamp_min(1) if num_items_in_batch is None else num_items_in_batch
    loss = -statistics[:, STATISTICS.index("log_probs")].sum() / count
    aux_loss = body.host_output.get("aux_loss")
    if aux_loss is not None:
        if router_aux_loss_coef is None:
            router_aux_loss_coef = model.config.get_text_config().router_aux_loss_coef
        loss = loss + aux_loss * router_aux_loss_coef

    table = statistics.new_zeros(*has_label.shape, len(STATISTICS)).masked_scatter(has_label[..., None], statistics)
    fields = dict(zip(STATISTICS, table.unbind(-1), strict=True))
    fields["is_top1"] = fields["is_top1"] > 0
    return {"loss": loss, "aux_loss": aux_loss, "label_mask": has_label, **fields}


def _token_statistics(
    model: PreTrainedModel, temperature: float, inputs: Tensor | VoteInputs, targets: Tensor
) -> Tensor:
    """[tokens, len(STATISTICS)] for one chunk of labelled tokens."""
    logits = model.apply_head(inputs).float() / temperature
    targets = targets.to(logits.device)
    log_probs = logits.log_softmax(-1)
    target_log_probs = log_probs.gather(1, targets[:, None])[:, 0]
    entropy = -(log_probs.exp() * log_probs).sum(1)
    log_sum_sq_probs = (2 * log_probs).logsumexp(1)
    is_top1 = logits.argmax(1) == targets
    return torch.stack([target_log_probs, entropy, log_sum_sq_probs, logits.mean(1), is_top1], dim=1)
