"""`oblivion place`: renumber experts so that expert parallelism, which deals them out in runs, is balanced."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base_errors import InputError, require_positive
from ..base_private import name_some
from ..base_sharding import ROUTERS
from ..checkpoints.loading import load_model
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source
from ..checkpoints.writer import ShardWriter, finish_copy
from ..data.documents import Documents
from ..data.rows import RowMaker
from ..evaluating.scoring import parts_of
from ..utils.console import note, progress
from ..utils.files import PathLike, new_folder, require_new, require_space
from ..utils.models import on_device_of
from .balancing import plan_placement


def place(
    model: Any,
    out: PathLike,
    *,
    ranks: int,
    data: Any = None,
    loads: Mapping[str, Sequence[float] | Tensor] | None = None,
    column: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Path:
    """Write a copy of `model` that computes the same, with its experts in an order that balances `ranks` ranks.

    Args:
        model: A folder or Hub id.
        out: The folder to create.
        ranks: The `ep_size` at which it will be loaded.
        data: Data on which to count each expert's tokens. The model runs over all of it.
        loads: In place of `data`, counts by layer, such as `BalanceExperts.loads`.
        column: The data's column to read, if it has none of the usual forms.
        device: Where the count runs.
        dtype: That in which it runs. The copy keeps the model's own.
    """
    require_positive(ranks=ranks)
    if (data is None) == (loads is None):
        raise InputError("Give either data or loads.")
    out, reader = require_new(out), Reader(source := Source(model, device=device, dtype=dtype))
    sizes = {name: x.experts.num_experts for name, x in reader.model.named_modules() if _is_mixture(x)}
    if not sizes:
        raise InputError(f"{model} has no routed experts.")
    if uneven := {size for size in sizes.values() if size % ranks}:
        raise InputError(f"{min(uneven)} experts cannot be shared equally between {ranks} ranks.")
    require_space(out, source.weight_bytes())
    counted = (
        _count(source, Documents(data, column))
        if data is not None
        else {name: torch.as_tensor(x) for name, x in (loads or {}).items()}
    )
    if wrong := [name for name, load in counted.items() if load.shape != (sizes.get(name),)]:
        raise InputError(f"These loads fit no layer of {model}: {name_some(wrong)}.")
    orders = {name: torch.tensor(plan_placement(load, ranks)).flatten() for name, load in counted.items()}

    with new_folder(out) as folder, progress("Writing weights", len(reader.stored())) as advance:
        writer = ShardWriter(folder)
        for name, tensor in reader.read(reader.stored()):
            layer = next((layer for layer in orders if name.startswith(f"{layer}.")), None)
            moves = layer and _by_expert(name.removeprefix(f"{layer}."), tensor, sizes[layer])
            writer.add(name, tensor[orders[layer]] if layer and moves else tensor)
            advance(1)
        finish_copy(writer, reader.model, source)
    before = max((_busiest(load, ranks) for load in counted.values()), default=1)
    after = max((_busiest(load[orders[name]], ranks) for name, load in counted.items()), default=1)
    note(f"The busiest rank's load over the mean, in the worst layer: {before:.2f} before, and {after:.2f} now.")
    return out


def _is_mixture(module: nn.Module) -> bool:
    return hasattr(getattr(module, "experts", None), "num_experts")


def _by_expert(name: str, tensor: Tensor, experts: int) -> bool:
    """Whether a tensor of a mixture, by its name within it, has a row for each expert."""
    owner, *rest = name.split(".")
    belongs = len(rest) == 1 if owner == "experts" else owner in ROUTERS or not rest
    return belongs and tensor.shape[:1] == (experts,)


def _busiest(load: Tensor, ranks: int) -> float:
    totals = load.double().view(ranks, -1).sum(1)
    return (totals.max() / totals.mean().clamp_min(1e-9)).item()


@torch.no_grad()
def _count(source: Source, documents: Documents) -> dict[str, Tensor]:
    maker, model = RowMaker(source, None), load_model(source, widen=True)
    counts: dict[str, Tensor] = {}

    def add(name: str, experts: Any, args: tuple) -> None:
        counts[name] = counts.get(name, 0) + args[1].flatten().bincount(minlength=experts.num_experts).cpu()

    with ExitStack() as hooks, progress("Counting tokens", 1) as advance:
        for name, module in model.named_modules():
            if _is_mixture(module):
                hooks.enter_context(module.experts.register_forward_pre_hook(partial(add, name)))
        for rows, share in parts_of(documents, maker):
            for row in rows:
                batch = {key: x for key, x in maker.collate([row]).items() if key != "labels"}
                model(**on_device_of(model, batch), use_cache=False, logits_to_keep=1)
                advance(share / len(rows))
    return counts
