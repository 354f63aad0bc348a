"""Which of vLLM's classes runs each family of model, and which settings of a family the plugin refuses.

A fusion's parents are its host, the model that supplies the embeddings and the head, and its donors, which lend layers.
A family is a `model_type`. It is listed here only if the tests compare it in vLLM with the same model in Transformers.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

Weights = Iterable[tuple[str, Tensor]]  # named tensors, as vLLM's `load_weights` takes them

# For each tensor in which Transformers stacks all of Mixtral's experts, the published names of one expert's matrices.
MIXTRAL_EXPERT_MATRICES = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")


def _keep_as_saved(name: str, tensor: Tensor) -> Weights:
    return [(name, tensor)]


def _split_mixtral_experts(name: str, tensor: Tensor) -> Weights:
    """Convert to Mixtral's published form, which has each matrix of each expert as a tensor of its own."""
    name = name.replace(".mlp.", ".block_sparse_moe.")
    experts_path, _, stacked_name = name.rpartition(".")
    if stacked_name not in MIXTRAL_EXPERT_MATRICES:
        yield name, tensor
        return
    matrix_names = MIXTRAL_EXPERT_MATRICES[stacked_name]
    for index, expert in enumerate(tensor):
        for matrix_name, matrix in zip(matrix_names, expert.chunk(len(matrix_names)), strict=True):
            yield f"{experts_path}.{index}.{matrix_name}.weight", matrix


@dataclass(frozen=True)
class Family:
    """How vLLM runs one family.

    Args:
        module: The module in `vllm.model_executor.models` that has the class.
        name: The class's name.
        stack: The prefix that the class expects on the names of the text decoder's tensors.
        defers_residual: Whether a layer that returns `(hidden_states, residual)` leaves their sum to the next layer.
        convert: From a tensor as Transformers holds it, and a fusion saves it, to the tensors that the class loads.
    """

    module: str
    name: str
    stack: str = "model."
    defers_residual: bool = True
    convert: Callable[[str, Tensor], Weights] = _keep_as_saved

    @property
    def model_class(self) -> Any:
        """vLLM's class, which is imported only now."""
        return getattr(import_module(f"vllm.model_executor.models.{self.module}"), self.name)


GLIMMER = Family("muse_glimmer", "MuseGlimmerForCausalLM", stack="model.language_model.", defers_residual=False)
TEXT_FAMILIES = {
    "gemma2": Family("gemma2", "Gemma2ForCausalLM"),
    "gemma3_text": Family("gemma3", "Gemma3ForCausalLM"),
    "gemma4_text": Family("gemma4", "Gemma4ForCausalLM"),
    "gpt2": Family("gpt2", "GPT2LMHeadModel", stack="transformer."),
    "granite": Family("granite", "GraniteForCausalLM"),
    "llama": Family("llama", "LlamaForCausalLM"),
    "mistral": Family("mistral", "MistralForCausalLM"),
    "mixtral": Family("mixtral", "MixtralForCausalLM", convert=_split_mixtral_experts),
    "muse_glimmer_text": GLIMMER,
    "qwen3": Family("qwen3", "Qwen3ForCausalLM"),
    "qwen3_moe": Family("qwen3_moe", "Qwen3MoeForCausalLM"),
    # vLLM also has variants of these two for particular GPUs. We avoid them, because their layers may return partial
    # sums that are not yet reduced over the ranks.
    "qwen3_5_text": Family("qwen3_5", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": Family("qwen3_5", "Qwen3_5MoeForCausalLM"),
}
VISION_FAMILIES = {
    "idefics3": Family("idefics3", "Idefics3ForConditionalGeneration"),
    "muse_glimmer": GLIMMER,
    "smolvlm": Family("smolvlm", "SmolVLMForConditionalGeneration"),
}
FAMILIES = TEXT_FAMILIES | VISION_FAMILIES
# Hosts that are served as text models, without their media encoders (towers). In these families a picture changes the
# positions or the masks, and a donor's layers must not get those changes.
WITHOUT_TOWERS = ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")


def require_family(config: PreTrainedConfig, role: str, known: Collection[str]) -> None:
    """Refuse a parent unless it is of a `known` family and vLLM computes it exactly. `role` names it in the message."""
    problem: str | None
    if config.model_type in known:
        problem = _find_inexact_setting(config)
    else:
        problem = f"is of the family {config.model_type!r}, and the plugin takes {', '.join(sorted(known))}"
    if problem is not None:
        raise ValueError(f"vLLM cannot run this fusion: {role} {problem}. `oblivion serve` can.")


def _rope_types(text_config: PreTrainedConfig) -> set[str | None]:
    """The types of rotary positions in a config, whose `rope_parameters` may be flat or nested by layer type."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return {settings.get("rope_type") for settings in (parameters, *by_layer_type)}


def _find_inexact_setting(config: PreTrainedConfig) -> str | None:
    """Describe a setting with which vLLM would silently compute something other than Transformers does."""
    text_config = config.get_text_config()
    for rope_type in LENGTH_DEPENDENT_ROPE_TYPES:
        if rope_type in _rope_types(text_config):
            return f"has {rope_type} rotary positions, which vLLM fixes for one length"
    if text_config.model_type == "qwen3" and "sliding_attention" in text_config.layer_types:
        return "is a qwen3 with sliding layers"
    if text_config.model_type == "gpt2" and not text_config.scale_attn_weights:
        return "is a gpt2 that does not scale its attention"
    if config.model_type in ("idefics3", "smolvlm") and text_config.model_type != "llama":
        return f"has a {text_config.model_type} stack, which vLLM would take for a llama"
    return None


def placeholder_substitute(host_config: PreTrainedConfig) -> int | None:
    """The token that this host embeds in place of a media placeholder in Transformers, if any.

    vLLM would embed the placeholder itself.
    """
    if host_config.model_type == "muse_glimmer":
        return 0
    if host_config.model_type == "gemma4":
        return host_config.get_text_config().pad_token_id
    return None


class Architecture(NamedTuple):
    """One of the plugin's model classes. vLLM reads a model's abilities from its class, so each host has its own."""

    host_family: Family
    is_recurrent: bool  # whether any parent has recurrent layers

    @property
    def name(self) -> str:
        """The name of the class, as it appears in a config's `architectures`."""
        prefix = "OblivionRecurrent" if self.is_recurrent else "Oblivion"
        return prefix + self.host_family.name


def _list_architectures() -> dict[str, Architecture]:
    architectures = {}
    for family in FAMILIES.values():
        for is_recurrent in (False, True):
            architecture = Architecture(family, is_recurrent)
            architectures[architecture.name] = architecture
    return architectures


ARCHITECTURES = _list_architectures()
