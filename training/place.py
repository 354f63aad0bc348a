"""`oblivion place`: renumber a mixture of experts so that expert parallelism gives each rank a like amount of work.

Expert parallelism gives each rank a run of consecutive experts, so their order decides the balance. An expert's load is
the number of tokens that are routed to it.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base_errors import InputError, require_positive, summarize_names
from ..base_sharding import ROUTER_NAMES
from ..checkpoints.loading import load_model
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source
from ..checkpoints.writer import ShardWriter, finish_copy
from ..data.documents import Documents
from ..data.rows import RowMaker
from ..evaluating.scoring import tokenize_windows
from ..utils.console import note, progress
from ..utils.files import PathLike, new_folder, require_new, require_space
from ..utils.models import on_device_of
from .balancing import imbalance, plan_placement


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
        device: The device on which to count.
        dtype: The dtype in which to count. The copy keeps the model's own.
    """
    require_positive(ranks=ranks)
    if (data is None) == (loads is None):
        raise InputError("Give either data or loads.")
    out = require_new(out)
    source = Source(model, device=device, dtype=dtype)
    reader = Reader(source)
    expert_counts = {name: experts.num_experts for name, experts in _routed_experts(reader.model).items()}
    if not expert_counts:
        raise InputError(f"{model} has no routed experts.")
    uneven_counts = [count for count in expert_counts.values() if count % ranks]
    if uneven_counts:
        raise InputError(f"{min(uneven_counts)} experts cannot be shared equally between {ranks} ranks.")
    require_space(out, source.weight_bytes())

    if loads is None:
        layer_loads = _measure_loads(source, Documents(data, column))
    else:
        layer_loads = {name: torch.as_tensor(load) for name, load in loads.items()}
    misfits = [name for name, load in layer_loads.items() if load.shape != (expert_counts.get(name),)]
    if misfits:
        raise InputError(f"These loads fit no layer of {model}: {summarize_names(misfits)}.")

    orders = {name: torch.tensor(plan_placement(load, ranks)).flatten() for name, load in layer_loads.items()}
    with new_folder(out) as folder, progress("Writing weights", len(reader.stored())) as advance:
        writer = ShardWriter(folder)
        for name, tensor in reader.read(reader.stored()):
            writer.add(name, _reordered(name, tensor, orders))
            advance(1)
        finish_copy(writer, reader.model, source)

    before = _worst_imbalance(layer_loads.values(), ranks)
    after = _worst_imbalance([load[orders[name]] for name, load in layer_loads.items()], ranks)
    note(f"The busiest rank's load over the mean, in the worst layer: {before:.2f} before, and {after:.2f} now.")
    return out


def _routed_experts(model: nn.Module) -> dict[str, Any]:
    """The `experts` module of each mixture layer, by the layer's name. Each model family has its own class for it."""
    experts_by_layer = {}
    for name, module in model.named_modules():
        experts = getattr(module, "experts", None)
        if hasattr(experts, "num_experts"):
            experts_by_layer[name] = experts
    return experts_by_layer


def _reordered(name: str, tensor: Tensor, orders: dict[str, Tensor]) -> Tensor:
    """The tensor in its layer's new order if it has a row for each expert, and otherwise as it is."""
    for layer, order in orders.items():
        if name.startswith(f"{layer}."):
            is_by_expert = _belongs_to_routing(name.removeprefix(f"{layer}.")) and tensor.shape[:1] == order.shape
            return tensor[order] if is_by_expert else tensor
    return tensor


def _belongs_to_routing(name_in_layer: str) -> bool:
    """Whether a tensor is the stacked experts', the router's or the layer's own, and not, say, a shared expert's."""
    path = name_in_layer.split(".")
    if path[0] == "experts":
        return len(path) == 2
    return path[0] in ROUTER_NAMES or len(path) == 1


def _worst_imbalance(layer_loads: Iterable[Tensor], ranks: int) -> float:
    rank_loads = [load.double().view(ranks, -1).sum(1) for load in layer_loads]
    return max((imbalance(load) for load in rank_loads), default=1)


@torch.no_grad()
def _measure_loads(source: Source, documents: Documents) -> dict[str, Tensor]:
    """Run the model over the documents, one row at a time so that no padding is counted."""
    maker = RowMaker(source, None)
    maker.check(documents)
    model = load_model(source, widen=True)
    loads: dict[str, Tensor] = {}

    def count(layer: str, expert_count: int, experts: nn.Module, args: tuple[Tensor, ...]) -> None:
        chosen_experts = args[1]  # [tokens, top k]
        loads[layer] = loads.get(layer, 0) + chosen_experts.flatten().bincount(minlength=expert_count).cpu()

    with ExitStack() as hooks, progress("Counting tokens", 1) as advance:
        for layer, experts in _routed_experts(model).items():
            hooks.enter_context(experts.register_forward_pre_hook(partial(count, layer, experts.num_experts)))
        for window in tokenize_windows(documents, maker):
            for row in window.rows:
                batch = maker.collate([row])
                del batch["labels"]
                model(**on_device_of(model, batch), use_cache=False, logits_to_keep=1)
                advance(window.share / len(window.rows))
    return loads
