"""The replacement for Gated DeltaNet, the recurrent layer of Qwen3.5: a subclass that runs our Triton kernels.

The layer projects its input, convolves query, key and value over the last few tokens, runs the gated delta rule, and
ends with a gated RMS norm. install.py swaps the replacement in if `plain_forward` gives what the original does.

The fla package has such kernels too. But it tunes itself for over a minute on first use, and refuses to train on Hopper
with the Triton that comes with torch 2.11.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from .kernel_convolve import convolve, convolve_step
from .kernel_delta import NORM_EPS, delta_rule
from .kernel_delta_step import delta_step
from .kernel_launch import MIN_DOT_SIZE, is_power_of_two
from .kernel_rows import glu, rms_norm
from .linears import apply_linears, can_bypass, kernels_take
from .proof import Probe, random_hidden_states
from .replacement import Replacement
from .switch import retry_without_kernels

MAX_HEAD_SIZE = 128

_kernels_tried: set[tuple[str, int, int]] = set()  # by job, key size and value size


class Projected(NamedTuple):
    """The outputs of the four input projections, each [rows, tokens, width]."""

    qkv: Tensor  # query, key and value side by side
    output_gate: Tensor
    beta_logits: Tensor
    decay_logits: Tensor


class RuleInputs(NamedTuple):
    """The inputs of the delta rule."""

    query: Tensor  # [rows, tokens, key heads, key size]
    key: Tensor  # likewise
    value: Tensor  # [rows, tokens, value heads, value size]
    log_decay: Tensor  # [rows, tokens, value heads]
    beta: Tensor  # likewise: how strongly each token is written


def plain_convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """`convolve` in plain PyTorch."""
    channels, _, taps = weight.shape
    padded = F.pad(inputs.mT, (taps - 1, 0))
    return F.silu(F.conv1d(padded, weight, groups=channels)).mT


def plain_delta_rule(inputs: RuleInputs) -> Tensor:
    """`delta_rule` in plain PyTorch: from an empty state, a token at a time."""
    _, tokens, key_heads, key_size = inputs.key.shape
    group_size = inputs.value.shape[2] // key_heads
    queries = _unit_length(inputs.query).repeat_interleave(group_size, dim=2)
    keys = _unit_length(inputs.key).repeat_interleave(group_size, dim=2)

    state = inputs.value.new_zeros(())  # it broadcasts to [rows, heads, key size, value size]
    outputs = []
    for token in range(tokens):
        query = queries[:, token, :, :, None]
        key = keys[:, token, :, :, None]
        state = state * inputs.log_decay[:, token, :, None, None].exp()
        recalled = (state * key).sum(-2)
        update = inputs.beta[:, token, :, None] * (inputs.value[:, token] - recalled)
        state = state + key * update[..., None, :]
        outputs.append((state * query).sum(-2) * key_size**-0.5)
    return torch.stack(outputs, dim=1)


def _unit_length(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


class FastDeltaNet(Replacement):
    """Takes all calls but those that a cache may have to roll back, and those with packed documents."""

    layer_idx: int
    num_k_heads: int
    head_k_dim: int
    head_v_dim: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    layer_norm_epsilon: float
    in_proj_qkv: nn.Linear
    in_proj_z: nn.Linear
    in_proj_b: nn.Linear
    in_proj_a: nn.Linear
    conv1d: nn.Conv1d
    A_log: Tensor
    dt_bias: Tensor
    norm: nn.RMSNorm  # the family's own class, of which only the weight is read
    out_proj: nn.Linear

    @staticmethod
    def suits(module: Any) -> bool:
        head_sizes = module.head_k_dim, module.head_v_dim
        heads_fit = all(is_power_of_two(size) and MIN_DOT_SIZE <= size <= MAX_HEAD_SIZE for size in head_sizes)
        return heads_fit and is_power_of_two(module.conv_kernel_size)

    @staticmethod
    def probes(module: nn.Module) -> list[Probe]:
        return [Probe(random_hidden_states(largest=3), {})]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        projected = self._project(hidden_states)
        convolved = plain_convolve(projected.qkv, self.conv1d.weight)
        read = plain_delta_rule(self._rule_inputs(convolved, projected))
        normed = F.rms_norm(read, read.shape[-1:], self.norm.weight, self.layer_norm_epsilon)
        return self.out_proj(F.silu(projected.output_gate) * normed.flatten(2))

    @retry_without_kernels
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden_states = args[0] if args else kwargs["hidden_states"]
        if len(args) > 1 or not self._takes_call(hidden_states, kwargs):
            return super().forward(*args, **kwargs)
        cache = kwargs.get("cache")
        if cache is not None and torch.is_grad_enabled() and cache.get_recurrent_state(self.layer_idx) is not None:
            return super().forward(*args, **kwargs)  # the kernels pass no gradient through an earlier state

        mask = kwargs.get("attention_mask")
        if mask is not None:
            hidden_states = hidden_states * mask[..., None].to(hidden_states.dtype)
        projected = self._project(hidden_states)
        if cache is None:
            output, _ = self._run_in_chunks(projected, state=None)
            return self.out_proj(output)
        return self._forward_with_cache(projected, cache)

    def _takes_call(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
        has_packed_documents = kwargs.get("cu_seq_lens_q") is not None
        if has_packed_documents or type(self.conv1d) is not nn.Conv1d or not kernels_take(hidden_states):
            return False
        cache = kwargs.get("cache")
        if cache is not None and len(cache) > 0 and cache.is_recording_past(self.layer_idx):
            return False
        return can_bypass(self.conv1d, hidden_states) and can_bypass(self.norm, hidden_states)

    def _forward_with_cache(self, projected: Projected, cache: Cache) -> Tensor:
        window = cache.get_conv_state(self.layer_idx)  # the last inputs of the convolution
        state = cache.get_recurrent_state(self.layer_idx)
        can_update_in_place = all(cached is not None and cached.is_contiguous() for cached in (window, state))
        if projected.qkv.shape[1] == 1 and can_update_in_place:
            self._try_kernels_once("step", lambda: self._run_one_token(projected, window.clone(), state.clone()))
            if hasattr(cache, "increase_count"):  # in Transformers 5.24, recurrent layers count no tokens
                cache.increase_count(self.layer_idx, 0)
            (output,) = apply_linears(self._run_one_token(projected, window, state), self.out_proj)
            return output

        self._try_kernels_once("prompt", lambda: self._run_in_chunks(projected, state))
        with_window = cache.update_conv_state(projected.qkv.mT, self.layer_idx, conv_kernel_size=self.conv_kernel_size)
        output, last_state = self._run_in_chunks(projected._replace(qkv=with_window.mT), state)
        cache.update_recurrent_state(last_state, self.layer_idx)
        return self.out_proj(output)

    def _try_kernels_once(self, job: str, trial: Callable[[], object]) -> None:
        """If a kernel is going to fail, it must do so before the cache changes, or the plain path could not retry."""
        kernels = job, self.head_k_dim, self.head_v_dim
        if kernels not in _kernels_tried:
            trial()
            _kernels_tried.add(kernels)

    def _project(self, hidden_states: Tensor) -> Projected:
        linears = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        return Projected(*apply_linears(hidden_states, *linears))

    def _rule_inputs(self, convolved: Tensor, projected: Projected) -> RuleInputs:
        query, key, value = convolved.split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        return RuleInputs(
            query=query.unflatten(-1, (-1, self.head_k_dim)),
            key=key.unflatten(-1, (-1, self.head_k_dim)),
            value=value.unflatten(-1, (-1, self.head_v_dim)),
            log_decay=-self.A_log.float().exp() * F.softplus(projected.decay_logits.float() + self.dt_bias),
            beta=projected.beta_logits.sigmoid(),
        )

    def _run_in_chunks(self, projected: Projected, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The input of `out_proj`, and the last state. `projected.qkv` may begin with tokens from the cache."""
        new_tokens = projected.output_gate.shape[1]
        convolved = convolve(projected.qkv, self.conv1d.weight)[:, -new_tokens:]
        read, state = delta_rule(*self._rule_inputs(convolved, projected), state)
        del convolved  # to lower the peak of memory
        normed = rms_norm(read, self.norm.weight, self.layer_norm_epsilon, 0.0)
        return glu(projected.output_gate, normed.flatten(2), "silu"), state

    def _run_one_token(self, projected: Projected, window: Tensor, state: Tensor) -> Tensor:
        """The input of `out_proj`. `window` and `state` are updated in place."""
        return delta_step(
            qkv=convolve_step(projected.qkv, window, self.conv1d.weight),
            output_gate=projected.output_gate,
            beta_logits=projected.beta_logits,
            decay_logits=projected.decay_logits,
            log_decay_rate=self.A_log,
            decay_bias=self.dt_bias,
            norm_weight=self.norm.weight,
            norm_eps=self.layer_norm_epsilon,
            key_heads=self.num_k_heads,
            state=state,
        )
