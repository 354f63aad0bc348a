"""Capturing a model's steps as CUDA graphs, and which models allow it. graphs.py and graph_batch.py build on this.

A graph replays the kernels of one step without running any Python, which avoids the launch overhead that limits
the speed of decoding. It reads and writes the same memory each time, so inputs are copied to where it expects them.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_parts import find
from .branches import new_stream
from .switch import SDPA_BACKEND, is_plain_int8

Output = TypeVar("Output")
Inputs = dict[str, Any]  # the keyword arguments of a model's `forward`
MemoryPool = Any  # what `torch.cuda.graph_pool_handle` returns, whose type is private

# The package that holds our models. In a saved checkpoint this file is not in a sub-package, so there is no suffix.
OUR_PACKAGE = __name__.rpartition(".")[0].removesuffix(".fast")

_capture_lock = threading.Lock()


def capture(step: Callable[[], Output], device: torch.device, owner: "StepGraphs") -> Callable[[], Output]:
    """A function that replays what `step` does, and returns the same tensors each time."""
    graph = torch.cuda.CUDAGraph()
    if owner.stream is None:
        owner.stream = new_stream(device)
    # Not `torch.cuda.graph`, which empties the allocator's cache and leaves its stream current after a failure.
    with _capture_lock, torch.cuda.device(device), torch.cuda.stream(owner.stream):
        graph.capture_begin(owner.pool, capture_error_mode="thread_local")
        try:
            output = step()
        finally:
            graph.capture_end()

    def replay() -> Output:
        graph.replay()
        return output

    return replay


@dataclass
class _Step(Generic[Output]):
    inputs: Inputs  # the tensors that the graph reads
    replay: Callable[[], Output] | None = None


class StepGraphs(Generic[Output]):
    """One graph for each set of input shapes. Graphs that share a `pool` of memory overwrite each other's outputs."""

    def __init__(self, pool: MemoryPool = None) -> None:
        self.pool = pool
        self.stream: torch.cuda.Stream | None = None  # on which all are captured. cuBLAS takes memory for each stream
        self.has_failed = False  # whether a capture failed, in which case the owner does not keep these for reuse
        self._steps: dict[str, _Step[Output]] = {}

    @classmethod
    def with_one_pool(cls, device: torch.device) -> Self:
        """For an owner that is done with each output before it runs the next step."""
        return cls(torch.cuda.graph_pool_handle() if device.type == "cuda" else None)

    def __len__(self) -> int:
        return len(self._steps)

    def run(self, forward: Callable[[Inputs], Output], inputs: Inputs, label: str = "") -> Output:
        """`forward(inputs)`. New shapes run eagerly once, which warms up whatever is lazy, and then as a graph.

        An owner with several functions gives each its own `label`.
        """
        signature = label + repr([(name, _signature_of(value)) for name, value in inputs.items()])
        step = self._steps.get(signature)
        if step is None:
            copies = {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}
            self._steps[signature] = _Step(copies)
            return forward(copies)

        for name, value in inputs.items():
            if isinstance(value, Tensor):
                step.inputs[name].copy_(value)
        if step.replay is None:
            step.replay = self._try_to_capture(partial(forward, step.inputs), inputs["input_ids"].device)
        return step.replay()

    def _try_to_capture(self, step: Callable[[], Output], device: torch.device) -> Callable[[], Output]:
        try:
            return capture(step, device, self)
        except RuntimeError as error:
            warnings.warn(f"This model runs without a CUDA graph, so more slowly: {error!s:.200}", stacklevel=3)
            self.has_failed = True
            _reset_random_state(device)
            return step


def _reset_random_state(device: torch.device) -> None:
    """After a failed capture, PyTorch's generator believes that it is still under way, and refuses to sample."""
    generator = torch.cuda.default_generators[device.index]
    generator.graphsafe_set_state(generator.clone_state())


def _signature_of(value: object) -> object:
    """What must stay the same about an argument for a graph to be replayed."""
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, dict):  # tensors in a dict are not copied, so they must be the very same ones
        return {key: id(entry) if isinstance(entry, Tensor) else entry for key, entry in value.items()}
    return value


def can_capture(model: PreTrainedModel) -> bool:
    """Whether a step of this model is the same each time, and runs no Python that the user counts on."""
    if model.training or model.is_distributed_loading_by_transformers:
        return False
    if getattr(model, "is_quantized", False) and not _is_in_plain_int8(model):
        return False
    if not is_on_one_gpu(model):
        return False
    if not all(_attends_by_mask(module) for module in model.modules() if isinstance(module, PreTrainedModel)):
        return False
    return not any(_has_foreign_hooks(module) for module in model.modules())


def text_votes_of(model: PreTrainedModel) -> Any:
    """What graph_text.py needs for a fusion with a donor that reads text. None for any other model."""
    return find("TextVotes")(model) if getattr(model.config, "reads_text", False) else None


def _attends_by_mask(model: PreTrainedModel) -> bool:
    """Whether the mask alone says which keys a token sees. Old families, such as GPT-Neo, count the keys too."""
    if model.config._attn_implementation not in ("eager", "sdpa", SDPA_BACKEND):
        return False
    is_stock = type(model).__module__.startswith("transformers.")
    return not is_stock or model._can_compile_fullgraph or model._can_set_attn_implementation()


def _is_in_plain_int8(model: nn.Module) -> bool:
    """Other quantisers may wait for the GPU within a step."""
    packed = [weight for weight in model.parameters() if type(weight) is not nn.Parameter]
    return bool(packed) and all(map(is_plain_int8, packed))


def is_on_one_gpu(model: nn.Module) -> bool:
    """Whether all the weights are on the same CUDA device, and none is sharded."""
    weights = list(model.parameters())
    device = weights[0].device
    if device.type != "cuda":
        return False
    is_sharded = any(hasattr(weight, "placements") for weight in weights)  # as a DTensor has
    return not is_sharded and all(weight.device == device for weight in weights)


def _has_foreign_hooks(module: nn.Module) -> bool:
    """Whether the module has hooks that are neither ours nor Transformers'. A replay would skip them."""
    if hasattr(module, "_hf_hook"):  # Accelerate's, for offloading
        return True
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        function = getattr(hook, "func", hook)  # it may be a `partial`
        defined_in = getattr(function, "__module__", None) or ""
        if not defined_in.startswith((f"{OUR_PACKAGE}.", "transformers.")):
            return True
    return False
