"""The anchor, which keeps a fusion from forgetting while `train` fits it to narrow data.

A fusion is a host model to whose residual stream seams add what donor models compute. Left alone, a seam changes the
model on all text. So the host samples text of its own, the anchor, and on that text the fusion is penalised by its KL
divergence from the host. A seam's gate scales what it adds: with `gates=0.0` the fusion is exactly its host.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..base_chat import bos_ids, encode, render
from ..base_loss import ALL_LOGITS, tokens_per_chunk
from ..data.rows import TokenRow
from ..fast.graph_capture import Inputs
from ..utils.console import Advance, note, progress
from ..utils.models import input_device, on_device_of, seams_of
from .ranks import rank, world_size
from .replay import LossGraphs
from .trainable import lora_layers

TOKEN_SHARE = 1 / 6  # the anchor's tokens, as a share of the run's
PENALTY_WEIGHT = 3.0  # of the mean KL divergence, beside the mean loss on the data
MIN_USES = 2  # how often each sampled row is used, since sampling is slow
MAX_SAMPLED_TOKENS = 65_536
MAX_ROW_TOKENS = 4096
MAX_COMPARED_TOKENS = 512  # of a row. The logits of a whole long row would not fit in memory
SAMPLE_TOKENS = 128  # a row joins several short samples, to cover more topics
QUESTION_TOKENS = 12
SAMPLING_BATCH_SIZE = 64
VOCABULARY_COPIES = 4  # a penalty holds this many times the logits that a plain loss does


class Anchor:
    """Rows that the host sampled, spread evenly over a run of `steps` steps that trains on `tokens` tokens.

    Rows are `seq_len` long, like the data's. Otherwise a seam could tell the two apart by their positions. A long row
    is compared with the host at a random sample of its positions.

    Attributes:
        ids: The sampled rows, [rows, tokens]. The run takes them in order, and starts again when they run out.
        total_rows: How many rows the whole run takes, repeats included.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        tokens: float,
        seq_len: int,
        steps: int,
        seed: int,
    ) -> None:
        self.model = model
        self.steps = steps
        seq_len = min(seq_len, MAX_ROW_TOKENS)
        self.total_rows = max(1, round(TOKEN_SHARE * tokens / seq_len))
        distinct_rows = min(math.ceil(self.total_rows / MIN_USES), MAX_SAMPLED_TOKENS // seq_len)
        with torch.random.fork_rng():
            torch.manual_seed(seed)  # every rank, and a resumed run, samples the same
            self.ids = _sample_rows(model, tokenizer, distinct_rows, seq_len)

    def rows(self) -> list[TokenRow]:
        """The rows in the order of their use, as far as the end of the second pass."""
        two_passes = self.ids.repeat(2, 1)[: self.total_rows]
        return [{"input_ids": ids, "labels": ids} for ids in two_passes]

    def penalties(self, step: int, graphs: LossGraphs) -> Iterator[Tensor]:
        """This rank's part of a step's penalty, in chunks whose logits fit in memory."""
        start = math.ceil(step * self.total_rows / self.steps)
        end = math.ceil((step + 1) * self.total_rows / self.steps)
        if start == end:
            return

        # Sharded layers need all ranks to run equally many rows, so some ranks run a spare one with a weight of 0.
        rows_per_rank = math.ceil((end - start) / world_size())
        row_numbers = start + rank() + world_size() * torch.arange(rows_per_rank)
        # Ranks average their gradients, which `world_size` undoes. A row stands in for the steps that have none.
        steps_per_row = min(self.steps / self.total_rows, 1 / TOKEN_SHARE)
        weights = torch.where(row_numbers < end, PENALTY_WEIGHT, 0.0) * world_size() * steps_per_row

        positions = self._compared_positions(step)
        chunk_tokens = tokens_per_chunk(VOCABULARY_COPIES * self.model.config.vocab_size)
        chunk_rows = max(1, chunk_tokens // self.ids.shape[1])
        for numbers, chunk_weights in zip(row_numbers.split(chunk_rows), weights.split(chunk_rows), strict=True):
            inputs = {"input_ids": self.ids[numbers % len(self.ids)], "positions": positions, "weights": chunk_weights}
            yield graphs.loss("anchor", self._penalty, on_device_of(self.model, inputs))

    def _penalty(self, inputs: Inputs) -> Tensor:
        divergence = self._divergence(inputs["input_ids"], inputs["positions"])
        return divergence @ inputs["weights"].to(divergence)

    def _compared_positions(self, step: int) -> Tensor | int:
        """The `logits_to_keep` of a step."""
        length = self.ids.shape[1]
        if length <= MAX_COMPARED_TOKENS:
            return ALL_LOGITS
        shuffled = torch.randperm(length, generator=torch.Generator().manual_seed(step))
        return shuffled[:MAX_COMPARED_TOKENS].sort().values

    def _divergence(self, ids: Tensor, positions: Tensor | int) -> Tensor:
        """Each row's mean KL divergence from the host."""
        model = self.model
        forward = partial(model, input_ids=ids, use_cache=False, logits_to_keep=positions)
        with torch.no_grad(), _without_lora(model):
            host = forward(gates=0.0).logits.log_softmax(-1, torch.float32)
        # A seam that only mixes its donor's prediction into the host's is left out: it learns nothing but that weight.
        closed = {seam.name: 0.0 for seam in model.config.seams if not seam.writes}
        fusion = forward(gates=closed).logits.log_softmax(-1, torch.float32)
        return F.kl_div(fusion, host, reduction="none", log_target=True).sum(-1).mean(-1)


@contextmanager
def _without_lora(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in lora_layers(model).values():
            layer.enable_adapters(False)
            undo.callback(layer.enable_adapters, True)
        yield


def prepare_anchored_seams(model: PreTrainedModel, config: PreTrainedConfig, names: list[str], has_media: bool) -> None:
    """Give the named seams a learnt gate, with which to close on other text. `config` is the one that will be saved.

    The host cannot sample pictures or sound, so the anchor does not cover what follows them. If the data has none
    either, a seam that was never trained is therefore closed after media.
    """
    for seam_config in seams_of(config):
        if seam_config.name not in names:
            continue
        seam = model.seams[seam_config.name]
        if not seam_config.learned_gate:
            first_stitch = seam.hidden_stitch or seam.output_stitch
            seam.gate_stitch = nn.Linear(first_stitch.in_features, 1, device=seam.output_stitch.weight.device)
            # The learnt gate is 2 * sigmoid(gate_stitch(...)), so it starts at 1.
            nn.init.zeros_(seam.gate_stitch.weight)
            nn.init.zeros_(seam.gate_stitch.bias)
            seam_config.learned_gate = True
        if config.media_token_ids and not has_media and not seam.output_stitch.weight.any():
            seam_config.writes_after_media = False
            note(
                f"The data has no media, so {seam_config.name} will stay closed after media, until it is trained on "
                "some."
            )


def _sample_rows(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int, seq_len: int) -> Tensor:
    """Sample [count, seq_len] tokens from the host.

    A text begins with a random token. If the host has a chat template, half of the samples are chats instead, in which
    it replies to the first words of one of the texts.
    """
    samples_per_row = math.ceil(seq_len / SAMPLE_TOKENS)
    sample_tokens = math.ceil(seq_len / samples_per_row)
    sample_count = count * samples_per_row

    bos = torch.tensor(bos_ids(tokenizer), dtype=torch.long)
    before_question, after_question = _chat_prompt_ends(tokenizer)
    chat_count = 0
    if tokenizer.chat_template and len(before_question) + QUESTION_TOKENS + len(after_question) < sample_tokens:
        chat_count = sample_count // 2
    text_count = sample_count - chat_count

    with progress("Sampling the anchor", sample_count) as advance:
        ordinary_ids = _ordinary_token_ids(tokenizer, model.config.vocab_size)
        first_tokens = ordinary_ids[torch.randint(len(ordinary_ids), (text_count, 1))]
        prompts = torch.cat([bos.expand(text_count, -1), first_tokens], dim=1)
        samples = _continue_as_host(model, prompts, sample_tokens, advance)
        if chat_count:
            questions = samples[:chat_count, len(bos) : len(bos) + QUESTION_TOKENS]
            pieces = [before_question.expand(chat_count, -1), questions, after_question.expand(chat_count, -1)]
            chats = _continue_as_host(model, torch.cat(pieces, dim=1), sample_tokens, advance)
            samples = torch.cat([samples, chats])
    shuffled = samples[torch.randperm(sample_count)]
    return shuffled.view(count, -1)[:, :seq_len]


def _ordinary_token_ids(tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> Tensor:
    """The ids that both the tokenizer and the model have, without the added tokens unless there are no others."""
    known_ids = range(min(len(tokenizer), vocab_size))
    added_tokens = tokenizer.added_tokens_decoder
    ordinary_ids = [token_id for token_id in known_ids if token_id not in added_tokens]
    return torch.tensor(ordinary_ids or known_ids)


def _chat_prompt_ends(tokenizer: PreTrainedTokenizerBase) -> tuple[Tensor, Tensor]:
    """The tokens that the chat template puts before a user's question, and those between it and the reply."""
    placeholder = "\0"
    prompt = render(tokenizer, [{"role": "user", "content": placeholder}], add_generation_prompt=True)
    before, _, after = prompt.partition(placeholder)
    before_ids, _ = encode(tokenizer, before)
    after_ids, _ = encode(tokenizer, after)
    return torch.tensor(before_ids, dtype=torch.long), torch.tensor(after_ids, dtype=torch.long)


def _continue_as_host(model: PreTrainedModel, prompts: Tensor, length: int, advance: Advance) -> Tensor:
    """Continue each prompt to `length` tokens from the host's own distribution.

    The model's settings for `generate` are set aside, so nothing skews the samples and no end-of-text token stops them.
    """
    new_tokens = max(1, length - prompts.shape[1])
    model_settings = model.generation_config
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, suppress_tokens=model.config.media_token_ids or None
    )
    samples = []
    try:
        for batch in prompts.to(input_device(model)).split(SAMPLING_BATCH_SIZE):
            mask = torch.ones_like(batch)
            ids = model.generate(
                input_ids=batch, attention_mask=mask, use_cache=True, max_new_tokens=new_tokens, gates=0.0
            )
            samples.append(ids.cpu())
            advance(len(batch))
    finally:
        model.generation_config = model_settings
    return torch.cat(samples)
