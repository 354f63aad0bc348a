"""The part of a seam that lets a voting donor model read the host model's text as it would read it alone.

The donor gets the conversation in its own chat template and its own tokens. Three other files do the work:

    oblivion_transcript.py   the host's tokens -> a conversation, and the reply so far
    oblivion_covers.py       those -> the donor's token sequences (covers) from which the next bytes may come
    oblivion_tree.py         all the sequences of a call -> the donor's hidden states

This file joins them, and sums the covers' probabilities by group of host tokens, as oblivion_vote.py needs them.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.cache_utils import CacheLayerMixin

from .configuration_oblivion import SeamConfig
from .oblivion_covers import Endings, HostText, Reading, TextTables, Translator
from .oblivion_tree import ROOT, StepRunner, TokenTree, TreeCache, as_indices, cached_final_states, final_states

SILENT = 0  # the index, in `DonorText.covers`, for a token at which the donor has no say
# In a cache, a token id is stored as digits in this base, which half precision holds exactly.
ID_BASE = 128
ID_DIGITS = 3
MIN_PROBABILITY = 1e-30
NO_IDS = np.zeros(0, dtype=np.int64)


class HostDocument(NamedTuple):
    """One document of a call: a row, or a part of a packed row."""

    row: int
    ids: np.ndarray  # with the cached tokens, and without padding
    position_of_column: dict[int, int]  # for each column of the call at which a vote is wanted, its place in `ids`


class Step(NamedTuple):
    """A token of a cover's context, and the state from which the donor predicts it."""

    state: int
    token: int


class PlacedCover(NamedTuple):
    """A `Cover`, with its context as indices into `DonorText.states`."""

    steps: list[Step]  # those that not all covers of this token share
    state: int  # at the end of the context
    endings: Endings | None


@dataclass
class DonorText:
    """What a donor made of the text of one call.

    Attributes:
        states: [nodes, donor width], its final hidden states wherever a cover needs them.
        covers: Lists of covers, one for each token at which the donor has a say.
        index: [..., 1], which of those lists belongs to each of the host's tokens. Only this has the leading axes of
            the call, so only this changes when the tokens are sliced or split.
    """

    states: Tensor
    covers: list[list[PlacedCover]]
    index: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "DonorText":
        """The same, with `change` applied along the leading axes."""
        return replace(self, index=change(self.index))

    def group_probabilities(self, head: Callable[[Tensor], Tensor], donor_groups: Tensor) -> Tensor:
        """[tokens, groups + 1]: the covers' probabilities summed by group, each row up to a factor.

        Args:
            head: Gives the donor's logits for some of its states.
            donor_groups: The group for each whole donor token. The last group stands for none.
        """
        covers_by_token = [self.covers[index] for index in self.index.flatten().tolist()]
        covers = [cover for token_covers in covers_by_token for cover in token_covers]
        # State 0 is always taken, so that the head runs, and gets a gradient, on every rank.
        needed = sorted({0, *(cover.state for cover in covers), *(s.state for cover in covers for s in cover.steps)})
        row_of = {state: row for row, state in enumerate(needed)}
        probs = head(self.states[as_indices(needed, self.states.device)]).softmax(-1, torch.float32)
        indices = partial(as_indices, device=probs.device)

        tokens = len(covers_by_token)
        token_of = np.repeat(np.arange(tokens), [len(token_covers) for token_covers in covers_by_token])
        context_row = np.array([row_of[cover.state] for cover in covers], dtype=np.int64)

        # The probability of each cover's context, relative to the likeliest of its token.
        steps = [(number, step) for number, cover in enumerate(covers) for step in cover.steps]
        step_rows = indices([row_of[step.state] for _, step in steps])
        step_probs = probs[step_rows, indices([step.token for _, step in steps])]
        step_covers = indices([number for number, _ in steps])
        log_weights = probs.new_zeros(len(covers)).index_add(
            0, step_covers, step_probs.clamp_min(MIN_PROBABILITY).log()
        )
        largest = probs.new_full((tokens,), -torch.inf).scatter_reduce(
            0, indices(token_of), log_weights.detach(), "amax"
        )
        weights = (log_weights - largest[indices(token_of)]).exp()

        # A context that spells all of the text can be followed by any token, and few of the others' endings remain.
        is_complete = np.array([cover.endings is None for cover in covers], dtype=bool)
        by_donor_token = F.embedding_bag(  # a weighted sum of rows for each token, in one pass
            indices(context_row[is_complete]),
            probs,
            offsets=indices(np.searchsorted(token_of[is_complete], np.arange(tokens))),
            per_sample_weights=weights[indices(np.flatnonzero(is_complete))],
            mode="sum",
        )
        groups = donor_groups.to(probs.device, torch.long).expand(tokens, -1)
        by_group = probs.new_zeros(tokens, probs.shape[1] + 1).scatter_add_(1, groups, by_donor_token)

        endings = [cover.endings for cover in covers if cover.endings is not None]
        if not endings:
            return by_group
        counts = [len(ending.token_ids) for ending in endings]
        cover_of = indices(np.flatnonzero(~is_complete)).repeat_interleave(indices(counts), output_size=sum(counts))
        ending_tokens = indices(np.concatenate([ending.token_ids for ending in endings]))
        ending_groups = indices(np.concatenate([ending.groups for ending in endings]))
        ending_probs = probs[indices(context_row)[cover_of], ending_tokens] * weights[cover_of]
        places = indices(token_of)[cover_of] * by_group.shape[1] + ending_groups
        return by_group.flatten().scatter_add(0, places, ending_probs).view_as(by_group)


# Kept outside the modules, so that those can still be copied and pickled.
_translators: WeakKeyDictionary["TextReader", Translator] = WeakKeyDictionary()


class TextReader(nn.Module):
    """Runs a donor on the host's text.

    Attributes:
        tables: The bytes of its `TextTables`, which hold the donor's tokenizer and chat template.
    """

    tables: Tensor

    def __init__(self, config: SeamConfig) -> None:
        super().__init__()
        self.context_length = getattr(config.donor_config, "max_position_embeddings", None)
        self.tables = nn.Buffer(torch.empty(config.text_table_bytes, dtype=torch.uint8))

    def reset_parameters(self) -> None:
        """The tables can come only from the two tokenizers, so they start blank."""
        initialization.zeros_(self.tables)

    @property
    def translator(self) -> Translator:
        """Built from `tables` when it is first needed."""
        if self not in _translators:
            if not self.tables.any():
                raise ValueError(
                    "A donor that reads text needs both tokenizers. Build this model with `oblivion fuse`."
                )
            _translators[self] = Translator(TextTables.from_bytes(self.tables.cpu().numpy().tobytes()))
        return _translators[self]

    @torch.compiler.disable
    def read(
        self,
        block: PreTrainedModel,
        documents: list[HostDocument],
        shape: torch.Size,
        cache: TreeCache | None,
        run_step: StepRunner | None = None,
    ) -> tuple[Tensor, DonorText]:
        """Run the donor's stack `block` for a call of `shape` [rows, tokens].

        Returns:
            The donor's final hidden state at the end of the text so far, [rows, tokens, width], and its covers. Their
            `index` is on the CPU.
        """
        # What is cached has no gradient, and Transformers drops a cache from layers that it recomputes in training.
        is_learning = torch.is_grad_enabled() and any(weight.requires_grad for weight in block.parameters())
        if is_learning or (block.training and block.is_activation_checkpointing):
            cache = None
            tree = TokenTree()
        else:
            cache = cache or TreeCache()  # even for one call it bounds the mask, and spares a recurrent donor much work
            cache.prune()
            tree = cache.tree

        placer = _Placer(tree)
        index = np.full(shape, SILENT)
        last_state = np.zeros(shape, dtype=np.int64)
        texts = [HostText(document.ids, list(document.position_of_column.values())) for document in documents]
        readings = self.translator.read(texts)
        for document in documents:
            placer.start_document()
            for column in document.position_of_column:
                reading = next(readings)
                if reading is None or not self._has_say(reading):
                    continue
                index[document.row, column] = len(placer.covers)
                last_state[document.row, column] = placer.add(reading)
        if not placer.state_count:  # the donor must still run, since other ranks may be waiting for it
            placer.start_document()
            placer.state_of(tree.extend(ROOT, [0]))

        rows = [list(states) for states in placer.documents if states]
        states = final_states(block, tree, rows) if cache is None else cached_final_states(block, cache, rows, run_step)
        text = DonorText(states, placer.covers, torch.from_numpy(index)[..., None])
        return states[as_indices(last_state, states.device)], text

    def _has_say(self, reading: Reading) -> bool:
        """The donor has none without a cover, or past the end of its context."""
        if not reading.covers:
            return False
        longest = max(len(reading.tokens), *(len(cover.context) for cover in reading.covers))
        return self.context_length is None or len(reading.stem) + longest <= self.context_length


class _Placer:
    """Adds readings to a tree, and numbers the nodes whose states they need, document by document."""

    def __init__(self, tree: TokenTree) -> None:
        self.tree = tree
        self.covers: list[list[PlacedCover]] = [[]]  # the first is for `SILENT`
        self.documents: list[dict[int, int]] = []  # for each, the number of each needed node's state
        self.state_count = 0

    def start_document(self) -> None:
        self.documents.append({})

    def state_of(self, node: int) -> int:
        states = self.documents[-1]
        if node not in states:
            states[node] = self.state_count
            self.state_count += 1
        return states[node]

    def add(self, reading: Reading) -> int:
        """Place the reading's covers, and return the state at the end of its text."""
        stem_node = self.tree.find_stem(reading.stem)
        shared = os.path.commonprefix([cover.context for cover in reading.covers])  # noqa: RUF071
        fork = self.tree.extend(stem_node, shared)

        placed = []
        for cover in reading.covers:
            node = fork
            steps = []
            for token in cover.context[len(shared) :]:
                if node != ROOT:  # a donor without BOS gives no probability to its first token
                    steps.append(Step(self.state_of(node), token))
                node = self.tree.extend(node, [token])
            placed.append(PlacedCover(steps, self.state_of(node), cover.endings))
        self.covers.append(placed)
        if reading.tokens[: len(shared)] == shared:
            return self.state_of(self.tree.extend(fork, reading.tokens[len(shared) :]))
        return self.state_of(self.tree.extend(stem_node, reading.tokens))


@torch.compiler.disable
def host_documents(
    ids: Tensor,
    positions: Tensor,
    attention_mask: Tensor | None,
    wanted_columns: slice | Tensor,
    id_layer: CacheLayerMixin | None,
) -> list[HostDocument]:
    """The documents of a call. With a cache, this also adds the call's tokens to its `id_layer`."""
    is_real = torch.ones_like(ids, dtype=torch.bool)
    if attention_mask is not None:
        is_real = attention_mask[:, -ids.shape[1] :].to(ids.device).bool()
    all_ids = None if id_layer is None else _record_ids(ids, is_real, attention_mask, id_layer)

    wanted = set(torch.arange(ids.shape[1], device=ids.device)[wanted_columns].tolist())
    documents = []
    rows = zip(ids.tolist(), positions.expand_as(ids).tolist(), is_real.tolist(), strict=True)
    for row, (row_ids, row_positions, row_is_real) in enumerate(rows):
        columns = [column for column, real in enumerate(row_is_real) if real]
        past = NO_IDS if all_ids is None else all_ids[row][: len(all_ids[row]) - len(columns)]
        # In a packed row, each document's positions start again from 0.
        starts = [index for index, column in enumerate(columns) if index == 0 or row_positions[column] == 0]
        for start, end in pairwise([*starts, len(columns)]):
            own_columns = columns[start:end]
            position_of_column = {
                column: len(past) + index for index, column in enumerate(own_columns) if column in wanted
            }
            own_ids = [row_ids[column] for column in own_columns]
            documents.append(HostDocument(row, np.concatenate([past, own_ids]), position_of_column))
            past = NO_IDS
    return documents


def _record_ids(
    ids: Tensor, is_real: Tensor, attention_mask: Tensor | None, layer: CacheLayerMixin
) -> list[np.ndarray]:
    """Add `ids` to the cache, and return all of each row's tokens so far, without padding.

    They are stored as the keys of one head, which every kind of cache can crop, reorder and page. A key holds the id
    plus 1, so that 0 can stand for padding and for the empty slots of a static cache.
    """
    place_values = ID_BASE ** torch.arange(ID_DIGITS, device=ids.device)
    digits = ((ids + 1) * is_real)[:, None, :, None] // place_values % ID_BASE
    stored, _ = layer.update(digits.float(), digits.float())
    numbers = (stored[:, 0].long() * place_values).sum(-1)
    if attention_mask is not None and attention_mask.shape[1] == numbers.shape[1]:  # batching pads with real tokens
        numbers = numbers * attention_mask.to(numbers.device).bool()
    return [row[row != 0] - 1 for row in numbers.cpu().numpy()]
