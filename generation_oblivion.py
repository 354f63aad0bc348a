"""`generate` for a fusion: the host prepares its own inputs, and the cache gains the blocks' layers."""

from typing import Any

from torch import Tensor
from transformers import Cache, GenerationConfig

from .generation_base import BaseGenerationMixin
from .generation_rollback import allow_rollback
from .layers_cache import add_blocks


def _repeat_rows(gates: Any, times: int) -> Any:
    if isinstance(gates, dict):
        return {name: _repeat_rows(gate, times) for name, gate in gates.items()}
    return gates.repeat_interleave(times, dim=0) if isinstance(gates, Tensor) and gates.ndim else gates


class OblivionGenerationMixin(BaseGenerationMixin):
    """Hands every step of `generate` that depends on the host's family to the host."""

    def _inputs_for_step(self, input_ids: Tensor, gates: Any = None, **kwargs: Any) -> dict[str, Any]:
        inputs = self.host.prepare_inputs_for_generation(input_ids, **kwargs)
        # For a static cache the host expands the mask to fit its own layers. Each stack must do that itself.
        mask = kwargs.get("attention_mask")
        return inputs | {"attention_mask": None if mask is None else mask.to(input_ids.device), "gates": gates}

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        gates = model_kwargs.get("gates")
        if any(getattr(gate, "ndim", 0) > 1 for gate in (gates.values() if isinstance(gates, dict) else [gates])):
            raise ValueError("generate takes a gate per seam or per row. A gate per token works only in forward.")
        self.host._validate_model_kwargs({key: value for key, value in model_kwargs.items() if key != "gates"})

    def _expand_inputs_for_generation(self, expand_size: int = 1, gates: Any = None, **kwargs: Any) -> tuple:
        input_ids, model_kwargs = self.host._expand_inputs_for_generation(expand_size=expand_size, **kwargs)
        if gates is not None:
            model_kwargs["gates"] = _repeat_rows(gates, expand_size)
        return input_ids, model_kwargs

    def _mtp_drafter(self, **kwargs: Any) -> Any:
        return self.host._get_candidate_generator(**kwargs)

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.host._prepare_position_ids_for_generation(*args, **kwargs)

    def _maybe_prepare_encoder_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.host._maybe_prepare_encoder_kwargs_for_generation(*args, **kwargs)

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.host._update_model_kwargs_for_generation(*args, **kwargs)

    def _prepare_static_cache(self, *args: Any, **kwargs: Any) -> Cache:
        cache = super()._prepare_static_cache(*args, **kwargs)
        return add_blocks(cache, self.config, static_length=self._previous_max_cache_length)

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        fresh = model_kwargs.get("cache") is None
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)
        if (cache := model_kwargs.get("cache")) is not None:
            add_blocks(cache, self.config)
            if fresh and generation_config.is_assistant:  # stock has armed rollback for the host's layers alone
                allow_rollback(cache, generation_config.num_assistant_tokens)
