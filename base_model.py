"""`StrictPreTrainedModel`, the base class of all our models.

It adapts Transformers' `PreTrainedModel` to models that ship as remote code and that hold other models within them.
The overrides of private methods, which make loading strict, are in its own base, `base_private.StrictLoading`.
"""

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

from .base_attention import check_flash_head_sizes
from .base_config import save_code
from .base_parts import find
from .base_private import StrictLoading
from .base_sharding import complete_plans, unquantized_linears

OWN_EXPERTS_BACKEND = "oblivion"  # the `experts_implementation` that runs our kernels where they apply


def zero_depending_on(idle_modules: Iterable[nn.Module]) -> Tensor | float:
    """A zero to add to the loss, which gives the weights of modules that did not run a gradient of zero.

    DDP waits for a gradient for every trainable weight. Outside distributed training this is a plain 0.0.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (torch.is_grad_enabled() and is_distributed):
        return 0.0
    zero: Tensor | float = 0.0
    for module in idle_modules:
        for weight in module.parameters():
            is_sharded = type(weight) is not nn.Parameter  # FSDP does not wait for these
            if weight.requires_grad and not is_sharded:
                zero = zero + weight.flatten()[:0].sum()  # an empty sum is 0 even if the weight holds a NaN
    return zero


class StrictPreTrainedModel(StrictLoading):
    """A model that loads all of its tensors or fails, and that saves its own code with its weights."""

    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # FSDP2 swaps in a subclass of its own. Transformers would save that class's file and name in place of ours.
        if cls.__module__.startswith("torch."):
            model_class = cls.__bases__[-1]
            cls.__module__ = model_class.__module__
            cls.__name__ = model_class.__name__

    def __init__(self, config: PreTrainedConfig) -> None:
        # Whether the user chose an attention backend. This must be read before Transformers fills in its default.
        self.chose_attention = config._attn_implementation is not None
        super().__init__(config)

    def post_init(self) -> None:
        """Also prepare for sharding and quantising, and install the fast paths if this copy of the code has them."""
        super().post_init()
        check_flash_head_sizes(self)
        complete_plans(self, self._sometimes_idle())
        self._keep_in_fp32_modules |= unquantized_linears(self)  # quantisers skip the modules in this set
        self._register_conversions()
        install_fast_paths = find("install_fast_paths")
        if install_fast_paths is not None:
            install_fast_paths(self)

    def initialize_weights(self) -> None:
        """Let each of Transformers' models within this one initialise itself, as it does when it is alone.

        Under remote code, Transformers skips a module that holds no tensor itself. Such a module may be the one that
        fills its layers' unsaved buffers, as Falcon-H1's decoder does.
        """
        for module in self.modules():
            if isinstance(module, PreTrainedModel) and not module.is_custom_code():
                module.initialize_weights()
        super().initialize_weights()

    def fast_paths(self) -> list:
        """List the fast paths, and the modules left out. Each has a `name`, `modules`, `on`, and a `reason` if off."""
        list_fast_paths = find("list_fast_paths")
        if list_fast_paths is None:
            return []
        return list_fast_paths(self)

    def get_correct_experts_implementation(self, requested_experts: str | None) -> str:
        """Also accept our own backend. Step-3.5's experts run it by themselves, so it is in no registry."""
        if requested_experts == OWN_EXPERTS_BACKEND:
            return OWN_EXPERTS_BACKEND
        return super().get_correct_experts_implementation(requested_experts)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Module:
        """Also resize the heads of draft layers, which Step-3.5 has for multi-token prediction."""
        embeddings = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        vocab_size = len(embeddings.weight)
        for name, module in self.named_modules():
            # A fusion keeps other models under `seams`, and those keep their own vocabularies.
            if name.endswith(".shared_head") and not name.startswith("seams."):
                module.output = self._get_resized_lm_head(module.output, vocab_size, mean_resizing=mean_resizing)
        return embeddings

    def set_attn_implementation(self, *args: Any, **kwargs: Any) -> None:
        """Also refuse flash-attn for heads that are too wide for it."""
        super().set_attn_implementation(*args, **kwargs)
        check_flash_head_sizes(self)

    def _conversions(self) -> list[WeightTransform]:
        """The steps from the tensors as the model's authors publish them to the tensors in memory."""
        return []

    def _published_conversions(self) -> list[WeightTransform] | None:
        """The conversions that `save_original_format` undoes. None stands for all that are registered."""
        return None

    def _register_conversions(self) -> None:
        """Register the conversions of this model and of those within it.

        Transformers looks them up by the class's name, which other checkpoints' copies of this code share. So they are
        registered again just before each use.
        """
        for module in self.modules():
            if not isinstance(module, StrictPreTrainedModel):
                continue
            conversions = module._conversions()
            if conversions:
                register_checkpoint_conversion_mapping(type(module).__name__, conversions, overwrite=True)

    def _sometimes_idle(self) -> list[nn.Module]:
        """Modules that may run on some ranks and not on others, such as an image encoder."""
        return []

    @classmethod
    def maybe_distribute_model(cls, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Also have FSDP gather the weights when `generate` runs media encoders ahead of the first forward pass."""
        model = super().maybe_distribute_model(model, *args, **kwargs)
        is_fsdp = hasattr(model, "unshard")
        if is_fsdp:
            torch.distributed.fsdp.register_fsdp_forward_method(model, "_maybe_prepare_encoder_kwargs_for_generation")
        return model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path | None, *args: Any, **kwargs: Any) -> Any:
        """Fetch kernels from the Hub only if asked. They would displace ours, and fail on an offline GPU machine."""
        kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    def save_pretrained(
        self, save_directory: str | Path, *args: Any, save_original_format: bool = False, **kwargs: Any
    ) -> None:
        """Save tensors under their in-memory names, since `Trainer` can resume from no others.

        With `save_original_format`, write the tensors and the config as the model's authors publish them.
        """
        self._register_conversions()
        if save_original_format:
            # By itself, Transformers would undo only the conversions that loading happened to need.
            self._weight_conversions = self._published_conversions()
        super().save_pretrained(save_directory, *args, save_original_format=save_original_format, **kwargs)

        config_file = Path(save_directory) / CONFIG_NAME
        is_saving_rank = self.should_save_on_this_rank(kwargs.get("is_main_process", True))
        if not is_saving_rank or not config_file.exists():
            return
        save_code(save_directory)  # the config has saved code too, but its class may come from another copy
        if save_original_format:
            config_file.write_text(json.dumps(self.config.published_fields(), indent=2, sort_keys=True) + "\n")

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: dict[str, Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """Recompute layers in the backward pass, without sending gradients through frozen lower layers."""
        options = dict(activation_checkpointing_kwargs or {})
        options.setdefault("use_reentrant", False)
        super().activation_checkpointing_enable(options, *args, **kwargs)
        if not options["use_reentrant"]:  # only the reentrant kind needs the embeddings to require a gradient
            self.disable_input_require_grads()
