"""A seam in vLLM: our own stitches, token map and vote, around a block of the donor's layers that vLLM builds.

The stitches, which are the small maps between the host's width and the donor's, are whole on every rank.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.utils import AutoWeightsLoader

from ..configuration_oblivion import OblivionConfig, SeamConfig
from ..oblivion_seam import Seam
from .block import Block
from .families import Weights


class ServedSeam(Seam):
    """A seam whose block, and whose donor's head if it votes, are vLLM's."""

    block: Block

    def __init__(self, config: SeamConfig, fusion: OblivionConfig, vllm_config: VllmConfig, prefix: str) -> None:
        # Build our seam without memory, drop the parts that vLLM replaces, and only then allocate the rest.
        with torch.device("meta"):
            super().__init__(config, fusion)
        del self.block
        if self.vote is not None:
            del self.vote.head
        self.to_empty(device=torch.get_default_device())

        self.block = Block(config, vllm_config, f"{prefix}.block")
        if self.vote is not None:
            self.vote.head = self.block.head  # type: ignore[assignment]

    def read_block(self, block_input: Tensor, **stack_inputs: Any) -> Tensor:
        return self.block.run_layers(block_input, stack_inputs["position_ids"])

    def load_weights(self, weights: Weights) -> set[str]:
        """Load tensors that are named as in our `Seam`, and return the names under which they were loaded."""
        converted = (self.block.family.convert(self._name_in_vllm(name), tensor) for name, tensor in weights)
        return AutoWeightsLoader(self).load_weights(chain.from_iterable(converted))

    def _name_in_vllm(self, name: str) -> str:
        if name.startswith("block."):
            return f"block.donor.{self.block.family.stack}{name.removeprefix('block.')}"
        if name.startswith("vote.head."):
            return f"block.donor.lm_head.{name.removeprefix('vote.head.')}"
        return name
