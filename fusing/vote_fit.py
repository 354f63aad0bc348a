"""Fits how much each vote weighs. One pass without gradients leaves features on disk, for a small regression.

A vote's weight is a sigmoid of a linear map. Its penalty is the one that scores best on rows that were kept aside.
"""

import itertools
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from ..base_errors import InputError
from ..base_loss import IGNORED, cap_logits, tokens_in_a_piece
from ..checkpoints.loading import fast_precision
from ..data.forms import Document
from ..data.rows import Row, RowMaker
from ..oblivion_vote import CONFIDENCES, Ballot, Vote
from ..utils.console import note, progress
from ..utils.models import on_device_of
from .alignment import TEXT_CHARACTERS

PENALTIES = (1e5, 1e4, 1e3, 1e2)  # on the weights of the states, against a loss that is summed over tokens
START = (0.0, -4.0)  # the biases for plain text, and for text after media, which the donor cannot see
KEPT_ASIDE = 5  # one row in this many
CHUNK = 4096  # tokens in a file
Chunk = dict[str, Tensor]


@torch.no_grad()
def ballots_of(model: PreTrainedModel, batch: Row, **options: object) -> Iterator[tuple[Tensor, dict[str, Ballot]]]:
    """For pieces of the labelled tokens: the body's states, and each vote's ballot on the label alone."""
    targets = batch["labels"][:, 1:]
    body = model.base_model(**{key: x for key, x in batch.items() if key != "labels"}, use_cache=False, **options)
    scored, size = (targets != IGNORED).cpu(), tokens_in_a_piece(8 * model.config.vocab_size)
    pieces = zip(body.last_hidden_state[:, :-1][scored].split(size), targets[scored].split(size), strict=True)
    for states, chosen in pieces if body.voters else ():
        logits = model.get_output_embeddings()(states[:, : model.config.hidden_size])
        votes = [model.seams[name].vote for name in body.voters]
        cast = Vote.ballots(votes, cap_logits(logits, **model.config.head or {}), states)
        picked = (x._replace(ratio=x.ratio.gather(1, chosen[:, None].to(x.ratio.device))) for x in cast)
        yield states, dict(zip(body.voters, picked, strict=True))


def _rows(maker: RowMaker, documents: list[Document], tokens: int) -> Iterator[Row]:
    """From all over the documents, until they hold so many tokens."""
    places = [(x, at) for x in documents for at in range(0, 1 if x.prompt else len(x.text) or 1, TEXT_CHARACTERS)]
    random.Random(0).shuffle(places)
    for document, at in places:
        if document.text and not document.prompt:
            unfinished = document.unfinished or at + TEXT_CHARACTERS < len(document.text)
            document = replace(document, text=document.text[at : at + TEXT_CHARACTERS], unfinished=unfinished)
        for row in maker.rows([document], allow_none=True):
            if (tokens := tokens - len(row["input_ids"])) < 0:
                row = row | {key: row[key][:tokens] for key in ("input_ids", "labels")}
                yield from [row] * ("messages" not in row and bool((row["labels"][1:] != IGNORED).any()))
                return
            yield row


def _collect(model: PreTrainedModel, names: list[str], batches: Iterator[Row], folder: Path, tokens: int) -> list[Path]:
    files, waiting = list[Path](), list[Chunk]()

    def flush() -> None:
        files.append(folder / str(len(files)))
        save_file({key: torch.cat([chunk[key] for chunk in waiting]) for key in waiting[0]}, files[-1])
        waiting.clear()

    with progress("Reading with both parents", tokens) as advance:
        for number, batch in enumerate(batches, 1):
            batch = on_device_of(model, batch)
            with fast_precision(model):
                found = list(ballots_of(model, batch, gates=dict.fromkeys(names, 1.0)))
            for states, ballots in found:
                chunk = {
                    "after_media": states[:, -1:].long(),
                    "aside": torch.full((len(states),), number % KEPT_ASIDE == 0),
                }
                for name, ballot in ballots.items():
                    chunk |= {f"{name}.ratio": ballot.ratio, f"{name}.weight": ballot.weight}
                    chunk |= {f"{name}.features": ballot.features.half()} if name in names else {}
                waiting.append({key: x.cpu() for key, x in chunk.items()})
            if sum(len(chunk["aside"]) for chunk in waiting) >= CHUNK:
                flush()
            advance(batch["input_ids"].numel())
    if waiting:
        flush()
    return files


class _Regression:
    """The maps of all votes, on features that are centred and scaled."""

    def __init__(self, order: Sequence[str], names: Sequence[str], files: list[Path]) -> None:
        self.order, self.files, self.counts = order, files, torch.zeros(2)
        sums: dict[str, Tensor | int] = dict.fromkeys(names, 0)
        for chunk in map(load_file, files):
            self.counts += chunk["after_media"].flatten().bincount(minlength=2)
            for name in names:
                x = chunk[f"{name}.features"].double()
                sums[name] = sums[name] + torch.stack([x.sum(0), x.square().sum(0)])
        moments = {name: x / self.counts.sum() for name, x in sums.items()}
        self.mean = {name: x[0].float() for name, x in moments.items()}
        self.spread = {name: (x[1] - x[0] ** 2).clamp_min(1e-4).sqrt().float() for name, x in moments.items()}
        self.maps = {name: torch.zeros(2, len(self.mean[name]) + 1, requires_grad=True) for name in names}

    def plain(self, name: str) -> tuple[Tensor, Tensor]:
        """A map's weight and bias for the features as they come."""
        weight = self.maps[name][:, :-1] / self.spread[name]
        return weight, torch.tensor(START) + self.maps[name][:, -1] - weight @ self.mean[name]

    def losses(self, aside: bool | None) -> Iterator[Tensor]:
        """For each file, the summed loss beside the host's: of the rows kept aside, of the others, or of all."""
        for chunk in map(load_file, self.files):
            factor = torch.ones(())
            for name in (name for name in self.order if f"{name}.ratio" in chunk):
                weight = chunk[f"{name}.weight"]  # a vote that is trained already stays as it is
                if name in self.maps:
                    logits = torch.nn.functional.linear(chunk[f"{name}.features"].float(), *self.plain(name))
                    weight = logits.gather(1, chunk["after_media"]).sigmoid()
                factor = (1 - weight) * factor + weight * chunk[f"{name}.ratio"]
            yield -factor[slice(None) if aside is None else chunk["aside"] == aside].clamp_min(1e-30).log().sum()

    @torch.enable_grad()
    def fit(self, penalty: float, aside: bool | None) -> None:
        """Go on from the maps as they are."""
        optimizer = torch.optim.LBFGS(list(self.maps.values()), max_iter=40, line_search_fn="strong_wolfe")
        count = self.counts.sum()

        def total() -> Tensor:
            optimizer.zero_grad()
            priors = (
                (penalty * x[:, : -1 - CONFIDENCES].square().sum() + x[:, -1 - CONFIDENCES :].square().sum()) / 2
                for x in self.maps.values()
            )
            found = torch.zeros(())
            for part in itertools.chain(priors, self.losses(aside)):
                (part / count).backward()
                found += part.detach() / count
            return found

        optimizer.step(total)


def fit_votes(
    model: PreTrainedModel, names: list[str], maker: RowMaker, documents: list[Document], tokens: int
) -> dict[str, Tensor]:
    """The fitted tensors of these seams' votes, by their names in `model`."""
    batches = (maker.collate([row]) for row in _rows(maker, documents, tokens))
    with tempfile.TemporaryDirectory() as folder:
        files = _collect(model, names, batches, Path(folder), tokens)
        if not files:
            raise InputError("The data has no token to predict within calibration_tokens.")
        regression, best = _Regression(list(model.seams), names, files), (torch.inf, PENALTIES[0])
        for penalty in PENALTIES:
            regression.fit(penalty, aside=False)
            with torch.no_grad():
                score = float(sum(regression.losses(aside=True)))
            if score >= best[0]:
                break
            best = score, penalty
        regression.fit(best[1], aside=None)
    plain, media = map(int, regression.counts)
    silent = " They stay silent after media, of which the data has none." * (model.config.tracks_media and not media)
    note(f"Fitted the votes on {plain + media:,} tokens.{silent}")
    tensors: dict[str, Tensor] = {}
    for name in names:
        parts = zip(
            ("weigh.weight", "weigh.bias", "share"), (*regression.plain(name), regression.counts > 0), strict=True
        )
        tensors |= {f"seams.{name}.vote.{key}": x.detach().float() for key, x in parts}
    return tensors
