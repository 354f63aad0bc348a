"""`oblivion eval`: a model's loss on held-out data, and for a fusion, how it compares with the models it is made of.

A fusion is a host model joined to donor models by seams, and the host and the donors are its parents. A seam's gate
scales its effect, so with every gate closed (`gates=0.0`) the fusion computes exactly what its host does.
"""

import gc
import math
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel

from ..base_errors import InputError, require_positive
from ..checkpoints.loading import load_model
from ..checkpoints.parents import find_parent
from ..checkpoints.source import Source
from ..data.documents import Documents
from ..data.rows import RowMaker, row_length
from ..utils.console import note
from ..utils.files import PathLike
from ..utils.models import context_length, modalities, seams_of
from .caps import counting_caps
from .results import EvalResult, ModelResult, SeamResult
from .scoring import RowWindow, Scores, score, tokenize_windows
from .timing import ms_per_token

MAX_EXPONENT = 700  # `math.exp` overflows soon after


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
) -> EvalResult:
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
) -> EvalResult:
    """`eval`, once the model is found and the data is read."""
    result = _evaluate_model(source, documents, seq_len, batch_size)
    if "models" in result:
        host, fusion = result["models"]
        donors = _evaluate_donors(source, parents, documents, seq_len, batch_size)
        result["models"] = [host, *donors, fusion]
    return result


def compare(source: Source, parents: Sequence[PathLike]) -> list[ModelResult]:
    """The `models` of a fusion's `eval`, with the figures that need no data."""
    host, fusion = _host_and_fusion(source, load_model(source, widen=True))
    return [host, *_evaluate_donors(source, parents), fusion]


def _evaluate_model(source: Source, documents: Documents, seq_len: int | None, batch_size: int) -> EvalResult:
    """All of the result but the donors, which are loaded only when this model has left memory."""
    maker = RowMaker(source, seq_len)
    tokenized: list[RowWindow] = []
    if len(documents.windows()) == 1:  # small data is tokenised once, and before the model is loaded
        tokenized = list(tokenize_windows(documents, maker))
    model = load_model(source, widen=True)

    def score_model(label: str, **model_options: Any) -> Scores:
        windows = tokenized or tokenize_windows(documents, maker)
        return score(model, maker, windows, label, batch_size, **model_options)

    with counting_caps(model) as capped_tokens:
        scores = score_model("Scoring")
    loss = scores.mean_loss()
    tokens = int(scores.counts.sum())
    result = EvalResult(
        loss=loss.mean,
        loss_interval=loss.interval,
        bits_per_byte=scores.bits_per_byte,
        perplexity=math.inf if loss.mean > MAX_EXPONENT else math.exp(loss.mean),
    )

    if hasattr(model, "seams"):
        host_scores = score_model("Scoring the host", gates=0.0)
        result["host_loss"] = host_scores.mean_loss().mean
        result["seams"] = {}
        for name in model.seams:
            without_seam = host_scores
            if len(model.seams) > 1:
                without_seam = score_model(f"Scoring without {name}", gates={name: 0.0})
            share = without_seam.excess_over(scores)
            result["seams"][name] = SeamResult(
                share=share.mean, share_interval=share.interval, capped=capped_tokens[name] / tokens
            )
        result["models"] = _host_and_fusion(source, model, host_scores, scores)

    result["tokens"] = tokens
    result["documents"] = len(scores.counts)
    return result


def _host_and_fusion(
    source: Source, model: PreTrainedModel, host_scores: Scores | None = None, fusion_scores: Scores | None = None
) -> list[ModelResult]:
    host = ModelResult(role="host", name=model.config.host)
    _add_figures(host, host_scores, model.host.num_parameters(), ms_per_token(model, gates=0.0))
    fusion = ModelResult(role="fusion", name=source.credit)
    _add_figures(fusion, fusion_scores, model.num_parameters(), ms_per_token(model))
    return [host, fusion]


def _add_figures(result: ModelResult, scores: Scores | None, parameters: int, milliseconds: float) -> None:
    if scores is not None:
        result["bits_per_byte"] = scores.bits_per_byte
    result["parameters"] = parameters
    result["ms_per_token"] = milliseconds


def _evaluate_donors(
    fusion: Source,
    parents: Sequence[PathLike],
    documents: Documents | None = None,
    seq_len: int | None = None,
    batch_size: int = 1,
) -> list[ModelResult]:
    """A result for each donor, whole and alone. A donor that serves several seams is run once."""
    fingerprints = getattr(fusion.config, "fingerprints", {})
    seen_donors = set()
    results = []
    for seam in fusion.config.seams:
        donor_key = (seam.donor, seam.revision, fingerprints.get(seam.name))
        if donor_key in seen_donors:
            continue
        seen_donors.add(donor_key)

        result = ModelResult(role="donor", name=seam.donor or seam.name)
        gc.collect()  # frees the model that was loaded before this one
        try:
            fusion_seq_len = row_length(seq_len, fusion.config)
            donor = find_parent(fusion, seam.name, parents)
            _measure_donor(result, donor, documents, fusion_seq_len, batch_size)
        except InputError as error:
            note(f"{result['name']} is not scored alone. {error}")
            result["problem"] = "it could not be found, or could not read the data"
        results.append(result)
    return results


def _measure_donor(
    result: ModelResult, donor: Source, documents: Documents | None, seq_len: int, batch_size: int
) -> None:
    """Add a donor's figures to `result`. It uses its own tokenizer and chat template, and only media that it takes."""
    model = load_model(donor, widen=True)
    scores = None
    if documents is not None:
        media_kinds = modalities(donor.config)
        if media_kinds and documents.has_media:
            maker = RowMaker(donor, None)  # the donor may need more tokens for a picture than the fusion does
        else:
            maker = RowMaker(donor, min(seq_len, context_length(donor.config) or seq_len))
        windows = tokenize_windows(documents, maker, lambda document: document.with_only(media_kinds))
        scores = score(model, maker, windows, f"Scoring {donor.credit}", batch_size)
    _add_figures(result, scores, model.num_parameters(), ms_per_token(model))
