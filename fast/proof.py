"""Tools for proving that a module of any family computes what we think it does, before a fast path relies on that.

No table says which modules of which families a fast path fits. Instead, a small copy of the module gets random weights,
and inputs from tiny to huge. On the CPU in fp32, its own `forward` must then give the same as our account of it.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

PROBE_WIDTH = 8  # the hidden size in a proof, which is small so that proofs take no time
PROBE_TOKENS = 15
FAR_POSITION = 10**5
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj", "output_linear")
TOLERANCE = 5e-5  # as a share of each token's norm. The exact and the tanh form of GELU lie four times as far apart


class Probe(NamedTuple):
    """The arguments of one call in a proof."""

    hidden_states: Tensor
    kwargs: dict[str, Any]


@contextmanager
def proving() -> Iterator[None]:
    """The conditions of a proof. The user's random state is left as it was."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield


def random_hidden_states(width: int = PROBE_WIDTH, largest: float = 100) -> Tensor:
    """Inputs for a proof, [1, tokens, width]. The smallest tokens reveal an epsilon, and the largest a clamp."""
    scales = largest * torch.logspace(-7, 0, PROBE_TOKENS, dtype=torch.float32)
    return (scales[:, None] * torch.randn(PROBE_TOKENS, width, dtype=torch.float32))[None]


class _ProbeCache:
    """Claims a long past, and alters what it stores. That shows whether attention caches the usual keys and values."""

    def __init__(self, layer_idx: int) -> None:
        self.layers = {layer_idx: None}

    def get_seq_length(self, *args: Any) -> int:
        return FAR_POSITION

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys.roll(1, -1), values.flip(-1)


def attention_probes(attention: Any) -> list[Probe]:
    """Calls of an attention module, with far positions and a hole in the mask."""
    positions = torch.arange(PROBE_TOKENS)
    mask = (positions[:, None] >= positions) & (positions != 1)
    kwargs = {
        "attention_mask": mask[None, None],
        "position_ids": FAR_POSITION * positions[None],
        "position_embeddings": _random_rotary_tables(attention.head_dim // 2),
        "cache": _ProbeCache(attention.layer_idx),
        "shared_kv_states": {},
    }
    hidden_states = random_hidden_states(largest=3)  # with larger ones, the softmax would magnify rounding
    each_token_alone = (positions[:, None] == positions)[None, None]
    return [
        Probe(hidden_states, kwargs),
        Probe(hidden_states, {**kwargs, "position_embeddings": _random_rotary_tables(attention.head_dim // 4)}),
        Probe(hidden_states, {**kwargs, "position_embeddings": None}),
        Probe(random_hidden_states(), {**kwargs, "attention_mask": each_token_alone}),
    ]


def _random_rotary_tables(frequencies: int) -> tuple[Tensor, Tensor]:
    angles = torch.randn(1, PROBE_TOKENS, frequencies, dtype=torch.float32).repeat(1, 1, 2)
    return angles.cos(), angles.sin()


def shallow_copy(module: nn.Module) -> Any:
    """A copy without hooks, in evaluation mode, whose children and tensors can be swapped for others."""
    copied = copy.copy(module)
    copied.training = False
    copied._forward_hooks = {}
    copied._forward_pre_hooks = {}
    copied._parameters = dict(module._parameters)
    copied._buffers = dict(module._buffers)
    copied._modules = dict(module._modules)
    return copied


def small_copy(module: nn.Module) -> Any:
    """A copy for a proof, with random weights. Its linear layers read PROBE_WIDTH values."""
    small = shallow_copy(module)
    for name, weight in module._parameters.items():
        if weight is not None:
            small._parameters[name] = nn.Parameter(_around_one(weight.shape))
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.is_floating_point():  # a checkpoint may hold other values than it has now
            small._buffers[name] = _around_one(buffer.shape)
    for name, child in module._modules.items():
        if isinstance(child, nn.Linear):
            small._modules[name] = _small_linear(name, child)
        elif child is not None:
            small._modules[name] = small_copy(child)
    return small


def _around_one(shape: torch.Size) -> Tensor:
    return torch.rand(shape, dtype=torch.float32) + 0.5


def random_matrix(*shape: int) -> nn.Parameter:
    """Weights that keep the size of what they multiply."""
    return nn.Parameter(torch.randn(shape, dtype=torch.float32) * shape[-1] ** -0.5)


def _small_linear(name: str, linear: nn.Linear) -> nn.Module:
    if name in OUTPUT_PROJECTIONS:  # the proof compares what goes into it
        return nn.Identity()
    small = nn.Linear(PROBE_WIDTH, linear.out_features, bias=False, dtype=torch.float32)
    small.weight = random_matrix(linear.out_features, PROBE_WIDTH)
    return small


def output_or_none(forward: Callable[..., object], probe: Probe) -> object:
    """What `forward` returns for the probe, or None if it raises. Dropout takes the same values in every call."""
    torch.default_generator.manual_seed(0)
    try:
        return forward(probe.hidden_states.clone(), **probe.kwargs)
    except Exception:  # a module that only looks like the expected one can fail in any way
        return None


def hidden_states_from(forward: Callable[..., object], probe: Probe) -> Tensor | None:
    """The hidden states that `forward` returns for the probe, or None if it refuses it."""
    output = output_or_none(forward, probe)
    if isinstance(output, tuple):  # attention also returns its weights
        output = output[0]
    return output if isinstance(output, Tensor) else None


def agrees(actual: Tensor | None, expected: Tensor) -> bool:
    """Whether each token is the same in both, but for rounding."""
    if actual is None or actual.shape != expected.shape:
        return False
    errors = (actual - expected).norm(dim=-1)
    return bool((errors <= TOLERANCE * expected.norm(dim=-1)).all())
