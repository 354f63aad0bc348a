"""The parts that only some models need. Each is found by name, and imported when it is first asked for.

In a checkpoint, checkpoints/code.py writes this file anew, with a plain import of each part that its model runs.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

HOMES = {
    "OblivionConfig": "configuration_oblivion",
    "OblivionForCausalLM": "modeling_oblivion",
    "TokenReader": "oblivion_tokens",
    "TokenMap": "oblivion_tokens",
    "Vote": "oblivion_vote",
    "through_the_vote": "oblivion_trl",
    "Rnj1Config": "configuration_rnj1",
    "Rnj1ForCausalLM": "modeling_rnj1",
    "Step3p5Config": "configuration_step3p5",
    "Step3p5ForCausalLM": "modeling_step3p5",
    "MuseSparkOmniConfig": "configuration_muse_spark",
    "MuseSparkForCausalLM": "modeling_muse_spark",
    "Qwen3OmniConfig": "configuration_qwen3_omni",
    "Qwen3OmniForCausalLM": "modeling_qwen3_omni",
    "AttachedConfig": "configuration_attached",
    "AttachedForCausalLM": "modeling_attached",
    "install_fast_paths": "fast.install",
    "list_fast_paths": "fast.install",
    "GraphDecoder": "fast.graphs",
    "BatchGraphs": "fast.graph_batch",
    "prefer_backend": "fast.sdpa",
    "REPLACEMENTS": "fast.modules",
    "FastAttention": "fast.attention",
    "FastLayer": "fast.layer",
    "FastChunkedMask": "fast.chunks",
    "FastDeltaNet": "fast.delta_net",
    "FastWindows": "fast.windows",
    "fast_experts": "fast.experts",
    "fast_routing": "fast.experts",
    "export_code": "checkpoints.code",
}


def find(name: str) -> Any:
    """The class or function, or None if this copy of the code lacks it, as the root does when it is remote code."""
    if not Path(__file__).parent.joinpath(*HOMES[name].split(".")).with_suffix(".py").exists():
        return None
    return getattr(import_module(f".{HOMES[name]}", __package__), name)
