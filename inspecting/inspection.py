"""`oblivion inspect`: the layout and size of a model, or of the fusion that a recipe would make, from configs alone.

A fusion is a host model joined to donor models by seams. A seam holds a block of the donor's layers. It writes to the
host's residual stream through linear maps (stitches), or it mixes the donor's prediction into the host's (a vote).
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..base_errors import as_input_error, require_positive
from ..base_families import language_model_class
from ..checkpoints.loading import build_on_meta
from ..checkpoints.source import Source
from ..fusing.plan import plan_fusion
from ..fusing.recipe import read_recipe
from ..fusing.selfcheck import self_check
from ..utils.console import format_bytes
from ..utils.models import context_length
from .diagram import draw_stack
from .memory import Fit, estimate_fit, parse_gpus

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. Printing it draws the model.

    Attributes:
        stack: A drawing, in text, of what a token passes through.
        cache_bytes: The size of the cache for one row of `context` tokens, or None if it cannot be worked out.
        fit: Whether the model fits the GPUs that were named, if any were.
    """

    stack: str
    parameters: int
    parameters_by_part: dict[str, int]
    dtype: str
    weight_bytes: int
    context: int
    cache_bytes: int | None
    fit: Fit | None = None

    def __str__(self) -> str:
        rows = [("Parameters", f"{self.parameters:,}")]
        for part, count in self.parameters_by_part.items():
            rows.append((f"  {part}", f"{count:,}"))
        rows.append((f"Weights ({self.dtype})", format_bytes(self.weight_bytes)))
        cache_size = "unknown" if self.cache_bytes is None else format_bytes(self.cache_bytes)
        rows.append((f"Cache ({self.context:,} tokens)", cache_size))
        width = max(len(label) + len(value) for label, value in rows) + 3
        table = "\n".join(label + value.rjust(width - len(label)) for label, value in rows)

        sections = [self.stack, table]
        if self.fit is not None:
            sections.append(str(self.fit))
        return "\n\n".join(sections)


def inspect(model_or_recipe: Any, *, context: int | None = None, gpus: str | None = None) -> Inspection:
    """Describe a model (a folder or Hub id) or a recipe, without loading weights.

    Args:
        model_or_recipe: A file or a dict is read as a recipe, and gets the same self-check as in `fuse`.
        context: The number of tokens for the cache figure: by default 8,192, or the model's limit if that is lower.
        gpus: Such as "4x80GB". Adds the placement, and whether a row of `context` tokens can be run and trained on.
    """
    require_positive(context=context)
    cards = None if gpus is None else parse_gpus(gpus)
    config = _read_config(model_or_recipe)
    with as_input_error(model_or_recipe):
        # These two implementations run on the meta device.
        model = build_on_meta(
            language_model_class(config), config, attn_implementation="eager", experts_implementation="batched_mm"
        )
    if context is None:
        context = min(DEFAULT_CONTEXT, context_length(config) or DEFAULT_CONTEXT)

    cache_bytes = _total_cache_bytes(model, context)
    return Inspection(
        stack=draw_stack(config),
        parameters=_count_parameters(model),
        parameters_by_part=_parameters_by_part(model),
        dtype=str(model.dtype).removeprefix("torch."),
        weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        context=context,
        cache_bytes=cache_bytes,
        fit=None if cards is None else estimate_fit(model, cards, context, cache_bytes or 0),
    )


def _read_config(model_or_recipe: Any) -> PreTrainedConfig:
    if not _is_recipe(model_or_recipe):
        return Source(model_or_recipe).config
    plan = plan_fusion(read_recipe(model_or_recipe))
    self_check(plan)
    return plan.config


def _is_recipe(model_or_recipe: object) -> bool:
    if not isinstance(model_or_recipe, str | os.PathLike):
        return isinstance(model_or_recipe, dict)
    path = Path(model_or_recipe).expanduser()
    # A YAML file that does not exist should be reported as a missing recipe, not looked for on the Hub.
    return path.is_file() or (path.suffix in (".yaml", ".yml") and not path.is_dir())


def _count_parameters(*modules: nn.Module) -> int:
    """A weight that the modules share counts once."""
    return sum(weight.numel() for weight in nn.ModuleList(modules).parameters())


def _parameters_by_part(model: PreTrainedModel) -> dict[str, int]:
    """For a fusion: the host's, and for each seam those that came from its donor and those that are new."""
    seams = getattr(model, "seams", None)
    if not seams:
        return {}
    counts = {"host": _count_parameters(model.host)}
    for name, seam in seams.items():
        donor_modules = [seam.block]
        if seam.vote is not None:
            donor_modules.append(seam.vote.head)
        from_donor = _count_parameters(*donor_modules)
        new_part = "stitches" if seam.config.writes else "vote"
        counts[f"{name}: block"] = from_donor
        counts[f"{name}: {new_part}"] = _count_parameters(seam) - from_donor
    return counts


def _total_cache_bytes(model: nn.Module, context: int) -> int | None:
    """A donor that reads text needs real tokens to run, so its cache is counted apart, for as many of its own."""
    text_seams = [seam for seam in getattr(model, "seams", {}).values() if seam.config.reads_text]
    if not text_seams:
        return _cache_bytes(model, context)
    sizes = [_cache_bytes(model, context, gates={seam.config.name: 0.0 for seam in text_seams})]
    sizes += [_cache_bytes(seam.block, context) for seam in text_seams]
    known_sizes = [size for size in sizes if size is not None]
    return sum(known_sizes) if len(known_sizes) == len(sizes) else None


def _cache_bytes(model: nn.Module, context: int, **options: object) -> int | None:
    """Run one token on the meta device, and scale what each layer of the cache then holds to `context` tokens."""
    one_token = torch.zeros(1, 1, dtype=torch.long, device="meta")
    try:
        with torch.no_grad():
            cache = model(input_ids=one_token, use_cache=True, **options).cache
    except Exception:  # some families branch on values, which the meta device does not have
        return None

    total = 0
    for layer in cache.layers:  # a layer may hold keys and values, states of a fixed size, or both
        if isinstance(getattr(layer, "keys", None), Tensor):
            tokens = min(context, layer.sliding_window - 1) if layer.is_sliding else context
            total += tokens * (layer.keys.nbytes + layer.values.nbytes)
        for kind in ("conv_states", "recurrent_states"):
            states = getattr(layer, kind, {})
            total += sum(state.nbytes for state in states.values() if state is not None)
    return total
