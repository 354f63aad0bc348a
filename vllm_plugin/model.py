"""A fusion in vLLM: vLLM's own class for the host, with seams that hooks run between its layers."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig

from ..base_private import name_some
from ..oblivion_body import SeamCall
from .config import fusion_of, open_seams
from .families import ARCHITECTURES, WITHOUT_TOWERS, Family, Weights, blank_token
from .layers import find_layers, with_input, with_stream
from .media import MediaMarks, ServedReader
from .recurrent import Recurrent
from .seam import ServedSeam


class Fusion(nn.Module):
    """Goes before the host's class, and so has the host's towers, processor and head.

    vLLM lays the tokens of all requests end to end. To our seams, they are one row.
    """

    family: Family
    call: SeamCall  # the one that is running
    requires_raw_input_tokens = True  # whole donors read them, even when pictures have been embedded

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.fusion = fusion = fusion_of(vllm_config)
        layers, seams = find_layers(self), open_seams(fusion)
        self.seams: Any = nn.ModuleDict({x.name: ServedSeam(x, fusion, vllm_config, f"seams.{x.name}") for x in seams})
        self.blank = blank_token(fusion.host_config)
        self.voters = tuple(seam.name for seam in seams if seam.votes)
        self.marks = MediaMarks(vllm_config, "marks") if fusion.tracks_media else None
        for index in {seam.after_layer for seam in seams if seam.after_layer is not None}:
            write = partial(self._write, [seam.name for seam in seams if seam.after_layer == index])
            if index < 0:
                layers[0].register_forward_pre_hook(partial(with_input, change=write), with_kwargs=True)
            else:
                layers[index].register_forward_hook(lambda _, __, x, write=write: with_stream(self.family, x, write))

    def _write(self, names: list[str], stream: Tensor) -> Tensor:
        for name in names:
            stream = self.call.write(name, stream[None])[0]
        return stream

    def _blanked(self, ids: Tensor) -> Tensor:
        """The ids that the host embeds. It matters for a marker with no media behind it, such as one it sampled."""
        if self.blank is not None:
            for marker in self.fusion.media_token_ids:
                ids = ids.masked_fill(ids == marker, self.blank)
        return ids

    def embed_input_ids(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().embed_input_ids(self._blanked(input_ids), *args, **kwargs)  # type: ignore[misc]

    def forward(
        self, input_ids: Tensor, positions: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        """The host's final states, [tokens, width], and beside them all that the votes read."""
        inputs = {"position_ids": positions[None], "attention_mask": None}
        self.call = call = SeamCall(self.seams, {name: x.config.gate for name, x in self.seams.items()}, {}, inputs)
        if any(seam.config.watches_tokens for seam in self.seams.values()):
            call.reader = ServedReader(self.marks, self.fusion, None, input_ids[None], inputs, None)
            call.reader.read(call, (self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds)[None])
        states = super().forward(self._blanked(input_ids), positions, inputs_embeds=inputs_embeds, **kwargs)
        del self.call
        return call.reader.beside(states[None], call, self.voters)[0] if self.voters else states

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = super().compute_logits(hidden_states[:, : self.fusion.hidden_size].contiguous())  # type: ignore[misc]
        votes = [self.seams[name].vote for name in self.voters]
        return votes[0].mix(votes, logits, hidden_states) if votes else logits

    def load_weights(self, weights: Weights) -> set[str]:
        """Load whole or not at all. vLLM's own check passes over linear layers and buffers."""
        loaded: set[str] = set()

        def hosts() -> Weights:
            for name, tensor in weights:
                if name.startswith("host."):
                    yield from self._for_host(name.removeprefix("host."), tensor)
                    continue
                _, seam, rest = name.split(".", 2)
                if seam in self.seams:
                    loaded.update(f"seams.{seam}.{x}" for x in self.seams[seam].load_weights([(rest, tensor)]))

        loaded.update(super().load_weights(hosts()))  # type: ignore[misc]
        tables = [name for name, x in self.seams.named_buffers("seams") if not x.is_floating_point()]
        if missing := {*dict(self.named_parameters()), *tables} - loaded:
            raise ValueError(f"The fusion lacks tensors that its config calls for: {name_some(missing)}.")
        return loaded

    def _for_host(self, name: str, tensor: Tensor) -> Weights:
        if self.fusion.host_config.model_type not in WITHOUT_TOWERS or name.startswith("lm_head."):
            return self.family.convert(name, tensor)
        stack = "model.language_model."
        return [(name.replace(stack, self.family.stack), tensor)] if name.startswith(stack) else []


def __getattr__(name: str) -> type:
    """Each class is made when vLLM asks for it, so that only its own host's code is imported."""
    if name not in ARCHITECTURES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    family, recurrent = ARCHITECTURES[name]
    bases = (Recurrent,) * recurrent + (Fusion, family.model_class)
    return globals().setdefault(name, type(name, bases, {"family": family, "__module__": __name__}))
