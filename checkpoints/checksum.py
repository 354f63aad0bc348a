"""A hash of tensors, by which weights and batches are known again."""

import hashlib

import torch
from torch import Tensor


class Checksum:
    """A SHA-256 of named tensors, which does not depend on the order in which they are added."""

    def __init__(self) -> None:
        self.entries: list[str] = []

    def add(self, name: str, tensor: Tensor) -> None:
        """Include one tensor."""
        data = tensor.contiguous().flatten().view(torch.uint8).numpy().data
        self.entries.append(name + hashlib.sha256(data).hexdigest())

    def hexdigest(self) -> str:
        """The checksum of the tensors so far."""
        return hashlib.sha256("".join(sorted(self.entries)).encode()).hexdigest()
