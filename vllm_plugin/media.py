"""Tells, in vLLM, whether a token comes after a picture or other media in its own request.

A fusion can keep its donors, the models that lend it layers, from acting on such tokens, since they never saw the
media. One step of vLLM holds only the newest tokens of each request, so the answer has to come from its cache.
"""

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

HEAD_SIZE = 64  # one that every attention backend takes


class MediaMarks(nn.Module):
    """One attention head whose queries are all ones, and whose keys and values are 1 at media tokens and 0 elsewhere.

    A media token scores `HEAD_SIZE` and a text token 0, so after the softmax one media token outweighs any length of
    text. The output is therefore 1 from the first media token on, and 0 before it. As the marks are in vLLM's cache,
    they survive a prefill in chunks, a shared prefix and preemption.
    """

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.dtype = vllm_config.model_config.dtype
        # Without vLLM's cache and quantisation configs, this layer has no sliding window and is never quantised.
        self.attention = Attention(num_heads=1, head_size=HEAD_SIZE, scale=1.0, prefix=f"{prefix}.0.attn")

    def forward(self, is_media: Tensor) -> Tensor:
        """Whether each token is or follows media. Both tensors are booleans, [tokens]."""
        marks = is_media[:, None].repeat(1, HEAD_SIZE).to(self.dtype)
        queries = marks.new_ones(marks.shape)
        output = self.attention(queries, marks, marks)
        return output[:, 0] > 0.5
