"""Fuse language models of different families into one ordinary Transformers model.

Names load on first use, so that the command line starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base_errors import InputError
    from .checkpoints.adopt import adopt
    from .checkpoints.loading import quantization_config, register
    from .configuration_attached import AttachedConfig
    from .configuration_muse_spark import MuseSparkOmniConfig
    from .configuration_oblivion import OblivionConfig, SeamConfig
    from .configuration_qwen3_omni import Qwen3OmniConfig
    from .configuration_rnj1 import Rnj1Config
    from .configuration_step3p5 import Step3p5Config
    from .distilling.distill import distill
    from .evaluating.evaluation import eval
    from .fusing.attach import attach
    from .fusing.extract import extract
    from .fusing.fuse import fuse
    from .fusing.scan import scan
    from .fusing.upgrade import upgrade
    from .inspecting.inspection import inspect
    from .modeling_attached import AttachedForCausalLM
    from .modeling_muse_spark import MuseSparkForCausalLM
    from .modeling_oblivion import OblivionForCausalLM
    from .modeling_qwen3_omni import Qwen3OmniForCausalLM
    from .modeling_rnj1 import Rnj1ForCausalLM
    from .modeling_step3p5 import Step3p5ForCausalLM
    from .processing_attached import AttachedProcessor
    from .processing_muse_spark import MuseSparkProcessor
    from .processing_qwen3_omni import Qwen3OmniProcessor
    from .publishing.app import app
    from .publishing.card import card
    from .publishing.publish import publish
    from .serving.serve import serve
    from .serving.terminal import chat, generate
    from .training.balancing import BalanceExperts, plan_placement
    from .training.place import place
    from .training.train import train
    from .training.trainable import freeze_pretrained

__version__ = "0.2.0"

_MODULES = {
    "AttachedConfig": "configuration_attached",
    "AttachedForCausalLM": "modeling_attached",
    "AttachedProcessor": "processing_attached",
    "BalanceExperts": "training.balancing",
    "InputError": "base_errors",
    "MuseSparkForCausalLM": "modeling_muse_spark",
    "MuseSparkOmniConfig": "configuration_muse_spark",
    "MuseSparkProcessor": "processing_muse_spark",
    "OblivionConfig": "configuration_oblivion",
    "OblivionForCausalLM": "modeling_oblivion",
    "Qwen3OmniConfig": "configuration_qwen3_omni",
    "Qwen3OmniForCausalLM": "modeling_qwen3_omni",
    "Qwen3OmniProcessor": "processing_qwen3_omni",
    "Rnj1Config": "configuration_rnj1",
    "Rnj1ForCausalLM": "modeling_rnj1",
    "SeamConfig": "configuration_oblivion",
    "Step3p5Config": "configuration_step3p5",
    "Step3p5ForCausalLM": "modeling_step3p5",
    "adopt": "checkpoints.adopt",
    "app": "publishing.app",
    "attach": "fusing.attach",
    "card": "publishing.card",
    "chat": "serving.terminal",
    "distill": "distilling.distill",
    "eval": "evaluating.evaluation",
    "extract": "fusing.extract",
    "freeze_pretrained": "training.trainable",
    "fuse": "fusing.fuse",
    "generate": "serving.terminal",
    "inspect": "inspecting.inspection",
    "place": "training.place",
    "plan_placement": "training.balancing",
    "publish": "publishing.publish",
    "quantization_config": "checkpoints.loading",
    "register": "checkpoints.loading",
    "scan": "fusing.scan",
    "serve": "serving.serve",
    "train": "training.train",
    "upgrade": "fusing.upgrade",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
