"""How seams read the host's tokens: whole donors all of them, and others where the media is."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, initialization

from .base_loss import tokens_in_a_piece
from .configuration_oblivion import OblivionConfig, SeamConfig

PIECES = 4  # the most of the donor's tokens that stand for one of the host's


class TokenMap(nn.Module):
    """For each host token, the donor's tokens that spell it, and then -1. The last row serves any later token."""

    pieces: Tensor

    def __init__(self, config: SeamConfig) -> None:
        super().__init__()
        self.opening, self.donor_tokens = config.opening, config.donor_config.vocab_size
        self.pieces = nn.Buffer(torch.empty(config.known_tokens + 1, PIECES, dtype=torch.int32))

    def reset_parameters(self) -> None:
        """As if both parents had one tokenizer."""
        same = torch.arange(len(self.pieces)).clamp_max(self.donor_tokens - 1)
        initialization.copy_(self.pieces, F.pad(same[:, None], (0, PIECES - 1), value=-1))

    def forward(self, ids: Tensor, positions: Tensor, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """The mean of each token's pieces' embeddings."""
        pieces = self.pieces[ids.clamp_max(len(self.pieces) - 1).to(self.pieces.device)].long()
        if self.opening is not None:
            pieces = pieces.masked_fill(positions[..., None].to(pieces.device) == 0, self.opening)
        embedded = embed(pieces.clamp_min(0))
        real = (pieces >= 0)[..., None].to(embedded.device)
        return (embedded * real).sum(-2) / real.sum(-2)


class TokenReader:
    """What seams read in a call: the `ids`, which of those are `media`, and their `positions`, each [rows, tokens]."""

    def __init__(
        self, config: OblivionConfig, host: PreTrainedModel, tokens: Tensor, inputs: dict[str, Any], cache: Cache | None
    ) -> None:
        self.ids = ids = _nearest_ids(host, tokens, config.vocab_size) if tokens.is_floating_point() else tokens
        self.media, self.cache = torch.zeros_like(ids, dtype=torch.bool), cache if config.tracks_media else None
        for marker in config.media_token_ids:
            self.media = self.media | (ids == marker)
        positions, mask = inputs["position_ids"], inputs["attention_mask"]
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device) + (0 if cache is None else cache.get_seq_length())
            padding = 0 if mask is None else (mask.cumsum(1) == 0).sum(1, keepdim=True).to(ids.device)
            positions = (positions - padding).clamp_min(0)
        self.positions = positions.to(ids.device).expand_as(ids)

    def read(self, call: Any, embeddings: Tensor | None) -> None:
        """Run a `SeamCall`'s whole donors. Past the end of a donor's context its gate is closed."""
        self.after_media = self._after_media()[..., None]
        for name in [name for name in call.gates if call.seams[name].config.is_whole]:
            seam, positions = call.seams[name], self.positions
            if limit := getattr(seam.config.donor_config, "max_position_embeddings", None):
                call.gates[name] = _on(call.gates[name], positions) * (positions < limit)[..., None]
                positions = positions.clamp_max(limit - 1)
            inputs = call.inputs | {"position_ids": positions, "cache": call.caches.get(name)}
            call.read[name] = seam.read_tokens(self.ids, self.media, embeddings, **inputs)

    def beside(self, states: Tensor, call: Any, voters: tuple[str, ...]) -> Tensor:
        """The host's final states, with all else that `Vote.ballots` reads."""
        columns, one = [states], states.new_ones(*states.shape[:2], 1)
        for name in voters:
            columns += [call.read[name], one * _on(call.gates[name], one)]
        return torch.cat([x.to(states) for x in (*columns, self.after_media)], dim=-1)

    def _after_media(self) -> Tensor:
        """Whether each token is or follows media of its own document."""
        index = torch.arange(self.media.shape[1], device=self.media.device)
        seen = index.where(self.media, -(2**40)).cummax(1).values >= index - self.positions
        if self.cache is None:
            return seen
        marks = self.media[:, None, :, None].float()  # kept as keys, which every kind of cache can crop and reorder
        return seen | (self.cache.layers[-1].update(marks, marks)[0].sum(2) > marks.sum(2))[:, 0]


def _on(gate: float | Tensor, other: Tensor) -> float | Tensor:
    return gate.to(other.device) if isinstance(gate, Tensor) else gate


@torch.no_grad()
def _nearest_ids(host: PreTrainedModel, embeddings: Tensor, vocab_size: int) -> Tensor:
    """Donors cannot read the host's embeddings. A soft prompt so reaches them as the tokens most like it."""
    table = host.get_input_embeddings()(torch.arange(vocab_size, device=embeddings.device))
    table, flat = F.normalize(table.float()).to(embeddings.device), embeddings.flatten(0, 1).float()
    nearest = [(piece @ table.T).argmax(1) for piece in flat.split(tokens_in_a_piece(len(table)))]
    return torch.cat(nearest).view(embeddings.shape[:2])
