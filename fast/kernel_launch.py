"""What the Triton kernels share: how they are launched, how a failure is caught, and how `torch.compile` sees them.

Without Triton, importing this or any other file of kernels raises ImportError. Their callers then use plain PyTorch.
"""

import warnings
import zlib
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .switch import HOPPER, KernelError, gpu_generation

try:
    import triton as triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:
    raise ImportError("Oblivion's kernels need Triton.") from None

Params = ParamSpec("Params")
Result = TypeVar("Result")

MIN_DOT_SIZE = 16  # `tl.dot` takes no shorter axis
EARLY_LAUNCH_LIMIT = 2**17  # a kernel on fewer values than this is short enough to gain from starting early


class Tiled(NamedTuple):
    """A kernel argument that is loaded and stored in blocks of one shape, through a tensor descriptor.

    It needs no masks: reads past its edges give 0, and writes past them are dropped.
    """

    tensor: Tensor
    block_shape: list[int]


class AttentionTile(NamedTuple):
    """How an attention kernel is cut up. A program owns `size` rows, and walks over the other side `step` at a time."""

    size: int
    step: int
    warps: int
    stages: int

    def launch_options(self) -> dict[str, int]:
        """These as keyword arguments of `launch`."""
        return {"TILE": self.size, "STEP": self.step, "num_warps": self.warps, "num_stages": self.stages}


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return (dividend + divisor - 1) // divisor


def is_power_of_two(size: int) -> bool:
    """Whether `size` can be the length of an axis in a kernel."""
    return size & (size - 1) == 0


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Run a kernel on the device of its first argument. A `Tiled` must be passed by position.

    Raises:
        KernelError: If the kernel does not compile or launch. The first failure also gives a warning.
    """
    first_tensor = args[0].tensor if isinstance(args[0], Tiled) else args[0]
    if isinstance(first_tensor, FakeTensor):  # `torch.compile` is tracing, and wants only the shapes of the results
        return
    try:
        with torch.cuda.device(first_tensor.get_device()):
            arguments = [TensorDescriptor.from_tensor(*arg) if isinstance(arg, Tiled) else arg for arg in args]
            kernel[grid](*arguments, **kwargs)
    except Exception as error:  # from Triton's compiler, the C compiler that it needs, or the driver
        if not KernelError.has_occurred:
            KernelError.has_occurred = True
            warnings.warn(f"A Triton kernel failed, so the plain, slower paths run: {error!r:.300}", stacklevel=2)
        raise KernelError from error


def try_backward_first(function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate a differentiable function, so that its first call on each kind of input also tries its backward pass.

    A backward kernel that fails then does so while the caller can still take the plain path. In the real backward pass
    it would be too late.
    """
    tried = set()

    @wraps(function)
    def call(*args: Any) -> Result:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            tensors = [arg for arg in args if isinstance(arg, Tensor)]
            signature = tuple((tensor.shape[-1], tensor.dtype, tensor.requires_grad) for tensor in tensors)
            if signature not in tried and any(tensor.requires_grad for tensor in tensors):
                _run_forward_and_backward(function, args)
                tried.add(signature)
        return function(*args)

    return call


def _run_forward_and_backward(function: Callable[..., Any], args: tuple) -> None:
    detached = [arg.detach().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg for arg in args]
    # These hooks change nothing. They hide the trial from those of gradient checkpointing, which count saved tensors.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        output = function(*detached)
    if isinstance(output, tuple):
        output = output[0]
    output.sum().backward()


def early_launch_options(inputs: Tensor) -> dict[str, bool]:
    """Launch options for a kernel that calls `wait_for_inputs`.

    On Hopper, a short kernel starts before the previous one has ended. NVIDIA calls this programmatic dependent launch.
    """
    if gpu_generation(inputs) >= HOPPER and inputs.numel() < EARLY_LAUNCH_LIMIT:
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Let the next kernel start, and wait for the previous one. Before this, a kernel may read nothing but weights."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def weight_columns(start, BLOCK_COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A block of columns, of which a thread takes 8 even in int8. It then needs no other thread's inputs."""
    return start + tl.max_contiguous(tl.arange(0, BLOCK_COLUMNS), 8)


@triton.jit
def widen(weights):  # type: ignore[no-untyped-def]
    """Weights in half precision or in int8, as fp32."""
    if weights.dtype == tl.int8:
        # The GPU converts integers more slowly than it reads them. But the last bit of 1.5 * 2**23 is worth exactly 1,
        # so adding an integer to its bits adds it to its value.
        weights = (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    return weights.to(tl.float32)


def as_custom_op(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Decorate a function that allocates its results and calls `launch`, so that `torch.compile` sees one operator."""
    # Each loaded checkpoint has its own copy of this code, so each copy needs a namespace of its own.
    namespace = f"oblivion_{zlib.crc32(function.__module__.encode()):x}"
    operator = torch.library.custom_op(f"{namespace}::{function.__name__.strip('_')}", function, mutates_args=())
    operator.register_fake(function)

    @wraps(function)
    def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return operator(*args, **kwargs)
        return function(*args, **kwargs)  # which spares the dispatcher's overhead

    return call
