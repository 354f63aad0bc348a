"""Plans for Transformers' own tensor, expert and fully sharded data parallelism, and for its quantisers."""

import re
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from transformers import PreTrainedModel
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, TensorParallelLayer

SHARED = f"oblivion_shared_{zlib.crc32(__name__.encode()):x}"  # each checkpoint's copy of this code has its own
STITCHES = ("input_stitch", "hidden_stitch", "output_stitch", "gate_stitch", "weigh")
ROUTERS = ("gate", "router", "shared_expert_gate")


def split_by_width(part: str, entering: str, leaving: str) -> dict[str, str]:
    """The plan for a part of each layer, whose `entering` maps (names with spaces between) feed its `leaving` one."""
    return {f"layers.*.{part}.{name}": "colwise" for name in entering.split()} | {
        f"layers.*.{part}.{leaving}": "rowwise"
    }


def _summed(group: ProcessGroup, grad: Tensor) -> Tensor:
    torch.distributed.all_reduce(grad := grad.clone(), group=group)
    return grad


class _Shared(TensorParallelLayer):
    """A weight that each rank applies to its own heads or experts. Stock's style sums accumulated gradients twice."""

    def install_forward(self, module: nn.Module, mesh: DeviceMesh, **options: Any) -> nn.Module:
        def watch(module: nn.Module, args: tuple) -> None:
            for weight in module.parameters():  # looked up now, as loading replaces them
                if weight.requires_grad and not vars(weight).get("summed_over_ranks"):
                    weight.register_hook(partial(_summed, mesh.get_group()))
                    vars(weight)["summed_over_ranks"] = True

        module.register_forward_pre_hook(watch)
        return module


ALL_PARALLEL_STYLES.register(SHARED, _Shared())


def _pattern(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def complete_plans(model: PreTrainedModel, whole: list[nn.Module]) -> None:
    """Reach into blocks, which stock does not, and drop rules for what is hollowed out or was never there.

    FSDP gets a unit for each layer, except within the `whole` modules. The rest, head included, is the root's.
    """
    modules = dict(model.named_modules())
    present = {_pattern(name) for name, module in modules.items() if next(module.parameters(), None) is not None}
    present |= {_pattern(name) for name, _ in model.named_parameters()}
    # Stock cannot split a table that norms its own rows. A head that is tied to one stays whole with it.
    tables = [x.weight for x in modules.values() if isinstance(x, nn.Embedding) and next(x.children(), None)]
    whole_names = {name for name, x in model.named_parameters() if any(x is table for table in tables)}
    whole_names |= {name for name, source in model.all_tied_weights_keys.items() if source in whole_names}
    present -= {name.removesuffix(".weight") for name in whole_names}
    for kind in ("_tp_plan", "_ep_plan"):
        plan = dict(getattr(model, kind))
        for path, stack in modules.items():
            if path and isinstance(stack, PreTrainedModel) and path.endswith(".block"):
                plan |= {f"{_pattern(path)}.{name}": style for name, style in getattr(stack, kind).items()}
        for head, table in model.all_tied_weights_keys.items():  # a voter's head is split as its table is
            if head.endswith(".vote.head.weight") and table.removesuffix(".weight") in plan:
                plan[head.removesuffix(".weight")] = "colwise_gather_output"
        plan = {name: SHARED if style == "replicated_with_grad_allreduce" else style for name, style in plan.items()}
        setattr(model, kind, {name: style for name, style in plan.items() if name in present})
    spared = {part for module in whole for part in module.modules()}
    layers = (name for name, x in modules.items() if type(x).__name__ in model._no_split_modules and x not in spared)
    model._fsdp_plan = dict.fromkeys(map(_pattern, layers), "free_full_weight")


def fit_plan_to_heads(model: nn.Module, plan: dict[str, str], ranks: int) -> dict[str, str]:
    """Mend a plan with a rule for each module. Where heads do not divide among the ranks, each rank runs them all."""
    plan = dict(plan)
    for path, attention in model.named_modules():
        if plan.get(f"{path}.k_proj") not in ("colwise", "unit_colwise") or not hasattr(attention, "head_dim"):
            continue
        divides = attention.k_proj.out_features % (attention.head_dim * ranks) == 0
        for name, part in attention.named_children():
            style = plan.pop(f"{path}.{name}", "")
            weights = [f"{path}.{name}.{key}" for key, _ in part.named_parameters()]
            if style.endswith(("colwise", "rowwise")):  # `unit_` styles would take the head's size from the host
                gathered = "colwise_gather_output" if style.endswith("colwise") else "rowwise_split_input"
                plan |= dict.fromkeys(
                    [*weights, f"{path}.{name}"], style.removeprefix("unit_") if divides else gathered
                )
            elif style in ("", SHARED):
                plan = {key: value for key, value in plan.items() if key not in weights}
                plan |= {f"{path}.{name}": SHARED} if divides and weights else {}
            else:
                plan[f"{path}.{name}"] = style
    return plan


def precise_maps(model: nn.Module) -> set[str]:
    """The linear maps that no quantiser may touch: stitches, votes and routers."""
    found = set()
    for path, module in model.named_modules():
        names = (*STITCHES, *(ROUTERS if hasattr(module, "experts") else ("head",) * path.endswith(".vote")))
        found |= {f"{path}.{name}" for name in names if isinstance(getattr(module, name, None), nn.Linear)}
    return found
