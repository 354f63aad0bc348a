"""Where the fast paths apply. Setting the environment variable OBLIVION_PLAIN turns them all off."""

import os
import zlib
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

try:
    import triton
except ImportError:
    triton = None

# Transformers keeps attention backends in one registry, so each checkpoint's copy of this code needs its own name.
BACKEND = f"oblivion_sdpa_{zlib.crc32(__name__.encode()):x}"
# Those that can take it, since they hand their masks to attention unread.
FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_omni_moe_text"),
    *("gemma3_text", "gemma4_text", "muse_glimmer_text", "muse_spark_text", "step3p5"),
)
WIDE = 1024  # narrower layer norms gain nothing from a kernel
_GENERATIONS: dict[int, int] = {}
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # not in the builds for Windows


@torch.compiler.assume_constant_result
def fast_paths_on() -> bool:
    """Whether the user lets fast paths step in."""
    return os.environ.get("OBLIVION_PLAIN", "") in ("", "0")


@torch.compiler.assume_constant_result
def _generation(index: int) -> int:
    if index not in _GENERATIONS:
        _GENERATIONS[index] = 0 if torch.version.hip else torch.cuda.get_device_capability(index)[0]
    return _GENERATIONS[index]


def card_for(x: Tensor) -> int:
    """The major compute capability of the NVIDIA card on which `x` lies in half precision, and else 0."""
    half = x.is_cuda and x.dtype in (torch.bfloat16, torch.float16)
    return _generation(x.device.index) if half and fast_paths_on() else 0


def may_run_triton() -> bool:
    """Whether this machine could run a kernel: on a card, or in Triton's interpreter."""
    return triton is not None and (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1")


def runs_triton(x: Tensor) -> bool:
    """Whether our Triton kernels take `x`: on Ampere, Ada or Hopper, until one of them has failed."""
    return triton is not None and card_for(x) in (8, 9) and not KernelError.seen


def on_hopper(x: Tensor) -> bool:
    """Whether they may take it with Hopper's large tiles."""
    return runs_triton(x) and card_for(x) == 9


class KernelError(RuntimeError):
    """A kernel did not compile or launch."""

    seen = False


def stepping_aside(function: Callable) -> Callable:
    """For a function that chooses between kernels and the plain path. Asked again after a failure, it goes plainly."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except KernelError:
            return function(*args, **kwargs)

    return call


def flash_applies(query: Tensor) -> bool:
    """Whether PyTorch's own variable-length attention takes this query."""
    fits = query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return card_for(query) >= 8 and fits and HAS_FLASH and torch.backends.cuda.flash_sdp_enabled()
