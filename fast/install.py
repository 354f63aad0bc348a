"""The one step that gives a model its fast paths. It runs as the model is built, and docs/speed.md describes it."""

from collections import defaultdict
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from ..base_parts import find
from .switch import BACKEND, card_for, fast_paths_on, may_run_triton, runs_triton

# A checkpoint has these only if it needs them.
BY_PART = {"in_proj_qkv": "FastDeltaNet", "o_proj": "FastAttention", "self_attn": "FastLayer"}


class FastPath(NamedTuple):
    """`on` says whether it suits the device and dtype that the weights have now."""

    name: str
    on: bool
    modules: list[str]


def install_fast_paths(model: PreTrainedModel) -> None:
    """Hand our own layers their kernels, move stacks to our attention backend, and replace what can be replaced."""
    prefer_backend = find("prefer_backend")
    for module in model.modules():
        for attribute, part in getattr(type(module), "fast_parts", {}).items():
            setattr(module, attribute, find(part))
        if isinstance(module, PreTrainedModel) and prefer_backend and not getattr(model, "chose_attention", True):
            prefer_backend(module.config)
    if may_run_triton():
        replace_modules(model)


def replace_modules(model: nn.Module, whole: frozenset[str] = frozenset()) -> None:
    """Put a proven replacement in the place of each module that has one. Names that loaders know stay."""
    whole |= frozenset(getattr(model, "_no_split_modules", None) or ())
    for name, module in model.named_children():
        replace_modules(module, whole)
        if hasattr(module, "is_replacement"):
            continue
        kinds = [find(x) for part, x in BY_PART.items() if hasattr(module, part)] or find("REPLACEMENTS") or ()
        kinds = [x for x in kinds if x and (x.keeps_name or type(module).__name__ not in whole)]
        if (kind := next((x for x in kinds if x.suits(module)), None)) and (fast := kind.proven(module)):
            setattr(model, name, fast)


def list_fast_paths(model: PreTrainedModel) -> list[FastPath]:
    """What `install_fast_paths` did."""
    weight, found = model.get_input_embeddings().weight, defaultdict(list)
    usual = {"graph_decoder": weight.is_cuda and fast_paths_on(), "kernel": runs_triton(weight)}
    for path, module in model.named_modules():
        if hasattr(module, "is_replacement"):
            found[type(module).__bases__[0].__name__, runs_triton(weight)].append(path)
        for attribute, part in getattr(type(module), "fast_parts", {}).items():
            found[part, usual.get(attribute, card_for(weight) >= 8)].append(path)
        if isinstance(module, PreTrainedModel) and module.config._attn_implementation == BACKEND:
            found["FastSDPA", card_for(weight) >= 8].append(path)
    return [FastPath(name, on, modules) for (name, on), modules in found.items()]
