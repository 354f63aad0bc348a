"""A fusion: a host language model with other models, its donors, joined to it by seams.

The host is the stock Transformers model, unchanged. One call runs in four steps:

1. Just before the host's layers, each whole donor that reads the host's tokens does so.
2. The host runs its layers. A forward hook after a layer lets each seam that writes there add to the residual stream.
3. Each donor that reads the text in its own tokens does so.
4. The host's head makes logits, and each donor that votes mixes its own prediction into them.

Every seam has a gate, which scales what it does, and which a call may set. With all gates at 0, the fusion is its host.
`OblivionModel` is the body (steps 1 to 3), and `OblivionForCausalLM` adds the head and the loss. The hooks are in
oblivion_call.py.
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import SAFE_WEIGHTS_NAME, ModelOutput, cached_file, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .base_attention import document_bounds, is_packed, text_positions
from .base_families import build_language_model, find_layers, own_model_class
from .base_loss import LossPlan, cap_logits
from .base_model import StrictPreTrainedModel, zero_depending_on
from .base_parts import find
from .base_private import FusionGenerationMixin, has_recurrent_state
from .configuration_oblivion import OblivionConfig
from .oblivion_cache import FusionCache
from .oblivion_call import SeamCall, add_hooks, add_text_donors, is_closed
from .oblivion_seam import Gate, Seam
from .oblivion_text import host_documents
from .oblivion_tokens import HostTokens, default_positions, find_media, mark_after_media, nearest_ids
from .oblivion_vote import LOGIT_COPIES, Vote, VoteInputs, mix_votes

# What `oblivion fuse --calibrate` measures for `oblivion train`. In its own folder, no loader takes it for weights.
HEAD_MAPS = "calibration/readouts.safetensors"
# The keyword arguments that tell flash-attn where the documents of a packed row begin and end.
DOCUMENT_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

Gates = Gate | dict[str, Gate]  # one gate for all seams, or gates by seam name


def _parts_outside(module: nn.Module, excluded: list[nn.Module]) -> list[nn.Module]:
    """The largest parts of `module` that hold none of `excluded`."""
    if module in excluded:
        return []
    if not any(part in excluded for part in module.modules()):
        return [module]
    return [part for child in module.children() for part in _parts_outside(child, excluded)]


def _sometimes_idle(host: PreTrainedModel) -> list[nn.Module]:
    """The parts of the host that run only on a batch with media, and so perhaps on some ranks and not on others."""
    if own_model_class(host.config):
        return host._sometimes_idle()
    return _parts_outside(host, [host.get_decoder(), host.get_output_embeddings()])


@dataclass
class FusionOutput(MoeModelOutputWithPast):
    """What the body of a fusion returns.

    Attributes:
        last_hidden_state: The host's final hidden states, or None if a donor votes. A library that multiplied them by
            the head's matrix would then leave the votes out, and it is better that it fails.
        vote_inputs: What the head reads in their place, if a donor votes.
        host_output: All that the host returned, with its own logits for the tokens that were asked for.
    """

    vote_inputs: VoteInputs | None = None
    host_output: ModelOutput | None = None

    @property
    def head_inputs(self) -> Tensor | VoteInputs:
        """What `OblivionForCausalLM.apply_head` takes."""
        return self.last_hidden_state if self.vote_inputs is None else self.vote_inputs


class OblivionModel(nn.Module):
    """The body of a fusion: the host's stack with the seams. It shares its modules with `OblivionForCausalLM`."""

    host: PreTrainedModel
    _tp_plan = None
    _pp_plan = None

    def __init__(self, config: OblivionConfig, host: PreTrainedModel, seams: Mapping[str, Seam]) -> None:
        super().__init__()
        self.config = config
        self.stack = host.base_model
        self.seams = seams
        self.__dict__["host"] = host  # not registered as a child, since its head is no part of the body
        self.branch_class = find("Branch") if config.has_votes else None
        self.is_recurrent = has_recurrent_state(FusionCache(DynamicCache(), config).cache)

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
        gates: Gates | None = None,
        logits_to_keep: int | Tensor = 1,
        votes_to_keep: int | Tensor = 0,
        runs_text_donors: bool = True,
        **kwargs: Any,
    ) -> FusionOutput:
        """Run the host with its seams. The host runs whole, since only its own `forward` knows its arguments.

        `votes_to_keep` names, as `logits_to_keep` does, the only tokens at which the caller will apply the votes. A
        caller that replays this as a CUDA graph sets `runs_text_donors` to False, and then calls `add_text_donors`.
        """
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:
            raise ValueError("A fusion takes a 2D attention_mask, from which the host and each block build their own.")
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None:
            raise ValueError("Pass input_ids or inputs_embeds.")
        if use_cache is None:
            use_cache = self.config.use_cache

        positions = text_positions(position_ids)
        if is_packed(positions, attention_mask, cache, self.is_recurrent):
            # Stock masks keep packed documents apart only when they get neither a mask nor a cache.
            attention_mask = None
            use_cache = False
            self._add_document_bounds(kwargs, positions, rows=len(inputs))
        recomputes_layers = self.host.training and self.host.is_activation_checkpointing
        if cache is None and use_cache and not recomputes_layers:
            cache = DynamicCache()
        for flag in ("output_hidden_states", "output_attentions"):
            if getattr(self.config, flag):
                kwargs.setdefault(flag, True)
        kwargs["return_dict"] = True

        stack_inputs = {name: kwargs[name] for name in DOCUMENT_BOUNDS if name in kwargs}
        stack_inputs.update(attention_mask=attention_mask, position_ids=positions)
        fusion_cache = None if cache is None else FusionCache(cache, self.config)
        call = self._start_call(inputs, gates, stack_inputs, fusion_cache)
        output = self.host(
            input_ids=input_ids,
            inputs_embeds=inputs_embeds,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=None if fusion_cache is None else fusion_cache.host_view(inputs.shape[1]),
            use_cache=cache is not None,
            logits_to_keep=self._host_logits_to_keep(logits_to_keep, inputs),
            seam_call=call,
            **kwargs,
        )
        call.join_donors()
        if call.hooks_reached != sum(seam.writes for seam in self.config.seams):
            raise ValueError("the stack does not hand keyword arguments to its layers, or does not run each one once")

        states = call.host_states
        if self.host.training and torch.distributed.is_available() and torch.distributed.is_initialized():
            zero = self._zero_from_idle_modules()
            states = states + zero
            output.logits = output.logits + zero
        vote_inputs = call.vote_inputs(states)
        if vote_inputs is not None and runs_text_donors:
            vote_inputs = self._with_text_donors(vote_inputs, call, votes_to_keep, fusion_cache)
        return FusionOutput(
            last_hidden_state=states if vote_inputs is None else None,
            cache=cache,
            hidden_states=output.get("hidden_states"),
            attentions=output.get("attentions"),
            router_logits=output.get("router_logits"),
            vote_inputs=vote_inputs,
            host_output=output,
        )

    def _with_text_donors(
        self, inputs: VoteInputs, call: SeamCall, votes_to_keep: int | Tensor, cache: FusionCache | None
    ) -> VoteInputs:
        if call.tokens is None or not any(self.seams[name].text is not None for name in inputs.gates):
            return inputs
        columns = slice(-votes_to_keep, None) if isinstance(votes_to_keep, int) else votes_to_keep
        id_layer = None if cache is None else cache.id_layer
        attention_mask = call.stack_inputs["attention_mask"]
        documents = host_documents(call.tokens.ids, call.tokens.positions, attention_mask, columns, id_layer)
        inputs = add_text_donors(inputs, self.seams, documents, cache)
        return inputs.map(lambda tensor: tensor.to(inputs.host_states.device))

    def _add_document_bounds(self, kwargs: dict[str, Any], positions: Tensor | None, rows: int) -> None:
        """Add the bounds of packed documents if the host or a donor runs flash-attn, unless the caller gave them."""
        donor_configs = [seam.block.config for seam in self.seams.values()]
        for config in (self.config.get_text_config(), *donor_configs):
            bounds = document_bounds(config, positions, rows)
            if kwargs.get("cu_seq_lens_q") is None:
                kwargs.update(bounds)

    def _start_call(
        self, inputs: Tensor, gates: Gates | None, stack_inputs: dict[str, Any], cache: FusionCache | None
    ) -> SeamCall:
        """Decide which seams run on `inputs`, which are ids or embeddings, and gather what they need."""
        all_gates = self._resolve_gates(gates, inputs.shape[:2])
        # A closed cut still runs if the caller keeps the cache, since a later call may open it. A closed whole donor
        # never runs, as that would double the cost of the host alone.
        cache_is_kept = cache is not None and not cache.state.is_private
        running = []
        for seam in self.config.seams:
            if not is_closed(all_gates[seam.name]) or (cache_is_kept and not seam.is_whole):
                running.append(seam)
        running_gates = {seam.name: all_gates[seam.name] for seam in running}

        caches = {}
        if cache is not None:
            cache.park_idle_seams({name for name in all_gates if name not in running_gates})
            caches = {seam.name: cache.block_view(seam, inputs.shape[1]) for seam in running if not seam.reads_text}
        tokens = None
        if any(seam.needs_token_ids for seam in running):
            tokens = self._host_tokens(inputs, stack_inputs, cache)
        return SeamCall(self.seams, running_gates, caches, stack_inputs, tokens, self.branch_class)

    def _resolve_gates(self, gates: Gates | None, shape: torch.Size) -> dict[str, Gate]:
        """Every seam's gate, as a number or as a tensor that broadcasts against [rows, tokens, width]."""
        resolved = {seam.name: seam.gate for seam in self.config.seams}
        if gates is None:
            return resolved
        if not isinstance(gates, dict):
            gates = dict.fromkeys(resolved, gates)
        for name, gate in gates.items():
            if name not in resolved:
                raise ValueError(f"gates names the seam {name!r}, and this model has {list(resolved)}.")
            if isinstance(gate, int | float):
                resolved[name] = gate
            elif isinstance(gate, Tensor) and gate.shape == shape[: gate.ndim]:
                resolved[name] = gate.reshape(gate.shape + (1,) * (3 - gate.ndim))
            else:
                given = list(gate.shape) if isinstance(gate, Tensor) else type(gate).__name__
                raise ValueError(
                    f"The gate of {name!r} must be a number or a tensor of shape {[shape[0]]} or {list(shape)}, "
                    f"not {given}."
                )
        return resolved

    def _host_tokens(self, inputs: Tensor, stack_inputs: dict[str, Any], cache: FusionCache | None) -> HostTokens:
        ids = inputs
        if inputs.is_floating_point():
            ids = nearest_ids(inputs, self.host.get_input_embeddings(), self.config.vocab_size)
        positions = stack_inputs["position_ids"]
        if positions is None:
            cached_tokens = 0 if cache is None else cache.cache.get_seq_length()
            positions = default_positions(ids, stack_inputs["attention_mask"], cached_tokens)
        positions = positions.to(ids.device).expand_as(ids)
        is_media = find_media(ids, self.config.media_token_ids)
        after_media = mark_after_media(is_media, positions, None if cache is None else cache.media_layer)
        return HostTokens(ids, positions, is_media, after_media)

    def _host_logits_to_keep(self, logits_to_keep: int | Tensor, inputs: Tensor) -> int | Tensor:
        """Given a count, a host whose upper layers share keys runs those on the last tokens only, and seams need all.

        Given the same tokens as indices, it runs every token.
        """
        shares_keys = getattr(self.config.get_text_config(), "num_kv_shared_layers", 0)
        if shares_keys and isinstance(logits_to_keep, int):
            return torch.arange(inputs.shape[1], device=inputs.device)[-logits_to_keep:]
        return logits_to_keep

    def _zero_from_idle_modules(self) -> Tensor | float:
        """A zero that depends on the towers and draft layers. DDP waits for their gradients even when idle."""
        _, layers = find_layers(self.host)
        draft_layers = layers[self.config.num_hidden_layers :]
        return zero_depending_on([*_sometimes_idle(self.host), *draft_layers])


class OblivionForCausalLM(StrictPreTrainedModel, FusionGenerationMixin):
    """A host language model with donors joined to it. With new seams, it computes exactly what its host does."""

    config: OblivionConfig
    _supports_flex_attn = True
    _tied_weights_keys: dict[str, str] = {}  # PEFT then looks for those of the parts

    def __init__(self, config: OblivionConfig) -> None:
        # Read before the base class fills in defaults: unless the user chose, each family picks its own backend.
        attention_backend = config._attn_implementation
        experts_backend = config._experts_implementation
        super().__init__(config)
        for seam_config in config.seams:
            seam_config.donor_config._attn_implementation = attention_backend
            seam_config.donor_config._experts_implementation = experts_backend

        self.host = build_language_model(config.host_config)
        seams = nn.ModuleDict({seam_config.name: Seam(seam_config, config) for seam_config in config.seams})
        self.seams = cast(Mapping[str, Seam], seams)
        self.input_modalities = self.host.input_modalities
        self.is_recurrent = self.base_model.is_recurrent
        if config.reads_text:  # each step tokenises in Python
            self._can_compile_fullgraph = False
        add_hooks(self.host, config)

        # `post_init` gathers these from direct children only, and the blocks lie deeper.
        for rule in ("_no_split_modules", "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            setattr(self, rule, {name for seam in self.seams.values() for name in getattr(seam.block, rule)})
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        """TRL replaces `forward` with one that applies the head itself. Ours takes its place, and applies the votes."""
        if name == "forward" and self.config.has_votes:
            adapt_trl_forward = find("adapt_trl_forward")
            if adapt_trl_forward is not None:
                value = adapt_trl_forward(self, value)
        super().__setattr__(name, value)

    @property
    def base_model(self) -> OblivionModel:
        """The body. It is not registered as a child, so that tensors keep their names: `host.*` and `seams.*`."""
        body = self.__dict__.get("body")
        if body is None or body.host is not self.host:  # a replica that `DataParallel` made needs its own
            body = OblivionModel(self.config, self.host, self.seams)
            self.__dict__["body"] = body
        return body

    @property
    def votes(self) -> dict[str, Vote]:
        """The vote of each seam that has one, by name."""
        return {name: seam.vote for name, seam in self.seams.items() if seam.vote is not None}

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
        gates: Gates | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Run the host with its seams. Takes the host's arguments, media included, and returns the host's output.

        Args:
            attention_mask: [rows, tokens]. An expanded mask cannot serve several stacks, and is refused.
            logits_to_keep: As in Transformers, but the loss always covers every label. By default all logits are
                returned, unless a backward pass would have to keep more than 512 MiB of them.
            gates: One gate for all seams, or a dict of gates by seam name. A gate is a number, a tensor with a
                value per row, or a [rows, tokens] tensor. Seams that are not named keep the config's gate.
        """
        floats_per_token = self.config.vocab_size * (LOGIT_COPIES if self.config.has_votes else 1)
        plan = LossPlan(labels, logits_to_keep, floats_per_token, kwargs)
        if plan.targets is not None and self.config.head is None:
            plan.logits_to_keep = 0  # we cannot apply this host's head ourselves, so the loss needs all of its logits
        kwargs["return_dict"] = True
        body = self.base_model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            gates=gates,
            logits_to_keep=1 if plan.logits_to_keep is None else plan.logits_to_keep,  # the host cannot make none
            votes_to_keep=plan.logits_to_keep if plan.targets is None else 0,
            **kwargs,
        )
        host_output = body.host_output

        logits = None if plan.logits_to_keep is None else host_output.logits
        if logits is not None and body.vote_inputs is not None:
            kept_inputs = body.vote_inputs.map(lambda tensor: slice_logits_to_keep(tensor, plan.logits_to_keep))
            logits = mix_votes(self.votes, logits, kept_inputs)

        loss = plan.loss(logits, self.apply_head, body.head_inputs)
        if loss is not None and host_output.get("aux_loss") is not None:
            router_loss = plan.share(host_output.aux_loss).to(loss.device)
            loss = loss + self.config.get_text_config().router_aux_loss_coef * router_loss
        return type(host_output)(**{**host_output, "loss": loss, "logits": logits, "cache": body.cache})

    def host_logits(self, host_states: Tensor) -> Tensor:
        """The host's own logits for its final hidden states, without any vote."""
        return cap_logits(self.get_output_embeddings()(host_states), **(self.config.head or {}))

    def apply_head(self, inputs: Tensor | VoteInputs) -> Tensor:
        """The fusion's logits for the body's `head_inputs`, or for a chunk of them."""
        if isinstance(inputs, Tensor):
            return self.host_logits(inputs)
        return mix_votes(self.votes, self.host_logits(inputs.host_states), inputs)

    def complete_cache(self, cache: Cache, static_length: int | None = None, is_private: bool | None = None) -> Cache:
        """Give an unused cache that was built for the host the layers of the seams too, in place.

        Args:
            static_length: How many tokens a static cache holds, if its own layers do not tell.
            is_private: True promises that no later call opens a closed seam, which then need not fill the cache.
        """
        fusion_cache = FusionCache(cache, self.config, static_length)
        if is_private is not None:
            fusion_cache.state.is_private = is_private
        return cache

    def get_decoder(self) -> OblivionModel:
        """The body."""
        return self.base_model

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

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        """Also the tied heads of voting donors, which stock would leave out if the host ties nothing."""
        tied = super().get_expanded_tied_weights_keys(all_submodels)
        for name, seam in self.seams.items():
            for head, table in seam._tied_weights_keys.items():
                tied[f"seams.{name}.{head}"] = f"seams.{name}.{table}"
        return tied

    def _sometimes_idle(self) -> list[nn.Module]:
        return _sometimes_idle(self.host)

    def _init_weights(self, module: nn.Module) -> None:
        for seam in self.seams.values():
            seam.init_part(module)
        # Callers such as accelerate also pass a parent's modules here, to have their buffers filled. That is the job
        # of the innermost model that holds the module.
        if module._buffers:
            models = [part for part in self.modules() if isinstance(part, PreTrainedModel) and part is not self]
            owners = [model for model in models if module in model.modules()]
            if owners:
                owners[-1]._init_weights(module)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path | None, *args: Any, **kwargs: Any) -> Self:
        """Load a folder that `oblivion fuse` or `save_pretrained` wrote."""
        try:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        except OSError as error:
            lacks_weights = "file named" in str(error) and SAFE_WEIGHTS_NAME in str(error)
            if not lacks_weights:
                raise
            raise OSError(
                f"{pretrained_model_name_or_path} describes a fusion but holds no weights. Make them from the parents "
                "with `oblivion fuse RECIPE OUT` (the flagship's recipe is recipes/oblivion.yaml), then load OUT."
            ) from None

    def save_pretrained(
        self, save_directory: str | Path, *args: Any, save_original_format: bool = False, **kwargs: Any
    ) -> None:
        """Save as usual, and copy along the calibration file that lay beside the loaded weights."""
        super().save_pretrained(save_directory, *args, save_original_format=save_original_format, **kwargs)
        may_have_file = self.name_or_path and any(seam.calibrated for seam in self.config.seams)
        if not may_have_file or not self.should_save_on_this_rank(kwargs.get("is_main_process", True)):
            return
        copy = Path(save_directory) / HEAD_MAPS
        with suppress(OSError):  # there is no such file, or the model is being saved where it came from
            original = cached_file(self.name_or_path, HEAD_MAPS, revision=getattr(self.config, "_commit_hash", None))
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(original, copy)


OblivionForCausalLM.register_for_auto_class("AutoModelForCausalLM")
