"""`oblivion eval`: loss on held-out data, what each seam adds to it, and a fusion beside its parents."""

import gc
import math
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_errors import InputError, require_positive
from ..base_loss import IGNORED
from ..checkpoints.loading import load_model
from ..checkpoints.parents import find_parent
from ..checkpoints.source import Source
from ..data.documents import Documents
from ..data.rows import RowMaker, row_length
from ..utils.console import note, table
from ..utils.files import PathLike
from ..utils.models import context_length, input_device, modalities, seams_of
from .scoring import Scores, parts_of, score

TIMED_TOKENS = 16
COLUMNS = {"bits_per_byte": ".4f", "parameters": ",", "ms_per_token": ".1f"}


def eval(
    model: Any,
    data: Any,
    *,
    seq_len: int | None = None,
    batch_size: int = 4,
    column: str | None = None,
    gates: float | dict[str, float] | None = None,
    parents: Sequence[PathLike] = (),
    device: str | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """Score a model on every labelled token of `data`, cut into rows of `seq_len` tokens as for training.

    `parents` are the folders of donors that have moved since they were fused.

    Returns:
        `loss` in nats per token with its `loss_interval`, `perplexity`, `bits_per_byte`, and the numbers of `tokens`
        and `documents`. An interval holds 95% of resamples of the documents. With only one document it is None.

        For a fusion also `host_loss`, with every gate closed, and `seams`. That gives for each seam its `share` (how
        much the loss rises when its gate alone is closed), `share_interval`, and the fraction of tokens at which it is
        `capped`. And `models`: the `role`, `name`, `bits_per_byte`, `parameters` and `ms_per_token` of the host, each
        donor alone and the fusion. A donor that cannot be scored has a `problem` in place of its figures.
    """
    require_positive(batch_size=batch_size)
    source = Source(model, device=device, dtype=dtype).with_gates(gates)
    if parents and not seams_of(source.config):
        raise InputError(f"{source.credit} is not a fusion, so it has no parents to name.")
    return evaluate(source, Documents(data, column, held_out=True), parents, seq_len, batch_size)


def evaluate(
    source: Source, documents: Documents, parents: Sequence[PathLike], seq_len: int | None = None, batch_size: int = 4
) -> dict[str, Any]:
    """`eval`, once the model is found and the data is read."""
    maker = RowMaker(source, seq_len)
    result = _own_results(source, documents, maker, batch_size)
    if "models" in result:
        result["models"][1:1] = _donors(source, documents, seq_len, batch_size, parents)
    return result


def compare(source: Source, parents: Sequence[PathLike]) -> list[dict[str, Any]]:
    """The `models` of `eval`, as far as they can be had without data."""
    host, fusion = _host_and_fusion(source, load_model(source, widen=True), None, None)
    return [host, *_donors(source, None, None, 1, parents), fusion]


def _host_and_fusion(
    source: Source, model: PreTrainedModel, host: Scores | None, own: Scores | None
) -> list[dict[str, Any]]:
    return [
        {"role": "host", "name": model.config.host, **_figures(model, host, model.host, gates=0.0)},
        {"role": "fusion", "name": source.credit, **_figures(model, own, model)},
    ]


def _own_results(source: Source, documents: Documents, maker: RowMaker, batch_size: int) -> dict[str, Any]:
    kept = list(parts_of(documents, maker)) if len(documents.windows()) == 1 else None
    model = load_model(source, widen=True)

    def scored(label: str, **options: Any) -> Scores:
        return score(model, maker, kept or parts_of(documents, maker), label, batch_size, **options)

    with _counting_caps(model) as capped:
        own = scored("Scoring")
    (loss, interval), tokens = own.per_token(), int(own.counts.sum())
    result: dict[str, Any] = {"loss": loss, "loss_interval": interval, "bits_per_byte": own.bits_per_byte}
    result["perplexity"] = math.inf if loss > 700 else math.exp(loss)
    if hasattr(model, "seams"):
        host = scored("Scoring the host", gates=0.0)
        result |= {"host_loss": host.per_token()[0], "seams": {}}
        for name in model.seams:
            closed = host if len(model.seams) == 1 else scored(f"Scoring without {name}", gates={name: 0.0})
            share, interval = closed.per_token(less=own)
            result["seams"][name] = {"share": share, "share_interval": interval, "capped": capped[name] / tokens}
        result["models"] = _host_and_fusion(source, model, host, own)
    return result | {"tokens": tokens, "documents": len(own.counts)}


@contextmanager
def _counting_caps(model: PreTrainedModel) -> Iterator[Counter]:
    """At how many labelled tokens each seam's cap binds."""
    capped, seen = Counter[str](), dict[str, Tensor]()

    def see_labels(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        seen[""] = kwargs["labels"][:, 1:].cpu() != IGNORED

    def see_stream(seam: Any, args: tuple) -> None:
        seen[seam.config.name] = seam.config.max_relative_rms * args[0].float().norm(dim=-1).cpu()

    def see_update(name: str, stitch: nn.Module, args: tuple, update: Tensor) -> None:
        capped[name] += int((update.float().norm(dim=-1).cpu() > seen[name])[:, :-1][seen[""]].sum())

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(see_labels, with_kwargs=True))
        for name, seam in getattr(model, "seams", {}).items():
            if seam.output_stitch is not None:
                hooks.enter_context(seam.register_forward_pre_hook(see_stream))
                hooks.enter_context(seam.output_stitch.register_forward_hook(partial(see_update, name)))
        yield capped


def ms_per_token(model: PreTrainedModel, tokens: int = TIMED_TOKENS, **options: Any) -> float:
    """The median time for a token in `generate`, for one row with a short prompt."""
    arrivals: list[float] = []
    streamer = SimpleNamespace(put=lambda _: arrivals.append(time.perf_counter()), end=lambda: None)
    ids = torch.full((1, 2), model.config.get_text_config().vocab_size // 2, device=input_device(model))
    options |= {"do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0, "streamer": streamer}
    model.generate(ids, max_new_tokens=min(tokens, (context_length(model.config) or 99) - 2), **options)
    return 1000 * statistics.median(after - before for before, after in pairwise(arrivals))


def _figures(model: PreTrainedModel, scores: Scores | None, counted: PreTrainedModel, **options: Any) -> dict[str, Any]:
    sizes = {"parameters": counted.num_parameters(), "ms_per_token": ms_per_token(model, **options)}
    return ({} if scores is None else {"bits_per_byte": scores.bits_per_byte}) | sizes


def _donors(
    fusion: Source, documents: Documents | None, seq_len: int | None, batch_size: int, parents: Sequence[PathLike]
) -> list[dict[str, Any]]:
    """Each donor whole, with its own tokenizer and chat template, and without the media that it cannot take."""
    found: dict[tuple, dict[str, Any]] = {}
    for seam in fusion.config.seams:
        key = seam.donor, seam.revision, getattr(fusion.config, "fingerprints", {}).get(seam.name)
        if key in found:
            continue
        found[key] = {"role": "donor", "name": seam.donor or seam.name}
        gc.collect()  # the model before this one
        try:
            length = row_length(seq_len, fusion.config)
            found[key] |= _alone(find_parent(fusion, seam.name, parents), documents, length, batch_size)
        except InputError as error:
            note(f"{found[key]['name']} is not scored alone. {error}")
            found[key]["problem"] = "it could not be found, or could not read the data"
    return list(found.values())


def _alone(source: Source, documents: Documents | None, seq_len: int, batch_size: int) -> dict[str, Any]:
    model, kinds, scores = load_model(source, widen=True), modalities(source.config), None
    if documents is not None:
        length = min(seq_len, context_length(source.config) or seq_len)
        maker = RowMaker(source, None if kinds and documents.has_media else length)
        parts = parts_of(documents, maker, lambda document: document.with_only(kinds))
        scores = score(model, maker, parts, f"Scoring {source.credit}", batch_size)
    return _figures(model, scores, model)


def comparison(models: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """A table of a fusion beside its parents, header first."""
    rows: list[tuple[str, ...]] = [("", "Model", "Bits per byte", "Parameters", "ms per token")]
    for x in models:
        figures = [format(x[key], form) if key in x else "not measured" for key, form in COLUMNS.items()]
        rows.append((x["role"], x["name"] or "unnamed", *figures))
    return rows


def describe(result: dict[str, Any]) -> str:
    """What `eval` returned, for a reader."""

    def figure(value: float, interval: list[float] | None = None) -> str:
        return f"{value:.4f}" + (f" (95%: {interval[0]:.4f} to {interval[1]:.4f})" if interval else "")

    lines = [("loss", figure(result["loss"], result["loss_interval"]))]
    lines += [(key, figure(result[key])) for key in ("perplexity", "bits_per_byte", "host_loss") if key in result]
    for name, seam in result.get("seams", {}).items():
        capped = f", capped at {seam['capped']:.1%} of tokens" * bool(seam["capped"])
        lines.append((f"seam {name}", f"share {figure(seam['share'], seam['share_interval'])}{capped}"))
    lines += [(key, f"{result[key]:,}") for key in ("tokens", "documents")]
    return table(lines) + ("\n\n" + table(comparison(result["models"])) if "models" in result else "")
