"""A fusion: a stock host model, with seams that hooks run between its layers."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel, initialization
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import SAFE_WEIGHTS_NAME, ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .base_attention import is_packed, text_positions
from .base_families import build_language_model, find_layers, own_model_class
from .base_loss import LossPlan, cap_logits
from .base_model import StrictPreTrainedModel, zero_from
from .base_private import FusionGenerationMixin, has_recurrent_state
from .configuration_oblivion import OblivionConfig
from .oblivion_block import with_stream
from .oblivion_cache import add_blocks, split_cache
from .oblivion_seam import Seam

Gate = float | Tensor
DOCUMENT_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class SeamCall:
    """What the seams need for one call. It rides through the host as a keyword argument, like `BlockStream`."""

    final_states: Tensor  # what the host's head reads

    def __init__(self, seams: nn.ModuleDict, gates: dict[str, Gate], caches: dict[str, Cache], inputs: dict) -> None:
        self.seams, self.gates, self.caches, self.inputs = seams, gates, caches, inputs
        self.ran: list[str] = []

    def run(self, name: str, stream: Tensor) -> Tensor:
        """The stream after one seam."""
        self.ran.append(name)
        gate, cache = self.gates[name], self.caches.get(name)
        if cache is None and not isinstance(gate, Tensor) and gate == 0:
            return stream
        return self.seams[name](stream, gate, cache=cache, **self.inputs)


def _run_seams(names: list[str], layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    if "seam_call" not in kwargs:  # the host was called on its own
        return output
    for name in names:
        output = with_stream(output, partial(kwargs["seam_call"].run, name))
    return output


def _keep_final_states(stack: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    if "seam_call" in kwargs:
        kwargs["seam_call"].final_states = output[0]


def _beside(module: nn.Module, used: list[nn.Module]) -> list[nn.Module]:
    """The largest parts of `module` that hold none of `used`."""
    if not any(part in used for part in module.modules()):
        return [module]
    return [] if module in used else [part for child in module.children() for part in _beside(child, used)]


def _sometimes_idle(host: PreTrainedModel) -> list[nn.Module]:
    """A stock host's towers. Our own run on a blank when other ranks need them to."""
    return [] if own_model_class(host.config) else _beside(host, [host.get_decoder(), host.get_output_embeddings()])


@dataclass
class FusionOutput(MoeModelOutputWithPast):
    """`host_output` is all that the host returned, with the logits that were asked for."""

    host_output: ModelOutput | None = None


class OblivionModel(nn.Module):
    """The body of a fusion: the host's stack with the seams. Its modules are the fusion's own."""

    host: PreTrainedModel
    _tp_plan = _pp_plan = None

    def __init__(self, config: OblivionConfig, host: PreTrainedModel, seams: nn.ModuleDict) -> None:
        super().__init__()
        self.config, self.stack, self.seams = config, host.base_model, seams
        vars(self)["host"] = host  # not a child, since its head is no part of the body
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
        if cache is None and use_cache and not (self.host.training and self.host.is_activation_checkpointing):
            cache = DynamicCache()
        host_cache, caches = (None, {}) if cache is None else split_cache(add_blocks(cache, self.config), self.config)

        inputs = {"attention_mask": attention_mask, "position_ids": positions}
        inputs |= {key: kwargs[key] for key in DOCUMENT_BOUNDS if key in kwargs}
        call = SeamCall(self.seams, self._gates(gates, tokens.shape[:2]), caches, inputs)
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
        if len(call.ran) != len(self.seams):
            raise ValueError("the stack does not hand keyword arguments to its layers, or does not run each one once")
        states = call.final_states
        if self.host.training and torch.distributed.is_available() and torch.distributed.is_initialized():
            # Other ranks may have a gradient for the towers and draft layers.
            drafts = find_layers(self.host)[1][self.config.num_hidden_layers :]
            zero = zero_from([*_sometimes_idle(self.host), *drafts])
            states, output.logits = states + zero, output.logits + zero
        recorded = {key: output.get(key) for key in ("hidden_states", "attentions", "router_logits")}
        return FusionOutput(last_hidden_state=states, cache=cache, host_output=output, **recorded)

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


class OblivionForCausalLM(StrictPreTrainedModel, FusionGenerationMixin):
    """A host language model with donor layers spliced into it. A fresh one computes exactly what its host does."""

    config: OblivionConfig
    _supports_flex_attn = True

    def __init__(self, config: OblivionConfig) -> None:
        # Read before the base class fills in defaults: unless the user chose, each family picks its own backend.
        backends = config._attn_implementation, config._experts_implementation
        super().__init__(config)
        for seam in config.seams:
            seam.donor_config._attn_implementation, seam.donor_config._experts_implementation = backends
        self.host = build_language_model(config.host_config)
        self.seams: Any = nn.ModuleDict({seam.name: Seam(seam, config.hidden_size) for seam in config.seams})
        self.input_modalities = self.host.input_modalities
        self.is_recurrent = self.base_model.is_recurrent

        _, layers = find_layers(self.host)
        for index, layer in enumerate(layers):
            if names := [seam.name for seam in config.seams if seam.after_layer == index]:
                # Ahead of the hook that records `hidden_states`, so that those include the seam.
                layer.register_forward_hook(partial(_run_seams, names), with_kwargs=True, prepend=True)
        self.host.get_decoder().register_forward_hook(_keep_final_states, with_kwargs=True)

        # `post_init` gathers these from direct children only.
        for rule in ("_no_split_modules", "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            setattr(self, rule, {name for seam in self.seams.values() for name in getattr(seam.block, rule)})
        self.post_init()

    @property
    def base_model(self) -> OblivionModel:
        """The body. It is not a child, so that tensors keep their names: `host.*` and `seams.*`."""
        body = self.__dict__.get("body")
        if body is None or body.host is not self.host:  # as in a replica that `DataParallel` has made
            body = self.__dict__["body"] = OblivionModel(self.config, self.host, self.seams)
        return body

    def get_decoder(self) -> OblivionModel:
        """The body."""
        return self.base_model

    def complete_cache(self, cache: Cache, static_length: int | None = None) -> Cache:
        """Give an unused cache that was built for the host the layers of the blocks too."""
        return add_blocks(cache, self.config, static_length)

    def _sometimes_idle(self) -> list[nn.Module]:
        return _sometimes_idle(self.host)

    def _init_weights(self, module: nn.Module) -> None:
        for seam in self.seams.values():
            if module is seam.input_stitch:
                initialization.normal_(module.weight, std=self.config.hidden_size**-0.5)
            elif module is seam.output_stitch:
                initialization.zeros_(module.weight)
                initialization.zeros_(module.bias)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path | None, *args: Any, **kwargs: Any) -> Any:
        """Load a folder that `oblivion fuse` or `save_pretrained` wrote."""
        try:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        except OSError as error:
            if "file named" not in str(error) or SAFE_WEIGHTS_NAME not in str(error):
                raise
            raise OSError(
                f"{pretrained_model_name_or_path} describes a fusion but holds no weights. Make them from the parents "
                "with `oblivion fuse RECIPE OUT` (the flagship's recipe is recipes/oblivion.yaml), then load OUT."
            ) from None

    def get_input_embeddings(self) -> nn.Module:
        """The host's token embeddings."""
        return self.host.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        """Replace the host's token embeddings."""
        self.host.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        """The host's output projection."""
        return self.host.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        """Replace the host's output projection."""
        self.host.set_output_embeddings(new_embeddings)

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = None,
        gates: Gate | dict[str, Gate] | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Run the host with its seams. Takes the host's arguments, media included, and returns the host's output.

        Args:
            attention_mask: [rows, tokens]. An expanded mask cannot serve several stacks, and is refused.
            logits_to_keep: As in Transformers, but the loss always covers every label. By default all logits are
                returned, unless a backward pass would have to keep more than `base_loss.PIECE` of them.
            gates: One gate for all seams, or a dict of gates by seam name. A gate is a number, a tensor with a
                value per row, or a [rows, tokens] tensor. Seams that are not named keep the config's gate.
        """
        plan = LossPlan(labels, logits_to_keep, self.config.vocab_size, kwargs)
        if plan.targets is not None and self.config.head is None:
            plan.logits_to_keep = 0  # only the host can make its logits
        keep, kwargs["return_dict"] = plan.logits_to_keep, True
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, gates
        body = self.base_model(*inputs, logits_to_keep=1 if keep is None else keep, **kwargs)
        output = body.host_output
        logits = None if keep is None else output.logits
        loss = plan.loss(logits, self._head, body.last_hidden_state)
        if loss is not None and output.get("aux_loss") is not None:
            loss = loss + self.config.get_text_config().router_aux_loss_coef * output.aux_loss.to(loss.device)
        fields = {**output, "loss": loss, "logits": logits, "cache": body.cache}
        return type(output)(**fields)

    def _head(self, states: Tensor) -> Tensor:
        return cap_logits(self.get_output_embeddings()(states), **self.config.head or {})


OblivionForCausalLM.register_for_auto_class("AutoModelForCausalLM")
