"""The processes of a run under `accelerate launch` or `torchrun`. With one process, all of this does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


def world_size() -> int:
    """How many processes the launcher started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    """Which of them this is."""
    return int(os.environ.get("RANK", 0))


def asked_for_fsdp() -> bool:
    """Whether the launcher's config says FSDP. Transformers shards as it loads, so accelerate is left out of it."""
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    return os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"


@cache
def _patient() -> Any:
    """A group in which to wait for the first rank, which may write for hours. The usual one gives up in minutes."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def agreed(value: Any) -> Any:
    """The first rank's value. The others wait for it."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, group=_patient())
    return values[0]


@contextmanager
def on_first_rank(context: Callable[[], AbstractContextManager]) -> Iterator[Any]:
    """Enter a context on the first rank, and give all its value. It ends when all have come to the end of the block."""
    with ExitStack() as stack:
        yield agreed(stack.enter_context(context()) if rank() == 0 else None)
        wait_for_all()


def wait_for_all() -> None:
    """Go on when every rank has come here."""
    if world_size() > 1:
        dist.barrier(_patient())


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every rank must ask."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_device() -> torch.device:
    """Where this rank computes."""
    return (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
    )
