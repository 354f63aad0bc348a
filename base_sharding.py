"""Plans that tell Transformers how to split our models over devices, and which layers not to quantise.

Transformers does the tensor, expert and fully sharded data parallelism (FSDP) itself. A plan maps the name of a module
or weight to a style, such as "colwise", and has `*` in place of each layer number. `base_model` completes the plans
when a model is built, and `base_private` fits them to the number of ranks when it is loaded.

A fusion is a host model that also runs layers of other models, its donors. A donor's layers are a block. Stitches are
the small linear maps between the host and a block, and a vote mixes a donor's own prediction into the host's.
"""

import re
import zlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from transformers import PreTrainedModel
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, TensorParallelLayer

Plan = dict[str, str]

# Each checkpoint has its own copy of this code, and each copy registers the style under a name of its own.
REPLICATED_STYLE = f"oblivion_shared_{zlib.crc32(__name__.encode()):x}"
# The attribute names of a fusion's own learnt linear maps. `weigh` is the one that gives a vote its weight.
STITCH_NAMES = ("input_stitch", "hidden_stitch", "output_stitch", "gate_stitch", "weigh")
# The attribute names under which mixtures of experts keep their routers.
ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def plan_for_sublayer(sublayer: str, inputs: Iterable[str], output: str) -> Plan:
    """The usual plan for each layer's attention or MLP: split its `inputs` by column, and its `output` by row."""
    plan = {f"layers.*.{sublayer}.{name}": "colwise" for name in inputs}
    plan[f"layers.*.{sublayer}.{output}"] = "rowwise"
    return plan


def _sum_over_ranks(group: ProcessGroup, gradient: Tensor) -> Tensor:
    total = gradient.clone()
    torch.distributed.all_reduce(total, group=group)
    return total


class _ReplicatedStyle(TensorParallelLayer):
    """For a weight that every rank holds whole but applies to its own heads or experts, such as a query norm.

    Its gradient must be summed over the ranks. Transformers' style for that sums accumulated gradients twice.
    """

    def install_forward(self, module: nn.Module, mesh: DeviceMesh, **options: Any) -> nn.Module:
        def hook_gradients(module: nn.Module, args: tuple) -> None:
            # The weights are looked up at each call, because loading replaces them after the style is installed.
            for weight in module.parameters():
                if weight.requires_grad and not getattr(weight, "summed_over_ranks", False):
                    weight.register_hook(partial(_sum_over_ranks, mesh.get_group()))
                    weight.summed_over_ranks = True  # type: ignore[attr-defined]

        module.register_forward_pre_hook(hook_gradients)
        return module


ALL_PARALLEL_STYLES.register(REPLICATED_STYLE, _ReplicatedStyle())


def complete_plans(model: PreTrainedModel, sometimes_idle: list[nn.Module]) -> None:
    """Set the model's plans for tensor parallelism, expert parallelism and FSDP.

    `sometimes_idle` are the modules that may run on some ranks and not on others.
    """
    splittable = _splittable_patterns(model)
    model._tp_plan = _complete_plan(model, "_tp_plan", splittable)
    model._ep_plan = _complete_plan(model, "_ep_plan", splittable)
    model._fsdp_plan = _fsdp_plan(model, sometimes_idle)


def _to_pattern(name: str) -> str:
    """From "layers.3.mlp" to "layers.*.mlp"."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _splittable_patterns(model: PreTrainedModel) -> set[str]:
    """The patterns of all the modules and weights that a plan may name."""
    patterns = {_to_pattern(name) for name, module in model.named_modules() if _has_weights(module)}
    patterns.update(_to_pattern(name) for name, _ in model.named_parameters())

    # Transformers cannot split an embedding table that has a norm inside it. A head that is tied to one stays whole.
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    normed_table_ids = {id(table.weight) for table in tables if list(table.children())}
    normed_tables = {name for name, weight in model.named_parameters() if id(weight) in normed_table_ids}
    tied_heads = {name for name, source in model.all_tied_weights_keys.items() if source in normed_tables}
    return patterns - {name.removesuffix(".weight") for name in normed_tables | tied_heads}


def _complete_plan(model: PreTrainedModel, attribute: str, splittable: set[str]) -> Plan:
    """The plan in `attribute`, with rules for the model's blocks, and without rules for parts that it lacks."""
    plan = dict(getattr(model, attribute))

    # Transformers collects the plans of a model's direct children only, and blocks lie deeper.
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and path.endswith(".block"):
            for name, style in getattr(module, attribute).items():
                plan[f"{_to_pattern(path)}.{name}"] = style

    # A vote's head that is tied to its donor's embeddings must be split if they are.
    for head, table in model.all_tied_weights_keys.items():
        if head.endswith(".vote.head.weight") and table.removesuffix(".weight") in plan:
            plan[head.removesuffix(".weight")] = "colwise_gather_output"

    for name, style in plan.items():
        if style == "replicated_with_grad_allreduce":
            plan[name] = REPLICATED_STYLE
    return {name: style for name, style in plan.items() if name in splittable}


def _fsdp_plan(model: PreTrainedModel, sometimes_idle: list[nn.Module]) -> Plan:
    """Make each layer a unit of FSDP. All else, the head included, belongs to the root's unit.

    So do the layers of `sometimes_idle` modules, because every rank must take part in gathering a unit.
    """
    in_root_unit: set[nn.Module] = set()
    for module in sometimes_idle:
        in_root_unit.update(module.modules())

    plan = {}
    for name, module in model.named_modules():
        is_layer = type(module).__name__ in model._no_split_modules
        if is_layer and module not in in_root_unit:
            plan[_to_pattern(name)] = "free_full_weight"
    return plan


def fit_plan_to_heads(model: nn.Module, plan: Plan, ranks: int) -> Plan:
    """Adapt a tensor-parallel plan to each attention layer's number of heads.

    `plan` names each module by its full path, with no `*`. Where a layer's key and value heads do not divide among the
    ranks, its weights are still split, but every rank runs all of its heads.
    """
    plan = dict(plan)
    for path, attention in model.named_modules():
        splits_keys = plan.get(f"{path}.k_proj") in ("colwise", "unit_colwise")
        if not splits_keys or not hasattr(attention, "head_dim"):
            continue
        heads_divide = attention.k_proj.out_features % (attention.head_dim * ranks) == 0
        for name, child in attention.named_children():
            _fit_attention_child(plan, f"{path}.{name}", child, heads_divide)
    return plan


def _fit_attention_child(plan: Plan, path: str, child: nn.Module, heads_divide: bool) -> None:
    """Rewrite, in place, the rules for one projection or norm of an attention layer."""
    style = plan.pop(path, "")
    weight_paths = [f"{path}.{name}" for name, _ in child.named_parameters()]

    if style.endswith(("colwise", "rowwise")):
        if heads_divide:
            style = style.removeprefix("unit_")  # those styles would take the head size from the host's config
        elif style.endswith("colwise"):
            style = "colwise_gather_output"
        else:
            style = "rowwise_split_input"
        for name in (*weight_paths, path):
            plan[name] = style
    elif style in ("", REPLICATED_STYLE):
        for name in weight_paths:
            plan.pop(name, None)
        if heads_divide and weight_paths:  # otherwise every rank sees all heads, and so has the whole gradient
            plan[path] = REPLICATED_STYLE
    else:
        plan[path] = style


def unquantized_linears(model: nn.Module) -> set[str]:
    """The paths of the linear layers that no quantiser may touch: stitches, routers and the heads of votes."""
    paths = set()
    for path, module in model.named_modules():
        names = list(STITCH_NAMES)
        if hasattr(module, "experts"):
            names.extend(ROUTER_NAMES)
        elif path.endswith(".vote"):
            names.append("head")
        for name in names:
            if isinstance(getattr(module, name, None), nn.Linear):
                paths.add(f"{path}.{name}")
    return paths
