"""What vLLM asks of a model with recurrent layers, answered for those of any parent."""

from math import prod

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.math_utils import cdiv

from .config import alone, fusion_of, recurrent_parents
from .families import TEXT

RECURRENT_FAMILY = TEXT["qwen3_5_text"]  # whose kind of state is the only one among the families


def _parents(vllm_config: VllmConfig) -> list[VllmConfig]:
    return [alone(vllm_config, config) for config in recurrent_parents(fusion_of(vllm_config))]


class Recurrent:
    """Goes before the host's class, which may have answers for its own layers alone."""

    is_hybrid = has_inner_state = True

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple:
        return RECURRENT_FAMILY.model_class.get_mamba_state_dtype_from_config(vllm_config)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> tuple:
        """The largest state, which a page of the cache must hold."""
        shapes = map(RECURRENT_FAMILY.model_class.get_mamba_state_shape_from_config, _parents(vllm_config))
        return max(shapes, key=lambda parts: sum(map(prod, parts)))

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: set) -> dict:
        return RECURRENT_FAMILY.model_class.get_mamba_state_copy_funcs(mamba_types)

    @classmethod
    def get_packed_hybrid_block_size(cls, vllm_config: VllmConfig, hosts: int, state_bytes: int, multiple: int) -> int:
        """Enough tokens for the widest attention layer to fill a page the size of the state.

        vLLM would count by the host's layers, and then pad every page to what a wider donor needs for as many tokens.
        """
        layers = get_layers_from_vllm_config(vllm_config, Attention).values()
        widest = max(2 * x.num_kv_heads * x.head_size * x.kv_cache_torch_dtype.itemsize for x in layers)
        return multiple * cdiv(state_bytes, multiple * widest)
