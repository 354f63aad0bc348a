"""Fits the weight of each vote: how far a fusion trusts a donor's prediction over its host's, token by token.

The weight is a sigmoid of a linear map of some features (see oblivion_vote.py). Neither model has to learn, so one pass
over the data without gradients is enough. It leaves the features on disk, and a regularised regression fits the map to
them. The strength of the regulariser is the one that scores best on rows that are held out.
"""

import itertools
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..base_errors import InputError
from ..base_loss import IGNORED
from ..checkpoints.loading import fast_precision
from ..data.forms import Document
from ..data.rows import Batch, RowMaker, TokenRow
from ..modeling_oblivion import Gates, OblivionForCausalLM
from ..oblivion_text import MIN_PROBABILITY
from ..oblivion_vote import CONFIDENCE_FEATURES, Ballot, cast_ballots, tokens_per_vote_chunk
from ..utils.console import note, progress
from ..utils.models import input_device, on_device_of
from .alignment import TEXT_CHARACTERS

# L2 penalties on the weights of the hidden states, strongest first, against a loss that is summed over tokens.
PENALTIES = (1e5, 1e4, 1e3, 1e2)
# The prior for the map's two biases: half of the ceiling on plain text, and almost none of the donor after media.
PRIOR_BIASES = (0.0, -4.0)
# A donor that reads the host's tokens is in a chat format that it does not know, and slips: it may end a reply before
# that has begun. This costs little loss, but whole answers. So its weight has a ceiling, and the host can outvote it.
CEILING_FOR_HOST_TOKENS = 0.8
HOLD_OUT_EVERY = 5  # rows
TOKENS_PER_FILE = 4096
GPU_BATCH_TOKENS = 8192  # with padding. A CPU gains nothing from batches, and reads a row at a time
GPU_MEMORY_SHARE = 0.1  # of what is free. Features that take no more stay on the GPU for the whole fit

# The tensors that are kept for some tokens: `after_media`, `held_out`, and `<seam>.ratio`, `.weight` and `.features`.
Samples = dict[str, Tensor]


class LabelBallots(NamedTuple):
    """The votes on a chunk of labelled tokens. Each ballot's `ratio` is [tokens, 1], for the label alone."""

    ballots: dict[str, Ballot]
    after_media: Tensor  # [tokens, 1]


class FitBatch(NamedTuple):
    """Rows that are read together."""

    rows: list[TokenRow]
    is_held_out: bool


class Split(Enum):
    """Which of the collected rows a loss is taken over."""

    TRAIN = auto()
    HELD_OUT = auto()
    ALL = auto()


@torch.no_grad()
def label_ballots(model: OblivionForCausalLM, batch: Batch, gates: Gates) -> Iterator[LabelBallots]:
    """Run the model on a batch with `labels`, and yield how each donor voted on the labels, a chunk at a time."""
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    vote_inputs = model.base_model(**inputs, gates=gates, use_cache=False).vote_inputs
    if vote_inputs is None:  # every vote's gate is closed
        return
    targets = batch["labels"][:, 1:]
    has_label = (targets != IGNORED).cpu()
    labelled_inputs = vote_inputs.map(lambda tensor: tensor[:, :-1][has_label])

    chunk_size = tokens_per_vote_chunk(model.config.vocab_size)
    for chunk, labels in zip(labelled_inputs.split(chunk_size), targets[has_label].split(chunk_size), strict=True):
        ballots = cast_ballots(model.votes, model.host_logits(chunk.host_states), chunk)
        for name, ballot in ballots.items():
            label_ratio = ballot.ratio.gather(1, labels[:, None].to(ballot.ratio.device))
            ballots[name] = ballot._replace(ratio=label_ratio)
        yield LabelBallots(ballots, chunk.after_media)


def fit_votes(
    model: OblivionForCausalLM, names: list[str], maker: RowMaker, documents: list[Document], tokens: int
) -> dict[str, Tensor]:
    """Fit the votes of the seams in `names` on up to `tokens` tokens. Returns their tensors, by name in `model`."""
    rows = _take_tokens(_shuffled_rows(maker, documents), tokens)
    device = input_device(model)
    batches = _batch_rows(list(rows), max_tokens=GPU_BATCH_TOKENS if device.type == "cuda" else 0)
    with tempfile.TemporaryDirectory() as folder:
        files = _write_samples(_collect_samples(model, names, maker, batches, tokens), Path(folder))
        if not files:
            raise InputError("The data has no token to predict within calibration_tokens.")
        ceilings = {name: 1.0 if model.seams[name].config.reads_text else CEILING_FOR_HOST_TOKENS for name in names}
        regression = _Regression(list(model.seams), ceilings, _SampleFiles(files, device))
        regression.fit(_choose_penalty(regression), Split.ALL)

    _, media_tokens = regression.counts
    message = f"Fitted the votes on {int(regression.counts.sum()):,} tokens."
    if model.config.tracks_media and not media_tokens:
        message += " They stay silent after media, of which the data has none."
    note(message)

    tensors = {}
    for name in names:
        weight, bias = regression.linear_map(name)
        tensors[f"seams.{name}.vote.weigh.weight"] = weight.detach().cpu()
        tensors[f"seams.{name}.vote.weigh.bias"] = bias.detach().cpu()
        was_seen = regression.counts.cpu() > 0  # on a kind of text that it never saw, the donor stays silent
        tensors[f"seams.{name}.vote.share"] = ceilings[name] * was_seen
    return tensors


def shuffled_passages(documents: list[Document], characters: int) -> list[Document]:
    """The documents in a fixed random order. Plain text is first cut up, so that no single one fills a budget."""
    passages = []
    for document in documents:
        if document.messages or document.prompt:
            passages.append(document)
            continue
        for start in range(0, len(document.text), characters):
            end = start + characters
            unfinished = document.unfinished or end < len(document.text)
            passages.append(replace(document, text=document.text[start:end], unfinished=unfinished))
    random.Random(0).shuffle(passages)
    return passages


def _shuffled_rows(maker: RowMaker, documents: list[Document]) -> Iterator[TokenRow]:
    for passage in shuffled_passages(documents, TEXT_CHARACTERS):
        yield from maker.rows([passage], allow_none=True)


def _take_tokens(rows: Iterable[TokenRow], budget: int) -> Iterator[TokenRow]:
    """Yield rows until they hold `budget` tokens. The last one is truncated to fit, unless it has media."""
    for row in rows:
        length = len(row["input_ids"])
        if length <= budget:
            budget -= length
            yield row
            continue
        last = row.copy()
        last["input_ids"] = row["input_ids"][:budget]
        last["labels"] = row["labels"][:budget]
        has_media = "messages" in row
        if not has_media and (last["labels"][1:] != IGNORED).any():
            yield last
        return


def _batch_rows(rows: list[TokenRow], max_tokens: int) -> Iterator[FitBatch]:
    """Rows of like length, in batches of up to `max_tokens`. A longer row, or one with media, is read alone."""
    for is_held_out in (False, True):
        split = [row for number, row in enumerate(rows, 1) if (number % HOLD_OUT_EVERY == 0) == is_held_out]
        yield from (FitBatch([row], is_held_out) for row in split if "messages" in row)
        text_rows = sorted((row for row in split if "messages" not in row), key=lambda row: -len(row["input_ids"]))
        while text_rows:
            size = max(1, max_tokens // len(text_rows[0]["input_ids"]))
            yield FitBatch(text_rows[:size], is_held_out)
            del text_rows[:size]


def _collect_samples(
    model: OblivionForCausalLM, names: list[str], maker: RowMaker, batches: Iterable[FitBatch], tokens: int
) -> Iterator[list[Samples]]:
    """For each batch, what the regression needs. Features are kept only for the votes in `names`, which are fitted."""
    open_gates: Gates = dict.fromkeys(names, 1.0)
    with progress("Reading with both parents", tokens) as advance:
        for rows, is_held_out in batches:
            batch = maker.collate(rows)
            with fast_precision(model):
                chunks = list(label_ballots(model, on_device_of(model, batch), open_gates))
            yield [_to_samples(chunk, names, is_held_out) for chunk in chunks]
            advance(sum(len(row["input_ids"]) for row in rows))


def _to_samples(chunk: LabelBallots, names: list[str], is_held_out: bool) -> Samples:
    samples = {
        "after_media": chunk.after_media.long(),
        "held_out": torch.full((len(chunk.after_media),), is_held_out),
    }
    for name, ballot in chunk.ballots.items():
        samples[f"{name}.ratio"] = ballot.ratio
        samples[f"{name}.weight"] = ballot.weight
        if name in names:
            samples[f"{name}.features"] = ballot.features.half()
    return {key: tensor.cpu() for key, tensor in samples.items()}


def _write_samples(batches: Iterable[list[Samples]], folder: Path) -> list[Path]:
    """Save the samples in files of about `TOKENS_PER_FILE` tokens, so that memory does not grow with the data."""
    files: list[Path] = []
    pending: list[Samples] = []

    def write_pending() -> None:
        files.append(folder / f"{len(files)}.safetensors")
        save_file(_concatenate(pending), files[-1])
        pending.clear()

    for batch in batches:
        pending += batch
        if sum(len(samples["held_out"]) for samples in pending) >= TOKENS_PER_FILE:
            write_pending()
    if pending:
        write_pending()
    return files


class _SampleFiles:
    """Gives the saved samples on `device`, as often as it is iterated."""

    def __init__(self, files: list[Path], device: torch.device) -> None:
        self.files = files
        self.device = device
        self.kept: Samples | None = None
        if device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            if sum(file.stat().st_size for file in files) <= GPU_MEMORY_SHARE * free_bytes:
                self.kept = _concatenate(list(self))

    def __iter__(self) -> Iterator[Samples]:
        if self.kept is not None:
            return iter([self.kept])
        return (load_file(file, str(self.device)) for file in self.files)


def _concatenate(parts: list[Samples]) -> Samples:
    return {key: torch.cat([samples[key] for samples in parts]) for key in parts[0]}


class _Regression:
    """Fits the maps of several votes together, to the loss of the mix, on features that are standardised.

    Args:
        seam_order: The names of all seams, in the order in which their votes are mixed in.
        ceilings: The votes to fit, each with its largest weight. Any other vote keeps the weight that it has.
        files: The saved `Samples`.

    Attributes:
        counts: How many tokens there are of plain text, and how many after media.
        coefficients: For each vote, [2, features + 1]. A row is one kind of text, and the last column is the bias.
    """

    def __init__(self, seam_order: Sequence[str], ceilings: dict[str, float], files: _SampleFiles) -> None:
        self.seam_order = seam_order
        self.ceilings = ceilings
        self.files = files
        names = list(ceilings)

        self.counts = torch.zeros(2, device=files.device)
        sums = {name: torch.zeros((), dtype=torch.float64) for name in names}
        square_sums = dict(sums)
        for samples in files:
            self.counts += samples["after_media"].flatten().bincount(minlength=2)
            for name in names:
                for chunk in samples[f"{name}.features"].split(TOKENS_PER_FILE):
                    features = chunk.double()
                    sums[name] = sums[name] + features.sum(0)
                    square_sums[name] = square_sums[name] + features.square().sum(0)

        self.mean: dict[str, Tensor] = {}
        self.std: dict[str, Tensor] = {}
        self.coefficients: dict[str, Tensor] = {}
        for name in names:
            mean = sums[name] / self.counts.sum()
            variance = square_sums[name] / self.counts.sum() - mean**2
            self.mean[name] = mean.float()
            self.std[name] = variance.clamp_min(1e-4).sqrt().float()
            self.coefficients[name] = torch.zeros(2, len(mean) + 1, device=files.device, requires_grad=True)

    def linear_map(self, name: str) -> tuple[Tensor, Tensor]:
        """A vote's weight and bias for features that are not standardised, as the model computes them."""
        coefficients = self.coefficients[name]
        weight = coefficients[:, :-1] / self.std[name]
        bias = coefficients.new_tensor(PRIOR_BIASES) + coefficients[:, -1] - weight @ self.mean[name]
        return weight, bias

    def losses(self, split: Split) -> Iterator[Tensor]:
        """For each file, the mix's loss less the host's, summed over the tokens of `split`."""
        for samples in self.files:
            losses = -self._mix_factor(samples).clamp_min(MIN_PROBABILITY).log().flatten()
            if split is Split.HELD_OUT:
                losses = losses[samples["held_out"]]
            elif split is Split.TRAIN:
                losses = losses[~samples["held_out"]]
            yield losses.sum()

    @torch.enable_grad()
    def fit(self, penalty: float, split: Split) -> None:
        """Minimise the penalised loss on `split`, starting from the coefficients as they are."""
        optimizer = torch.optim.LBFGS(list(self.coefficients.values()), max_iter=40, line_search_fn="strong_wolfe")
        tokens = self.counts.sum()

        def objective() -> Tensor:
            optimizer.zero_grad()
            total = tokens.new_zeros(())
            # A backward pass for each term, so that only one file is in memory at a time.
            for term in itertools.chain(self._penalties(penalty), self.losses(split)):
                (term / tokens).backward()
                total += term.detach() / tokens
            return total

        optimizer.step(objective)

    def _mix_factor(self, samples: Samples) -> Tensor:
        """The mix's probability of each label, over the host's."""
        factor = torch.ones(())
        for name in self.seam_order:
            if f"{name}.ratio" not in samples:  # this seam does not vote
                continue
            if name in self.coefficients:
                scores = F.linear(samples[f"{name}.features"].float(), *self.linear_map(name))
                weight = self.ceilings[name] * scores.gather(1, samples["after_media"]).sigmoid()
            else:
                weight = samples[f"{name}.weight"]
            factor = (1 - weight) * factor + weight * samples[f"{name}.ratio"]
        return factor

    def _penalties(self, penalty: float) -> Iterator[Tensor]:
        """The many weights of the hidden states get `penalty`. The few of the confidences, and the bias, get 1."""
        for coefficients in self.coefficients.values():
            of_states = coefficients[:, : -1 - CONFIDENCE_FEATURES]
            of_the_rest = coefficients[:, -1 - CONFIDENCE_FEATURES :]
            yield (penalty * of_states.square().sum() + of_the_rest.square().sum()) / 2


def _choose_penalty(regression: _Regression) -> float:
    """Weaken the penalty for as long as the held-out loss falls."""
    best_penalty = PENALTIES[0]
    best_loss = float("inf")
    for penalty in PENALTIES:
        regression.fit(penalty, Split.TRAIN)
        with torch.no_grad():
            loss = float(sum(regression.losses(Split.HELD_OUT)))
        if loss >= best_loss:
            break
        best_penalty = penalty
        best_loss = loss
    return best_penalty
