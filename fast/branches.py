"""Branches of a CUDA graph: work that the GPU does beside other work, and so fills the gaps between its kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


class Branch:
    """One branch off the current stream. Branches that are open at the same time need different names.

    What a branch reads must stay alive until it is joined, or the memory could be given to other work too early. A
    caller that would drop such a tensor sooner passes it as `keep_alive`.
    """

    def __init__(self, device: torch.device, name: str, keep_alive: Tensor | None = None) -> None:
        self.keep_alive = keep_alive
        self.trunk = torch.cuda.current_stream(device)
        self.stream = _stream(device, self.trunk.cuda_stream, name)

    @staticmethod
    def applies(tensor: Tensor) -> bool:
        """Whether work on `tensor` now goes into a CUDA graph that has no backward pass.

        Outside a graph, Python launches kernels too slowly to gain from a branch.
        """
        if not tensor.is_cuda or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        return torch.cuda.is_current_stream_capturing()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The work of this block follows all earlier work, and runs beside the later until `join`."""
        self.stream.wait_stream(self.trunk)
        with torch.cuda.stream(self.stream):
            yield

    def join(self) -> None:
        """Make all later work wait for the branch."""
        self.trunk.wait_stream(self.stream)


@cache
def _stream(device: torch.device, trunk: int, name: str) -> torch.cuda.Stream:
    """Streams are kept, because cuBLAS takes memory for each that it meets."""
    return new_stream(device)


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream on which to capture.

    PyTorch hands out the same 32 streams of each priority in turn. With the usual priority we could get one on which
    another thread is at work, and capture that work too.
    """
    return torch.cuda.Stream(device, priority=-1)
