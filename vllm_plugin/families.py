"""Which of vLLM's classes run a host or a donor. A family is listed only if the tests compare it with ours."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

Weights = Iterable[tuple[str, Tensor]]


def _as_saved(name: str, tensor: Tensor) -> Weights:
    return [(name, tensor)]


def _as_mixtral_publishes(name: str, tensor: Tensor) -> Weights:
    """Each expert's matrices apart."""
    name = name.replace(".mlp.", ".block_sparse_moe.")
    experts, _, last = name.rpartition(".")
    if not (parts := {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.get(last)):
        yield name, tensor
        return
    for index, matrices in enumerate(tensor):
        yield from zip((f"{experts}.{index}.{x}.weight" for x in parts), matrices.chunk(len(parts)), strict=True)


@dataclass(frozen=True)
class Family:
    """A class in `vllm.model_executor.models`.

    Args:
        stack: What the class expects before the names of the text stack's tensors.
        defers: Whether a residual that a layer returns is still to be added to its hidden states.
        convert: From a tensor as Transformers holds it, and a fusion saves it, to those that the class loads.
    """

    module: str
    name: str
    stack: str = "model."
    defers: bool = True
    convert: Callable[[str, Tensor], Weights] = _as_saved

    @property
    def model_class(self) -> Any:
        return getattr(import_module(f"vllm.model_executor.models.{self.module}"), self.name)


GLIMMER = Family("muse_glimmer", "MuseGlimmerForCausalLM", "model.language_model.", defers=False)
TEXT = {
    "gemma2": Family("gemma2", "Gemma2ForCausalLM"),
    "gemma3_text": Family("gemma3", "Gemma3ForCausalLM"),
    "gemma4_text": Family("gemma4", "Gemma4ForCausalLM"),
    "gpt2": Family("gpt2", "GPT2LMHeadModel", "transformer."),
    "granite": Family("granite", "GraniteForCausalLM"),
    "llama": Family("llama", "LlamaForCausalLM"),
    "mistral": Family("mistral", "MistralForCausalLM"),
    "mixtral": Family("mixtral", "MixtralForCausalLM", convert=_as_mixtral_publishes),
    "muse_glimmer_text": GLIMMER,
    "qwen3": Family("qwen3", "Qwen3ForCausalLM"),
    "qwen3_moe": Family("qwen3_moe", "Qwen3MoeForCausalLM"),
    # Not the variants for one make of GPU, whose layers may return sums that other ranks have yet to join.
    "qwen3_5_text": Family("qwen3_5", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": Family("qwen3_5", "Qwen3_5MoeForCausalLM"),
}
SEEING = {
    "idefics3": Family("idefics3", "Idefics3ForConditionalGeneration"),
    "muse_glimmer": GLIMMER,
    "smolvlm": Family("smolvlm", "SmolVLMForConditionalGeneration"),
}
FAMILIES = TEXT | SEEING
# Hosts that are served without their towers. Pictures change their positions or masks, which blocks must not share.
WITHOUT_TOWERS = ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")


def require_family(config: PreTrainedConfig, role: str, known: list[str]) -> None:
    """Refuse a parent by name."""
    if config.model_type not in known:
        problem = f"is of the family {config.model_type!r}, and the plugin takes {', '.join(sorted(known))}"
    elif not (problem := _departure(config)):
        return
    raise ValueError(f"vLLM cannot run this fusion: {role} {problem}. `oblivion serve` can.")


def _departure(config: PreTrainedConfig) -> str:
    """A setting with which vLLM's class would compute something else than Transformers', without a word."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    kinds = {x.get("rope_type") for x in (rope, *rope.values()) if isinstance(x, dict)}
    if changing := kinds & {"dynamic", "longrope"}:
        return f"has {changing.pop()} rotary positions, which vLLM fixes for one length"
    if text.model_type == "qwen3" and "sliding_attention" in text.layer_types:
        return "is a qwen3 with sliding layers"
    if text.model_type == "gpt2" and not text.scale_attn_weights:
        return "is a gpt2 that does not scale its attention"
    if config.model_type in ("idefics3", "smolvlm") and text.model_type != "llama":
        return f"has a {text.model_type} stack, which vLLM would take for a llama"
    return ""


def blank_token(host: PreTrainedConfig) -> int | None:
    """What a host embeds in place of a marker for media in Transformers, where vLLM embeds the marker."""
    return {"muse_glimmer": 0, "gemma4": host.get_text_config().pad_token_id}.get(host.model_type)


def architecture(family: Family, recurrent: bool) -> str:
    """The name of a fusion's class. There is one for each host, since vLLM reads abilities from the class."""
    return f"Oblivion{'Recurrent' * recurrent}{family.name}"


ARCHITECTURES = {architecture(x, recurs): (x, recurs) for x in FAMILIES.values() for recurs in (False, True)}
