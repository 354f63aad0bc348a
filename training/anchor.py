"""Keeps seams from changing what the host does elsewhere: on text that the host samples, they must agree with it."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..base_chat import encode, opening, render
from ..base_loss import tokens_in_a_piece
from ..data.rows import Row
from ..utils.console import note, progress
from ..utils.models import input_device, seams_of
from .ranks import rank, world_size

SHARE = 1 / 6  # of the run's tokens
WEIGHT = 3.0  # of the mean KL, beside the mean loss
REUSE = 2  # times that a row comes round, at least
MOST_TOKENS = 65_536
ROW_TOKENS = 512  # a row is as long as those of the data, or a seam could tell it from them by its positions
SAMPLE_TOKENS = 128  # a row joins several samples, for more topics
QUESTION_TOKENS = 12
SAMPLES_AT_ONCE = 64


class Anchor:
    """Rows that the host wrote, spread evenly over the steps of a run on so many `tokens` in rows of `length`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        tokens: float,
        length: int,
        steps: int,
        seed: int,
    ) -> None:
        self.model, self.steps, length = model, steps, min(length, ROW_TOKENS)
        self.count = max(1, round(SHARE * tokens / length))
        with torch.random.fork_rng():
            torch.manual_seed(seed)  # every rank, and a resumed run, samples the same
            self.ids = _sample_rows(model, tokenizer, min(-(-self.count // REUSE), MOST_TOKENS // length), length)

    @property
    def rows(self) -> list[Row]:
        """In the order in which they come, as far as twice round."""
        return [{"input_ids": x, "labels": x} for x in self.ids.repeat(2, 1)[: self.count]]

    def losses(self, step: int) -> Iterator[Tensor]:
        """This rank's part of a step's penalty, in pieces. All ranks make equally many, as sharded layers need."""
        first, end = (-(-n * self.count // self.steps) for n in (step, step + 1))
        own = torch.arange(-(-(end - first) // world_size())) * world_size() + first + rank()
        weights = (own < end) * WEIGHT * world_size() * min(self.steps / self.count, 1 / SHARE)
        size = max(1, tokens_in_a_piece(4 * self.model.config.vocab_size) // self.ids.shape[1])
        for numbers, weight in zip(own.split(size), weights.split(size), strict=True) if len(own) else ():
            divergence = self._divergence(self.ids[numbers % len(self.ids)].to(input_device(self.model)))
            yield divergence @ weight.to(divergence)

    def _divergence(self, ids: Tensor) -> Tensor:
        """Each row's mean KL from the host. A seam that only votes takes no part: its weight is all that it learns."""
        model, inputs = self.model, {"input_ids": ids, "use_cache": False}
        with torch.no_grad(), ExitStack() as undo:
            for adapted in (x for x in model.modules() if hasattr(x, "get_delta_weight")):
                adapted.enable_adapters(False)
                undo.callback(adapted.enable_adapters, True)
            host = model(**inputs, gates=0.0).logits.log_softmax(-1, torch.float32)
        voters = {seam.name: 0.0 for seam in model.config.seams if seam.after_layer is None}
        own = model(**inputs, gates=voters).logits.log_softmax(-1, torch.float32)
        return F.kl_div(own, host, reduction="none", log_target=True).sum(-1).mean(-1)


def prepare_seams(model: PreTrainedModel, config: PreTrainedConfig, names: list[str], has_media: bool) -> None:
    """Give each of these seams a learnt gate, which starts at 1, in `model` and in the `config` that will be saved.

    The host can sample no pictures. So without any in the data, a seam that is fresh will leave media to the host.
    """
    for saved in (seam for seam in seams_of(config) if seam.name in names):
        seam = model.seams[saved.name]
        if not saved.learned_gate:
            first = seam.hidden_stitch or seam.output_stitch
            seam.gate_stitch = nn.Linear(first.in_features, 1, device=seam.output_stitch.weight.device)
            for weight in seam.gate_stitch.parameters():
                nn.init.zeros_(weight)
            saved.learned_gate = True
        if config.media_token_ids and not has_media and not seam.output_stitch.weight.any():
            saved.writes_after_media = False
            note(f"The data has no media, so {saved.name} will stay closed after media, until it is trained on some.")


def _sample_rows(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int, length: int) -> Tensor:
    """Each sample begins with any token. If the host chats, every other one is its reply to the start of another."""
    pieces, start = -(-length // SAMPLE_TOKENS), torch.tensor(opening(tokenizer), dtype=torch.long)
    size, total = -(-length // pieces), count * pieces
    known = range(min(len(tokenizer), model.config.vocab_size))
    words = torch.tensor([id for id in known if id not in tokenizer.added_tokens_decoder] or known)
    before, after = _around_a_question(tokenizer)
    chats = total // 2 if tokenizer.chat_template and len(before) + QUESTION_TOKENS + len(after) < size else 0
    with progress("Sampling the anchor", total) as advance:
        firsts = words[torch.randint(len(words), (total - chats, 1))]
        samples = _continued(model, torch.cat([start.expand(len(firsts), -1), firsts], dim=1), size, advance)
        if chats:
            asked = (
                before.expand(chats, -1),
                samples[:chats, len(start) :][:, :QUESTION_TOKENS],
                after.expand(chats, -1),
            )
            samples = torch.cat([samples, _continued(model, torch.cat(asked, dim=1), size, advance)])
    return samples[torch.randperm(total)].view(count, -1)[:, :length]


def _around_a_question(tokenizer: PreTrainedTokenizerBase) -> tuple[Tensor, Tensor]:
    text = render(tokenizer, [{"role": "user", "content": "\0"}], add_generation_prompt=True)
    before, after = (torch.tensor(encode(tokenizer, x)[0], dtype=torch.long) for x in text.partition("\0")[::2])
    return before, after


def _continued(model: PreTrainedModel, prompts: Tensor, size: int, advance: Any) -> Tensor:
    """From the host's own distribution, whatever its settings for `generate`, and on past the end of a text."""
    with ExitStack() as undo:
        undo.callback(setattr, model, "generation_config", model.generation_config)
        media = model.config.media_token_ids or None
        model.generation_config = GenerationConfig(do_sample=True, top_k=0, suppress_tokens=media, disable_compile=True)
        samples = []
        for some in prompts.to(input_device(model)).split(SAMPLES_AT_ONCE):
            inputs = {"input_ids": some, "attention_mask": torch.ones_like(some), "use_cache": True}
            samples.append(model.generate(**inputs, max_new_tokens=max(1, size - some.shape[1]), gates=0.0).cpu())
            advance(len(some))
    return torch.cat(samples)
