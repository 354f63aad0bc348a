"""A fusion in vLLM: vLLM's own class for the host model, with hooks that run our seams between its layers.

A seam joins a donor model to the host. It either adds to the host's residual stream, or votes, that is, mixes the
donor's prediction into the host's. vLLM lays the tokens of all requests end to end, and our seams see them as one row.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from ..base_errors import summarize_names
from ..configuration_oblivion import BEFORE_FIRST_LAYER
from ..oblivion_call import SeamCall
from ..oblivion_seam import Gate
from ..oblivion_tokens import HostTokens, find_media
from ..oblivion_vote import VoteInputs, mix_votes
from .config import fusion_of, open_seams
from .families import ARCHITECTURES, WITHOUT_TOWERS, Family, Weights, placeholder_substitute
from .layers import edit_input_stream, edit_output_stream, find_layers
from .media import MediaMarks
from .recurrent import Recurrent
from .seam import ServedSeam


class Fusion(nn.Module):
    """A mixin that goes before the host's class in vLLM, and so has the host's towers, processor and head."""

    family: Family  # what is particular to the host's family
    call: SeamCall  # exists only while `forward` runs
    requires_raw_input_tokens = True  # whole donors read the ids, even when vLLM has embedded pictures

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.fusion = fusion_of(vllm_config)
        host_layers = find_layers(self)
        configs = open_seams(self.fusion)
        seams = {seam.name: ServedSeam(seam, self.fusion, vllm_config, f"seams.{seam.name}") for seam in configs}
        self.seams = cast(Mapping[str, ServedSeam], nn.ModuleDict(seams))
        self.votes = {name: seam.vote for name, seam in seams.items() if seam.vote is not None}
        self.blank_id = placeholder_substitute(self.fusion.host_config)
        self.marks = MediaMarks(vllm_config, "marks") if self.fusion.tracks_media else None

        for index in {seam.after_layer for seam in configs if seam.after_layer is not None}:
            names = [seam.name for seam in configs if seam.after_layer == index]
            if index == BEFORE_FIRST_LAYER:
                hook = partial(edit_input_stream, change=partial(self._write, names))
                host_layers[0].register_forward_pre_hook(hook, with_kwargs=True)
            else:
                host_layers[index].register_forward_hook(partial(self._after_layer, names))

    def _after_layer(self, seam_names: list[str], layer: nn.Module, args: tuple, output: Any) -> Any:
        return edit_output_stream(self.family, output, partial(self._write, seam_names))

    def _write(self, seam_names: list[str], stream: Tensor) -> Tensor:
        for name in seam_names:
            stream = self.call.write(name, stream[None])[0]
        return stream

    def _host_ids(self, ids: Tensor) -> Tensor:
        """The ids that the host embeds. Some hosts embed a blank for a media placeholder with no media behind it."""
        if self.blank_id is None:
            return ids
        return ids.masked_fill(find_media(ids, self.fusion.media_token_ids), self.blank_id)

    def embed_input_ids(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().embed_input_ids(self._host_ids(input_ids), *args, **kwargs)  # type: ignore[misc]

    def forward(
        self, input_ids: Tensor, positions: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        """The host's final hidden states, [tokens, width]. With votes, all else that they read is packed beside."""
        gates: dict[str, Gate] = {name: seam.config.gate for name, seam in self.seams.items()}
        stack_inputs = {"position_ids": positions[None], "attention_mask": None}
        needs_tokens = any(seam.config.needs_token_ids for seam in self.seams.values())
        tokens = self._host_tokens(input_ids, positions) if needs_tokens else None
        call = SeamCall(self.seams, gates, {}, stack_inputs, tokens)
        if needs_tokens:
            embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            call.run_token_donors(embeddings[None])

        self.call = call
        states = super().forward(self._host_ids(input_ids), positions, inputs_embeds=inputs_embeds, **kwargs)
        del self.call
        vote_inputs = call.vote_inputs(states[None])
        return states if vote_inputs is None else self._pack(vote_inputs)[0]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """The logits for some rows of what `forward` returned."""
        if not self.votes:
            return super().compute_logits(hidden_states.contiguous())  # type: ignore[misc]
        inputs = self._unpack(hidden_states)
        host_logits = super().compute_logits(inputs.host_states.contiguous())  # type: ignore[misc]
        return mix_votes(self.votes, host_logits, inputs)

    def _host_tokens(self, ids: Tensor, positions: Tensor) -> HostTokens:
        is_media = find_media(ids, self.fusion.media_token_ids)
        after_media = is_media if self.marks is None else self.marks(is_media)
        return HostTokens(ids[None], positions[None], is_media[None], after_media[None])

    def _pack(self, inputs: VoteInputs) -> Tensor:
        """vLLM hands one tensor from `forward` to `compute_logits`, so the votes' inputs go side by side in it."""
        columns = [inputs.host_states, inputs.after_media.to(inputs.host_states)]
        for name in self.votes:
            columns += [inputs.donor_states[name], inputs.gates[name]]
        return torch.cat(columns, dim=-1)

    def _unpack(self, packed: Tensor) -> VoteInputs:
        """The inverse of `_pack`."""
        widths = [self.fusion.hidden_size, 1]
        for name in self.votes:
            widths += [self.seams[name].config.donor_config.hidden_size, 1]
        columns = iter(packed.split(widths, dim=-1))
        inputs = VoteInputs(host_states=next(columns), after_media=next(columns) > 0, donor_states={}, gates={})
        for name in self.votes:
            inputs.donor_states[name] = next(columns)
            inputs.gates[name] = next(columns)
        return inputs

    def load_weights(self, weights: Weights) -> set[str]:
        """Load every tensor or raise an error. vLLM's own check passes over linear layers and buffers."""
        loaded: set[str] = set()

        def host_weights() -> Weights:
            """The weights can be read only once, so each seam's are loaded as they go by."""
            for name, tensor in weights:
                if name.startswith("host."):
                    yield from self._convert_for_host(name.removeprefix("host."), tensor)
                    continue
                _, seam_name, name_in_seam = name.split(".", 2)
                if seam_name in self.seams:  # a closed seam is not built
                    names = self.seams[seam_name].load_weights([(name_in_seam, tensor)])
                    loaded.update(f"seams.{seam_name}.{name}" for name in names)

        loaded.update(super().load_weights(host_weights()))  # type: ignore[misc]
        expected = {name for name, _ in self.named_parameters()}
        for seam_name, seam in self.seams.items():
            buffers = seam.named_buffers(prefix=f"seams.{seam_name}")
            expected.update(name for name, buffer in buffers if not buffer.is_floating_point())  # the token tables
        if expected - loaded:
            raise ValueError(
                f"The fusion lacks tensors that its config calls for: {summarize_names(expected - loaded)}."
            )
        return loaded

    def _convert_for_host(self, name: str, tensor: Tensor) -> Weights:
        """One of the host's tensors, as vLLM names it. If vLLM runs only this host's text model, towers are dropped."""
        runs_text_only = self.fusion.host_config.model_type in WITHOUT_TOWERS
        if not runs_text_only or name.startswith("lm_head."):
            return self.family.convert(name, tensor)
        text_prefix = "model.language_model."
        if name.startswith(text_prefix):
            return [(name.replace(text_prefix, self.family.stack), tensor)]
        return []


def __getattr__(name: str) -> type:
    """Make the class of an architecture when vLLM asks for it, so that only that host's code is imported."""
    if name not in ARCHITECTURES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    family, is_recurrent = ARCHITECTURES[name]
    bases: tuple[type, ...] = (Fusion, family.model_class)
    if is_recurrent:
        bases = (Recurrent, *bases)
    model_class = type(name, bases, {"family": family, "__module__": __name__})
    return globals().setdefault(name, model_class)
