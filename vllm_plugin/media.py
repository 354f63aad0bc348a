"""Whether media has come before a token, which vLLM's cache remembers for each request."""

from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

from ..oblivion_tokens import TokenReader

WIDTH = 64  # a head size that every attention backend takes


class MediaMarks(nn.Module):
    """One head of attention, whose keys and values are 1 at media and 0 elsewhere.

    A mark scores 64, so that one outweighs any length of text. The output is then 1 after media, and 0 before it. Being
    in the cache, the marks survive a prefill in chunks, a shared prefix and preemption.
    """

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.dtype = vllm_config.model_config.dtype
        self.attention = Attention(1, WIDTH, 1.0, prefix=f"{prefix}.0.attn")  # with no window, and never quantised

    def forward(self, media: Tensor) -> Tensor:
        """Both are [tokens] of bool."""
        marks = media[:, None].repeat(1, WIDTH).to(self.dtype)
        return self.attention(marks.new_ones(marks.shape), marks, marks)[:, 0] > 0.5


class ServedReader(TokenReader):
    """Our reader of tokens, for one row that holds a part of each request."""

    def __init__(self, marks: MediaMarks | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.marks = marks

    def _after_media(self) -> Tensor:
        return self.media if self.marks is None else self.marks(self.media[0])[None]
