"""`oblivion scan`: score a vote, and cuts by how well the donor still predicts when a ridge stitch feeds it."""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_errors import InputError, require_positive
from ..base_families import find_layers, language_model_class
from ..checkpoints.loading import fast_precision, load_model, on_meta
from ..checkpoints.source import Source
from ..configuration_oblivion import OblivionConfig, SeamConfig
from ..data.documents import Documents
from ..oblivion_block import SkippedLayer, with_stream
from ..oblivion_seam import rms_norm
from ..utils.console import note, progress
from ..utils.files import PathLike, require_new, write_text
from ..utils.models import modalities
from .alignment import AlignedText, align_texts, run, shared_targets, streams
from .head_map import solve_head_map
from .plan import Plan, plan_fusion
from .recipe import read_recipe
from .ridge import Ridge, outliers_down
from .scan_report import OVER_BUDGET, Cut, Scan, weigh_choices
from .scan_vote import mixed_losses, ratios_for
from .selfcheck import self_check
from .sensitivity import measure_sensitivity
from .vocabulary import token_tables

HOST_LAYERS, DONOR_LAYERS = 6, 10  # the most of each that are tried
SCORED_SHARE = 8  # one text in this many is kept from the fit, for scoring


def scan(
    host: Any,
    donor: Any,
    data: Any,
    out: PathLike | None = None,
    *,
    budget: float | None = None,
    tokens: int = 24_000,
    column: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Scan:
    """Say whether `donor` should vote in `host`, be cut into it, take its place, or be left alone.

    Args:
        host: A folder, Hub id or loaded model.
        donor: Likewise.
        data: Text of the kind that the fusion is meant for.
        out: A new file for the recipe. The heat map is drawn beside it, with the suffix `.svg`.
        budget: The most parameters that the seam may add. A block runs to the donor's end, or as far as this allows.
        tokens: How many tokens to fit and score on. Their streams are held in memory.
        column: The data's column to read, if it has none of the usual forms.
        device: By default, the GPUs if there are any.
        dtype: That in which the models run.
    """
    require_positive(budget=budget, tokens=tokens)
    files = [] if out is None else [require_new(out), require_new(Path(out).with_suffix(".svg"))]
    documents = Documents(data, column)
    host, donor = (Source(x, device=device, dtype=dtype) for x in (host, donor))
    plan, seams = _candidates(host, donor, budget)
    texts = align_texts(host, donor, documents.sample(), tokens)
    scored, fitted = texts[::SCORED_SHARE], [x for n, x in enumerate(texts) if n % SCORED_SHARE]
    if not fitted or not any(shared_targets(aligned)[0] for aligned in scored):
        raise InputError(f"{documents.name} is too short to fit on one part and score on another. A few pages will do.")
    self_check(plan)

    with torch.no_grad():
        result = _score(plan, seams, fitted, scored, budget)
    for file, text in zip(files, (_recipe_text(result), result.heat_map()), strict=False):
        write_text(file, text)
    return result


def _spread(count: int, most: int) -> list[int]:
    return sorted({round(n * (count - 1) / (most - 1)) for n in range(most)})


def _candidates(host: Source, donor: Source, budget: float | None) -> tuple[Plan, list[tuple[SeamConfig, int]]]:
    """A plan with the whole donor, and for each entry layer the longest legal block with the parameters it adds."""
    depth = donor.config.get_text_config().num_hidden_layers
    name = re.sub(r"[^a-z0-9]+", "_", f"from_{Path(donor.name).name}".lower())
    whole = {"name": name, "donor": donor, "first_layer": 0, "last_layer": depth - 1, "after_layer": 0}
    plan = plan_fusion(read_recipe({"host": host, "seams": [whole]}))
    (seam,), config, width = plan.config.seams, plan.donors[name].config, plan.config.hidden_size
    sizes = [
        sum(x.numel() for x in layer.parameters())
        for layer in find_layers(on_meta(language_model_class(config), config))[1]
    ]
    stitches, seams = width * (2 * seam.donor_config.hidden_size + width + 1), []
    # Early entries differ most, and the first layer is left out: it expects embeddings to the last digit.
    entries = {min(depth - 1, 1 + round(0.75 * depth * (n / (DONOR_LAYERS - 1)) ** 1.5)) for n in range(DONOR_LAYERS)}
    for first in sorted(entries):
        added = [stitches + size for size in itertools.accumulate(sizes[first:depth])]
        if added := [count for count in added if budget is None or count <= budget]:
            with suppress(ValueError):  # the block cannot stand alone
                seams.append((replace(seam, first_layer=first, last_layer=first + len(added) - 1), added[-1]))
    if not seams:
        raise InputError(
            f"No block of {donor.name} fits the budget. One layer takes {stitches + min(sizes):,} with stitches."
        )
    return plan, seams


@contextmanager
def _cut_down(donor: PreTrainedModel, seam: SeamConfig, entering: Tensor, exit_map: Tensor | None) -> Iterator[None]:
    """Make the donor run only the block, on `entering`, and hand its head the result through `exit_map`."""

    def enter(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        stream = entering[None].to(args[0] if args else kwargs["hidden_states"])
        return ((stream, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": stream})

    def leave(layer: nn.Module, args: tuple, output: Any) -> Any:
        return with_stream(output, lambda x: F.linear(rms_norm(x), exit_map.to(x.device)).to(x.dtype))  # type: ignore[union-attr]

    layers = find_layers(donor)[1]
    with ExitStack() as undo:
        for index, layer in enumerate(list(layers)):
            if index not in seam.layers:
                layers[index] = SkippedLayer(layer, seam.layer_outputs)
                undo.callback(layers.__setitem__, index, layer)
        undo.enter_context(layers[seam.first_layer].register_forward_pre_hook(enter, with_kwargs=True))
        if exit_map is not None:
            undo.enter_context(layers[seam.last_layer].register_forward_hook(leave))
        yield


def _score(
    plan: Plan,
    seams: list[tuple[SeamConfig, int]],
    fitted: list[AlignedText],
    scored: list[AlignedText],
    budget: float | None,
) -> Scan:
    (source,), (whole,) = plan.donors.values(), plan.config.seams
    (host, donor), end = (load_model(x, widen=True) for x in (plan.host, source)), whole.last_layer + 1
    host_depths = [layer + 1 for layer in _spread(plan.config.num_hidden_layers, HOST_LAYERS)]
    exits = {seam.last_layer + 1 for seam, _ in seams} - {end}
    donor_depths = {seam.first_layer for seam, _ in seams} | exits | ({end} if exits else set())
    targets = [(aligned, *shared_targets(aligned)) for aligned in scored]
    count = sum(len(at) for _, at, _ in targets)

    def read(model: PreTrainedModel, ids: list[int], depths: Any, at: Any = slice(None)) -> dict[int, Tensor]:
        with fast_precision(host):
            return {depth: stream[at] for depth, stream in streams(model, ids, depths).items()}

    def loss(model: PreTrainedModel, ids: list[int], at: list[int], following: list[int]) -> Tensor:
        with fast_precision(host):
            logits = run(model, ids)[at].float()
        return F.cross_entropy(logits, torch.tensor(following).long().to(logits.device), reduction="none").cpu()

    with progress("Reading", len(fitted)) as advance:
        samples = []
        for x in fitted:
            samples.append(
                (read(host, x.host_ids, host_depths, x.host_at), read(donor, x.donor_ids, donor_depths, x.donor_at))
            )
            advance(1)
    held_out = [read(host, aligned.host_ids, host_depths) for aligned in scored]

    def solve(side: int, depth: int, donor_depth: int) -> Tensor:
        x, y = torch.cat([pair[side][depth] for pair in samples]), torch.cat([pair[1][donor_depth] for pair in samples])
        return Ridge(x.shape[1], y.shape[1]).add(rms_norm(x), y, outliers_down(y)).solve()

    # A block that stops short is read by a linear map, as the output stitch will read it.
    scores: dict[tuple[int, int, int, int], Tensor] = {}
    exit_maps = {depth: solve(1, depth, end) for depth in exits}
    with progress("Scoring cuts", len(host_depths) * len(seams)) as advance:
        for depth, (seam, added) in itertools.product(host_depths, seams):
            seam.layer_outputs = whole.layer_outputs
            stitch, found = solve(0, depth, seam.first_layer), []
            for (aligned, host_at, donor_at), host_streams in zip(targets, held_out, strict=True):
                entering = F.linear(rms_norm(host_streams[depth]), stitch)
                with _cut_down(donor, seam, entering, exit_maps.get(seam.last_layer + 1)):
                    found.append(
                        loss(donor, [0] * len(entering), host_at, [aligned.donor_ids[n + 1] for n in donor_at])
                    )
            scores[depth - 1, seam.first_layer, seam.last_layer, added] = torch.cat(found)
            advance(1)

    def host_loss(aligned: AlignedText) -> float:
        at = shared_targets(aligned)[0]
        return loss(host, aligned.host_ids, at, [aligned.host_ids[n + 1] for n in at]).sum().item() / count

    layers, alone = [depth - 1 for depth in host_depths], sum(map(host_loss, scored))
    head_map = solve_head_map((host, donor), (plan.host.tokenizer(), source.tokenizer()), fitted)
    gains = {} if head_map is None else measure_sensitivity(host, donor, head_map, scored, layers, host_loss, alone)
    most = max(gains.values(), default=0.0)
    sensitivity = {layer: gains[layer] / most if most else 1.0 for layer in layers}
    means = {place: x.mean().item() for place, x in scores.items()}
    cuts = [Cut(*place, x, promise=sensitivity[place[0]] * max(alone - x, 0.0)) for place, x in means.items()]
    cuts.sort(key=lambda cut: (-cut.promise, cut.loss))

    own = torch.cat([loss(donor, x.donor_ids, at, [x.donor_ids[n + 1] for n in at]) for x, _, at in targets])
    voter, tables = _voter(plan)
    _, control, vote = mixed_losses(ratios_for(host, donor, voter, tables, fitted), fitted[: len(scored)], scored)
    losses = {"cut": scores[astuple(cuts[0])[:4]], "vote": vote, "donor": own}
    sizes = {"cut": cuts[0].parameters, "vote": donor.num_parameters()}
    sizes["donor"] = donor.num_parameters() - host.num_parameters()
    barred = {way: OVER_BUDGET for way, count in sizes.items() if count > (budget or count)}
    barred |= {"vote": "these parents cannot vote"} if tables is None else {}
    barred |= {"donor": "it lacks the host's towers"} if modalities(host.config) - modalities(donor.config) else {}
    return Scan(
        host=plan.host.location,
        donor=source.location,
        name=whole.name,
        cuts=cuts,
        sensitivity=sensitivity,
        host_loss=alone,
        donor_loss=own.mean().item(),
        tokens=count,
        **weigh_choices(control, losses, sizes, barred),
    )


def _voter(plan: Plan) -> tuple[SeamConfig, dict[str, Tensor] | None]:
    """The donor as a seam that votes, and its tables, or None if the parents fail the check for that."""
    (name, donor), config = next(iter(plan.donors.items())), plan.host.config
    config = OblivionConfig(host_config=config, seams=[SeamConfig(name=name, donor_config=donor.config)])
    try:
        self_check(replace(plan, config=config))
    except InputError as error:
        note(str(error))
        return config.seams[0], None
    return config.seams[0], token_tables(config.seams[0], plan.host.tokenizer(), donor.tokenizer())


def _recipe_text(result: Scan) -> str:
    return f"# {result.verdict}\n{yaml.safe_dump(result.recipe, sort_keys=False, allow_unicode=True)}"
