"""The replacement for Gated DeltaNet.

fla has such kernels too, but tunes itself for over a minute on first use, and refuses to train on Hopper with the
Triton that comes with torch 2.11.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernel_delta import convolve, delta_rule, delta_step
from .kernel_rows import glu, rms_norm
from .replacement import Replacement, apply_linears, is_bare, power_of_two, stream, takes
from .switch import stepping_aside

_rehearsed: set[tuple] = set()


def plain_convolve(x: Tensor, weight: Tensor) -> Tensor:
    """The twin of `convolve`."""
    return F.silu(F.conv1d(F.pad(x.mT, (weight.shape[2] - 1, 0)), weight, groups=len(weight))).mT


def plain_delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """The twin of `delta_rule`, from an empty state, a token at a time."""
    unit = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2)[..., None] for x in unit)
    state, read = value.new_zeros(()), []  # [rows, heads, key size, value size]
    for q, k, v, g, b in zip(*(x.unbind(1) for x in (query, key, value, log_decay, beta)), strict=True):
        state = state * g.exp()[..., None, None]
        state = state + k * (b[..., None] * (v - (state * k).sum(-2)))[..., None, :]
        read.append((state * q).sum(-2) * q.shape[-2] ** -0.5)
    return torch.stack(read, dim=1)


class FastDeltaNet(Replacement):
    """Takes over all but the calls that a cache may have to roll back, and those with packed documents."""

    @staticmethod
    def suits(module: Any) -> bool:
        sizes = module.head_k_dim, module.head_v_dim
        return power_of_two(*sizes, module.conv_kernel_size) and 16 <= min(sizes) <= max(sizes) <= 128

    @staticmethod
    def probes(module: nn.Module) -> list[tuple[Tensor, dict[str, Any]]]:
        return [(stream(largest=3), {})]

    def on_twins(self: Any, x: Tensor, **kwargs: Any) -> Tensor:
        mixed, z, b, a = self._projected(x)
        read = plain_delta_rule(*self._operands(plain_convolve(mixed, self.conv1d.weight), b, a))
        normed = F.rms_norm(read, read.shape[-1:], self.norm.weight, self.layer_norm_epsilon)
        return self.out_proj(F.silu(z) * normed.flatten(2))

    @stepping_aside
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        x, index = args[0] if args else kwargs["hidden_states"], self.layer_idx
        cache: Any = kwargs.get("cache")
        unusual = len(args) > 1 or kwargs.get("cu_seq_lens_q") is not None or type(self.conv1d) is not nn.Conv1d
        if unusual or not takes(x) or (cache and cache.is_recording_past(index)):
            return super().forward(*args, **kwargs)
        kept: Any = (None, None) if cache is None else (cache.get_conv_state(index), cache.get_recurrent_state(index))
        if not (is_bare(self.conv1d, x) and is_bare(self.norm, x)) or (kept[1] is not None and torch.is_grad_enabled()):
            return super().forward(*args, **kwargs)

        mask = kwargs.get("attention_mask")
        mixed, z, b, a = made = self._projected(x if mask is None else x * mask[..., None].to(x.dtype))
        if x.shape[1] == 1 and all(state is not None and state.is_contiguous() for state in kept):
            self._rehearse("step", lambda: delta_step(self, made, *(state.clone() for state in kept)))
            if hasattr(cache, "increase_count"):  # in Transformers 5.24, recurrent layers count no tokens
                cache.increase_count(index, 0)
            return apply_linears(delta_step(self, made, *kept), self.out_proj)[0]
        if cache is not None:
            self._rehearse("prompt", lambda: self._read(*made, kept[1]))
            mixed = cache.update_conv_state(mixed.mT, index, conv_kernel_size=self.conv_kernel_size).mT
        read, state = self._read(mixed, z, b, a, kept[1])
        if cache is not None:
            cache.update_recurrent_state(state, index)
        return self.out_proj(read)

    def _read(self: Any, mixed: Tensor, z: Tensor, b: Tensor, a: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        read, state = delta_rule(*self._operands(convolve(mixed, self.conv1d.weight)[:, -z.shape[1] :], b, a), state)
        return glu(z, rms_norm(read, self.norm.weight, self.layer_norm_epsilon, 0.0).flatten(2), "silu"), state

    def _rehearse(self, job: str, work: Callable[[], Any]) -> None:
        """Once the cache has moved on, it is too late for a kernel to fail."""
        if (kind := (job, self.head_k_dim, self.head_v_dim)) not in _rehearsed:
            work()
            _rehearsed.add(kind)

    def _projected(self, x: Tensor) -> list[Tensor]:
        return list(apply_linears(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a))

    def _operands(self: Any, convolved: Tensor, b: Tensor, a: Tensor) -> list[Tensor]:
        """Query, key, value, log decay and beta."""
        parts, sizes = convolved.split([self.key_dim] * 2 + [self.value_dim], -1), [self.head_k_dim] * 2
        heads = (x.unflatten(-1, (-1, size)) for x, size in zip(parts, [*sizes, self.head_v_dim], strict=True))
        return [*heads, -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias), b.sigmoid()]
