"""`CausalLM`, the base of our language models: it turns a decoder's final hidden states into logits and a loss."""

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
    """Transformers' output, with two more fields for models that have draft layers for multi-token prediction (MTP).

    Args:
        mtp_loss: The draft layers' mean loss, before it is weighted into `loss`.
        final_stream: The last layer's output before the final norm, which the draft layers read. It is returned only
            with `output_final_stream=True`.
    """

    mtp_loss: Tensor | None = None
    final_stream: Tensor | None = None


class CausalLM(StrictPreTrainedModel, BaseGenerationMixin):
    """A subclass builds `model` and `lm_head`. Its `config.head` holds the `scale` and `softcap` of the logits."""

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
        """Return the logits, and with `labels` also the loss.

        Args:
            logits_to_keep: As in Transformers, but the loss always covers every label. By default all logits are
                returned, unless a backward pass would have to keep more than `base_loss.LOGITS_PER_CHUNK` of them.
        """
        plan = LossPlan(labels, logits_to_keep, self.config.get_text_config().vocab_size, kwargs)
        output_final_stream = kwargs.pop("output_final_stream", False)
        kwargs["return_dict"] = True
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
        decoded = self.model(input_ids, cache=cache, use_cache=use_cache, **inputs, **kwargs)
        states = decoded.last_hidden_state

        logits = None
        if plan.logits_to_keep is not None:
            logits = self._head(slice_logits_to_keep(states, plan.logits_to_keep))
        next_token_loss = plan.loss(logits, self._head, states)
        losses = self._losses(next_token_loss, decoded, plan, input_ids=input_ids, **inputs)
        return CausalOutput(
            **losses,
            logits=logits,
            cache=decoded.get("cache"),
            hidden_states=decoded.get("hidden_states"),
            attentions=decoded.get("attentions"),
            router_logits=decoded.get("router_logits"),
            final_stream=decoded.final_stream if output_final_stream else None,
        )

    def _head(self, states: Tensor) -> Tensor:
        return cap_logits(self.lm_head(states), **self.config.head)

    def _losses(
        self, loss: Tensor | None, stack: ModelOutput, plan: LossPlan, **inputs: Tensor | None
    ) -> dict[str, Tensor | None]:
        """The loss fields of the output. A model overrides this to add losses of its own.

        Args:
            loss: The next-token loss, or None without labels.
            stack: The output of the decoder, `self.model`.
            inputs: The call's `input_ids`, `attention_mask`, `position_ids` and `inputs_embeds`.
        """
        return {"loss": loss}
