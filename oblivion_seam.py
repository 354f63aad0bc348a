"""A seam: the layers taken from one donor model (its block), with the parts that join them to the host model.

A stitch is a learnt map between the host's width and the donor's. The three kinds of seam compute:

    cut      stream + gate * cap(output_stitch(block(input_stitch(stream))))
    writer   stream + gate * cap(output_stitch(whole donor(tokens)))
    vote     nothing on the stream. The whole donor reads the tokens, and `Vote` mixes its prediction into the host's

`stream` is the host's residual stream. Axes: B rows, T tokens, H the host's width, D the donor's width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from .configuration_oblivion import OblivionConfig, SeamConfig, SeamKind
from .oblivion_block import build_block, run_block, run_stack
from .oblivion_text import TextReader
from .oblivion_tokens import HostTokens, TokenMap
from .oblivion_vote import Vote

RMS_EPS = 1e-6

# Scales what a seam does. At 0 the seam is closed, and at 1 it acts as it was trained.
Gate = float | Tensor


def rms_norm(x: Tensor) -> Tensor:
    """RMS norm with no weight, in fp32: squares of real activations overflow fp16."""
    return F.rms_norm(x.float(), x.shape[-1:], eps=RMS_EPS)


def cap(update: Tensor, stream: Tensor, max_relative_rms: float) -> Tensor:
    """Scale each token's update down to at most `max_relative_rms` times the RMS of its stream.

    Comparing mean squares keeps the gradient finite at a zero update, where a fresh seam starts.
    """
    allowed = (max_relative_rms**2 * stream.square().mean(-1, keepdim=True)).clamp_min(1e-12)
    return update * (update.square().mean(-1, keepdim=True) / allowed).clamp_min(1).rsqrt()


def gate_to(gate: Gate, device: torch.device) -> Gate:
    """The gate on `device`, if it is a tensor."""
    return gate.to(device) if isinstance(gate, Tensor) else gate


def _apply_stitch(stitch: nn.Linear | None, x: Tensor) -> Tensor:
    """Apply a stitch in its own dtype, which in training is fp32 whatever the model's is."""
    assert stitch is not None, "this kind of seam has no such stitch"
    return stitch(x.to(stitch.weight.dtype))


class Seam(nn.Module):
    """One donor's block and what joins it to the host. A part that this kind of seam does not use is None.

    Attributes:
        input_stitch: From H to D. A cut reads the stream through it. A writer uses it only at media, where the host's
            embeddings hold what its towers saw.
        tokens: Embeds the host's tokens for a whole donor that reads them one for one.
        text: Runs a whole donor that reads the text in its own tokens.
        block: The donor's stack, holding only the layers that the seam takes.
        hidden_stitch: An optional hidden layer before the output stitch.
        output_stitch: To H. It gives the update that is added to the stream.
        gate_stitch: An optional learnt gate for each token, from 0 to 2.
        vote: The head and the weight of a donor that votes.
    """

    def __init__(self, config: SeamConfig, fusion: OblivionConfig) -> None:
        super().__init__()
        self.config = config
        host_width = fusion.hidden_size
        donor_width = config.donor_config.hidden_size
        feature_width = donor_width + host_width if config.bypass else donor_width
        reads_media = config.kind == SeamKind.WRITER and bool(fusion.media_token_ids)
        has_input_stitch = config.kind == SeamKind.CUT or reads_media

        self.input_stitch = nn.Linear(host_width, donor_width, bias=False) if has_input_stitch else None
        self.tokens = TokenMap(config) if config.reads == "tokens" else None
        self.text = TextReader(config) if config.reads_text else None
        self.block = build_block(config, device=torch.empty(0).device)  # the device on which the model is being built
        self.hidden_stitch = nn.Linear(feature_width, config.stitch_width) if config.stitch_width else None
        self.output_stitch = nn.Linear(config.stitch_width or feature_width, host_width) if config.writes else None
        self.gate_stitch = nn.Linear(feature_width, 1) if config.learned_gate else None
        self.vote = Vote(config, host_width) if config.votes else None

        self._tied_weights_keys: dict[str, str] = {}
        if config.votes and config.head and config.head.get("tied"):
            paths = {module: path for path, module in self.named_modules()}
            self._tied_weights_keys["vote.head.weight"] = f"{paths[self.block.get_input_embeddings()]}.weight"

    def init_part(self, part: nn.Module) -> None:
        """Give `part` its starting values, if it is one of this seam's own and not of its block."""
        random_maps = [self.input_stitch, self.hidden_stitch]
        # The output stitch starts at zero, and so does a vote's share. That is why a fresh fusion computes exactly what
        # its host does. At zero, the learnt gate is 1, and a vote's sigmoid is a half.
        zero_maps = [self.output_stitch, self.gate_stitch]
        if self.vote is not None:
            random_maps.append(self.vote.head)
            zero_maps.append(self.vote.weigh)

        for module in (self.tokens, self.text, self.vote):
            if module is part:
                module.reset_parameters()
        for linear in random_maps + zero_maps:
            if linear is not part:
                continue
            if linear in zero_maps:
                initialization.zeros_(linear.weight)
            else:
                initialization.normal_(linear.weight, std=linear.in_features**-0.5)
            if linear.bias is not None:
                initialization.zeros_(linear.bias)

    def read_tokens(self, tokens: HostTokens, host_embeddings: Tensor | None, **stack_inputs: Any) -> Tensor:
        """Run a whole donor on the host's tokens, and return its final hidden states, [B, T, D]."""
        assert self.tokens is not None, "only a whole donor reads tokens"
        # The method, and not the module: accelerate's hook on `self.tokens` would call a module's `to`.
        embed = self.block.get_input_embeddings().__call__
        embeddings = self.tokens(tokens.ids, stack_inputs["position_ids"], embed)
        if self.input_stitch is not None and host_embeddings is not None:
            # At media, the host's embeddings are stitched in, scaled to the size of the donor's own.
            rms = embeddings.float().square().mean(-1, keepdim=True).clamp_min(RMS_EPS).sqrt()
            stitched = rms * _apply_stitch(self.input_stitch, rms_norm(host_embeddings)).to(rms.device)
            is_media = tokens.is_media[..., None].to(rms.device)
            embeddings = torch.where(is_media, stitched.to(embeddings.dtype), embeddings)
        return run_stack(self.block, embeddings, **stack_inputs)

    def read_block(self, block_input: Tensor, **stack_inputs: Any) -> Tensor:
        """Run a cut's layers on [B, T, D]."""
        if not self.config.layers:  # a "no-donor" control
            return block_input
        return run_block(self.block, block_input, **stack_inputs)

    def forward(self, stream: Tensor, gate: Gate, donor_states: Tensor | None = None, **stack_inputs: Any) -> Tensor:
        """The host's stream, [B, T, H], with this seam's update added.

        Args:
            gate: A number, or a tensor that broadcasts against the stream.
            donor_states: What `read_tokens` returned, for a writer. A cut runs its block here.
            stack_inputs: For a cut's block: the mask, the positions and its view of the cache.
        """
        normed_stream = rms_norm(stream)
        if donor_states is None:
            block_input = _apply_stitch(self.input_stitch, normed_stream).to(stream.dtype)
            donor_states = self.read_block(block_input, **stack_inputs)  # [B, T, D]

        features = rms_norm(donor_states).to(stream.device)
        if self.config.bypass:
            features = torch.cat([features, normed_stream], dim=-1)  # [B, T, D + H]
        gate = gate_to(gate, stream.device)
        if self.gate_stitch is not None:
            gate = gate * 2 * _apply_stitch(self.gate_stitch, features).to(normed_stream).sigmoid()
        if self.hidden_stitch is not None:
            features = F.gelu(_apply_stitch(self.hidden_stitch, features))

        update = _apply_stitch(self.output_stitch, features).to(normed_stream)
        update = gate * cap(update, stream.float(), self.config.max_relative_rms)
        return stream + update.to(stream.dtype)
