"""Replacements for modules of any family, and the proof that each must pass.

A replacement is a subclass of the module's class, such as `FastLlamaMLP`, with the same weights. It says what the
module does in terms of our kernels. Run on the kernels' plain twins, on the CPU in fp32, that must give what the
module's own `forward` gives. Both get the same random weights, and inputs from tiny to huge.
"""

import copy
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from .kernel_decode import project
from .switch import runs_triton, stepping_aside

NARROW = 8  # the width of the stream in a proof
LEAVING = ("o_proj", "out_proj", "down_proj")
TOLERANCE = 5e-5  # of each token's norm. The two forms of GELU lie four times as far apart


def takes(x: object) -> bool:
    """Whether the kernels take `x`. A compiled graph fuses for itself, and a tensor subclass is sharded or fake."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and runs_triton(x) and x.numel() > 0


def is_bare(module: nn.Module, x: Tensor) -> bool:
    """Whether a module's weights can be read without calling it: it has no hooks, shards, or offloaded parts."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    weights = module.parameters(recurse=False)
    return not hooked and all(type(w) is nn.Parameter and w.device == x.device and w.is_contiguous() for w in weights)


def reads_weights(x: Tensor, *linears: Any) -> bool:
    """Whether one token can go through these layers' weights directly. Adapters and quantisers change the class."""
    return (x.numel() == x.shape[-1] and not torch.is_grad_enabled() and takes(x)) and all(
        type(linear) is nn.Linear
        and linear.bias is None
        and linear.weight.dtype == x.dtype
        and len(linear.weight) % 8 == 0
        and is_bare(linear, x)
        for linear in linears
    )


@cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(4)]


@stepping_aside
def apply_linears(x: Tensor, *linears: Any) -> Sequence[Tensor]:
    """Each of these layers on `x`."""
    if reads_weights(x, *linears):
        return project(x, *(linear.weight for linear in linears))
    if len(linears) == 1 or not (x.is_cuda and torch.cuda.is_current_stream_capturing()) or torch.is_grad_enabled():
        return [linear(x) for linear in linears]
    # In a graph they run side by side, so that the small ones cost no time of their own.
    main, made = torch.cuda.current_stream(x.device), []
    for linear, stream in zip(linears, streams := _side_streams(x.device)[: len(linears)], strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            made.append(linear(x))
    for stream in streams:
        main.wait_stream(stream)
    return made


def power_of_two(*sizes: int) -> bool:
    """Whether all are."""
    return all(size & (size - 1) == 0 for size in sizes)


def _stand_in(module: nn.Module) -> Any:
    """The module with random weights and no hooks. Its linear maps read a narrow stream, and the last is left out."""
    probe = copy.copy(module)
    vars(probe).update(training=False, _forward_hooks={}, _forward_pre_hooks={})
    probe._parameters = {
        name: x if x is None else nn.Parameter(torch.rand(x.shape, dtype=torch.float32) + 0.5)
        for name, x in module._parameters.items()
    }
    probe._modules = {name: child and _stand_in_child(name, child) for name, child in module._modules.items()}
    return probe


def _stand_in_child(name: str, child: nn.Module) -> nn.Module:
    if not isinstance(child, nn.Linear):
        return _stand_in(child)
    narrow = nn.Identity() if name in LEAVING else nn.Linear(NARROW, child.out_features, False, dtype=torch.float32)
    for weight in narrow.parameters():
        weight.normal_(std=NARROW**-0.5)
    return narrow


def stream(width: int = NARROW, largest: float = 100) -> Tensor:
    """Inputs for a proof, [1, tokens, width]. The smallest tokens show an epsilon, and the largest a clamp."""
    scales = largest * torch.logspace(-7, 0, 15, dtype=torch.float32)
    return (scales[:, None] * torch.randn(15, width, dtype=torch.float32))[None]


class Replacement(nn.Module):
    """A subclass says which modules it `suits`, and its `forward` steps in where the kernels apply."""

    is_replacement, keeps_name = True, False

    @staticmethod
    def suits(module: Any) -> bool:
        """Whether the module has the parts that the replacement needs."""
        raise NotImplementedError

    @staticmethod
    def settings(module: Any) -> Iterable[dict[str, Any]]:
        """The attributes of a replacement to try in turn."""
        return [{}]

    @staticmethod
    def probes(module: Any) -> list[tuple[Tensor, dict[str, Any]]]:
        """Inputs for the proof, each with its keyword arguments. The module may refuse any but the first."""
        return [(stream(), {})]

    @classmethod
    def wrap(cls, module: nn.Module, settings: dict[str, Any]) -> Self:
        """The replacement, which shares the module's weights and parts."""
        fast = _blank(cls, type(module))
        vars(fast).update(vars(module) | settings)
        return fast

    @classmethod
    def proven(cls, module: nn.Module) -> Self | None:
        """A replacement that reproduces `module`, if there is one."""
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            plain = _stand_in(module)
            wanted = [(probe, tried(plain.forward, *probe)) for probe in cls.probes(plain)]
            for settings in cls.settings(module) if wanted[0][1] is not None else []:
                fast = cls.wrap(plain, settings)
                if all(x is None or _agree(tried(fast.on_twins, *probe), x) for probe, x in wanted):
                    return cls.wrap(module, settings)
        return None

    def on_twins(self, x: Tensor, **kwargs: Any) -> Any:
        """What `forward` computes, with the plain twin of each kernel."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _blank, type(self).__bases__, self.__getstate__()


def tried(function: Any, x: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """The first result, or None if there is an error."""
    try:
        output = function(x, **kwargs)
    except Exception:  # a module that only looks alike fails in any way it likes
        return None
    return output[0] if isinstance(output, tuple) else output


def _agree(got: Tensor | None, want: Tensor) -> bool:
    alike = got is not None and got.shape == want.shape
    return alike and bool(((got - want).norm(dim=-1) <= TOLERANCE * want.norm(dim=-1)).all())  # type: ignore[operator]


@cache
def _subclass(kind: Any, plain: type) -> type:
    return type(
        plain.__name__ if kind.keeps_name else f"Fast{plain.__name__}", (kind, plain), {"__module__": kind.__module__}
    )


def _blank(kind: type, plain: type) -> Any:
    return object.__new__(_subclass(kind, plain))
