"""Decoding as replays of one CUDA graph, which spares the launches that otherwise bound it.

A graph needs tensors that stay in place. So for the length of a call each attention layer of the ordinary cache is
given room for the next tokens, and when that runs out a new graph is captured. Nothing is compiled or kept.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import (
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    StaticLayer,
)

from .switch import BACKEND, fast_paths_on

GRAPH_TOKENS = 1024  # tokens for one graph
FEWEST = 8  # new tokens that repay a capture
ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
PACKAGE = __name__.rpartition(".")[0].removesuffix(".fast")  # a checkpoint's copy has no folders
_capturing = threading.Lock()


class GraphCacheLayer(StaticLayer):
    """A dynamic layer's `kept` keys and values, followed by empty slots. `step` counts the slots filled since."""

    def __init__(self, layer: DynamicLayer, room: int, step: Tensor) -> None:
        self.layer, self.step, self.undone, self.is_sliding = layer, step, 0, layer.is_sliding
        self.kept, self.past = layer.keys.shape[2], layer.get_seq_length()
        super().__init__(self.kept + room)
        self.keys, self.values = (F.pad(x, (0, 0, 0, room)).contiguous() for x in (layer.keys, layer.values))
        self.device, self.is_initialized, layer.keys, layer.values = self.keys.device, True, None, None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        slot = (self.step + self.kept)[None]
        return self.keys.index_copy_(2, slot, key_states), self.values.index_copy_(2, slot, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, self.past - self.kept

    def get_seq_length(self) -> Tensor:
        return self.step + self.past

    def crop(self, tokens_to_remove: int) -> None:
        self.undone += abs(tokens_to_remove)

    def vacate(self, steps: int) -> DynamicLayer:
        """The dynamic layer, holding what it would have after these steps."""
        layer, end = self.layer, self.kept + steps - self.undone
        held = slice(max(0, end - layer.sliding_window + 1) if self.is_sliding else 0, end)
        layer.keys, layer.values = self.keys[:, :, held], self.values[:, :, held]
        if self.is_sliding:
            layer.cumulative_length, layer.record_past = self.past + steps - self.undone, False
        return layer


def capture(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that does what `step` does, and returns the same tensors each time."""
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which empties the allocator's cache and leaves its stream current after a failure.
    with _capturing, torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = step()
        finally:
            graph.capture_end()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def _has_foreign_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    known = f"{PACKAGE}.", "transformers."
    return hasattr(module, "_hf_hook") or not all(home.startswith(known) for home in homes)


def on_one_gpu(model: nn.Module) -> bool:
    """Whether all the weights are whole, and on the same CUDA device."""
    weights = list(model.parameters())
    return weights[0].is_cuda and all(x.device == weights[0].device and not hasattr(x, "placements") for x in weights)


class GraphDecoder:
    """Stands in for the model in Transformers' sampling loop, where it takes the place of a compiled step."""

    def __init__(self, model: PreTrainedModel, cache: DynamicCache, new_tokens: int) -> None:
        self.model, self.cache, self.left = model, cache, new_tokens - 1
        self.steps = self.room = 0

    @staticmethod
    def applies(model: PreTrainedModel, config: GenerationConfig, input_ids: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether the steps of this call are all alike, and run no Python that the user counts on."""
        cache: DynamicCache = kwargs.get("cache")
        positions = kwargs.get("position_ids")
        kinds = (*ATTENTION_LAYERS, LinearAttentionLayer, DummyLayer)
        off = config.disable_compile or config.is_assistant or config.output_attentions or config.output_hidden_states
        if off or not fast_paths_on() or config.max_length - input_ids.shape[1] < FEWEST or positions is None:
            return False
        if (
            kwargs.get("synced_gpus")
            or model.is_distributed_loading_by_transformers
            or getattr(model, "is_quantized", 0)
        ):
            return False
        if (
            type(cache) is not DynamicCache
            or cache.offloading
            or not all(type(layer) in kinds for layer in cache.layers)
        ):
            return False
        if any(getattr(layer, "record_past", False) for layer in cache.layers) or not on_one_gpu(model):
            return False
        stacks = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        backends = {stack.config._attn_implementation for stack in stacks}
        plain = backends <= {"eager", "sdpa", BACKEND} and not model.training
        return plain and not any(map(_has_foreign_hooks, model.modules()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __enter__(self) -> None:
        """Graphs are captured as the steps come."""

    def __exit__(self, *error: object) -> None:
        """Leave the cache as it would be without graphs."""
        self._vacate()

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        return True

    def get_compiled_call(self, *args: Any) -> Callable:
        """The function for each step after the prompt."""
        return self._step

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Without the cache, for which a stock host would expand the mask in every step."""
        return self.model.prepare_inputs_for_generation(*args, **kwargs | {"cache": None}) | {"cache": self.cache}

    def _vacate(self) -> None:
        for index, layer in enumerate(self.cache.layers):
            self.cache.layers[index] = layer.vacate(self.steps) if isinstance(layer, GraphCacheLayer) else layer
        self.steps = self.room = 0
        vars(self).pop("run", None)  # and with it the graph's memory

    def _make_room(self, inputs: dict[str, Any]) -> None:
        self._vacate()
        ids = inputs["input_ids"]
        self.past = int(self.cache.get_seq_length())
        self.room = max(1, min(GRAPH_TOKENS, self.left))
        self.step, self.left = torch.zeros((), dtype=torch.long, device=ids.device), self.left - self.room
        for index, layer in enumerate(self.cache.layers):
            if type(layer) in ATTENTION_LAYERS and layer.is_initialized:
                self.cache.layers[index] = GraphCacheLayer(layer, self.room, self.step)
        self.inputs = {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}
        mask = inputs.get("attention_mask")
        mask = ids.new_ones(len(ids), self.past) if mask is None else mask[:, :-1]
        self.inputs["attention_mask"], self.run = F.pad(mask.bool(), (0, self.room)), self._run

    def _run(self) -> Any:
        self.inputs["attention_mask"].index_fill_(1, (self.step + self.past)[None], True)
        output = self.model(**self.inputs)
        self.step += 1
        return output

    def _step(self, **inputs: Any) -> Any:
        if self.steps == self.room:
            self._make_room(inputs)
        for name, value in inputs.items():
            if isinstance(value, Tensor) and name != "attention_mask":
                self.inputs[name].copy_(value)
        if self.steps == 1 and self.room > 2:  # the step before has warmed up whatever is lazy
            try:
                self.run = capture(self._run, self.step.device)
            except RuntimeError as error:
                warnings.warn(f"This model decodes without a CUDA graph, so more slowly: {error!s:.200}", stacklevel=2)
        output = self.run()
        self.steps += 1
        return output
