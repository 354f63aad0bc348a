"""Where the fast paths apply: on which cards, in which dtypes, and until which failure.

A fast path is a quicker way to compute what a piece of plain PyTorch does. Each one asks a function of this file before
it runs. Setting the environment variable OBLIVION_PLAIN turns them all off.
"""

import os
import zlib
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

try:
    import triton
except ImportError:
    triton = None

Params = ParamSpec("Params")
Result = TypeVar("Result")

# The name of the attention backend in sdpa.py. Transformers keeps all backends in one registry, and each loaded
# checkpoint has its own copy of this code, so each copy needs its own name.
SDPA_BACKEND = f"oblivion_sdpa_{zlib.crc32(__name__.encode()):x}"
MIN_LAYER_NORM_WIDTH = 1024  # narrower layer norms gain nothing from a kernel
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # PyTorch's builds for Windows lack it
# For work whose lengths keep changing. cuDNN takes 40 ms to plan its attention for each new one.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Major compute capabilities. Ada shares Ampere's.
AMPERE = 8
HOPPER = 9

_capability_by_device: dict[int, int] = {}


class KernelError(RuntimeError):
    """A Triton kernel did not compile or launch. After the first such error, no kernel is tried again."""

    has_occurred = False


@torch.compiler.assume_constant_result
def fast_paths_on() -> bool:
    """Whether the user allows fast paths."""
    return os.environ.get("OBLIVION_PLAIN", "") in ("", "0")


@torch.compiler.assume_constant_result
def _major_capability(device_index: int) -> int:
    if torch.version.hip:  # AMD's cards report a capability too
        return 0
    if device_index not in _capability_by_device:
        major, _ = torch.cuda.get_device_capability(device_index)
        _capability_by_device[device_index] = major
    return _capability_by_device[device_index]


def gpu_generation(tensor: Tensor) -> int:
    """The major compute capability of the NVIDIA card that holds `tensor`, or 0 if no kernel may take the tensor."""
    if tensor.is_cuda and tensor.dtype in (torch.bfloat16, torch.float16) and fast_paths_on():
        return _major_capability(tensor.device.index)
    return 0


def machine_runs_triton() -> bool:
    """Whether this machine could run a kernel at all: on a card, or in Triton's interpreter."""
    return triton is not None and (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1")


def triton_applies(tensor: Tensor) -> bool:
    """Whether our Triton kernels take `tensor`: on Ampere, Ada or Hopper, until one of them has failed."""
    return triton is not None and gpu_generation(tensor) in (AMPERE, HOPPER) and not KernelError.has_occurred


def hopper_kernels_apply(tensor: Tensor) -> bool:
    """Whether the kernels that need Hopper's large tiles take `tensor`."""
    return triton_applies(tensor) and gpu_generation(tensor) == HOPPER


def flash_applies(query: Tensor) -> bool:
    """Whether PyTorch's own FlashAttention kernel for variable lengths takes this query."""
    head_size = query.shape[-1]
    head_fits = head_size % 8 == 0 and head_size <= 256
    return gpu_generation(query) >= AMPERE and head_fits and HAS_FLASH and torch.backends.cuda.flash_sdp_enabled()


def is_plain_int8(weight: Any) -> bool:
    """Whether `weight` is torchao's int8 with a scale for each row and nothing more, as `--quantize 8bit` makes it."""
    if type(weight).__name__ != "Int8Tensor" or weight.act_quant_kwargs is not None or weight.act_pre_scale is not None:
        return False
    has_row_scales = weight.scale.shape == (*weight.shape[:-1], 1)
    return has_row_scales and weight.qdata.is_contiguous() and weight.scale.is_contiguous()


def retry_without_kernels(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Decorate a function that chooses between kernels and plain PyTorch, so that it survives a kernel's failure.

    The function is simply called again. By then `triton_applies` is false, so it takes its plain path.
    """

    @wraps(function)
    def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except KernelError:
            return function(*args, **kwargs)

    return call
