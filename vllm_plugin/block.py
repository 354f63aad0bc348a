"""`Block`: the layers that a fusion takes from a donor, run by vLLM's own class for that donor.

A fusion is a host model that also runs layers of other models, its donors. A seam connects one block to the host. The
block is either a cut, which is a range of the donor's layers, or the whole donor, which reads the tokens itself and may
vote: mix its own prediction into the host's.

vLLM can build only whole models. So for a cut we build the whole donor, and remove all that the seam does not run.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.model_executor.offloader import BaseOffloader, get_offloader, set_offloader

from ..configuration_oblivion import SeamConfig
from .config import vllm_config_for_parent
from .families import TEXT_FAMILIES
from .layers import find_layers, run_layers


class UnusedLayerFreer(BaseOffloader):
    """Frees each layer outside `kept` as soon as it is built, so that the whole donor is never in memory.

    It poses as an offloader, because vLLM hands those each layer as it builds it.
    """

    def __init__(self, kept: range) -> None:
        self.kept = kept

    def wrap_modules(self, modules_generator: Iterable[nn.Module], prefix: str = "") -> list[nn.Module]:
        layers = []
        for index, layer in enumerate(modules_generator):
            if index not in self.kept:
                _free_weights(layer)
            layers.append(layer)
        return layers


def _free_weights(layer: nn.Module) -> None:
    """The buffers stay, because one of them is a rotary table that all layers share."""
    for weight in layer.parameters():
        weight.data = weight.data.new_empty(0)


@contextmanager
def _building_donor(donor_config: VllmConfig, kept: range) -> Iterator[None]:
    """Give vLLM's global settings the donor's values, and put the host's back afterwards.

    These are the current config, the offloader, and the sliding window for layers that do not state their own.
    """
    cache_config = donor_config.cache_config  # the same object as the host's
    host_offloader = get_offloader()
    host_window = cache_config.sliding_window

    layer_types = getattr(donor_config.model_config.hf_config, "layer_types", None) or []
    has_one_window = all(layer_type == "sliding_attention" for layer_type in layer_types)
    cache_config.sliding_window = donor_config.model_config.get_sliding_window() if has_one_window else None
    set_offloader(UnusedLayerFreer(kept))
    try:
        with set_current_vllm_config(donor_config):
            yield
    finally:
        set_offloader(host_offloader)
        cache_config.sliding_window = host_window


def _remove_all_but(module: nn.Module, kept: list[nn.Module]) -> None:
    """Replace all that is not on the way to a `kept` layer with vLLM's placeholder, which its loaders skip."""
    for name, child in module.named_children():
        if child in kept:
            continue
        if any(descendant in kept for descendant in child.modules()):
            _remove_all_but(child, kept)
        else:
            setattr(module, name, PPMissingLayer())


def _unregister_removed_layers(vllm_config: VllmConfig, donor: nn.Module, prefix: str) -> None:
    """Layers register themselves as they are built, and vLLM would allocate a cache for those that are gone."""
    compilation = vllm_config.compilation_config
    remaining = set(donor.modules())
    for name, layer in list(compilation.static_forward_context.items()):
        if name.startswith(f"{prefix}.") and layer not in remaining:
            del compilation.static_forward_context[name]
            if name in compilation.static_all_moe_layers:
                compilation.static_all_moe_layers.remove(name)


class Block(nn.Module):
    """Offers a seam the methods of a Transformers decoder, for a batch of one row.

    That row holds the tokens of all requests, which vLLM lays end to end as [tokens, width].
    """

    def __init__(self, config: SeamConfig, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.family = TEXT_FAMILIES[config.donor_config.model_type]
        donor_config = vllm_config_for_parent(vllm_config, config.donor_config)
        # Only a vote uses the donor's head. Otherwise the head is tied, so that it needs no weight of its own.
        head_is_tied = (config.head or {}).get("tied", False)
        donor_config.model_config.hf_config.tie_word_embeddings = head_is_tied or not config.votes
        with _building_donor(donor_config, config.layers):
            self.donor = self.family.model_class(vllm_config=donor_config, prefix=f"{prefix}.donor")

        donor_layers = find_layers(self.donor)
        self.layers = [donor_layers[index] for index in config.layers]
        self.logits_processor = LogitsProcessor(config.donor_config.vocab_size)
        if not config.is_whole:
            _remove_all_but(self.donor, self.layers)
            _unregister_removed_layers(vllm_config, self.donor, prefix)

    def run_layers(self, hidden_states: Tensor, position_ids: Tensor) -> Tensor:
        """Run a cut on [1, tokens, width]."""
        return run_layers(self.family, self.layers, hidden_states[0], position_ids[0])[None]

    def forward(self, inputs_embeds: Tensor, position_ids: Tensor, **unused: Any) -> tuple[Tensor]:
        """Run a whole donor. As in Transformers, the final hidden states are the first item of the result."""
        hidden_states = self.donor(None, position_ids[0], inputs_embeds=inputs_embeds[0])
        return (hidden_states[None],)

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        """A whole donor's embeddings, for ids of any shape."""
        return self._embed

    def _embed(self, input_ids: Tensor) -> Tensor:
        return self.donor.embed_input_ids(input_ids.flatten()).unflatten(0, input_ids.shape)

    def head(self, states: Tensor) -> Tensor:
        """A whole donor's logits, gathered from all ranks. They are not yet scaled or capped: the vote does that."""
        lm_head = getattr(self.donor, "lm_head", None)
        if lm_head is None:  # Gemma 2's head is always its embeddings
            lm_head = self.donor.model.embed_tokens
        return self.logits_processor(lm_head, states)
