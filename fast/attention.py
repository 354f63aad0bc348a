"""The replacement for an attention module: a subclass of its class, which install.py swaps in if both compute the same.

It covers the usual variations: one projection or three, norms on each head or across all, partial or no rotary
positions, values that are the keys, and a sigmoid gate on the result. It has two fast ways:

- In a step of a CUDA graph, one kernel norms, rotates, stores and attends: `_decode_step`.
- Any other call runs the norm and rotation kernels, and then the backend in sdpa.py: `_attend`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..base_attention import rotate as plain_rotate
from ..base_masks import LazyMask
from ..base_private import release_prompt
from .graph_cache import GraphCacheLayer
from .kernel_attend import HeadNorms, Heads, attend_step
from .kernel_decode import project
from .kernel_launch import MIN_DOT_SIZE
from .kernel_rotate import rotate
from .kernel_rows import NO_NORM, Norm, Residual
from .linears import apply_linears, can_bypass, can_project, kernels_take, matrix_of
from .modules import FastRMSNorm
from .proof import Probe, attention_probes
from .replacement import Replacement
from .sdpa import attend_without_mask
from .switch import SDPA_BACKEND, retry_without_kernels

Rotation = Callable[[Tensor, Tensor, Tensor], Tensor]  # rotates [tokens, heads, head size] by cos and sin


class NormModules(NamedTuple):
    """The module's norms over each head, where it has them. `_can_decode_step` checks that they were replaced."""

    query: FastRMSNorm | None
    key: FastRMSNorm | None
    value: FastRMSNorm | None


class FastAttention(Replacement):
    """Only for modules that use our attention backend, so that a backend which the user chose is respected."""

    config: PreTrainedConfig
    layer_idx: int
    layer_type: str
    head_dim: int
    num_key_value_groups: int
    scaling: float
    o_proj: nn.Linear

    uses_rotary: bool  # false for a layer that is given rotary tables, and ignores them
    norms_span_heads: bool  # whether the query and the key are each normed whole, and not head by head

    @staticmethod
    def suits(module: nn.Module) -> bool:
        config = getattr(module, "config", None)
        if config is None or not _has_usual_projections(module):
            return False
        if config._attn_implementation == "sdpa":
            return config.model_type == "rnj1"  # its masks are lazy under the stock backend too
        return config._attn_implementation == SDPA_BACKEND

    @staticmethod
    def why_unsuited(module: nn.Module) -> str:
        if not _has_usual_projections(module):
            return "It has neither q_proj and k_proj, nor qkv_proj."
        return "It does not use our attention backend. Its model was not proven to suit that, or you chose another."

    @staticmethod
    def candidate_settings(module: nn.Module) -> list[dict[str, object]]:
        return [
            {"uses_rotary": uses_rotary, "norms_span_heads": norms_span_heads}
            for uses_rotary in (True, False)
            for norms_span_heads in (False, True)
        ]

    @staticmethod
    def probes(module: nn.Module) -> list[Probe]:
        return attention_probes(module)

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        return self._attend(hidden_states, kwargs, _rotate_plainly)

    @retry_without_kernels
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        hidden_states = args[0] if args else kwargs["hidden_states"]
        if len(args) > 1 or not self._takes_call(hidden_states, kwargs):
            return super().forward(*args, **kwargs)
        if not self._can_decode_step(hidden_states, kwargs):
            return self._attend(hidden_states, kwargs, rotate), None
        projected = apply_linears(hidden_states, *self._input_projections().values())
        (output,) = apply_linears(self._decode_step(projected, kwargs), self.o_proj)
        return output, None

    def can_decode_token(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether `decode_token` can take this call."""
        if not self._can_decode_step(hidden_states, kwargs):
            return False
        inputs_fit = can_project(hidden_states, *self._input_projections().values())
        return inputs_fit and can_project(hidden_states, self.o_proj)

    def decode_token(self, hidden_states: Tensor, kwargs: dict[str, Any], norm: Norm, residual: Residual) -> Tensor:
        """The output for one token, with the norm before it and the addition after it."""
        projected = project(hidden_states, *map(matrix_of, self._input_projections().values()), norm=norm)
        (output,) = project(self._decode_step(projected, kwargs), matrix_of(self.o_proj), residual=residual)
        return output

    def _takes_call(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
        backend = self.config._attn_implementation
        has_lazy_mask = isinstance(kwargs.get("attention_mask"), LazyMask)
        backend_fits = backend == SDPA_BACKEND or (backend == "sdpa" and has_lazy_mask)
        return backend_fits and kernels_take(hidden_states)

    def _can_decode_step(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether this call is a step of a CUDA graph, and the decoding kernel can take it."""
        cache_layers = getattr(kwargs.get("cache"), "layers", ())
        if self.layer_idx >= len(cache_layers):
            return False
        cache_layer = cache_layers[self.layer_idx]
        if not isinstance(cache_layer, GraphCacheLayer) or cache_layer.keys.dtype != hidden_states.dtype:
            return False
        if self.head_dim % MIN_DOT_SIZE:
            return False
        for norm in self._norm_modules():
            if norm is not None and not (isinstance(norm, FastRMSNorm) and can_bypass(norm, hidden_states)):
                return False
        return self._takes_call(hidden_states, kwargs)

    def _decode_step(self, projected: Sequence[Tensor], kwargs: dict[str, Any]) -> Tensor:
        """From the outputs of `_input_projections` to the input of `o_proj`."""
        heads = self._split_heads(projected)
        norms = HeadNorms(*map(_as_kernel_argument, self._norm_modules()))
        cache_layer = kwargs["cache"].layers[self.layer_idx]
        mask = kwargs["attention_mask"]
        if isinstance(mask, LazyMask):
            mask = mask.dense(cache_layer.max_cache_len, heads.query.device)
        return attend_step(heads, norms, self._rotary_tables(kwargs), cache_layer, mask, self._score_scale())

    def _input_projections(self) -> dict[str, nn.Linear]:
        """The linear layers that read the hidden states. Gemma 4 may have none for values, and uses its keys."""
        linears = {
            "all": getattr(self, "qkv_proj", None),
            "query": getattr(self, "q_proj", None),
            "key": getattr(self, "k_proj", None),
            "value": getattr(self, "v_proj", None),
            "gate": getattr(self, "gate_proj", getattr(self, "g_proj", None)),
        }
        return {name: linear for name, linear in linears.items() if linear is not None}

    def _norm_modules(self) -> NormModules:
        if self.norms_span_heads:
            return NormModules(query=None, key=None, value=None)
        shared = getattr(self, "qk_norm", None)
        return NormModules(
            query=getattr(self, "q_norm", shared),
            key=getattr(self, "k_norm", shared),
            value=getattr(self, "v_norm", None),
        )

    def _rotary_tables(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        return kwargs.get("position_embeddings") if self.uses_rotary else None

    def _score_scale(self) -> float:
        return self.scaling * getattr(self, "qk_scale_factor", 1)

    def _split_heads(self, projected: Sequence[Tensor]) -> Heads:
        """The outputs of `_input_projections`, each as [rows, tokens, heads, size]."""
        by_name = dict(zip(self._input_projections(), projected, strict=True))
        if "all" in by_name:
            key_width = by_name["all"].shape[-1] // (self.num_key_value_groups + 2)
            parts = by_name["all"].split([self.num_key_value_groups * key_width, key_width, key_width], dim=-1)
            for name, part in zip(("query", "key", "value"), parts, strict=True):
                by_name[name] = part.contiguous()
        if self.norms_span_heads:
            by_name["query"] = self.get_submodule("q_norm")(by_name["query"])
            by_name["key"] = self.get_submodule("k_norm")(by_name["key"])

        key = by_name["key"].unflatten(-1, (-1, self.head_dim))
        value = by_name.get("value", by_name["key"]).unflatten(-1, (-1, self.head_dim))
        query_heads = key.shape[2] * self.num_key_value_groups
        query = by_name["query"].unflatten(-1, (query_heads, -1))
        gate = None
        if query.shape[-1] > self.head_dim:  # Qwen3.5 projects each head's gate beside its query
            query, gate = query.chunk(2, dim=-1)
        elif "gate" in by_name:
            gate = by_name["gate"].unflatten(-1, (query_heads, -1))
        return Heads(query, key, value, gate)

    def _attend(self, hidden_states: Tensor, kwargs: dict[str, Any], rotation: Rotation) -> Tensor:
        """The whole module, step by step."""
        rows, tokens, _ = hidden_states.shape
        query, key, value, gate = self._split_heads(apply_linears(hidden_states, *self._input_projections().values()))

        norms = self._norm_modules()
        if norms.query is not None:
            query = norms.query(query)
        if norms.key is not None:
            key = norms.key(key)
        if norms.value is not None:
            value = norms.value(value)

        rotary_tables = self._rotary_tables(kwargs)
        if rotary_tables is not None:
            cos, sin = (table.expand(rows, tokens, -1).flatten(0, 1) for table in rotary_tables)
            query = rotation(query.flatten(0, 1), cos, sin).view(query.shape)
            key = rotation(key.flatten(0, 1), cos, sin).view(key.shape)

        # Under autocast a norm may have returned fp32. From here on, tensors are [rows, heads, tokens, size].
        query = query.to(value.dtype).transpose(1, 2)
        key = key.to(value.dtype).transpose(1, 2)
        value = value.transpose(1, 2)
        cache = kwargs.get("cache")
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
            release_prompt(cache.layers[self.layer_idx], tokens)
        if getattr(self, "store_full_length_kv", False):  # Gemma 4's drafters read these
            kwargs["shared_kv_states"][self.layer_type] = key, value

        dropout = self.config.attention_dropout if self.training else 0.0
        attended, _ = attend_without_mask(
            self, query, key, value, kwargs.get("attention_mask"), scaling=self._score_scale(), dropout=dropout
        )
        if gate is not None:
            attended = attended * gate.sigmoid()
        (output,) = apply_linears(attended.flatten(2), self.o_proj)
        return output


def _has_usual_projections(module: nn.Module) -> bool:
    children = module._modules.keys()
    return {"q_proj", "k_proj", "o_proj"} <= children or {"qkv_proj", "o_proj"} <= children


def _rotate_plainly(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return plain_rotate(heads, cos[:, None], sin[:, None])


def _as_kernel_argument(norm: FastRMSNorm | None) -> Norm:
    return NO_NORM if norm is None else norm.as_kernel_argument()
