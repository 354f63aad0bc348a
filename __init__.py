"""Splice layers of donor LLMs into a host LLM, as an ordinary Transformers model.

Names load on first use, so that the command line starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .configuration_oblivion import OblivionConfig, SeamConfig
    from .configuration_omni import MuseSparkOmniConfig, Qwen3OmniConfig
    from .configuration_rnj1 import Rnj1Config
    from .configuration_step3p5 import Step3p5Config
    from .errors import InputError
    from .fusing.adopt import adopt
    from .fusing.attach import attach
    from .fusing.fuse import fuse
    from .fusing.place import place
    from .fusing.scan import scan
    from .modeling_muse_spark import MuseSparkForCausalLM
    from .modeling_oblivion import OblivionForCausalLM
    from .modeling_qwen3_omni import Qwen3OmniForCausalLM
    from .modeling_rnj1 import Rnj1ForCausalLM
    from .modeling_step3p5 import Step3p5ForCausalLM
    from .processing_muse_spark import MuseSparkProcessor
    from .processing_qwen3_omni import Qwen3OmniProcessor
    from .publishing.app import app
    from .publishing.card import card
    from .publishing.publish import publish
    from .publishing.serve import serve
    from .running.inspection import inspect
    from .running.loading import register
    from .running.talking import chat, generate
    from .training.balancing import BalanceExperts, plan_placement
    from .training.evaluation import eval
    from .training.train import train

_MODULES = {
    "BalanceExperts": "training.balancing",
    "InputError": "errors",
    "MuseSparkForCausalLM": "modeling_muse_spark",
    "MuseSparkOmniConfig": "configuration_omni",
    "MuseSparkProcessor": "processing_muse_spark",
    "OblivionConfig": "configuration_oblivion",
    "OblivionForCausalLM": "modeling_oblivion",
    "Qwen3OmniConfig": "configuration_omni",
    "Qwen3OmniForCausalLM": "modeling_qwen3_omni",
    "Qwen3OmniProcessor": "processing_qwen3_omni",
    "Rnj1Config": "configuration_rnj1",
    "Rnj1ForCausalLM": "modeling_rnj1",
    "SeamConfig": "configuration_oblivion",
    "Step3p5Config": "configuration_step3p5",
    "Step3p5ForCausalLM": "modeling_step3p5",
    "adopt": "fusing.adopt",
    "app": "publishing.app",
    "attach": "fusing.attach",
    "card": "publishing.card",
    "chat": "running.talking",
    "eval": "training.evaluation",
    "fuse": "fusing.fuse",
    "generate": "running.talking",
    "inspect": "running.inspection",
    "place": "fusing.place",
    "plan_placement": "training.balancing",
    "publish": "publishing.publish",
    "register": "running.loading",
    "scan": "fusing.scan",
    "serve": "publishing.serve",
    "train": "training.train",
}
__all__ = [
    "BalanceExperts",
    "InputError",
    "MuseSparkForCausalLM",
    "MuseSparkOmniConfig",
    "MuseSparkProcessor",
    "OblivionConfig",
    "OblivionForCausalLM",
    "Qwen3OmniConfig",
    "Qwen3OmniForCausalLM",
    "Qwen3OmniProcessor",
    "Rnj1Config",
    "Rnj1ForCausalLM",
    "SeamConfig",
    "Step3p5Config",
    "Step3p5ForCausalLM",
    "adopt",
    "app",
    "attach",
    "card",
    "chat",
    "eval",
    "fuse",
    "generate",
    "inspect",
    "place",
    "plan_placement",
    "publish",
    "register",
    "scan",
    "serve",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
