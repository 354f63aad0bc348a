"""Finds the code that only some of our models need, and imports it when it is first asked for.

A saved checkpoint carries only the files that its model runs. So no shared file can import a model or an optional part
directly, and each asks here. In a checkpoint, checkpoints/code.py writes this file anew, with only what is there.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

# The name of our class for each model type, under which we save a model or its authors publish it.
MODEL_CLASS_NAMES = {
    "oblivion": "OblivionForCausalLM",
    "rnj1": "Rnj1ForCausalLM",
    "gemma3_text": "Rnj1ForCausalLM",
    "step3p5": "Step3p5ForCausalLM",
    "oblivion_muse_spark": "MuseSparkForCausalLM",
    "muse_spark": "MuseSparkForCausalLM",
    "oblivion_qwen3_omni": "Qwen3OmniForCausalLM",
    "qwen3_omni_moe": "Qwen3OmniForCausalLM",
    "qwen3_omni_moe_thinker": "Qwen3OmniForCausalLM",
    "oblivion_attached": "AttachedForCausalLM",
}

# The module of each optional part. A model's config lists those that it uses, in `optional_parts`.
OPTIONAL_PARTS = {
    "batching_manager": "integrations.batching",
    "adapt_trl_forward": "integrations.trl",
    "install_fast_paths": "fast.install",
    "list_fast_paths": "fast.install",
    "GraphDecoder": "fast.graphs",
    "BatchGraphs": "fast.graph_batch",
    "TextVotes": "fast.graph_text",
    "prefer_backend": "fast.sdpa",
    "REPLACEMENTS": "fast.modules",
    "FastAttention": "fast.attention",
    "FastLayer": "fast.layer",
    "FastExperts": "fast.moe",
    "FastMoE": "fast.moe",
    "FastVote": "fast.vote",
    "Branch": "fast.branches",
    "FastChunkedMask": "fast.chunks",
    "FastDeltaNet": "fast.delta_net",
    "FastWindows": "fast.windows",
    "fast_experts": "fast.experts",
    "fast_routing": "fast.experts",
    "export_code": "checkpoints.code",
}


def find_model(name: str) -> Any:
    """Our model class of this name. In a checkpoint, None if its model has no such part.

    The imports are spelt out because Transformers reads them to learn which files to copy, when the repository's root
    is loaded as remote code.
    """
    model: Any = None
    if name == "OblivionForCausalLM":
        from .modeling_oblivion import OblivionForCausalLM as model
    if name == "Rnj1ForCausalLM":
        from .modeling_rnj1 import Rnj1ForCausalLM as model
    if name == "Step3p5ForCausalLM":
        from .modeling_step3p5 import Step3p5ForCausalLM as model
    if name == "MuseSparkForCausalLM":
        from .modeling_muse_spark import MuseSparkForCausalLM as model
    if name == "Qwen3OmniForCausalLM":
        from .modeling_qwen3_omni import Qwen3OmniForCausalLM as model
    if name == "AttachedForCausalLM":
        from .modeling_attached import AttachedForCausalLM as model
    return model


def find(name: str) -> Any:
    """The optional part of this name, or None if this copy of the code lacks it.

    The root lacks them all when it is loaded as remote code, since Transformers copies no folders.
    """
    module = OPTIONAL_PARTS[name]
    folder = module.partition(".")[0]
    if not Path(__file__).with_name(folder).is_dir():
        return None
    return getattr(import_module(f".{module}", __package__), name)
