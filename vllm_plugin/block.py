"""A block: vLLM's own model of the donor, with nothing left in it but what the seam runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.model_executor.offloader import BaseOffloader, get_offloader, set_offloader

from ..configuration_oblivion import SeamConfig
from .config import alone
from .families import TEXT
from .layers import find_layers, run_layers


class OnlyLayers(BaseOffloader):
    """vLLM hands each layer to an offloader as it builds it. This one frees those outside a block straight away."""

    def __init__(self, kept: range) -> None:
        self.kept = kept

    def wrap_modules(self, modules_generator: Iterable[nn.Module], prefix: str = "") -> list[nn.Module]:
        return [layer if index in self.kept else _freed(layer) for index, layer in enumerate(modules_generator)]


def _freed(layer: nn.Module) -> nn.Module:
    for weight in layer.parameters():  # not its buffers, among which is a rotary table that layers share
        weight.data = weight.data.new_empty(0)
    return layer


@contextmanager
def _building(view: VllmConfig, kept: range) -> Iterator[None]:
    """vLLM keeps one offloader, and one window for layers that state none. The host's are put back afterwards."""
    offloader, window = get_offloader(), view.cache_config.sliding_window
    types = getattr(view.model_config.hf_config, "layer_types", None) or []
    all_slide = set(types) <= {"sliding_attention"}
    view.cache_config.sliding_window = view.model_config.get_sliding_window() if all_slide else None
    set_offloader(OnlyLayers(kept))
    try:
        with set_current_vllm_config(view):
            yield
    finally:
        set_offloader(offloader)
        view.cache_config.sliding_window = window


def _hollow(module: nn.Module, kept: list[nn.Module]) -> None:
    for name, child in module.named_children():
        if not any(part in kept for part in child.modules()):
            setattr(module, name, PPMissingLayer())
        elif child not in kept:
            _hollow(child, kept)


def _forget_the_rest(vllm_config: VllmConfig, donor: nn.Module, prefix: str) -> None:
    """Layers announce themselves as they are built, and vLLM would give a cache to those that are gone."""
    known, remaining = vllm_config.compilation_config, set(donor.modules())
    for name, layer in list(known.static_forward_context.items()):
        if name.startswith(f"{prefix}.") and layer not in remaining:
            del known.static_forward_context[name]
            if name in known.static_all_moe_layers:
                known.static_all_moe_layers.remove(name)


class Block(nn.Module):
    """It answers a seam as a Transformers stack does, for one row that holds the tokens of all requests."""

    def __init__(self, config: SeamConfig, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.family, view = TEXT[config.donor_config.model_type], alone(vllm_config, config.donor_config)
        view.model_config.hf_config.tie_word_embeddings = not config.votes or (config.head or {}).get("tied", False)
        with _building(view, config.layers):
            self.donor = self.family.model_class(vllm_config=view, prefix=f"{prefix}.donor")
        self.layers = [find_layers(self.donor)[index] for index in config.layers]
        self.project = LogitsProcessor(config.donor_config.vocab_size)
        if not config.is_whole:
            _hollow(self.donor, self.layers)
            _forget_the_rest(vllm_config, self.donor, prefix)

    def run_layers(self, entering: Tensor, position_ids: Tensor) -> Tensor:
        """The output of a cut, for [1, tokens, width]."""
        return run_layers(self.family, self.layers, entering[0], position_ids[0])[None]

    def forward(self, inputs_embeds: Tensor, position_ids: Tensor, **unused: Any) -> tuple[Tensor]:
        """The final states of a whole donor."""
        return (self.donor(None, position_ids[0], inputs_embeds=inputs_embeds[0])[None],)

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        """A whole donor's embeddings, for ids of any shape."""
        return lambda ids: self.donor.embed_input_ids(ids.flatten()).unflatten(0, ids.shape)

    def head(self, states: Tensor) -> Tensor:
        """A whole donor's output projection, which ranks share out. The vote scales and caps it."""
        head = getattr(self.donor, "lm_head", None) or self.donor.model.embed_tokens  # Gemma 2's is always tied
        return self.project(head, states)
