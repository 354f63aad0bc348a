"""Where the fast paths apply. Setting the environment variable OBLIVION_PLAIN turns them all off."""

import os
import zlib

import torch
from torch import Tensor

try:
    import triton
except ImportError:
    triton = None

# Transformers keeps attention backends in one registry, so each checkpoint's copy of this code needs its own name.
BACKEND = f"oblivion_sdpa_{zlib.crc32(__name__.encode()):x}"
_GENERATIONS: dict[int, int] = {}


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


def on_hopper(x: Tensor) -> bool:
    """Whether our Triton kernels take `x`. Their tiles are tuned to the H100 and H200, and fit no older card."""
    return triton is not None and card_for(x) == 9


def flash_applies(query: Tensor) -> bool:
    """Whether PyTorch's own variable-length attention takes this query."""
    fits = query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return card_for(query) >= 8 and fits and torch.backends.cuda.flash_sdp_enabled()
