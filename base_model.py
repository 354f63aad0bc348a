"""What our models are built on: a base that behaves well as remote code."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightTransform
from transformers.utils import CONFIG_NAME

from .base_attention import require_narrow_heads
from .base_config import save_code
from .base_parts import find
from .base_private import StrictLoading
from .base_sharding import complete_plans, precise_maps


def zero_from(idle: Iterable[nn.Module]) -> Tensor | float:
    """A zero that depends on the weights of modules that did not run. DDP waits for a gradient for each weight."""
    if not (torch.is_grad_enabled() and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0.0
    # Sharded weights are of a subclass, and FSDP does not wait for them.
    weights = (x for module in idle for x in module.parameters() if x.requires_grad and type(x) is nn.Parameter)
    return sum((weight.flatten()[:0].sum() for weight in weights), 0.0)


class StrictPreTrainedModel(StrictLoading):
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

    def __init__(self, config: PreTrainedConfig) -> None:
        self.chose_attention = config._attn_implementation is not None  # before the default is filled in
        super().__init__(config)

    def post_init(self) -> None:
        """Also plan for sharding and quantising, and install the fast paths."""
        super().post_init()
        require_narrow_heads(self)
        complete_plans(self, self._sometimes_idle())
        self._keep_in_fp32_modules |= precise_maps(self)  # quantisers spare these
        self._register_conversions()
        if install_fast_paths := find("install_fast_paths"):
            install_fast_paths(self)

    def initialize_weights(self) -> None:
        """Let each stock model within set itself up as it does alone.

        Under remote code, Transformers passes over a module that holds no tensor itself. Such a module may be the one
        that fills its layers' unsaved buffers, as Falcon-H1's stack does.
        """
        for part in self.modules():
            if isinstance(part, PreTrainedModel) and not part.is_custom_code():
                part.initialize_weights()
        super().initialize_weights()

    def fast_paths(self) -> list:
        """Each fast path that is installed: its `name`, its `modules`, and whether it is `on` where the weights lie."""
        return list_fast_paths(self) if (list_fast_paths := find("list_fast_paths")) else []

    def get_correct_experts_implementation(self, requested_experts: str | None) -> str:
        """Also take `oblivion`, which Step-3.5's experts run by themselves, so that no registry has to know it."""
        own = requested_experts == "oblivion"
        return "oblivion" if own else super().get_correct_experts_implementation(requested_experts)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Module:
        """Also resize the heads of draft layers."""
        embeddings = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        for name, head in self.named_modules():
            if name.endswith(".shared_head") and not name.startswith("seams."):
                head.output = self._get_resized_lm_head(
                    head.output, len(embeddings.weight), mean_resizing=mean_resizing
                )
        return embeddings

    def set_attn_implementation(self, *args: Any, **kwargs: Any) -> None:
        """Also refuse flash-attn for heads that it cannot take."""
        super().set_attn_implementation(*args, **kwargs)
        require_narrow_heads(self)

    def _conversions(self) -> list[WeightTransform]:
        """From the tensors as they are published to those in memory."""
        return []

    def _published_conversions(self) -> list[WeightTransform] | None:
        """Those to undo for the original format. None stands for all that are registered."""

    def _register_conversions(self) -> None:
        # Transformers finds them by the class's name, which other checkpoints share. So ours go in just before use.
        for part in self.modules():
            if isinstance(part, StrictPreTrainedModel) and (conversions := part._conversions()):
                register_checkpoint_conversion_mapping(type(part).__name__, conversions, overwrite=True)

    def _sometimes_idle(self) -> list[nn.Module]:
        """Modules that may run on some ranks and not on others."""
        return []

    @classmethod
    def maybe_distribute_model(cls, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Also have FSDP gather the towers' weights when `generate` runs them ahead of the first forward pass."""
        model = super().maybe_distribute_model(model, *args, **kwargs)
        if hasattr(model, "unshard"):
            torch.distributed.fsdp.register_fsdp_forward_method(model, "_maybe_prepare_encoder_kwargs_for_generation")
        return model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path | None, *args: Any, **kwargs: Any) -> Any:
        """Fetch kernels from the Hub only if asked. They would displace our own, and fail a GPU that is offline."""
        kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    def save_pretrained(
        self, save_directory: str | Path, *args: Any, save_original_format: bool = False, **kwargs: Any
    ) -> None:
        """Save tensors under their in-memory names, since `Trainer` resumes from no others.

        With `save_original_format`, write the tensors and the config as the model's authors publish them.
        """
        self._register_conversions()
        if save_original_format:  # Transformers would undo only those that loading happened to need
            self._weight_conversions = self._published_conversions()
        super().save_pretrained(save_directory, *args, save_original_format=save_original_format, **kwargs)
        config_file = Path(save_directory) / CONFIG_NAME
        if self.should_save_on_this_rank(kwargs.get("is_main_process", True)) and config_file.exists():
            save_code(save_directory)  # the config has saved its own copy's code, which may not be ours
            if save_original_format:
                config_file.write_text(json.dumps(self.config.published_fields(), indent=2, sort_keys=True) + "\n")

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: dict[str, Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """Recompute layers in the backward pass, without sending gradients through frozen lower layers."""
        options = {"use_reentrant": False, **(activation_checkpointing_kwargs or {})}
        super().activation_checkpointing_enable(options, *args, **kwargs)
        if not options["use_reentrant"]:
            self.disable_input_require_grads()
