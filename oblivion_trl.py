"""TRL's trainers replace a model's `forward` with one that multiplies the final states by the head's matrix itself.

That would pass over a vote. So a voting fusion puts this in its place, which gives the same figures through the vote.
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

from .base_loss import IGNORED, tokens_in_a_piece

FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _figures(head: Callable[[Tensor], Tensor], temperature: float, states: Tensor, targets: Tensor) -> Tensor:
    logits = head(states).float() / temperature
    log_p, targets = logits.log_softmax(-1), targets.to(logits.device)
    chosen, entropy = log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)
    return torch.stack([chosen, entropy, (2 * log_p).logsumexp(1), logits.mean(1), logits.argmax(1) == targets], dim=1)


def through_the_vote(model: PreTrainedModel, forward: Any) -> Any:
    """`forward` itself, unless it is TRL's."""
    theirs = getattr(forward, "__func__", None)
    if not inspect.isfunction(theirs) or not {"backbone_attr", "temperature"} <= set(theirs.__code__.co_freevars):
        return forward
    temperature = inspect.getclosurevars(theirs).nonlocals["temperature"]

    @wraps(theirs)
    def voting(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return theirs(self, *args, **kwargs)
        own = ("labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef", "support_ids", "score_ids")
        labels, shifted, count, coefficient, *unknown = (kwargs.pop(name, None) for name in own)
        if any(x is not None for x in unknown):
            raise ValueError("A voting fusion takes neither support_ids nor score_ids.")
        body = self.base_model(*args, **kwargs | {"use_cache": False})
        states = body.last_hidden_state
        states, targets = (states[:, :-1], labels[:, 1:]) if shifted is None else (states, shifted)
        mask, size = (targets != IGNORED).to(states.device), tokens_in_a_piece(8 * self.config.vocab_size)
        figures = partial(_figures, partial(self.apply_head, voters=body.voters), temperature)
        pieces = zip(states[mask].split(size), targets.to(mask.device)[mask].split(size), strict=True)
        found = torch.cat([checkpoint(figures, *piece, use_reentrant=False) for piece in pieces]).to(mask.device)
        table = found.new_zeros(*mask.shape, len(FIELDS)).masked_scatter(mask[..., None], found)
        fields = dict(zip(FIELDS, table.unbind(-1), strict=True)) | {"is_top1": table[..., -1] > 0, "label_mask": mask}
        loss = -found[:, 0].sum() / (mask.sum().clamp_min(1) if count is None else count)
        if (aux_loss := body.host_output.get("aux_loss")) is not None:
            usual = self.config.get_text_config().router_aux_loss_coef
            loss = loss + aux_loss * (usual if coefficient is None else coefficient)
        return theirs.__globals__["FusedCausalLMOutput"](loss=loss, aux_loss=aux_loss, **fields)

    return MethodType(voting, model)
