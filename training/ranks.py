"""Coordinates the processes (ranks) of a training run under `accelerate launch` or `torchrun`.

Everything here also works in a single process, where there is nothing to coordinate.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.distributed.tensor import DTensor

T = TypeVar("T")


def world_size() -> int:
    """How many processes the launcher started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    """Which of them this is."""
    return int(os.environ.get("RANK", 0))


def rank_device() -> torch.device:
    """The device on which this rank computes."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def connect(on_gpu: bool) -> None:
    """Join the ranks, for work that comes before `TrainingArguments` would join them."""
    if world_size() > 1 and not dist.is_initialized():
        PartialState(cpu=not on_gpu, backend=None if on_gpu else "gloo")


def take_fsdp_request() -> bool:
    """Whether the launcher's config asks for FSDP.

    The request is removed from the environment: Transformers shards the model as it loads, and accelerate must not
    shard it again.
    """
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    return os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"


@cache
def _long_timeout_group() -> dist.ProcessGroup:
    """A group in which to wait for the first rank, which may write for hours. The default one gives up in minutes."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timedelta(days=1)))


def broadcast(value: T) -> T:
    """Return the first rank's `value` on every rank. The others wait for it."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, group=_long_timeout_group())
    return values[0]


def largest(value: int) -> int:
    """The largest of all ranks' values. Every rank must call this."""
    if world_size() == 1:
        return value
    maximum = torch.tensor(value)
    dist.all_reduce(maximum, dist.ReduceOp.MAX, group=_long_timeout_group())
    return int(maximum)


def wait_for_all() -> None:
    """Return when every rank has called this."""
    if world_size() > 1:
        dist.barrier(_long_timeout_group())


@contextmanager
def on_first_rank(make_context: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """Enter a context on the first rank only, and yield its value on all. It exits when all have finished the block."""
    with ExitStack() as stack:
        value = None
        if rank() == 0:
            value = stack.enter_context(make_context())
        yield cast(T, broadcast(value))
        wait_for_all()


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, or all of an ordinary one."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
