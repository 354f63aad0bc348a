"""What every model in this repository needs in order to behave well as remote code."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .layers_bands import prefer_bands
from .layers_sharding import complete_plans, fit_plan_to_heads, precise_maps

try:
    from .layers_twins import install_twins
except ImportError:

    def install_twins(model: nn.Module) -> None:
        """Without Triton, there are none."""


def name_some(names: Iterable[str], most: int = 5) -> str:
    """List the first few of `names` for an error message."""
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def zero_from(idle: Iterable[nn.Module]) -> Tensor | float:
    """A zero that depends on the weights of modules that did not run. DDP waits for a gradient for each weight."""
    if not (torch.is_grad_enabled() and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0.0
    # Sharded weights are of a subclass, and FSDP does not wait for them.
    weights = (x for module in idle for x in module.parameters() if x.requires_grad and type(x) is nn.Parameter)
    return sum((weight.flatten()[:0].sum() for weight in weights), 0.0)


def _tell_of_unquantized_experts(model: nn.Module) -> None:
    stacked = [x for name, x in model.named_parameters() if ".experts." in name and x.ndim == 3]
    if left := sum(x.nbytes for x in stacked if type(x) is nn.Parameter and x.element_size() > 1):
        warnings.warn(
            f"This quantiser takes only linear modules, so the routed experts stay unquantised: {left / 1e9:,.1f} GB.",
            stacklevel=2,
        )


class Float32Module(nn.Module):
    """A module whose tensors named in `float32_names` follow it between devices, but ignore `.half()` and the like."""

    float32_names: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = [getattr(self, name) for name in self.float32_names]

        def spare(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_cast = changed.dtype != tensor.dtype and any(tensor is other for other in kept)
            return tensor.to(changed.device) if is_cast else changed

        return super()._apply(spare, recurse)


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

    def __init__(self, config: Any) -> None:
        self.chose_attention = config._attn_implementation is not None  # before the default is filled in
        super().__init__(config)

    def post_init(self) -> None:
        """Also plan for sharding and quantising, and turn on the fast paths. Each steps in only where it applies."""
        super().post_init()
        complete_plans(self, self._sometimes_idle())
        self._keep_in_fp32_modules |= precise_maps(self)  # quantisers spare these
        install_twins(self)
        for stack in self.modules():
            if isinstance(stack, PreTrainedModel) and not self.chose_attention:
                prefer_bands(stack.config)

    def _sometimes_idle(self) -> list[nn.Module]:
        """Modules that may run on some ranks and not on others."""
        return []

    def _get_dtype_plan(self, dtype: torch.dtype) -> dict:
        precise = precise_maps(self)  # they are listed for quantisers, and keep the model's dtype
        plan = super()._get_dtype_plan(dtype)
        return {name: x for name, x in plan.items() if not any(f".{path}".endswith(f".{name}") for path in precise)}

    def _resolve_parallel_plans(self, distributed_config: Any) -> tuple[dict[str, str], ...]:
        tensor_plan, *others = super()._resolve_parallel_plans(distributed_config)
        return fit_plan_to_heads(self, tensor_plan, distributed_config.tp_size), *others

    @classmethod
    def maybe_distribute_model(cls, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Also have FSDP gather the towers' weights when `generate` runs them ahead of the first forward pass."""
        model = super().maybe_distribute_model(model, *args, **kwargs)
        if hasattr(model, "unshard"):
            torch.distributed.fsdp.register_fsdp_forward_method(model, "_maybe_prepare_encoder_kwargs_for_generation")
        return model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Fetch kernels from the Hub only if asked. They would displace the twins, and fail a GPU that is offline."""
        kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    def save_pretrained(
        self, save_directory: Any, *args: Any, save_original_format: bool = False, **kwargs: Any
    ) -> None:
        """Save tensors under their in-memory names by default, since `Trainer` resumes from no others."""
        super().save_pretrained(save_directory, *args, save_original_format=save_original_format, **kwargs)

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
        if load_config.hf_quantizer is not None:
            _tell_of_unquantized_experts(model)
        return loading_info
