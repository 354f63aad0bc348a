"""What every model in this repository needs in order to behave well as remote code."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import find_packed_sequence_indices


def name_some(names: Any, most: int = 5) -> str:
    """List the first few of `names` for an error message."""
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def is_packed(position_ids: Tensor | None, attention_mask: Tensor | None) -> bool:
    """Whether some row holds several documents: its positions restart, and no padding explains that.

    A compiled graph cannot look at values, so there the answer is whether the rows could be packed.
    """
    if position_ids is None or position_ids.shape[-1] == 1:
        return False
    if torch.compiler.is_compiling():
        return attention_mask is None
    unpadded = attention_mask is None or bool(attention_mask.all())
    return unpadded and find_packed_sequence_indices(position_ids) is not None


class StrictPreTrainedModel(PreTrainedModel):
    """A model that loads whole or not at all, and saves its own code and tensor names."""

    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # FSDP2 swaps in a subclass of its own, whose module would be saved in place of ours.
        if cls.__module__.startswith("torch."):
            cls.__module__, cls.__name__ = cls.__bases__[-1].__module__, cls.__bases__[-1].__name__

    def save_pretrained(self, *args: Any, save_original_format: bool = False, **kwargs: Any) -> None:
        """Save tensors under their in-memory names by default, since `Trainer` resumes from no others."""
        super().save_pretrained(*args, save_original_format=save_original_format, **kwargs)

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: dict[str, Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """Recompute layers in the backward pass, without sending gradients through frozen lower layers."""
        options = {"use_reentrant": False, **(activation_checkpointing_kwargs or {})}
        super().activation_checkpointing_enable(options, *args, **kwargs)
        if not options["use_reentrant"]:
            self.disable_input_require_grads()

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True  # stock looks for experts only in the file that defines the model

    @staticmethod
    def _finalize_model_loading(model: PreTrainedModel, load_config: Any, loading_info: Any) -> Any:
        source = load_config.pretrained_model_name_or_path
        if loading_info.mismatched_keys and not load_config.ignore_mismatched_sizes:
            shapes = (f"{key} is {list(got)}, not {list(want)}" for key, got, want in loading_info.mismatched_keys)
            raise ValueError(f"{source} has tensors of the wrong shape: {name_some(shapes)}.")
        loading_info = PreTrainedModel._finalize_model_loading(model, load_config, loading_info)
        if loading_info.missing_keys:
            raise ValueError(
                f"{source} lacks tensors that its config calls for: {name_some(loading_info.missing_keys)}."
            )
        return loading_info
