"""What the Triton kernels share: how they are launched, and how `torch.compile` sees them.

Importing this, or any file of kernels, raises ImportError without Triton. Their callers then take the plain path.
"""

import warnings
import zlib
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .switch import KernelError, card_for

try:
    import triton as triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:
    raise ImportError("Oblivion's kernels need Triton.") from None


class Tiled(NamedTuple):
    """A kernel argument that is copied in blocks of one shape. Reads past its edges give 0, and writes are dropped."""

    tensor: Tensor
    block: list[int]


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument. While a graph is traced, only the shapes around it count."""
    first = args[0].tensor if isinstance(args[0], Tiled) else args[0]
    if isinstance(first, FakeTensor):
        return
    try:
        with torch.cuda.device(first.get_device()):
            kernel[grid](*(TensorDescriptor.from_tensor(*x) if isinstance(x, Tiled) else x for x in args), **options)
    except Exception as error:  # from Triton's compiler, the C compiler that it needs, or the driver
        if not KernelError.seen:
            KernelError.seen = True
            warnings.warn(f"A Triton kernel failed, so the plain, slower paths run: {error!r:.300}", stacklevel=2)
        raise KernelError from error


def rehearsed(function: Callable) -> Callable:
    """Try the backward pass on first use, since by the time that it is needed, the plain path is out of reach."""
    known = set()

    @wraps(function)
    def call(*args: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            kind = tuple((x.shape[-1], x.dtype, x.requires_grad) for x in args if isinstance(x, Tensor))
            if kind not in known and any(needs_grad for *_, needs_grad in kind):
                own = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in args]
                with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # unseen by checkpointing
                    results = function(*own)
                (results[0] if isinstance(results, tuple) else results).sum().backward()
                known.add(kind)
        return function(*args)

    return call


def early(x: Tensor) -> dict[str, bool]:
    """Options for a kernel that calls `await_inputs`. On Hopper, it starts before the one before has ended."""
    starts_early = card_for(x) >= 9 and x.numel() < 2**17
    return {"EARLY": True, "launch_pdl": True} if starts_early else {"EARLY": False}


@triton.jit
def await_inputs(EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Let the next kernel start, and wait for the one before. Up to here, a kernel may read nothing but weights."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def opaque(function: Callable) -> Callable:
    """Make a function that allocates its results and then calls `launch` a single operator in compiled graphs."""
    # Each loaded checkpoint has its own copy of this code, so the copies need names of their own.
    name = f"oblivion_{zlib.crc32(function.__module__.encode()):x}::{function.__name__.strip('_')}"
    operator = torch.library.custom_op(name, function, mutates_args=())
    operator.register_fake(function)

    @wraps(function)
    def call(*args: Any) -> Any:
        return operator(*args) if torch.compiler.is_compiling() else function(*args)

    return call
