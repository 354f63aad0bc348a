"""The class methods by which vLLM sizes the cache of a model with recurrent layers, answered for a fusion.

A fusion runs layers of several parents: its host, and the donors that lend it layers. Any of them may be recurrent.
vLLM calls all recurrent state "mamba" state, and keeps it in pages of the same size as those for attention.
"""

from math import prod

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.math_utils import cdiv

from .config import fusion_of, recurrent_parents, vllm_config_for_parent
from .families import TEXT_FAMILIES

RECURRENT_FAMILY = TEXT_FAMILIES["qwen3_5_text"]  # all recurrent families that the plugin takes have its kind of state

StateShapes = tuple[tuple[int, ...], ...]  # the shape of each tensor in one layer's state


def _state_size(shapes: StateShapes) -> int:
    return sum(prod(shape) for shape in shapes)


def _cache_bytes_per_token(layer: Attention) -> int:
    """For a key and a value."""
    return 2 * layer.num_kv_heads * layer.head_size * layer.kv_cache_torch_dtype.itemsize


class Recurrent:
    """A mixin for a fusion's class. It goes before the host's class, whose answers cover its own layers only."""

    is_hybrid = True
    has_inner_state = True

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
        return RECURRENT_FAMILY.model_class.get_mamba_state_dtype_from_config(vllm_config)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> StateShapes:
        """The largest state of any parent, since a page of the cache must be able to hold each."""
        shapes = []
        for text_config in recurrent_parents(fusion_of(vllm_config)):
            parent_config = vllm_config_for_parent(vllm_config, text_config)
            shapes.append(RECURRENT_FAMILY.model_class.get_mamba_state_shape_from_config(parent_config))
        return max(shapes, key=_state_size)

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: set) -> dict:
        return RECURRENT_FAMILY.model_class.get_mamba_state_copy_funcs(mamba_types)

    @classmethod
    def get_packed_hybrid_block_size(
        cls, vllm_config: VllmConfig, attn_page_size_1_token: int, mamba_page_size: int, alignment: int
    ) -> int:
        """The tokens in a page: enough for the widest attention layer to fill the bytes of one recurrent state.

        vLLM would count by the host's layers, whose bytes per token are `attn_page_size_1_token`. It would then pad
        every page to what a wider donor needs for as many tokens.

        This also pads the state to the size of that page, which vLLM does only if it counts the tokens itself.
        """
        layers = get_layers_from_vllm_config(vllm_config, Attention).values()
        bytes_per_token = max(_cache_bytes_per_token(layer) for layer in layers)
        block_size = alignment * cdiv(mamba_page_size, alignment * bytes_per_token)

        # vLLM brings all pages to the size of the largest: with more tokens if they divide it, and else with padding.
        # Under FlashInfer a sliding layer's page starts with at most 64 tokens, so the state's may be the largest. Left
        # at its own odd size, it would have every other page padded.
        cache_config = vllm_config.cache_config
        cache_config.mamba_page_size_padded = max(block_size, cache_config.block_size) * bytes_per_token
        return block_size
