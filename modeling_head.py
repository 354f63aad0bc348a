"""A stack with its head and its loss: what every model here but the fusion is built on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import CONFIG_NAME, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .generation_base import BaseGenerationMixin
from .layers_loss import cap_logits, loss_from_logits, loss_in_pieces, next_tokens, too_many_logits
from .modeling_base import StrictPreTrainedModel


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

    def save_pretrained(
        self, save_directory: Any, *args: Any, save_original_format: bool = False, **kwargs: Any
    ) -> None:
        """With `save_original_format`, write the tensors and the config as the model's authors publish them."""
        super().save_pretrained(save_directory, *args, save_original_format=save_original_format, **kwargs)
        config_file = Path(save_directory) / CONFIG_NAME
        if save_original_format and self.should_save_on_this_rank(kwargs.get("is_main_process", True)):
            config_file.write_text(json.dumps(self.config.published_fields(), indent=2, sort_keys=True) + "\n")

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
                returned, unless a backward pass would have to keep more than `layers_loss.PIECE` of them.
        """
        targets, count = next_tokens(labels, kwargs.pop("shift_labels", None)), kwargs.pop("num_items_in_batch", None)
        wants_stream, vocab_size = kwargs.pop("output_final_stream", False), self.config.get_text_config().vocab_size
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
        stack = self.model(input_ids, cache=cache, use_cache=use_cache, **inputs, **kwargs | {"return_dict": True})

        states, logits, loss = stack.last_hidden_state, None, None
        if logits_to_keep is not None or not too_many_logits(targets, vocab_size):
            logits = self._head(slice_logits_to_keep(states, 0 if logits_to_keep is None else logits_to_keep))
        if targets is not None and logits is not None and logits_to_keep is None:
            loss = loss_from_logits(logits, targets, count)
        elif targets is not None:
            loss = loss_in_pieces(self._head, states, targets, vocab_size, count)
        return CausalOutput(
            **self._losses(loss, stack, targets, count, input_ids=input_ids, **inputs),
            **{name: stack.get(name) for name in ("cache", "hidden_states", "attentions", "router_logits")},
            logits=logits,
            final_stream=stack.final_stream if wants_stream else None,
        )

    def _head(self, states: Tensor) -> Tensor:
        return cap_logits(self.lm_head(states), **self.config.head)

    def _losses(self, loss: Any, stack: Any, targets: Any, count: Any, **inputs: Any) -> dict[str, Any]:
        """The output's loss fields, given the next-token loss. That and `targets` are None without labels."""
        return {"loss": loss}
