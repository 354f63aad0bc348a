"""One call of a fusion, and the hooks through which the host model runs the seams that join its donors to it.

The host's own `forward` knows nothing of seams. It passes a `SeamCall` down to its layers as a keyword argument, and
hooks on its stack and its layers hand that the residual stream.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from .base_families import find_layers
from .configuration_oblivion import BEFORE_FIRST_LAYER, OblivionConfig
from .oblivion_block import LayerInputs, LayerOutput, with_input_stream, with_stream
from .oblivion_cache import FusionCache
from .oblivion_seam import Gate, Seam, gate_to
from .oblivion_text import SILENT, HostDocument
from .oblivion_tokens import HostTokens
from .oblivion_tree import StepRunner
from .oblivion_vote import VoteInputs


def is_closed(gate: Gate) -> bool:
    """Whether a gate is the number 0. A tensor counts as open, since reading its values would wait for the GPU."""
    return not isinstance(gate, Tensor) and gate == 0


class SeamCall:
    """What the seams need for one call of the model, and what they produce in it.

    It travels through the host to the hooks as the keyword argument `seam_call`, so that threads can share a model. It
    is not a dataclass, because FSDP copies those.

    Args:
        seams: All of the fusion's seams, by name.
        gates: The gates of the seams that run. The others are skipped.
        caches: Each seam's view of the cache, if there is a cache.
        stack_inputs: The mask, the positions and any document bounds, which each donor's stack takes as the host does.
        tokens: The host's tokens, if a seam that runs needs them.
        branch_class: What lets a donor run beside the host in a CUDA graph, if this copy of the code has it.
    """

    host_states: Tensor  # the host's final hidden states, once its stack has run

    def __init__(
        self,
        seams: Mapping[str, Seam],
        gates: dict[str, Gate],
        caches: dict[str, Cache],
        stack_inputs: dict[str, Any],
        tokens: HostTokens | None,
        branch_class: Any = None,
    ) -> None:
        self.seams = seams
        self.gates = gates
        self.caches = caches
        self.stack_inputs = stack_inputs
        self.tokens = tokens
        self.donor_states: dict[str, Tensor] = {}  # each whole donor's final hidden states
        self.hooks_reached = 0
        self.branch_class = branch_class
        self.open_branches: list[Any] = []

    def run_token_donors(self, host_embeddings: Tensor | None) -> None:
        """Run each donor that reads the host's tokens one for one. Past the end of its context, its gate is closed."""
        if self.tokens is None:
            return
        for name in list(self.gates):
            seam = self.seams[name]
            if seam.tokens is None:
                continue
            positions = self.tokens.positions
            context = getattr(seam.config.donor_config, "max_position_embeddings", None)
            if context:
                within_context = (positions < context)[..., None]
                self.gates[name] = gate_to(self.gates[name], positions.device) * within_context
                positions = positions.clamp_max(context - 1)
            inputs = {**self.stack_inputs, "position_ids": positions, "cache": self.caches.get(name)}
            with self._beside_host(seam, positions):
                self.donor_states[name] = seam.read_tokens(self.tokens, host_embeddings, **inputs)

    def _beside_host(self, seam: Seam, positions: Tensor) -> AbstractContextManager:
        """The host does not read a donor that only votes. So in a CUDA graph, the GPU can run both at once."""
        if seam.config.writes or self.branch_class is None or not self.branch_class.applies(positions):
            return nullcontext()
        branch = self.branch_class(positions.device, f"donor {len(self.open_branches)}", keep_alive=positions)
        self.open_branches.append(branch)
        return branch.running()

    def join_donors(self) -> None:
        """Make later work wait for the donors that run beside the host."""
        while self.open_branches:
            self.open_branches.pop().join()

    def write(self, name: str, stream: Tensor) -> Tensor:
        """The host's residual stream after the seam `name`."""
        self.hooks_reached += 1
        if name not in self.gates:
            return stream
        seam = self.seams[name]
        gate = self.gates[name]
        if seam.config.is_whole:
            written = seam(stream, gate, donor_states=self.donor_states[name])
        else:
            written = seam(stream, gate, cache=self.caches.get(name), **self.stack_inputs)

        if is_closed(gate):  # it ran only to keep its cache up to date
            return stream
        if seam.config.writes_after_media:
            return written
        assert self.tokens is not None
        after_media = self.tokens.after_media[..., None].to(written.device)
        return torch.where(after_media, stream.to(written.device), written)

    def vote_inputs(self, host_states: Tensor) -> VoteInputs | None:
        """What the votes read, on the device and in the dtype of `host_states`. None if no donor votes.

        A donor that reads text has only its gate there, until `add_text_donors` has run it.
        """
        voters = [name for name, seam in self.seams.items() if seam.config.votes and name in self.gates]
        have_run = [name for name in voters if name in self.donor_states]
        if self.tokens is None or not voters:
            return None
        ones = host_states.new_ones(*host_states.shape[:2], 1)
        return VoteInputs(
            host_states=host_states,
            donor_states={name: self.donor_states[name].to(host_states) for name in have_run},
            gates={name: (ones * gate_to(self.gates[name], ones.device)).to(ones) for name in voters},
            after_media=self.tokens.after_media[..., None].to(host_states.device),
        )


def add_text_donors(
    inputs: VoteInputs,
    seams: Mapping[str, Seam],
    documents: list[HostDocument],
    cache: FusionCache | None,
    step_runners: Mapping[str, StepRunner] | None = None,
) -> VoteInputs:
    """Run each donor that reads text and whose gate is open. At a token where one has no say, its gate is closed."""
    host_states = inputs.host_states
    donor_states = {}
    gates = dict(inputs.gates)
    texts = {}
    for name in inputs.gates:
        seam = seams[name]
        if seam.text is None:
            donor_states[name] = inputs.donor_states[name]
            continue
        tree = None if cache is None else cache.tree(seam.config)
        run_step = None if step_runners is None else step_runners[name]
        states, texts[name] = seam.text.read(seam.block, documents, host_states.shape[:2], tree, run_step)
        donor_states[name] = states.to(host_states)
        gates[name] = gates[name] * (texts[name].index != SILENT).to(host_states.device, non_blocking=True)
    return replace(inputs, donor_states=donor_states, gates=gates, texts=texts)


# The hooks on the host. Each does nothing without a `seam_call`, so `model.host` can still be called on its own.


def _before_stack(stack: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if "seam_call" in kwargs:
        kwargs["seam_call"].run_token_donors(kwargs.get("inputs_embeds"))


def _before_layer(seam_names: list[str], layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> LayerInputs:
    if "seam_call" not in kwargs:
        return args, kwargs
    stream = args[0] if args else kwargs["hidden_states"]
    for name in seam_names:
        stream = kwargs["seam_call"].write(name, stream)
    return with_input_stream(args, kwargs, stream)


def _after_layer(
    seam_names: list[str], layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: LayerOutput
) -> LayerOutput:
    if "seam_call" not in kwargs:
        return output
    for name in seam_names:
        output = with_stream(output, partial(kwargs["seam_call"].write, name))
    return output


def _after_stack(stack: nn.Module, args: tuple, kwargs: dict[str, Any], output: ModelOutput) -> None:
    if "seam_call" in kwargs:
        kwargs["seam_call"].host_states = output[0]


def add_hooks(host: PreTrainedModel, config: OblivionConfig) -> list[RemovableHandle]:
    """Register the hooks through which `host` runs the seams."""
    _, layers = find_layers(host)
    stack = host.get_decoder()
    handles = [
        stack.register_forward_pre_hook(_before_stack, with_kwargs=True),
        stack.register_forward_hook(_after_stack, with_kwargs=True),
    ]
    for index in sorted({seam.after_layer for seam in config.seams if seam.writes}):
        names = [seam.name for seam in config.seams if seam.after_layer == index]
        # Ours go ahead of the hooks that record `hidden_states`, so that those include what the seams add.
        if index == BEFORE_FIRST_LAYER:
            hook = partial(_before_layer, names)
            handles.append(layers[0].register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
        else:
            handles.append(
                layers[index].register_forward_hook(partial(_after_layer, names), with_kwargs=True, prepend=True)
            )
    return handles
