"""What vLLM's cache planner makes of the flagship at its real size. The model is built without memory."""

import json
import shutil

import pytest
import stand_in_layers
import torch
from processes import ROOT
from vllm import EngineArgs, ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

from oblivion.vllm_plugin import model as classes
from oblivion.vllm_plugin.config import host_config_for_vllm

# The tokens in a page that each backend's kernels take.
BACKENDS = {
    "FlashAttention": [MultipleOf(16)],
    "FlashInfer": [16, 32, 64],
    "FlashInfer on Blackwell": [16, 32, 64, 128, 256, 512, 1024],
    "one size": [64],
}
# The keys and values of the layers that see all 131,072 tokens, in bf16: the host's, Qwen's and Gemma's.
LEAST_BYTES = 131_072 * 2 * 2 * (13 * 2 * 128 + 4 * 4 * 256 + 2 * 4 * 512)


@pytest.fixture(scope="module")
def flagship(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flagship")
    shutil.copy(ROOT / "config.json", folder)
    load_general_plugins()
    [name] = host_config_for_vllm(json.loads((folder / "config.json").read_text())).architectures
    ModelRegistry.register_model(name, getattr(classes, name))
    arguments = EngineArgs(str(folder), skip_tokenizer_init=True, language_model_only=True, max_num_batched_tokens=8192)
    config = arguments.create_engine_config()
    stand_in_layers.install()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
        distributed.initialize_model_parallel()
        with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
            initialize_model(config)
        yield config
    distributed.cleanup_dist_env_and_memory()


@pytest.fixture
def plan(flagship, monkeypatch):
    """Gives the bytes for one request of the whole context, and the step in tokens at which the prefix cache hits."""

    def plan(backend, layout="LBHNC", block_size=16):
        sizes = staticmethod(lambda *_: BACKENDS[backend])
        monkeypatch.setattr(stand_in_layers.Backend, "get_supported_kernel_block_sizes", sizes)
        cache = flagship.cache_config
        cache.block_size, cache.kv_cache_layout, cache.mamba_page_size_padded = block_size, layout, None
        current_platform._align_hybrid_block_size(flagship, stand_in_layers.Backend)
        layers = [get_kv_cache_layer_configs(flagship)]
        groups = kv_cache_planning.get_global_kv_cache_groups(flagship, layers)
        builder = kv_cache_planning.get_kv_cache_config_builder(flagship)
        needed = kv_cache_planning._max_memory_usage_bytes_from_groups(builder, flagship, groups)
        [planned] = kv_cache_planning.get_kv_cache_configs(flagship, layers, [2**40], groups)
        block_sizes = kv_cache_utils.resolve_kv_cache_block_sizes(planned, flagship)
        step = kv_cache_utils.resolve_cache_hit_alignment_tokens(planned, flagship, *block_sizes)
        print(f"planned: {backend}, {layout}, {block_size}: {needed / 2**30:.1f} GiB, hits every {step} tokens")
        return needed, step

    return plan


@pytest.mark.parametrize("block_size", [16, 448])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_request_needs_little_more_than_its_keys_and_values(backend, block_size, plan):
    needed, _ = plan(backend, block_size=block_size)
    assert LEAST_BYTES < needed < 1.6 * LEAST_BYTES  # the rest is for windows, a step's tokens and recurrent state


def test_the_prefix_cache_hits_where_the_manual_says(plan):
    """With pages of one size in bytes, the host's hold 16 times the tokens of Gemma's. Packed pages may differ."""
    assert plan("FlashAttention")[1] == plan("FlashInfer")[1] == 16 * 208
    needed, step = plan("FlashAttention", layout="BLHNC")
    assert step == 208 and needed < 1.6 * LEAST_BYTES
