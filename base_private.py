"""Every private method of Transformers that our models override, each with its reason, and what we read of its caches.

tests/base/test_private.py fails when one of them moves upstream.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin, DynamicSlidingWindowLayer, LinearAttentionCacheLayerMixin
from transformers.distributed import DistributedConfig
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.loading_report import LoadStateDictInfo

from .base_batching import batching_manager
from .base_sharding import fit_plan_to_heads, precise_maps

# In Transformers 5.24, recurrent state cannot be rolled back at all.
RECURRENT_ROLLBACK = hasattr(Cache, "get_recurrent_states_to_keep")


def allow_rollback(cache: Cache, tokens: int) -> None:
    """Let `cache.crop` undo up to so many of the tokens that follow."""
    cache.activate_past_recording(**({"recurrent_states_to_keep": tokens} if RECURRENT_ROLLBACK else {}))


def has_recurrent_state(cache: Cache) -> bool:
    """Whether any layer that this cache serves carries state from token to token."""
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)


def release_prompt(layer: CacheLayerMixin, tokens: int) -> None:
    """Stock's windowed cache keeps a view of its last keys, which holds a whole long prompt in memory."""
    windowed = isinstance(layer, DynamicSlidingWindowLayer) and tokens > layer.sliding_window and not layer.record_past
    if windowed and layer.keys._base is not None:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


def name_some(names: Iterable[str], most: int = 5) -> str:
    """List the first few of `names` for an error message."""
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class StrictLoading(PreTrainedModel):
    """The hooks of `from_pretrained`."""

    def _get_dtype_plan(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Stitches and routers are in `_keep_in_fp32_modules` only so that quantisers spare them."""
        precise, plan = precise_maps(self), super()._get_dtype_plan(dtype)
        return {name: x for name, x in plan.items() if not any(f".{path}".endswith(f".{name}") for path in precise)}

    def _resolve_parallel_plans(self, distributed_config: DistributedConfig) -> tuple[dict[str, str], ...]:
        """Stock takes one number of heads for the whole model, and ours differ by layer and by parent."""
        tensor_plan, *others = super()._resolve_parallel_plans(distributed_config)
        return fit_plan_to_heads(self, tensor_plan, distributed_config.tp_size), *others

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """Stock looks for experts only in the file that defines the model."""
        return True

    @staticmethod
    def _finalize_model_loading(
        model: PreTrainedModel, load_config: LoadStateDictConfig, loading_info: LoadStateDictInfo
    ) -> LoadStateDictInfo:
        """Stock leaves a missing tensor random, and says nothing of experts that a quantiser passed over."""
        source = load_config.pretrained_model_name_or_path
        if loading_info.mismatched_keys and not load_config.ignore_mismatched_sizes:
            shapes = (f"{key} is {list(got)}, not {list(want)}" for key, got, want in loading_info.mismatched_keys)
            raise ValueError(f"{source} has tensors of the wrong shape: {name_some(shapes)}.")
        loading_info = PreTrainedModel._finalize_model_loading(model, load_config, loading_info)
        if missing := loading_info.missing_keys:
            raise ValueError(f"{source} lacks tensors that its config calls for: {name_some(missing)}.")
        stacked = [x for name, x in model.named_parameters() if ".experts." in name and x.ndim == 3]
        left = sum(x.nbytes for x in stacked if type(x) is nn.Parameter and x.element_size() > 1)
        if left and load_config.hf_quantizer is not None:
            problem = "This quantiser takes only linear modules, so the routed experts stay unquantised"
            warnings.warn(f"{problem}: {left / 1e9:,.1f} GB.", stacklevel=2)
        return loading_info


class BaseGenerationMixin(GenerationMixin):
    """The hooks of `generate`. A model changes `step_inputs` and `drafter`."""

    fast_parts = {"graph_decoder": "GraphDecoder"}
    graph_decoder: Any = None

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """Leave the mask in 2D for a static cache too. Each stack builds its own."""
        return attention_mask

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, already_cached: int = 0, **kwargs: Any
    ) -> dict[str, Any]:
        """The inputs for one step."""
        if already_cached and kwargs.get("is_first_iteration"):
            prompt = input_ids if inputs_embeds is None else inputs_embeds
            kwargs["next_sequence_length"] = prompt.shape[1] - already_cached
        return self.step_inputs(input_ids, inputs_embeds=inputs_embeds, **kwargs)

    def init_continuous_batching(
        self, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
    ) -> Any:
        """The manager behind `generate_batch`. A model with recurrent layers is refused."""
        kept = getattr(self, "_cached_continuous_batching_manager", None)
        return kept or batching_manager(self, generation_config, continuous_batching_config, workload_hints)

    def step_inputs(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """By default, Transformers' own."""
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def drafter(self, **kwargs: Any) -> CandidateGenerator | None:
        """What drafts for `use_mtp`, if not Transformers' own class."""

    def _sample(self, input_ids: Tensor, *args: Any, generation_config: GenerationConfig, **kwargs: Any) -> Any:
        """Stock can compile its steps, but cannot replay them as a graph."""
        if self.graph_decoder is None or not self.graph_decoder.applies(self, generation_config, input_ids, kwargs):
            return super()._sample(input_ids, *args, generation_config=generation_config, **kwargs)
        decoder = self.graph_decoder(self, kwargs["cache"], generation_config.max_length - input_ids.shape[1])
        with decoder:
            return GenerationMixin._sample(decoder, input_ids, *args, generation_config=generation_config, **kwargs)

    def _assisted_decoding(self, input_ids: Tensor, **kwargs: Any) -> Any:
        """Stock would feed a second turn's whole conversation to a cache that holds the first, and has no graphs."""
        past = 0 if kwargs.get("cache") is None else int(kwargs["cache"].get_seq_length())
        kwargs |= {"already_cached": past} if past else {}
        config = kwargs["generation_config"]
        if self.graph_decoder is None or not self.graph_decoder.applies(self, config, input_ids, kwargs, drafts=True):
            return super()._assisted_decoding(input_ids, **kwargs)
        with (decoder := self.graph_decoder(self, kwargs["cache"], config.max_length - input_ids.shape[1])):
            return decoder.decode_with_drafts(input_ids, **kwargs)

    def _get_candidate_generator(self, *, model_kwargs: dict[str, Any], **kwargs: Any) -> CandidateGenerator:
        """Stock knows only its own draft layers, and would hand our arguments on to an assistant."""
        theirs = {key: value for key, value in model_kwargs.items() if key not in ("already_cached", "gates")}
        if kwargs["generation_config"].use_mtp and (drafter := self.drafter(model_kwargs=theirs, **kwargs)):
            return drafter
        return super()._get_candidate_generator(model_kwargs=theirs, **kwargs)

    def _get_static_cache_init_shape(self) -> None:
        """Layers size their caches on first use, since one config may not tell all their shapes."""


class MediaGenerationMixin(BaseGenerationMixin):
    """For a model with towers of ours, which has `encode_prompt` and `repeat_media`."""

    def _maybe_prepare_encoder_kwargs_for_generation(self, ids: Tensor, model_kwargs: dict, *args: Any) -> dict:
        """Stock runs its own kinds of tower ahead of the first step."""
        return self.encode_prompt(model_kwargs.get("input_ids", ids), model_kwargs)

    def _expand_multimodal_outputs(self, input_ids: Tensor, encoded: dict, expand_size: int, **kwargs: Any) -> dict:
        """Stock repeats whole items, and the markers of a video and its sound may alternate."""
        return self.repeat_media(input_ids, encoded, expand_size)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """Stock processors add token types, and the markers say the same."""
        super()._validate_model_kwargs({key: x for key, x in model_kwargs.items() if key != "mm_token_type_ids"})


def _repeat_rows(gates: Any, times: int) -> Any:
    if isinstance(gates, dict):
        return {name: _repeat_rows(gate, times) for name, gate in gates.items()}
    return gates.repeat_interleave(times, dim=0) if isinstance(gates, Tensor) and gates.ndim else gates


class FusionGenerationMixin(BaseGenerationMixin):
    """For a model with a `host` and `complete_cache`. Each step that depends on the host's family is the host's."""

    def step_inputs(self, input_ids: Tensor, gates: Any = None, **kwargs: Any) -> dict[str, Any]:
        """For a static cache the host expands the mask to fit its own layers. Each stack must do that itself."""
        inputs, mask = self.host.prepare_inputs_for_generation(input_ids, **kwargs), kwargs.get("attention_mask")
        return inputs | {"attention_mask": None if mask is None else mask.to(input_ids.device), "gates": gates}

    def drafter(self, **kwargs: Any) -> CandidateGenerator:
        """The host's."""
        return self.host._get_candidate_generator(**kwargs)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """The host knows its own arguments, and not `gates`."""
        gates = model_kwargs.get("gates")
        if any(getattr(gate, "ndim", 0) > 1 for gate in (gates.values() if isinstance(gates, dict) else [gates])):
            raise ValueError("generate takes a gate per seam or per row. A gate per token works only in forward.")
        self.host._validate_model_kwargs({key: value for key, value in model_kwargs.items() if key != "gates"})

    def _expand_inputs_for_generation(self, expand_size: int = 1, gates: Any = None, **kwargs: Any) -> tuple:
        """The host repeats its media for beams, and gates go with their rows."""
        input_ids, model_kwargs = self.host._expand_inputs_for_generation(expand_size=expand_size, **kwargs)
        return input_ids, model_kwargs | ({} if gates is None else {"gates": _repeat_rows(gates, expand_size)})

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> Tensor:
        """A host may have positions on three axes."""
        return self.host._prepare_position_ids_for_generation(*args, **kwargs)

    def _maybe_prepare_encoder_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The towers are the host's."""
        return self.host._maybe_prepare_encoder_kwargs_for_generation(*args, **kwargs)

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A host may have inputs of its own that grow with each token."""
        return self.host._update_model_kwargs_for_generation(*args, **kwargs)

    def _prepare_static_cache(self, *args: Any, **kwargs: Any) -> Cache:
        """Stock builds the host's layers alone, and only here is the length known."""
        return self.complete_cache(super()._prepare_static_cache(*args, **kwargs), self._previous_max_cache_length)

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        """Stock builds the host's layers alone, and arms only those for rollback."""
        fresh = model_kwargs.get("cache") is None
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)
        if (cache := model_kwargs.get("cache")) is not None:
            self.complete_cache(cache)
            if fresh:  # nobody sees a private cache after this call, so closed blocks need not fill it
                cache.is_private = not generation_config.return_dict_in_generate
            if fresh and generation_config.is_assistant:
                allow_rollback(cache, generation_config.num_assistant_tokens)
