"""Our seam around a block of vLLM's layers. Every rank holds all of its stitches."""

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
    """A seam whose block, and whose voter's head, are vLLM's."""

    block: Any

    def __init__(self, config: SeamConfig, fusion: OblivionConfig, vllm_config: VllmConfig, prefix: str) -> None:
        with torch.device("meta"):
            super().__init__(config, fusion)
        del self.block
        if self.vote is not None:
            del self.vote.head
        self.to_empty(device=torch.get_default_device())
        self.block = Block(config, vllm_config, f"{prefix}.block")
        if self.vote is not None:
            self.vote.head = self.block.head

    def read_block(self, entering: Tensor, **block_inputs: Any) -> Tensor:
        return self.block.run_layers(entering, block_inputs["position_ids"])

    def load_weights(self, weights: Weights) -> set[str]:
        homes = {"block.": f"block.donor.{self.block.family.stack}", "vote.head.": "block.donor.lm_head."}

        def renamed(name: str) -> str:
            return next((new + name.removeprefix(old) for old, new in homes.items() if name.startswith(old)), name)

        converted = (self.block.family.convert(renamed(name), tensor) for name, tensor in weights)
        return AutoWeightsLoader(self).load_weights(chain.from_iterable(converted))
