"""The head of our own language models: logits from a stack's final states, and the loss."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .base_loss import LossPlan, cap_logits
from .base_model import StrictPreTrainedModel
from .base_private import BaseGenerationMixin


@dataclass
class CausalOutput(MoeCausalLMOutputWithPast):
    """Models with draft layers add their `mtp_loss`, unweighted, and on request the `final_stream` that they read."""

    mtp_loss: Tensor | None = None
    final_stream: Tensor | None = None


class CausalLM(StrictPreTrainedModel, BaseGenerationMixin):
    """A subclass builds `model` and `lm_head`. Its config's `head` holds the scale and soft cap of the logits."""

    base_model_prefix = "model"
    _skip_keys_device_placement = ["cache"]
    _tp_plan = {"lm_head": "colwise_gather_output"}

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = None,
        **kwargs: Any,
    ) -> CausalOutput:
        """Logits, and with `labels` the loss.

        Args:
            logits_to_keep: As in Transformers, but the loss always covers every label. By default all logits are
                returned, unless a backward pass would have to keep more than `base_loss.PIECE` of them.
        """
        plan = LossPlan(labels, logits_to_keep, self.config.get_text_config().vocab_size, kwargs)
        wants_stream, keep = kwargs.pop("output_final_stream", False), plan.logits_to_keep
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
        stack = self.model(input_ids, cache=cache, use_cache=use_cache, **inputs, **kwargs | {"return_dict": True})
        logits = None if keep is None else self._head(slice_logits_to_keep(stack.last_hidden_state, keep))
        return CausalOutput(
            **self._losses(
                plan.loss(logits, self._head, stack.last_hidden_state), stack, plan, input_ids=input_ids, **inputs
            ),
            **{name: stack.get(name) for name in ("cache", "hidden_states", "attentions", "router_logits")},
            logits=logits,
            final_stream=stack.final_stream if wants_stream else None,
        )

    def _head(self, states: Tensor) -> Tensor:
        return cap_logits(self.lm_head(states), **self.config.head)

    def _losses(self, loss: Tensor | None, stack: ModelOutput, plan: LossPlan, **inputs: Any) -> dict[str, Any]:
        """The output's loss fields, given the next-token loss. That is None without labels."""
        return {"loss": loss}
