"""Fast twins for the modules of any family.

A twin is a subclass that keeps its module's name, weights and forward pass, and steps in only where its kernels apply.
Norms and MLPs are recognised by trying them out. Attention and Gated DeltaNet are known by name.
"""

import copy
import re
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels_decode import Norm, attend, delta_step, project, project_gated
from .kernels_delta import convolve, delta_rule
from .kernels_rows import gelu, glu, layer_norm, rms_norm, rotate
from .kernels_switch import on_hopper
from .layers_attention import release_prompt
from .layers_bands import BACKEND, attend_in_bands

ATTENTION = (
    r"(|Llama|Mistral|Mixtral|Qwen2|Qwen3|Qwen3Moe|Qwen3_5|Qwen3_5Moe|Gemma3|Gemma4Text|MuseGlimmerText)Attention"
)
WIDE = 1024  # narrower layer norms gain nothing
ACTIVATIONS = {"silu": F.silu, "gelu": lambda x: F.gelu(x, approximate="tanh")}


def _fast(x: Any) -> bool:
    # A compiled graph fuses for itself, and a tensor subclass is sharded or fake.
    return not torch.compiler.is_compiling() and type(x) is Tensor and on_hopper(x) and x.numel() > 0


def _bare(module: nn.Module, x: Tensor) -> bool:
    """Whether a module's weights can be read without calling it: it has no hooks, shards, or offloaded parts."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    weights = module.parameters(recurse=False)
    return not hooked and all(type(w) is nn.Parameter and w.device == x.device and w.is_contiguous() for w in weights)


def _streams(x: Tensor, *linears: Any) -> bool:
    """Whether one token can go through these layers' weights directly. Adapters and quantisers change the class."""
    return (x.numel() == x.shape[-1] and not torch.is_grad_enabled()) and all(
        type(linear) is nn.Linear
        and linear.bias is None
        and linear.weight.dtype == x.dtype
        and len(linear.weight) % 8 == 0
        and _bare(linear, x)
        for linear in linears
    )


@cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(4)]


def _project(x: Tensor, *linears: Any) -> Any:
    if _streams(x, *linears):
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


def _power_of_two(*sizes: int) -> bool:
    return all(size & (size - 1) == 0 for size in sizes)


class Twin(nn.Module):
    """The base of the mixins below."""

    plain_class: Any

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        """The module's own forward pass."""
        return self.plain_class.forward(self, *args, **kwargs)

    def tried(self, x: Tensor, **parts: Any) -> Tensor:
        """The plain result on the CPU, with `parts` in place of the module's own, or NaN if it will not run so."""
        probe = copy.copy(self)
        vars(probe).update(parts)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return probe.plain(x)
        except Exception:
            return torch.tensor(torch.nan)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _blank, (type(self).__bases__[0], self.plain_class), self.__getstate__()


class NormTwin(Twin):
    @cached_property
    def norm(self) -> Any:
        """The epsilon and offset that reproduce this norm, if any do."""
        eps, weight = getattr(self, "eps", getattr(self, "variance_epsilon", None)), getattr(self, "weight", None)
        if not isinstance(eps, float) or (weight is not None and weight.ndim != 1):
            return None
        gain = torch.linspace(0.2, 3, 64 if weight is None else len(weight), device="cpu", dtype=torch.float32)
        x = torch.stack([gain.square().cos() + 0.5, gain * eps**0.5])[None]
        got, normed = self.tried(x, **({} if weight is None else {"weight": gain})), F.rms_norm(x, gain.shape, eps=eps)
        for offset in (0.0, 1.0):
            if torch.allclose(got, normed * (1 if weight is None else gain + offset), atol=1e-5):
                return Norm(None, eps, offset)
        return None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not (len(args) == 1 and not kwargs and _fast(x := args[0]) and self.norm):
            return self.plain(*args, **kwargs)
        weight = getattr(self, "weight", None)
        if weight is not None and (
            hasattr(weight, "placements") or (weight.dtype, weight.shape) != (x.dtype, x.shape[-1:])
        ):
            return self.plain(x)
        return rms_norm(x, weight, self.norm.eps, self.norm.offset)


class LayerNormTwin(Twin):
    def forward(self: Any, input: Tensor) -> Tensor:
        weights = self.weight, self.bias
        usual = all(type(x) is nn.Parameter and (x.dtype, x.shape) == (input.dtype, input.shape[-1:]) for x in weights)
        if _fast(input) and usual and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda")):
            return layer_norm(input, self.weight, self.bias, self.eps)
        return self.plain(input)


class GeluTwin(Twin):
    def forward(self, input: Tensor) -> Tensor:
        return gelu(input) if _fast(input) and not input.requires_grad else self.plain(input)


class MlpTwin(Twin):
    @cached_property
    def gating(self) -> tuple[str, float] | None:
        """The activation and clamp that reproduce this MLP, if any do."""
        x, limit = (
            torch.linspace(-6, 6, 99, device="cpu", dtype=torch.float32).sinh()[None, None],
            getattr(self, "limit", 0) or 0.0,
        )
        got = self.tried(x, gate_proj=lambda x: x.clone(), up_proj=lambda x: x.roll(30, -1), down_proj=lambda x: x)
        for kind, activation in ACTIVATIONS.items():
            gate, up = activation(x), x.roll(30, -1)
            if torch.allclose(got, gate.clamp(max=limit) * up.clamp(-limit, limit) if limit else gate * up, atol=1e-4):
                return kind, float(limit)
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (len(args) == 1 and not kwargs and _fast(x := args[0]) and self.gating):
            return self.plain(*args, **kwargs)
        if _streams(x, self.gate_proj, self.up_proj):
            inner = project_gated(x, self.gate_proj.weight, self.up_proj.weight, *self.gating)
        else:
            gate, up = _project(x, self.gate_proj, self.up_proj)
            inner = glu(gate, up, *self.gating)
        return _project(inner, self.down_proj)[0]


class AttentionTwin(Twin):
    """Takes over the steps that `generate` replays, and calls on several tokens under our own backends."""

    def _projected(self: Any, x: Tensor) -> tuple[list[Tensor], Any]:
        """Query, key and value as [rows, tokens, heads, size], and what gates the result, if anything."""
        linears = {"q": self.q_proj, "k": self.k_proj, "v": self.v_proj}
        linears["gate"] = getattr(self, "gate_proj", getattr(self, "g_proj", None))
        linears = {name: linear for name, linear in linears.items() if linear is not None}
        made = dict(zip(linears, _project(x, *linears.values()), strict=True))
        key, value = (made.get(name, made["k"]).unflatten(-1, (-1, self.head_dim)) for name in "kv")
        heads = key.shape[2] * self.num_key_value_groups, -1
        query, gate = made["q"].unflatten(-1, heads), made["gate"].unflatten(-1, heads) if "gate" in made else None
        if query.shape[-1] > self.head_dim:  # Qwen3.5 projects each head's gate beside its query
            query, gate = query.chunk(2, dim=-1)
        return [query, key, value], gate

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x, rotary = args[0] if args else kwargs["hidden_states"], kwargs.get("position_embeddings")
        mask: Any = kwargs.get("attention_mask")
        ours = self.config._attn_implementation == BACKEND or (
            hasattr(mask, "dense") and self.config._attn_implementation == "sdpa"
        )
        if len(args) > 1 or not (ours and _fast(x)):
            return self.plain(*args, **kwargs)
        shared, scale = getattr(self, "qk_norm", None), self.scaling * getattr(self, "qk_scale_factor", 1)
        norms = [getattr(self, "q_norm", shared), getattr(self, "k_norm", shared), getattr(self, "v_norm", None)]
        cache: Any = kwargs.get("cache")
        room: Any = cache.layers[self.layer_idx] if len(getattr(cache, "layers", ())) > self.layer_idx else None
        if hasattr(room, "kept") and self._can_step(x, room, norms):
            (new, gate), dense = (
                self._projected(x),
                mask.dense(room.keys.shape[2], x.device) if hasattr(mask, "dense") else mask,
            )
            specs = [
                Norm() if norm is None else norm.norm._replace(weight=getattr(norm, "weight", None)) for norm in norms
            ]
            mixed = attend(
                [part[:, 0] for part in new], specs, rotary, room, dense, scale, None if gate is None else gate[:, 0]
            )
            return _project(mixed, self.o_proj)[0], None

        new, gate = self._projected(x)
        new = [part if norm is None else norm(part) for norm, part in zip(norms, new, strict=True)]
        if rotary is not None:
            cos, sin = (table.expand(*x.shape[:2], -1).flatten(0, 1) for table in rotary)
            new[:2] = (rotate(part.flatten(0, 1), cos, sin).view(part.shape) for part in new[:2])
        query, key, value = (part.to(new[2].dtype).transpose(1, 2) for part in new)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
            release_prompt(cache.layers[self.layer_idx], x.shape[1])
        if getattr(self, "store_full_length_kv", False):  # for Gemma 4's drafters
            kwargs["shared_kv_states"][self.layer_type] = key, value
        dropout = self.config.attention_dropout if self.training else 0.0
        mixed = attend_in_bands(self, query, key, value, mask, scaling=scale, dropout=dropout)[0]
        return _project((mixed if gate is None else mixed * gate.sigmoid()).flatten(2), self.o_proj)[0], None

    def _can_step(self: Any, x: Tensor, room: Any, norms: list) -> bool:
        known = all(norm is None or (getattr(norm, "norm", None) and _bare(norm, x)) for norm in norms)
        return known and room.keys.dtype == x.dtype and _power_of_two(self.head_dim) and self.head_dim >= 16


class DeltaTwin(Twin):
    """Takes over all but the calls that a cache may have to roll back, and those with packed documents."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x, index = args[0] if args else kwargs["hidden_states"], self.layer_idx
        cache: Any = kwargs.get("cache")
        if (
            len(args) > 1
            or not _fast(x)
            or kwargs.get("cu_seq_lens_q") is not None
            or (cache and cache.is_recording_past(index))
        ):
            return self.plain(*args, **kwargs)
        sizes = self.head_k_dim, self.head_v_dim
        usual = (
            self.activation == "silu"
            and _power_of_two(*sizes, self.conv_kernel_size)
            and 16 <= min(sizes) <= max(sizes) <= 128
        )
        window, state = (
            (None, None) if cache is None else (cache.get_conv_state(index), cache.get_recurrent_state(index))
        )
        bare = _bare(self.conv1d, x) and _bare(self.norm, x) and type(self.conv1d) is nn.Conv1d
        if not (usual and bare) or (state is not None and torch.is_grad_enabled()):
            return self.plain(*args, **kwargs)

        mask = kwargs.get("attention_mask")
        x = x if mask is None else x * mask[..., None].to(x.dtype)
        made = _project(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        if x.shape[1] == 1 and all(kept is not None and kept.is_contiguous() for kept in (window, state)):
            if hasattr(cache, "increase_count"):  # in Transformers 5.24, recurrent layers count no tokens
                cache.increase_count(index, 0)
            return _project(delta_step(self, made, window, state), self.out_proj)[0]

        mixed, z, b, a = made
        if cache is not None:
            mixed = cache.update_conv_state(mixed.mT, index, conv_kernel_size=self.conv_kernel_size).mT
        parts = convolve(mixed, self.conv1d.weight)[:, -x.shape[1] :].split(
            [self.key_dim, self.key_dim, self.value_dim], -1
        )
        query, key, value = (
            part.unflatten(-1, (-1, size)) for part, size in zip(parts, (sizes[0], *sizes), strict=True)
        )
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        read, state = delta_rule(query, key, value, log_decay, b.sigmoid(), state)
        if cache is not None:
            cache.update_recurrent_state(state, index)
        return self.out_proj(glu(z, rms_norm(read, self.norm.weight, self.layer_norm_epsilon, 0.0).flatten(2), "silu"))


@cache
def _twin_class(twin: type, plain: type) -> type:
    return type(plain.__name__, (twin, plain), {"plain_class": plain, "__module__": plain.__module__})


def _blank(twin: type, plain: type) -> Any:
    return object.__new__(_twin_class(twin, plain))


def _twin_for(module: nn.Module) -> type | None:
    name, parts = type(module).__name__, {name for name, _ in module.named_children()}
    if type(module) is nn.LayerNorm and module.normalized_shape[0] >= WIDE:
        return LayerNormTwin
    if name == "GELUActivation":
        return GeluTwin
    if name.endswith("RMSNorm") and not parts:
        return NormTwin
    if parts - {"act_fn"} == {"gate_proj", "up_proj", "down_proj"} and not list(module.parameters(recurse=False)):
        return MlpTwin
    if (
        re.fullmatch(ATTENTION, name)
        and not getattr(getattr(module, "config", None), "num_kv_shared_layers", 0)
        and hasattr(module, "o_proj")
    ):
        return AttentionTwin
    return DeltaTwin if re.fullmatch("Qwen3_5(Moe)?GatedDeltaNet", name) else None


def install_twins(model: nn.Module) -> None:
    """Give a twin to each module of `model` that can have one."""
    for module in model.modules():
        plain: type = type(module)
        if not hasattr(module, "plain_class") and (twin := _twin_for(module)):
            module.__class__ = _twin_class(twin, plain)
