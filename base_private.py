"""Every private method of Transformers that our models override, each with its reason, and what we know of its caches.

They stand in one file because a new release of Transformers may move any of them, and tests/base/test_private.py then
fails. "Stock" means Transformers' own code.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import Cache, ContinuousBatchingConfig, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import (
    CacheLayerMixin,
    DummyLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
)
from transformers.distributed import DistributedConfig
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.utils import WorkloadHints
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.loading_report import LoadStateDictInfo

from .base_errors import summarize_names
from .base_parts import find
from .base_quantized import prepare_quantized_experts, refuse_unused_scales
from .base_sharding import fit_plan_to_heads, unquantized_linears

CacheLayer: TypeAlias = CacheLayerMixin | LinearAttentionCacheLayerMixin | DummyLayer

# In Transformers 5.24, recurrent state cannot be rolled back at all.
RECURRENT_ROLLBACK = hasattr(Cache, "get_recurrent_states_to_keep")


def allow_rollback(cache: Cache, tokens: int) -> None:
    """Let `cache.crop` undo up to so many of the tokens that follow, in windowed and recurrent layers too."""
    if RECURRENT_ROLLBACK:
        cache.activate_past_recording(recurrent_states_to_keep=tokens)
    else:
        cache.activate_past_recording()


def has_recurrent_state(cache: Cache) -> bool:
    """Whether any layer that this cache serves carries state from token to token, in place of keys and values."""
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)


def release_prompt(layer: CacheLayer, new_tokens: int) -> None:
    """After a long prompt, a stock windowed layer holds a view into all of its keys. Copy the window to free them."""
    if not isinstance(layer, DynamicSlidingWindowLayer) or layer.record_past:
        return
    if new_tokens > layer.sliding_window and layer.keys._base is not None:
        layer.keys = layer.keys.clone()
        layer.values = layer.values.clone()


def _without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


class StrictLoading(PreTrainedModel):
    """The hooks of `from_pretrained`."""

    def _get_dtype_plan(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Load small, sensitive linear maps, such as routers, in the model's dtype.

        They are in `_keep_in_fp32_modules` only so that quantisers leave them alone, and stock would also widen them.
        """
        plan = super()._get_dtype_plan(dtype)
        paths = [f".{path}" for path in unquantized_linears(self)]
        listed_for_quantisers = [name for name in plan if any(path.endswith(f".{name}") for path in paths)]
        return _without(plan, *listed_for_quantisers)

    def _resolve_parallel_plans(self, distributed_config: DistributedConfig) -> tuple[dict[str, str], ...]:
        """Stock assumes one number of attention heads for the whole model, and ours differ from layer to layer."""
        tensor_plan, *other_plans = super()._resolve_parallel_plans(distributed_config)
        return fit_plan_to_heads(self, tensor_plan, distributed_config.tp_size), *other_plans

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """Stock looks for experts only in the file that defines the model, and ours may hold other models."""
        return True

    @staticmethod
    def _finalize_model_loading(
        model: PreTrainedModel, load_config: LoadStateDictConfig, loading_info: LoadStateDictInfo
    ) -> LoadStateDictInfo:
        """Stock leaves a missing tensor random, and does not look at what a quantiser did."""
        source = load_config.pretrained_model_name_or_path
        if loading_info.mismatched_keys and not load_config.ignore_mismatched_sizes:
            shapes = [f"{key} is {list(got)}, not {list(want)}" for key, got, want in loading_info.mismatched_keys]
            raise ValueError(f"{source} has tensors of the wrong shape: {summarize_names(shapes)}.")
        loading_info = PreTrainedModel._finalize_model_loading(model, load_config, loading_info)
        if loading_info.missing_keys:
            raise ValueError(
                f"{source} lacks tensors that its config calls for: {summarize_names(loading_info.missing_keys)}."
            )
        quantizer = load_config.hf_quantizer
        if quantizer is None:
            return loading_info
        if quantizer.pre_quantized:
            refuse_unused_scales(source, model.config, loading_info.unexpected_keys)
        if not getattr(quantizer.quantization_config, "dequantize", False):
            prepare_quantized_experts(model)
        return loading_info


class BaseGenerationMixin(GenerationMixin):
    """The hooks of `generate`, for all of our models. A model may override `step_inputs` and `drafter`."""

    # As the model is built, fast/install.py sets this attribute to the class that replays steps as CUDA graphs.
    fast_parts = {"graph_decoder": "GraphDecoder"}
    graph_decoder: Any = None

    def step_inputs(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """The arguments of `forward` for one step. By default, stock's."""
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def drafter(self, **kwargs: Any) -> CandidateGenerator | None:
        """What drafts tokens for `generate(use_mtp=True)`. None stands for stock's own class."""
        return None

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """Leave the mask in 2D for a static cache too. Each stack of layers builds its own."""
        return attention_mask

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, already_cached: int = 0, **kwargs: Any
    ) -> dict[str, Any]:
        """The inputs for one step. `_assisted_decoding` passes how much of the prompt is `already_cached`."""
        if already_cached and kwargs.get("is_first_iteration"):
            prompt = input_ids if inputs_embeds is None else inputs_embeds
            kwargs["next_sequence_length"] = prompt.shape[1] - already_cached
        return self.step_inputs(input_ids, inputs_embeds=inputs_embeds, **kwargs)

    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: WorkloadHints | None = None,
    ) -> ContinuousBatchingManager:
        """The manager behind `generate_batch`. A model with recurrent layers is refused."""
        persistent_manager = getattr(self, "_cached_continuous_batching_manager", None)
        if persistent_manager is not None:
            return persistent_manager
        batching_manager = find("batching_manager")
        if batching_manager is None:
            raise ValueError(
                "This copy of the code has no continuous batching. `oblivion upgrade` adds it to a saved folder."
            )
        return batching_manager(self, generation_config, continuous_batching_config, workload_hints)

    def _sample(self, input_ids: Tensor, *args: Any, generation_config: GenerationConfig, **kwargs: Any) -> Any:
        """Stock can compile its steps, but cannot replay them as a graph. Its loop then runs on our decoder."""
        if self.graph_decoder is None or not self.graph_decoder.applies(self, generation_config, input_ids, kwargs):
            return super()._sample(input_ids, *args, generation_config=generation_config, **kwargs)
        new_tokens = generation_config.max_length - input_ids.shape[1]
        decoder = self.graph_decoder(self, kwargs["cache"], new_tokens)
        with decoder:
            return decoder.decode(input_ids, *args, generation_config=generation_config, **kwargs)

    def _assisted_decoding(self, input_ids: Tensor, **kwargs: Any) -> Any:
        """Stock would feed a second turn's whole conversation to a cache that holds the first, and has no graphs."""
        cache = kwargs.get("cache")
        cached_tokens = 0 if cache is None else int(cache.get_seq_length())
        if cached_tokens:
            kwargs["already_cached"] = cached_tokens
        config = kwargs["generation_config"]
        if self.graph_decoder is None or not self.graph_decoder.applies(self, config, input_ids, kwargs, drafts=True):
            return super()._assisted_decoding(input_ids, **kwargs)
        decoder = self.graph_decoder(self, cache, config.max_length - input_ids.shape[1])
        with decoder:
            return decoder.decode_with_drafts(input_ids, **kwargs)

    def _get_candidate_generator(self, *, model_kwargs: dict[str, Any], **kwargs: Any) -> CandidateGenerator:
        """Stock knows only its own kind of draft layers, and would hand our arguments on to an assistant model."""
        stock_kwargs = _without(model_kwargs, "already_cached", "gates")
        if kwargs["generation_config"].use_mtp:
            drafter = self.drafter(model_kwargs=stock_kwargs, **kwargs)
            if drafter is not None:
                return drafter
        return super()._get_candidate_generator(model_kwargs=stock_kwargs, **kwargs)

    def _get_static_cache_init_shape(self) -> None:
        """Let each layer size its static cache on first use, since one config may not tell all their shapes."""
        return None


class MediaGenerationMixin(BaseGenerationMixin):
    """For a model with our own vision and audio towers. It must define `encode_prompt` and `repeat_media`."""

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, input_ids: Tensor, model_kwargs: dict[str, Any], *args: Any
    ) -> dict[str, Any]:
        """Run the towers ahead of the first step. Stock does that only for its own kinds of tower."""
        return self.encode_prompt(model_kwargs.get("input_ids", input_ids), model_kwargs)

    def _expand_multimodal_outputs(
        self, input_ids: Tensor, encoded: dict[str, Any], expand_size: int, **kwargs: Any
    ) -> dict[str, Any]:
        """Repeat the media for beams. Stock repeats whole items, but a video's tokens and its sound's may alternate."""
        return self.repeat_media(input_ids, encoded, expand_size)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """Accept the token types that stock processors add. The placeholder tokens already say the same."""
        super()._validate_model_kwargs(_without(model_kwargs, "mm_token_type_ids"))


def _repeat_gate(gate: float | Tensor, times: int) -> float | Tensor:
    if isinstance(gate, Tensor) and gate.ndim > 0:  # it has a value for each row
        return gate.repeat_interleave(times, dim=0)
    return gate


class FusionGenerationMixin(BaseGenerationMixin):
    """For a fusion, which wraps a `host` model, takes `gates` that scale its donors, and defines `complete_cache`.

    Each step of `generate` that depends on the host's family is handed to the host.
    """

    def step_inputs(self, input_ids: Tensor, gates: Any = None, **kwargs: Any) -> dict[str, Any]:
        """The host's inputs, but with the mask in 2D: for a static cache the host expands it to fit its own layers."""
        inputs = self.host.prepare_inputs_for_generation(input_ids, **kwargs)
        mask = kwargs.get("attention_mask")
        inputs["attention_mask"] = None if mask is None else mask.to(input_ids.device)
        inputs["gates"] = gates
        return inputs

    def drafter(self, **kwargs: Any) -> CandidateGenerator:
        """The draft layers are the host's."""
        return self.host._get_candidate_generator(**kwargs)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """The host knows its own arguments, and not `gates`."""
        gates = model_kwargs.get("gates")
        values = gates.values() if isinstance(gates, dict) else [gates]
        if any(isinstance(gate, Tensor) and gate.ndim > 1 for gate in values):
            raise ValueError("generate takes a gate per seam or per row. A gate per token works only in forward.")
        self.host._validate_model_kwargs(_without(model_kwargs, "gates"))

    def _expand_inputs_for_generation(
        self, expand_size: int = 1, gates: Any = None, **kwargs: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """For beams, the host repeats its media, and gates are repeated with their rows."""
        input_ids, model_kwargs = self.host._expand_inputs_for_generation(expand_size=expand_size, **kwargs)
        if isinstance(gates, dict):
            model_kwargs["gates"] = {name: _repeat_gate(gate, expand_size) for name, gate in gates.items()}
        elif gates is not None:
            model_kwargs["gates"] = _repeat_gate(gates, expand_size)
        return input_ids, model_kwargs

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> Tensor:
        """A host that sees may have positions on three axes."""
        return self.host._prepare_position_ids_for_generation(*args, **kwargs)

    def _maybe_prepare_encoder_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The towers are the host's."""
        return self.host._maybe_prepare_encoder_kwargs_for_generation(*args, **kwargs)

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A host may have inputs of its own that grow with each token."""
        return self.host._update_model_kwargs_for_generation(*args, **kwargs)

    def _prepare_static_cache(self, *args: Any, **kwargs: Any) -> Cache:
        """Stock builds only the host's layers, and this is the one place where their length is known."""
        cache = super()._prepare_static_cache(*args, **kwargs)
        return self.complete_cache(cache, static_length=self._previous_max_cache_length)

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        """Stock builds only the host's layers, and prepares only those for an assistant's rollback."""
        caller_gave_cache = model_kwargs.get("cache") is not None
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)
        cache = model_kwargs.get("cache")
        if cache is None:
            return
        if caller_gave_cache:
            self.complete_cache(cache)
            return
        # The caller gets this cache only with `return_dict_in_generate`.
        self.complete_cache(cache, is_private=not generation_config.return_dict_in_generate)
        if generation_config.is_assistant:
            allow_rollback(cache, generation_config.num_assistant_tokens)
