"""Decoding as replays of CUDA graphs, which spare the launches that otherwise bound it. Nothing is compiled."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DummyLayer, LinearAttentionLayer
from transformers.generation.candidate_generator import (
    AssistedCandidateGenerator,
    PromptLookupCandidateGenerator,
)

from .graph_cache import ATTENTION_LAYERS, GRAPH_TOKENS, Slots
from .graph_lookup import look_up
from .switch import BACKEND, fast_paths_on

FEWEST = 8  # new tokens that repay a capture
KEPT_BYTES, KEPT_GRAPHS = 2**30, 8  # the most that a model keeps for its next call
PACKAGE = __name__.rpartition(".")[0].removesuffix(".fast")  # a checkpoint's copy has no folders
_capturing = threading.Lock()
_kept: WeakKeyDictionary[nn.Module, tuple[Any, Slots]] = WeakKeyDictionary()


def capture(step: Callable[[], Any], device: torch.device, pool: Any = None) -> Callable[[], Any]:
    """A function that does what `step` does, and returns the same tensors each time."""
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which empties the allocator's cache and leaves its stream current after a failure.
    with _capturing, torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = step()
        finally:
            graph.capture_end()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


class Steps(dict):
    """A kind of step runs plainly the first time, which warms up whatever is lazy, and then as a graph.

    Graphs that share a `pool` of memory overwrite each other's results.
    """

    pool: Any = None
    has_failed = False

    def __call__(self, run: Callable, inputs: dict[str, Any]) -> Any:
        kind = repr([(name, x.shape if isinstance(x, Tensor) else _baked(x)) for name, x in inputs.items()])
        if kind not in self:
            self[kind] = {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}, None
            return run(self[kind][0])
        placed, replay = self[kind]
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                placed[name].copy_(value)
        if replay is None:
            try:
                replay = capture(partial(run, placed), inputs["input_ids"].device, self.pool)
            except RuntimeError as error:
                warnings.warn(f"This model decodes without a CUDA graph, so more slowly: {error!s:.200}", stacklevel=2)
                replay, self.has_failed = partial(run, placed), True
            self[kind] = placed, replay
        return replay()


def _has_foreign_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    known = f"{PACKAGE}.", "transformers."
    return hasattr(module, "_hf_hook") or not all(home.startswith(known) for home in homes)


def on_one_gpu(model: nn.Module) -> bool:
    """Whether all the weights are whole, and on the same CUDA device."""
    weights = list(model.parameters())
    return weights[0].is_cuda and all(x.device == weights[0].device and not hasattr(x, "placements") for x in weights)


def suits_graphs(model: PreTrainedModel) -> bool:
    """Whether a step of this model is the same each time, and runs no Python that the user counts on."""
    if model.training or model.is_distributed_loading_by_transformers or getattr(model, "is_quantized", False):
        return False
    backends = {module.config._attn_implementation for module in model.modules() if isinstance(module, PreTrainedModel)}
    return (
        on_one_gpu(model)
        and backends <= {"eager", "sdpa", BACKEND}
        and not any(map(_has_foreign_hooks, model.modules()))
    )


def _state_of(model: PreTrainedModel) -> Any:
    """All that a graph takes for granted. None with modules of other libraries, such as adapters."""
    modules = list(model.modules())
    if not all(type(x).__module__.startswith((f"{PACKAGE}.", "transformers.", "torch.")) for x in modules):
        return None
    tensors = (x for module in modules for x in (*module._parameters.values(), *module._buffers.values()))
    places = [x.data_ptr() for x in tensors if x is not None]
    return list(map(id, modules)), places, model.config.to_dict(), torch.is_autocast_enabled("cuda")


class GraphDecoder:
    """Stands in for the model in Transformers' decoding loops, where it takes the place of a compiled step."""

    def __init__(self, model: PreTrainedModel, cache: DynamicCache, new_tokens: int) -> None:
        self.model, self.cache, self.left = model, cache, new_tokens
        self.slots: Any = None
        self.assistant: GraphDecoder | None = None
        self.has_prompt, self.is_eager = False, False
        recurrent = any(type(layer) is LinearAttentionLayer for layer in cache.layers)
        self.state = None if recurrent or not isinstance(model, nn.Module) else _state_of(model)
        self.width = self.settled = 0
        self.limit = getattr(model.config.get_text_config(), "max_position_embeddings", 0)

    @staticmethod
    def applies(
        model: PreTrainedModel,
        config: GenerationConfig,
        input_ids: Tensor,
        kwargs: dict[str, Any],
        drafts: bool = False,
    ) -> bool:
        """Whether the steps of this call are all alike, and run no Python that the user counts on."""
        cache: DynamicCache = kwargs.get("cache")
        kinds = (*ATTENTION_LAYERS, DummyLayer, *[LinearAttentionLayer] * (not drafts))  # a graph cannot roll that back
        off = (
            config.disable_compile
            or config.output_attentions
            or config.output_hidden_states
            or kwargs.get("synced_gpus")
        )
        if off or not fast_paths_on() or kwargs.get("position_ids") is None or type(cache) is not DynamicCache:
            return False
        alone = not config.is_assistant and not any(getattr(layer, "record_past", False) for layer in cache.layers)
        if not (drafts or alone) or (config.max_length - input_ids.shape[1] < FEWEST and not config.is_assistant):
            return False
        return not cache.offloading and all(type(layer) in kinds for layer in cache.layers) and suits_graphs(model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __enter__(self) -> None:
        """Graphs are captured as the steps come."""

    def __exit__(self, *error: object) -> None:
        if self.assistant is not None:
            self.assistant.__exit__()
        if self.slots is not None:
            self.slots.vacate()
            size = sum(2 * layer.keys.nbytes for layer in self.slots.layers.values())
            small = size <= KEPT_BYTES and len(self.slots.steps) <= KEPT_GRAPHS
            if self.state and small and not (self.slots.origin or self.slots.steps.has_failed):
                _kept[self.model] = self.state, self.slots

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        return True

    def get_compiled_call(self, *args: Any) -> Callable:
        """The function for each step."""
        return self

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        is_later_round, self.has_prompt = self.has_prompt, True  # of an assistant
        return (
            GenerationMixin._prefill(self, *args, **kwargs) if is_later_round else self.model._prefill(*args, **kwargs)
        )

    def _get_candidate_generator(self, **kwargs: Any) -> Any:
        drafter = self.model._get_candidate_generator(**kwargs)
        wanted = drafter.model_kwargs_overrides if getattr(drafter, "requires_model_outputs", False) else {}
        self.width = getattr(drafter, "num_drafting_tokens", 0) + 1
        self.is_eager = bool(wanted.keys() - {"output_final_stream"})
        if hasattr(drafter, "depths"):  # Step-3.5's draft layers
            drafter.depths = [GraphDecoder(depth, depth.cache, self.left) for depth in drafter.depths]
        if type(drafter) is AssistedCandidateGenerator:
            stock = drafter._generate_candidates
            drafter._generate_candidates = lambda arguments: stock(arguments | {"custom_generate": self._assist})
        if type(drafter) is PromptLookupCandidateGenerator:
            drafter.logits_processor = None  # it would wait for the card at each draft, and the check applies them
        return drafter

    def decode_with_drafts(self, input_ids: Tensor, **kwargs: Any) -> Any:
        """In place of `_assisted_decoding`."""
        looks_up = kwargs["generation_config"].prompt_lookup_num_tokens is not None
        return (look_up if looks_up else GenerationMixin._assisted_decoding)(self, input_ids, **kwargs)

    def _assist(self, model: PreTrainedModel, input_ids: Tensor, **kwargs: Any) -> Any:
        """One round of an assistant model, which gets graphs of its own."""
        fresh = self.assistant is None and not kwargs["cache"].get_seq_length()
        if fresh and self.applies(model, kwargs["generation_config"], input_ids, kwargs, drafts=True):
            self.assistant = GraphDecoder(model, kwargs["cache"], self.left)
        return GenerationMixin._sample(self.assistant or model, input_ids, **kwargs)

    def prepare_inputs_for_generation(self, ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """After the prompt without the cache, for which a stock model would expand the mask in every step."""
        if self.is_eager or not self.has_prompt:
            return self.model.prepare_inputs_for_generation(ids, **kwargs)
        if kwargs.get("is_first_iteration"):  # of a loop that takes over from another
            kwargs |= {"is_first_iteration": False, "next_sequence_length": ids.shape[1] - self.settled}
        return self.model.prepare_inputs_for_generation(ids, **kwargs | {"cache": None}) | {"cache": self.cache}

    def __call__(self, **inputs: Any) -> Any:
        if self.is_eager or not self.has_prompt:
            self.has_prompt = True
            return self.model(**inputs)
        mask, _ = inputs.pop("attention_mask", None), inputs.pop("cache")
        tokens = width = inputs["input_ids"].shape[1]
        if 1 < tokens < self.width:  # fewer drafts than usual are padded, so that one graph serves them all
            width = max(tokens, min(self.width, self.limit - self.cache.get_seq_length()))
            inputs |= {"logits_to_keep": width} if "logits_to_keep" in inputs else {}
            inputs |= {
                name: _padded(inputs[name], width, name == "position_ids") for name in ("input_ids", "position_ids")
            }
        if self.slots is None or self.slots.filled + width > self.slots.span:
            self._make_room(inputs["input_ids"], mask, width)
        kind, fields = self.slots.steps(self._run, inputs)
        self.slots.filled += width
        self.slots.move(tokens - width)
        self.left -= 1
        is_copied = tokens == 1 and not self.width and len(fields) == 1  # by the plain loop
        return kind(**{name: x if is_copied else x[:, :tokens].clone() for name, x in fields.items()}, cache=self.cache)

    def _make_room(self, ids: Tensor, mask: Tensor | None, width: int) -> None:
        if self.slots is not None:
            self.slots.vacate()
            self.slots = None  # and with it the graphs' memory
        past, slots = int(self.cache.get_seq_length()), Slots(self.cache, max(width, min(self.left, GRAPH_TOKENS)))
        slots.steps = Steps()
        state, kept = _kept.pop(self.model, (None, slots))
        slots = kept if self.state and state == self.state and kept.shape == slots.shape else slots
        slots.take(self.cache, ids.new_ones(len(ids), past) if mask is None else mask[:, :past])
        self.slots = slots

    def _run(self, inputs: dict[str, Any]) -> tuple[type, dict[str, Tensor]]:
        self.slots.in_step = True
        try:
            output = self.model(**inputs, attention_mask=self.slots.mask, cache=self.slots.cache)
        finally:
            self.slots.in_step = False
        self.slots.step += inputs["input_ids"].shape[1]
        return type(output), {name: output[name] for name in ("logits", "final_stream") if name in output}


def _padded(x: Tensor, width: int, counts_on: bool) -> Tensor:
    more = torch.arange(1, width - x.shape[-1] + 1, device=x.device) * counts_on
    return torch.cat([x, x[..., -1:] + more], dim=-1)


def _baked(value: Any) -> Any:
    """A graph reads the tensors within an argument, such as gates by name, where they lie."""
    return (
        {key: id(x) if isinstance(x, Tensor) else x for key, x in value.items()} if isinstance(value, dict) else value
    )
