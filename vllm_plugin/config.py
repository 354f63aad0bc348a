"""Reads a fusion's config for vLLM, and refuses what the plugin cannot run.

A fusion is a host model that also runs layers of other models, its donors. Host and donors are its parents. A seam
connects one donor's layers to the host, and its gate scales what it adds.

vLLM is given the host's own config, with the fusion's attached as the field `fusion`. So it finds the host's sizes,
processor and chat format where it always does.
"""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from vllm.config import CompilationMode, MultiModalConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.transformers_utils.config import HFConfigParser, patch_rope_parameters

from ..base_config import require
from ..base_families import build_config
from ..configuration_oblivion import OblivionConfig, SeamConfig
from .families import FAMILIES, TEXT_FAMILIES, WITHOUT_TOWERS, Architecture, require_family

RECURRENT_LAYER_TYPE = "linear_attention"
logger = init_logger(f"vllm.{__name__}")


class FusionParser(HFConfigParser):
    """Reads a fusion's config with the installed package, and leaves any other model to vLLM's own parser."""

    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
    ) -> tuple[dict, PreTrainedConfig]:
        fields, _ = PreTrainedConfig.get_config_dict(model, revision=revision, token=kwargs.get("token"))
        if fields.get("model_type") != OblivionConfig.model_type:
            return super().parse(model, trust_remote_code, revision, *args, **kwargs)
        return fields, host_config_for_vllm(fields)


def host_config_for_vllm(fields: dict[str, Any]) -> PreTrainedConfig:
    """The config that vLLM is given, from the contents of a fusion's config.json."""
    _refuse_donors_that_read_text(fields)
    fusion = build_config(fields)
    _check_parents(fusion)

    host = fusion.host_config
    if host.model_type in WITHOUT_TOWERS:
        logger.warning(
            "This fusion is served without the towers of its %s host, so it takes text only.", host.model_type
        )
        host = host.get_text_config()
    host.get_text_config().tie_word_embeddings = fusion.tie_word_embeddings

    recurrent_configs = recurrent_parents(fusion)
    if recurrent_configs:
        _declare_recurrent_state(host, recurrent_configs)
    architecture = Architecture(FAMILIES[host.model_type], is_recurrent=bool(recurrent_configs))
    host.architectures = [architecture.name]
    host.dtype = fusion.dtype or host.dtype
    host.fusion = fields
    return host


def _refuse_donors_that_read_text(fields: dict[str, Any]) -> None:
    """Such a donor tokenizes the text itself, and vLLM has positions and cache only for the host's tokens."""
    for seam in fields.get("seams") or []:
        is_open = seam.get("gate", SeamConfig.gate) != 0
        if is_open and seam.get("reads") == "text":
            raise ValueError(
                f"vLLM cannot run this fusion: the donor of seam {seam['name']!r} reads the text in its own tokens. "
                "Use `oblivion serve`, or fuse again with `reads: tokens` for that seam in the recipe."
            )


def _check_parents(fusion: OblivionConfig) -> None:
    require_family(fusion.host_config, "its host", [*FAMILIES, *WITHOUT_TOWERS])
    for seam in open_seams(fusion):
        require_family(seam.donor_config, f"the donor of seam {seam.name!r}", TEXT_FAMILIES)
        if seam.is_whole:
            require(seam.layers, f"vLLM cannot run seam {seam.name!r}: a whole donor with no layers.")


def _declare_recurrent_state(host: PreTrainedConfig, recurrent_configs: list[PreTrainedConfig]) -> None:
    """vLLM reads only the host's config to learn whether there is recurrent state, and which kernels suit it."""
    layer_types = getattr(host, "layer_types", None) or []
    if set(layer_types) == {"full_attention"}:
        host.layer_types = [*layer_types, RECURRENT_LAYER_TYPE]
    for name in ("linear_key_head_dim", "linear_value_head_dim"):
        sizes = {getattr(config, name) for config in recurrent_configs}
        require(len(sizes) == 1, f"vLLM cannot run this fusion: its recurrent parents differ in {name}.")
        setattr(host.get_text_config(), name, sizes.pop())


def fusion_of(vllm_config: VllmConfig) -> OblivionConfig:
    """The fusion's config, which `host_config_for_vllm` attached to the host's."""
    return build_config(vllm_config.model_config.hf_config.fusion)


def open_seams(fusion: OblivionConfig) -> list[SeamConfig]:
    """The seams whose gate is not 0. A served model's gates never change, so the others are not built."""
    return [seam for seam in fusion.seams if seam.gate != 0]


def _has_recurrent_layer(text_config: PreTrainedConfig, indices: Iterable[int]) -> bool:
    layer_types = getattr(text_config, "layer_types", None)
    if not layer_types:
        return False
    return any(layer_types[index] == RECURRENT_LAYER_TYPE for index in indices)


def recurrent_parents(fusion: OblivionConfig) -> list[PreTrainedConfig]:
    """The text configs of the parents of which the fusion runs a recurrent layer."""
    configs = []
    host_text_config = fusion.get_text_config()
    if _has_recurrent_layer(host_text_config, range(fusion.num_hidden_layers)):
        configs.append(host_text_config)
    for seam in open_seams(fusion):
        if _has_recurrent_layer(seam.donor_config, seam.layers):
            configs.append(seam.donor_config)
    return configs


def vllm_config_for_parent(vllm_config: VllmConfig, text_config: PreTrainedConfig) -> VllmConfig:
    """vLLM's config as it would be if one parent were served alone, which is what that parent's class expects.

    Only its `model_config` is new. All other parts are the same objects as in `vllm_config`.
    """
    class_name = TEXT_FAMILIES[text_config.model_type].name
    hf_config = copy.deepcopy(text_config)
    hf_config.architectures = [class_name]
    patch_rope_parameters(hf_config)

    model_config = copy.copy(vllm_config.model_config)
    model_config.hf_config = hf_config
    model_config.hf_text_config = hf_config
    model_config.multimodal_config = MultiModalConfig()
    model_config._architecture = class_name
    model_config.model_arch_config = model_config.get_model_arch_config()

    parent_config = copy.copy(vllm_config)
    parent_config.model_config = model_config
    _apply_class_defaults(class_name, parent_config)
    return parent_config


def _apply_class_defaults(class_name: str, vllm_config: VllmConfig) -> None:
    """Make the choices that vLLM makes for one of its classes, such as an attention backend that takes its heads."""
    MODELS_CONFIG_MAP.get(class_name, VerifyAndUpdateConfig).verify_and_update_config(vllm_config)


def _unsupported_features(vllm_config: VllmConfig) -> list[str]:
    """The features that the user has turned on, and that do not work with a fusion."""
    model = vllm_config.model_config
    parallel = vllm_config.parallel_config
    settings = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "data parallelism over experts": parallel.data_parallel_size > 1 and model.is_moe,
        "sampling sharded by batch": parallel.enable_batch_sharded_sampling,
        "speculative decoding": vllm_config.speculative_config,
        "LoRA adapters": vllm_config.lora_config,
        "quantised weights": model.quantization,
        "prompt embeddings": model.enable_prompt_embeds,
        "pooling": model.runner_type == "pooling",
        "--disable-sliding-window": model.disable_sliding_window,
        "--kv-sharing-fast-prefill": vllm_config.cache_config.kv_sharing_fast_prefill,
        "torch.compile": vllm_config.compilation_config.mode,
    }
    return [feature for feature, is_on in settings.items() if is_on]


def _prepare_for_donor(vllm_config: VllmConfig, seam: SeamConfig) -> None:
    model = vllm_config.model_config
    donor = vllm_config_for_parent(vllm_config, seam.donor_config).model_config
    # vLLM makes a process group for experts only if the model has some.
    model.model_arch_config.num_experts = max(model.get_num_experts(), donor.get_num_experts())

    # A whole donor falls silent beyond its context. Layers cut from one keep running, past their rotary table's end.
    context = seam.donor_config.max_position_embeddings
    if not seam.is_whole and model.max_model_len > context:
        raise ValueError(
            f"vLLM has positions for {context} tokens in the donor of seam {seam.name!r}. "
            f"Pass --max-model-len {context}."
        )


class FusionSettings(VerifyAndUpdateConfig):
    """vLLM calls this once it has its own settings, and before it builds anything."""

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        host_family = FAMILIES[vllm_config.model_config.hf_config.model_type]
        _apply_class_defaults(host_family.name, vllm_config)
        for seam in open_seams(fusion_of(vllm_config)):
            _prepare_for_donor(vllm_config, seam)

        unsupported = _unsupported_features(vllm_config)
        require(not unsupported, f"vLLM cannot run a fusion with {' or '.join(unsupported)}.")
        # vLLM would compile each parent's decoder by itself, but the hooks in the host's read state from outside it.
        vllm_config.compilation_config.mode = CompilationMode.NONE
