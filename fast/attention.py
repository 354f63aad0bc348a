"""The replacement for attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base_attention import rotate as plain_rotate
from ..base_masks import LazyMask
from ..base_private import release_prompt
from .graph_cache import GraphCacheLayer
from .kernel_attend import attend
from .kernel_decode import Norm
from .kernel_rotate import rotate
from .modules import FastRMSNorm
from .replacement import Replacement, apply_linears, is_bare, power_of_two, stream, takes
from .sdpa import attend_without_mask
from .switch import BACKEND, stepping_aside


class FastAttention(Replacement):
    """Takes over the steps that `generate` replays, and calls on several tokens, under our own attention backend."""

    @staticmethod
    def suits(module: Any) -> bool:
        if not {"q_proj", "k_proj", "o_proj"} <= module._modules.keys() or not hasattr(module, "config"):
            return False
        backend = module.config._attn_implementation  # RNJ-1's masks are lazy under stock's `sdpa` too
        return backend == BACKEND or (backend, module.config.model_type) == ("sdpa", "rnj1")

    @staticmethod
    def probes(module: Any) -> list[tuple[Tensor, dict[str, Any]]]:
        x, size = stream(largest=3), module.head_dim
        tokens = torch.arange(x.shape[1])
        mask = ((tokens[:, None] >= tokens) & (tokens != 1))[None, None]
        shared = {"attention_mask": mask, "position_ids": 10**5 * tokens[None], "shared_kv_states": {}}
        angles = (torch.randn(1, len(tokens), n, dtype=x.dtype).repeat(1, 1, 2) for n in (size // 2, size // 4))
        return [(x, shared | {"position_embeddings": y}) for y in [*((z.cos(), z.sin()) for z in angles), None]]

    def on_twins(self, x: Tensor, **kwargs: Any) -> Tensor:
        return self._attend(x, kwargs, lambda part, cos, sin: plain_rotate(part, cos[:, None], sin[:, None]))

    @stepping_aside
    def forward(self: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        x = args[0] if args else kwargs["hidden_states"]
        if len(args) > 1 or not self._takes(x, kwargs):
            return super().forward(*args, **kwargs)
        if not self.can_step(x, kwargs):
            return self._attend(x, kwargs, rotate), None
        return apply_linears(self.step(apply_linears(x, *self.linears().values()), kwargs), self.o_proj)[0], None

    def _takes(self: Any, x: Tensor, kwargs: dict[str, Any]) -> bool:
        backend, is_lazy = self.config._attn_implementation, isinstance(kwargs.get("attention_mask"), LazyMask)
        return (backend == BACKEND or (is_lazy and backend == "sdpa")) and takes(x)

    def can_step(self: Any, x: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether this is a step of a graph, and the kernel can take it."""
        layers = getattr(kwargs.get("cache"), "layers", ())
        if len(layers) <= self.layer_idx or not isinstance(layer := layers[self.layer_idx], GraphCacheLayer):
            return False
        known = all(norm is None or (isinstance(norm, FastRMSNorm) and is_bare(norm, x)) for norm in self._norms())
        fits = layer.keys.dtype == x.dtype and power_of_two(self.head_dim) and self.head_dim >= 16
        return known and fits and self._takes(x, kwargs)

    def step(self: Any, made: Sequence[Tensor], kwargs: dict[str, Any]) -> Tensor:
        """From what the `linears` have made to what `o_proj` reads."""
        (new, gate), rotary = self._heads(made), kwargs.get("position_embeddings")
        layer, mask = kwargs["cache"].layers[self.layer_idx], kwargs.get("attention_mask")
        dense: Any = mask.dense(layer.max_cache_len, made[0].device) if isinstance(mask, LazyMask) else mask
        specs = [Norm() if norm is None else norm.spec for norm in self._norms()]
        gate = None if gate is None else gate.flatten(0, 1)
        return attend([part.flatten(0, 1) for part in new], specs, rotary, layer, dense, self._scale(), gate)

    def _norms(self) -> list[Any]:
        shared = getattr(self, "qk_norm", None)
        return [getattr(self, "q_norm", shared), getattr(self, "k_norm", shared), getattr(self, "v_norm", None)]

    def _scale(self: Any) -> float:
        return self.scaling * getattr(self, "qk_scale_factor", 1)

    def linears(self: Any) -> dict[str, Any]:
        """Those that read the stream."""
        linears = {"q": self.q_proj, "k": self.k_proj, "v": self.v_proj}
        linears["gate"] = getattr(self, "gate_proj", getattr(self, "g_proj", None))
        return {name: linear for name, linear in linears.items() if linear is not None}

    def _heads(self: Any, projections: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Query, key and value as [rows, tokens, heads, size], and what gates the result, if anything."""
        made = dict(zip(self.linears(), projections, strict=True))
        key, value = (made.get(name, made["k"]).unflatten(-1, (-1, self.head_dim)) for name in "kv")
        heads = key.shape[2] * self.num_key_value_groups, -1
        query, gate = made["q"].unflatten(-1, heads), made["gate"].unflatten(-1, heads) if "gate" in made else None
        if query.shape[-1] > self.head_dim:  # Qwen3.5 projects each head's gate beside its query
            query, gate = query.chunk(2, dim=-1)
        return [query, key, value], gate

    def _attend(self: Any, x: Tensor, kwargs: dict[str, Any], rotate: Callable) -> Tensor:
        new, gate = self._heads(apply_linears(x, *self.linears().values()))
        new = [part if norm is None else norm(part) for norm, part in zip(self._norms(), new, strict=True)]
        if (rotary := kwargs.get("position_embeddings")) is not None:
            cos, sin = (table.expand(*x.shape[:2], -1).flatten(0, 1) for table in rotary)
            new[:2] = (rotate(part.flatten(0, 1), cos, sin).view(part.shape) for part in new[:2])
        query, key, value = (part.to(new[2].dtype).transpose(1, 2) for part in new)
        if (cache := kwargs.get("cache")) is not None:
            key, value = cache.update(key, value, self.layer_idx)
            release_prompt(cache.layers[self.layer_idx], x.shape[1])
        if getattr(self, "store_full_length_kv", False):  # for Gemma 4's drafters
            kwargs["shared_kv_states"][self.layer_type] = key, value
        options = {"scaling": self._scale(), "dropout": self.config.attention_dropout if self.training else 0.0}
        mixed = attend_without_mask(self, query, key, value, kwargs.get("attention_mask"), **options)[0]
        return apply_linears((mixed if gate is None else mixed * gate.sigmoid()).flatten(2), self.o_proj)[0]
