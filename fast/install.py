"""The one step that gives a model its fast paths. Our models call it as they are built. See docs/speed.md.

A model gets three kinds:

- Our own layers name the kernels that they can use, in a class attribute `fast_parts`, and are handed those.
- Text models that got `sdpa` by default move to the attention backend in sdpa.py.
- Modules of any family are swapped for replacements: subclasses that share their weights and run Triton kernels.

A checkpoint ships only the code that its model needs. So parts are asked for by name, with `find`, and may be None.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_parts import find
from .switch import (
    AMPERE,
    SDPA_BACKEND,
    KernelError,
    fast_paths_on,
    gpu_generation,
    machine_runs_triton,
    triton_applies,
)

# The replacement to try for a module that has a child of this name.
REPLACEMENT_BY_CHILD = {"in_proj_qkv": "FastDeltaNet", "o_proj": "FastAttention", "self_attn": "FastLayer"}
# `fast_paths` explains why a module whose class name ends like this has no replacement.
EXPLAINED_KINDS = ("Attention", "MLP", "RMSNorm", "Experts")

_wants_replacements = ContextVar("wants_replacements", default=True)


class FastPath(NamedTuple):
    """One line of `model.fast_paths()`."""

    name: str
    on: bool  # whether it suits the device and dtype that the weights have now
    modules: list[str]  # the names of the modules that have it
    reason: str | None = None  # why it is off


class ReplacementClass(Protocol):
    """A subclass of `Replacement`. That is not imported here, because it needs Triton."""

    __name__: str
    keeps_class_name: bool

    def suits(self, module: nn.Module) -> bool: ...

    def why_unsuited(self, module: nn.Module) -> str: ...

    def try_to_replace(self, module: nn.Module) -> nn.Module | None: ...


@contextmanager
def without_replacements() -> Iterator[None]:
    """Spare the proofs for models that are built in this block, and that will never run on a GPU."""
    token = _wants_replacements.set(False)
    try:
        yield
    finally:
        _wants_replacements.reset(token)


def install_fast_paths(model: PreTrainedModel) -> None:
    """Hand our own layers their kernels, move text models to our attention backend, and swap in replacements."""
    # Proofs are thousands of tiny operations. On a busy machine, waking other threads for each would take minutes.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _install(model)
    finally:
        torch.set_num_threads(threads)


def _install(model: PreTrainedModel) -> None:
    prefer_backend = find("prefer_backend")
    user_chose_attention = getattr(model, "chose_attention", True)
    for module in model.modules():
        for attribute, part_name in _fast_parts(module).items():
            setattr(module, attribute, find(part_name))
        if isinstance(module, PreTrainedModel) and prefer_backend is not None and not user_chose_attention:
            prefer_backend(module)
    if machine_runs_triton() and _wants_replacements.get():
        replace_modules(model)


def _fast_parts(module: nn.Module) -> dict[str, str]:
    """Which part goes into which attribute of the module. Only our own layers ask for any."""
    return getattr(type(module), "fast_parts", {})


def replace_modules(parent: nn.Module, protected_names: frozenset[str] = frozenset()) -> None:
    """Swap each module below `parent` for its replacement, if it has one. Children go before their parents.

    Loaders look for the classes in `_no_split_modules` by name, so those names are protected from change.
    """
    protected_names = protected_names.union(getattr(parent, "_no_split_modules", None) or ())
    for name, module in parent.named_children():
        replace_modules(module, protected_names)
        if hasattr(module, "is_replacement"):
            continue
        outcome = _replacement_or_reason(module, must_keep_name=type(module).__name__ in protected_names)
        if isinstance(outcome, nn.Module):
            setattr(parent, name, outcome)
        elif outcome is not None:
            vars(module)["why_not_replaced"] = outcome


def _replacement_or_reason(module: nn.Module, must_keep_name: bool) -> nn.Module | str | None:
    """The module's replacement, or why it has none. None if it is of a kind for which no one would expect one."""
    specific = _specific_candidates(module)
    general = () if specific else find("REPLACEMENTS") or ()  # those for norms, activations and MLPs
    for candidate in (*specific, *general):
        if not candidate.suits(module):
            continue
        if must_keep_name and not candidate.keeps_class_name:
            return "Loaders look for its class by name."
        replacement = candidate.try_to_replace(module)
        if replacement is None:
            return f"Its forward computes something else than {candidate.__name__} does."
        return replacement

    if specific:
        return specific[0].why_unsuited(module)
    if type(module).__name__.endswith(EXPLAINED_KINDS) and not _fast_parts(module):
        parts = ", ".join([*module._modules, *module._parameters])
        return f"This model's code has no replacement for a module that is made of {parts or 'nothing'}."
    return None


def _specific_candidates(module: nn.Module) -> list[ReplacementClass]:
    names = [name for child, name in REPLACEMENT_BY_CHILD.items() if hasattr(module, child)]
    if _are_stock_experts(module):
        names.append("FastExperts")
    if _are_stock_experts(getattr(module, "experts", None)):
        names.append("FastMoE")
    return [candidate for candidate in map(find, names) if candidate is not None]


def _are_stock_experts(module: nn.Module | None) -> bool:
    """Transformers sets this attribute on all routed experts. Our own are handed their kernels instead."""
    return module is not None and hasattr(module, "_is_expert_parallel") and not _fast_parts(module)


def list_fast_paths(model: PreTrainedModel) -> list[FastPath]:
    """What `install_fast_paths` did to this model, and then what it left out."""
    weight = model.get_input_embeddings().weight
    modules_by_path: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for module_name, module in model.named_modules():
        if hasattr(module, "is_replacement"):
            replacement_class = type(module).__bases__[0]  # FastMLP, for a FastLlamaMLP
            modules_by_path[replacement_class.__name__, triton_applies(weight)].append(module_name)
        for attribute, part_name in _fast_parts(module).items():
            modules_by_path[part_name, _part_is_on(attribute, weight)].append(module_name)
        if isinstance(module, PreTrainedModel) and module.config._attn_implementation == SDPA_BACKEND:
            modules_by_path["FastSDPA", gpu_generation(weight) >= AMPERE].append(module_name)

    paths = []
    for (name, on), modules in modules_by_path.items():
        paths.append(FastPath(name, on, modules, reason=None if on else _why_off(weight)))
    return paths + _list_left_out(model)


def _why_off(weight: Tensor) -> str:
    if not fast_paths_on():
        return "OBLIVION_PLAIN is set."
    if KernelError.has_occurred:
        return "A Triton kernel has failed."
    return f"It does not run in {weight.dtype} on this {weight.device.type} device."


def _list_left_out(model: PreTrainedModel) -> list[FastPath]:
    """The modules that kept their own code, by the name of their class."""
    if not machine_runs_triton():
        return [FastPath("Replacements", False, [], "This machine lacks Triton or a GPU.")]
    modules_by_cause: dict[tuple[str, str], list[str]] = defaultdict(list)
    for module_name, module in model.named_modules():
        if "why_not_replaced" in vars(module) and not hasattr(module, "is_replacement"):
            modules_by_cause[type(module).__name__, vars(module)["why_not_replaced"]].append(module_name)
    return [FastPath(name, False, modules, reason) for (name, reason), modules in modules_by_cause.items()]


def _part_is_on(attribute: str, weight: Tensor) -> bool:
    if attribute == "graph_decoder":  # CUDA graphs work in any dtype
        return weight.is_cuda and fast_paths_on()
    if attribute == "kernel":
        return triton_applies(weight)
    return gpu_generation(weight) >= AMPERE  # attention, which can use PyTorch's kernels too
