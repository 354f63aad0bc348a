"""Splice layers of donor LLMs into a host LLM, as an ordinary Transformers model.

Names load on first use, so that the command line starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .configuration_oblivion import OblivionConfig, SeamConfig
    from .fusing.fuse import fuse
    from .modeling_oblivion import OblivionForCausalLM
    from .running.inspection import inspect
    from .running.loading import register
    from .running.talking import chat, generate
    from .support.errors import InputError
    from .training.evaluation import eval
    from .training.train import train

_MODULES = {
    "InputError": "support.errors",
    "OblivionConfig": "configuration_oblivion",
    "OblivionForCausalLM": "modeling_oblivion",
    "SeamConfig": "configuration_oblivion",
    "chat": "running.talking",
    "eval": "training.evaluation",
    "fuse": "fusing.fuse",
    "generate": "running.talking",
    "inspect": "running.inspection",
    "register": "running.loading",
    "train": "training.train",
}
__all__ = [
    "InputError",
    "OblivionConfig",
    "OblivionForCausalLM",
    "SeamConfig",
    "chat",
    "eval",
    "fuse",
    "generate",
    "inspect",
    "register",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
