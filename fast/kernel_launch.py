"""What the Triton kernels share: how they are launched, and how `torch.compile` sees them.

Importing this, or any file of kernels, raises ImportError without Triton. Their callers then take the plain path.
"""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

try:
    import triton as triton
    import triton.language as tl  # noqa: F401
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
    if not isinstance(first, FakeTensor):
        with torch.cuda.device(first.get_device()):
            kernel[grid](*(TensorDescriptor.from_tensor(*x) if isinstance(x, Tiled) else x for x in args), **options)


def opaque(function: Callable) -> Callable:
    """Make a function that allocates its results and then calls `launch` a single operator in compiled graphs."""
    # Each loaded checkpoint has its own copy of this code, so the copies need names of their own.
    name = re.sub(r"\W", "_", function.__module__) + "::" + function.__name__.strip("_")
    operator = torch.library.custom_op(name, function, mutates_args=())
    operator.register_fake(function)

    @wraps(function)
    def call(*args: Any) -> Any:
        return operator(*args) if torch.compiler.is_compiling() else function(*args)

    return call
