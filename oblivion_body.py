"""The body of a fusion: a stock host model, with seams that hooks run between its layers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .base_attention import document_bounds, is_packed, text_positions
from .base_families import find_layers, own_model_class
from .base_model import zero_from
from .base_parts import find
from .base_private import has_recurrent_state
from .configuration_oblivion import OblivionConfig
from .oblivion_block import with_stream
from .oblivion_cache import add_blocks, set_aside, split_cache

Gate = float | Tensor
DOCUMENT_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def is_closed(gate: Gate) -> bool:
    """Whether a gate is the number 0. A tensor's values are never looked at."""
    return not isinstance(gate, Tensor) and gate == 0


class SeamCall:
    """What the seams need for one call. It rides through the host as a keyword argument, like `BlockStream`.

    Seams that are not among `gates` do not run.
    """

    final_states: Tensor  # what the host's head reads
    reader: Any = None  # of the tokens, if a seam that runs watches them

    def __init__(self, seams: Any, gates: dict[str, Gate], caches: dict[str, Cache], inputs: dict[str, Any]) -> None:
        self.seams, self.gates, self.caches, self.inputs = seams, gates, caches, inputs
        self.read: dict[str, Tensor] = {}  # each whole donor's final states
        self.reached: list[str] = []

    def write(self, name: str, stream: Tensor) -> Tensor:
        """The stream after one seam. A closed one may have to fill its cache, and then what it makes is dropped."""
        self.reached.append(name)
        if name not in self.gates:
            return stream
        inputs = {"read": self.read[name]} if name in self.read else self.inputs | {"cache": self.caches.get(name)}
        written = self.seams[name](stream, self.gates[name], **inputs)
        if not self.seams[name].config.writes_after_media:
            written = torch.where(self.reader.after_media.to(written.device), stream.to(written.device), written)
        return stream if is_closed(self.gates[name]) else written


def _before_stack(stack: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if (call := kwargs.get("seam_call")) and call.reader:  # with no call, the host was called on its own
        call.reader.read(call, kwargs.get("inputs_embeds"))


def _before_layer(names: list[str], layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    stream = _after_layer(names, layer, args, kwargs, args[0] if args else kwargs["hidden_states"])
    return ((stream, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": stream})


def _after_layer(names: list[str], layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    for name in names if "seam_call" in kwargs else []:
        output = with_stream(output, partial(kwargs["seam_call"].write, name))
    return output


def _after_stack(stack: nn.Module, args: tuple, kwargs: dict[str, Any], output: ModelOutput) -> None:
    if "seam_call" in kwargs:
        kwargs["seam_call"].final_states = output[0]


def add_hooks(host: PreTrainedModel, config: OblivionConfig) -> None:
    """The hooks by which the host runs the seams."""
    _, layers = find_layers(host)
    for index in sorted({seam.after_layer for seam in config.seams} - {None}):
        names = [seam.name for seam in config.seams if seam.after_layer == index]
        if index < 0:
            layers[0].register_forward_pre_hook(partial(_before_layer, names), with_kwargs=True, prepend=True)
        else:  # ahead of the hook that records `hidden_states`, so that those include the seam
            layers[index].register_forward_hook(partial(_after_layer, names), with_kwargs=True, prepend=True)
    host.get_decoder().register_forward_pre_hook(_before_stack, with_kwargs=True)
    host.get_decoder().register_forward_hook(_after_stack, with_kwargs=True)


def _beside(module: nn.Module, used: list[nn.Module]) -> list[nn.Module]:
    """The largest parts of `module` that hold none of `used`."""
    if not any(part in used for part in module.modules()):
        return [module]
    return [] if module in used else [part for child in module.children() for part in _beside(child, used)]


def sometimes_idle(host: PreTrainedModel) -> list[nn.Module]:
    """The host's towers, unless they run on a blank when other ranks need them to."""
    if own_model_class(host.config):
        return host._sometimes_idle()
    return _beside(host, [host.get_decoder(), host.get_output_embeddings()])


@dataclass
class FusionOutput(MoeModelOutputWithPast):
    """`last_hidden_state` is what the head reads: the host's final states, and beside them those of the `voters`.

    `host_output` is all that the host returned, with its own logits for the tokens that were asked for.
    """

    host_output: ModelOutput | None = None
    voters: tuple[str, ...] | None = None


class OblivionModel(nn.Module):
    """The body of a fusion: the host's stack with the seams. Its modules are the fusion's own."""

    host: PreTrainedModel
    seams: Any
    reader_class: Any
    _tp_plan = _pp_plan = None

    def __init__(self, config: OblivionConfig, host: PreTrainedModel, seams: nn.ModuleDict) -> None:
        super().__init__()
        self.config, self.stack, self.seams = config, host.base_model, seams
        vars(self)["host"] = host  # not a child, since its head is no part of the body
        self.reader_class = find("TokenReader") if any(seam.watches_tokens for seam in config.seams) else None
        self.is_recurrent = has_recurrent_state(add_blocks(DynamicCache(), config))

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        gates: Gate | dict[str, Gate] | None = None,
        logits_to_keep: int | Tensor = 1,
        **kwargs: Any,
    ) -> FusionOutput:
        """The final states. The host runs whole, since only its own `forward` knows its arguments and its head."""
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:
            raise ValueError("A fusion takes a 2D attention_mask, from which the host and each block build their own.")
        if (tokens := input_ids if input_ids is not None else inputs_embeds) is None:
            raise ValueError("Pass input_ids or inputs_embeds.")
        positions = text_positions(position_ids)
        use_cache = self.config.use_cache if use_cache is None else use_cache
        if is_packed(positions, attention_mask, cache, self.is_recurrent):
            attention_mask, use_cache = None, False
            for config in (self.config.get_text_config(), *(seam.block.config for seam in self.seams.values())):
                bounds = document_bounds(config, positions, len(tokens))
                kwargs = kwargs | bounds if kwargs.get("cu_seq_lens_q") is None else kwargs
        if cache is None and use_cache and not (self.host.training and self.host.is_activation_checkpointing):
            cache = DynamicCache()
        running = self._running(self._gates(gates, tokens.shape[:2]), cache)
        host_cache, caches = (None, {}) if cache is None else split_cache(cache, self.config, tokens.shape[1])

        inputs = {"attention_mask": attention_mask, "position_ids": positions}
        inputs |= {key: kwargs[key] for key in DOCUMENT_BOUNDS if key in kwargs}
        call = SeamCall(self.seams, running, caches, inputs)
        if any(self.seams[name].config.watches_tokens for name in call.gates):
            call.reader = self.reader_class(self.config, self.host, tokens, call.inputs, cache)
        for flag in ("output_hidden_states", "output_attentions"):
            if getattr(self.config, flag):
                kwargs.setdefault(flag, True)
        output = self.host(
            input_ids=input_ids,
            inputs_embeds=inputs_embeds,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=host_cache,
            use_cache=cache is not None,
            logits_to_keep=self._spare_tokens(logits_to_keep, tokens),
            seam_call=call,
            **kwargs | {"return_dict": True},
        )
        if len(call.reached) != sum(seam.after_layer is not None for seam in self.config.seams):
            raise ValueError("the stack does not hand keyword arguments to its layers, or does not run each one once")
        states = call.final_states
        if self.host.training and torch.distributed.is_available() and torch.distributed.is_initialized():
            # Other ranks may have a gradient for the towers and draft layers.
            drafts = find_layers(self.host)[1][self.config.num_hidden_layers :]
            zero = zero_from([*sometimes_idle(self.host), *drafts])
            states, output.logits = states + zero, output.logits + zero
        if voters := tuple(name for name in call.read if self.seams[name].config.votes):
            states = call.reader.beside(states, call, voters)
        recorded = {key: output.get(key) for key in ("hidden_states", "attentions", "router_logits")}
        return FusionOutput(last_hidden_state=states, cache=cache, host_output=output, voters=voters, **recorded)

    def _running(self, gates: dict[str, Gate], cache: Cache | None) -> dict[str, Gate]:
        """The gates of the seams that run. A closed block still fills a cache that may serve it open later."""
        keeps_up = cache is not None and not getattr(cache, "is_private", False)
        idle = {x.name for x in self.config.seams if is_closed(gates[x.name]) and (x.is_whole or not keeps_up)}
        if cache is not None:
            set_aside(add_blocks(cache, self.config), self.config, idle)
        return {name: gate for name, gate in gates.items() if name not in idle}

    def _spare_tokens(self, keep: int | Tensor, tokens: Tensor) -> int | Tensor:
        """Given a number, a host that shares keys drops the other tokens part of the way up, where seams need them."""
        shares_keys = getattr(self.config.get_text_config(), "num_kv_shared_layers", 0)
        if shares_keys and isinstance(keep, int):
            return torch.arange(tokens.shape[1], device=tokens.device)[-keep:]
        return keep

    def _gates(self, gates: Gate | dict[str, Gate] | None, shape: torch.Size) -> dict[str, Gate]:
        """Each seam's gate, as a number or a tensor that broadcasts against [rows, tokens, width]."""
        given = {} if gates is None else gates if isinstance(gates, dict) else dict.fromkeys(self.seams, gates)
        resolved = {seam.name: seam.gate for seam in self.config.seams}
        for name, gate in given.items():
            if name not in resolved:
                raise ValueError(f"gates names the seam {name!r}, and this model has {list(resolved)}.")
            if isinstance(gate, Tensor) and gate.shape == shape[: gate.ndim]:
                gate = gate.reshape(*gate.shape, *[1] * (3 - gate.ndim))
            elif not isinstance(gate, int | float):
                found = list(gate.shape) if isinstance(gate, Tensor) else type(gate).__name__
                raise ValueError(
                    f"The gate of {name!r} must be a number or a tensor of shape {[shape[0]]} or {list(shape)}, "
                    f"not {found}."
                )
            resolved[name] = gate
        return resolved
