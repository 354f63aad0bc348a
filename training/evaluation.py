"""`oblivion eval`: loss on held-out data, and what each seam adds to it."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_errors import require_positive
from ..base_loss import IGNORED
from ..base_model import StrictPreTrainedModel
from ..checkpoints.loading import load_model
from ..checkpoints.source import Source
from ..data.documents import read_documents
from ..data.rows import Row, prepare
from ..utils.console import progress
from ..utils.files import PathLike
from ..utils.models import input_device

RESAMPLES = 2000


def eval(model: PathLike, data: PathLike, *, seq_len: int | None = None, batch_size: int = 4) -> dict[str, Any]:
    """Score a model on every labelled token of `data`, cut into rows of `seq_len` tokens as for training.

    Returns:
        `loss` in nats per token with its `loss_interval`, `perplexity`, and the numbers of `tokens` and `documents`.
        For a fusion also `host_loss`, with every gate closed, and `seams`. That gives for each seam its `share` (how
        much the loss rises when its gate alone is closed), `share_interval`, and the fraction of tokens at which it is
        `capped`. An interval holds 95% of resamples of the documents. With only one document it is None.
    """
    require_positive(batch_size=batch_size)
    documents, source = read_documents(data), Source(model)
    rows, collate = prepare(documents, source, seq_len)
    scorer = Scorer(load_model(source, widen=True), rows, collate, batch_size)
    seams, tokens = getattr(scorer.model, "seams", {}), int(scorer.counts.sum())

    with ExitStack() as hooks:
        for name, seam in seams.items():
            hooks.enter_context(seam.register_forward_pre_hook(partial(scorer.see_stream, name)))
            hooks.enter_context(seam.output_stitch.register_forward_hook(partial(scorer.see_update, name)))
        losses = scorer.losses("Scoring")
    loss, interval = scorer.per_token(losses)
    result: dict[str, Any] = {"loss": loss, "loss_interval": interval}
    result["perplexity"] = math.inf if loss > 700 else math.exp(loss)
    if hasattr(scorer.model, "seams"):
        host = scorer.losses("Scoring the host", gates=0.0)
        result |= {"host_loss": scorer.per_token(host)[0], "seams": {}}
        for name in seams:
            closed = host if len(seams) == 1 else scorer.losses(f"Scoring without {name}", gates={name: 0.0})
            share, interval = scorer.per_token(closed - losses)
            capped = scorer.capped.get(name, 0) / tokens
            result["seams"][name] = {"share": share, "share_interval": interval, "capped": capped}
    return result | {"tokens": tokens, "documents": len(scorer.counts)}


class Scorer:
    """Sums the loss by document. No batch mixes documents, so a model's own loss will do."""

    def __init__(self, model: PreTrainedModel, rows: list[Row], collate: Any, batch_size: int) -> None:
        self.model, self.collate, self.batch_size = model, collate, batch_size
        self.documents: dict[int, list[Row]] = {}
        for row in rows:
            self.documents.setdefault(row["document"], []).append(row)
        counts = [sum(int((row["labels"][1:] != IGNORED).sum()) for row in own) for own in self.documents.values()]
        self.counts = torch.tensor(counts, dtype=torch.float64)
        self.allowed: dict[str, Tensor] = {}
        self.capped: dict[str, int] = {}

    @torch.no_grad()
    def losses(self, label: str, **options: Any) -> Tensor:
        if isinstance(self.model, StrictPreTrainedModel):
            options["logits_to_keep"] = 1  # our models then score every label without holding the logits
        totals, device = torch.zeros_like(self.counts), input_device(self.model)
        with progress(label, int(self.counts.sum())) as advance:
            for number, rows in enumerate(self.documents.values()):
                for at in range(0, len(rows), self.batch_size):
                    batch = {key: x.to(device) for key, x in self.collate(rows[at : at + self.batch_size]).items()}
                    self.scored = batch["labels"][:, 1:].cpu() != IGNORED
                    totals[number] += self.model(**batch, use_cache=False, **options).loss.item() * int(
                        self.scored.sum()
                    )
                    advance(int(self.scored.sum()))
        return totals

    def see_stream(self, name: str, seam: Any, args: tuple) -> None:
        self.allowed[name] = seam.config.max_relative_rms * args[0].float().norm(dim=-1).cpu()

    def see_update(self, name: str, stitch: nn.Module, args: tuple, update: Tensor) -> None:
        binds = update.float().norm(dim=-1).cpu() > self.allowed[name]
        self.capped[name] = self.capped.get(name, 0) + int(binds[:, :-1][self.scored].sum())

    def per_token(self, totals: Tensor) -> tuple[float, list[float] | None]:
        """The mean over tokens, and its bootstrap interval over documents."""
        mean, generator = (totals.sum() / self.counts.sum()).item(), torch.Generator().manual_seed(0)
        if len(totals) < 2:
            return mean, None
        draws = (torch.randint(len(totals), totals.shape, generator=generator) for _ in range(RESAMPLES))
        means = torch.stack([totals[drawn].sum() / self.counts[drawn].sum() for drawn in draws])
        return mean, means.quantile(means.new_tensor([0.025, 0.975])).tolist()


def describe(result: dict[str, Any]) -> str:
    """What `eval` returned, for a reader."""

    def figure(value: float, interval: list[float] | None = None) -> str:
        return f"{value:.4f}" + (f" (95%: {interval[0]:.4f} to {interval[1]:.4f})" if interval else "")

    lines = [("loss", figure(result["loss"], result["loss_interval"]))]
    lines += [(key, figure(result[key])) for key in ("perplexity", "host_loss") if key in result]
    for name, seam in result.get("seams", {}).items():
        share = figure(seam["share"], seam["share_interval"])
        lines.append((f"seam {name}", f"share {share}, capped at {seam['capped']:.1%} of tokens"))
    lines += [(key, f"{result[key]:,}") for key in ("tokens", "documents")]
    return "\n".join(f"{label:<{max(len(x) for x, _ in lines) + 2}}{text}" for label, text in lines)
