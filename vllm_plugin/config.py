"""A fusion's config as vLLM sees it: the host's own, which carries the fusion's along.

vLLM so finds the host's sizes, processor and chat format where it always does.
"""

import copy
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
from .families import FAMILIES, TEXT, WITHOUT_TOWERS, architecture, require_family

RECURRENT = "linear_attention"
logger = init_logger(f"vllm.{__name__}")


class FusionParser(HFConfigParser):
    """Reads a fusion with the installed code, and leaves any other model to vLLM's own parser."""

    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
    ) -> tuple[dict, PreTrainedConfig]:
        fields, _ = PreTrainedConfig.get_config_dict(model, revision=revision, token=kwargs.get("token"))
        if fields.get("model_type") != OblivionConfig.model_type:
            return super().parse(model, trust_remote_code, revision, *args, **kwargs)
        return fields, as_host(fields)


def as_host(fields: dict[str, Any]) -> PreTrainedConfig:
    """The config for vLLM, from the contents of a fusion's config.json."""
    fusion = build_config(fields)
    host = fusion.host_config
    require_family(host, "its host", [*FAMILIES, *WITHOUT_TOWERS])
    for seam in open_seams(fusion):
        require_family(seam.donor_config, f"the donor of seam {seam.name!r}", [*TEXT])
        require(seam.layers or not seam.is_whole, f"vLLM cannot run seam {seam.name!r}: a whole donor with no layers.")
    if host.model_type in WITHOUT_TOWERS:
        logger.warning(
            "This fusion is served without the towers of its %s host, so it takes text only.", host.model_type
        )
        host = host.get_text_config()
    host.get_text_config().tie_word_embeddings = fusion.tie_word_embeddings
    if recurrent := recurrent_parents(fusion):
        _admit_state(host, recurrent)
    host.architectures = [architecture(FAMILIES[host.model_type], bool(recurrent))]
    host.dtype, host.fusion = fusion.dtype or host.dtype, fields
    return host


def _admit_state(host: PreTrainedConfig, recurrent: list[PreTrainedConfig]) -> None:
    """vLLM reads from the host's config whether there is recurrent state, and which kernels suit it."""
    if set(getattr(host, "layer_types", None) or []) == {"full_attention"}:
        host.layer_types = [*host.layer_types, RECURRENT]
    for name in ("linear_key_head_dim", "linear_value_head_dim"):
        size, *others = {getattr(config, name) for config in recurrent}
        require(not others, f"vLLM cannot run this fusion: its recurrent parents differ in {name}.")
        setattr(host.get_text_config(), name, size)


def fusion_of(vllm_config: VllmConfig) -> OblivionConfig:
    """The config that `as_host` sent along."""
    return build_config(vllm_config.model_config.hf_config.fusion)


def open_seams(fusion: OblivionConfig) -> list[SeamConfig]:
    """A served model's gates never change, so a closed seam is not built."""
    return [seam for seam in fusion.seams if seam.gate != 0]


def recurrent_parents(fusion: OblivionConfig) -> list[PreTrainedConfig]:
    """The text configs of the parents that have recurrent layers in the fusion."""
    parents = [(fusion.get_text_config(), range(fusion.num_hidden_layers))]
    parents += [(seam.donor_config, seam.layers) for seam in open_seams(fusion)]
    typed = [(config, layers) for config, layers in parents if getattr(config, "layer_types", None)]
    return [config for config, layers in typed if any(config.layer_types[i] == RECURRENT for i in layers)]


def alone(vllm_config: VllmConfig, text_config: PreTrainedConfig) -> VllmConfig:
    """vLLM's config as a parent's class expects it. All but the model's part is shared with `vllm_config`."""
    view, config, name = copy.copy(vllm_config), copy.deepcopy(text_config), TEXT[text_config.model_type].name
    config.architectures = [name]
    patch_rope_parameters(config)
    view.model_config = model = copy.copy(vllm_config.model_config)
    model.hf_config = model.hf_text_config = config
    model.multimodal_config, model._architecture = MultiModalConfig(), name
    model.model_arch_config = model.get_model_arch_config()
    _settle(name, view)
    return view


def _settle(name: str, vllm_config: VllmConfig) -> None:
    """Make the choices that vLLM makes for a class, such as an attention backend that takes its heads."""
    MODELS_CONFIG_MAP.get(name, VerifyAndUpdateConfig).verify_and_update_config(vllm_config)


def _unsupported(vllm_config: VllmConfig) -> dict[str, Any]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    return {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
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


def _admit_donor(vllm_config: VllmConfig, seam: SeamConfig) -> None:
    model, donor = vllm_config.model_config, alone(vllm_config, seam.donor_config).model_config
    # vLLM makes a process group for experts only if the model has some.
    model.model_arch_config.num_experts = max(model.get_num_experts(), donor.get_num_experts())
    context = seam.donor_config.max_position_embeddings
    require(
        seam.is_whole or model.max_model_len <= context,
        f"vLLM has positions for {context} tokens in the donor of seam {seam.name!r}. Pass --max-model-len {context}.",
    )


class FusionSettings(VerifyAndUpdateConfig):
    """What vLLM calls once it has its own settings, before it builds anything."""

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        _settle(FAMILIES[vllm_config.model_config.hf_config.model_type].name, vllm_config)
        for seam in open_seams(fusion_of(vllm_config)):
            _admit_donor(vllm_config, seam)
        asked = [name for name, on in _unsupported(vllm_config).items() if on]
        require(not asked, f"vLLM cannot run a fusion with {' or '.join(asked)}.")
        # vLLM would compile each stack alone, and the hooks in the host's read the call from outside it.
        vllm_config.compilation_config.mode = CompilationMode.NONE
