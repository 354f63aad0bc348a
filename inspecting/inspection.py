"""`oblivion inspect`: what a model or recipe amounts to, from configs alone."""

import itertools
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs

from ..base_errors import blaming, require_positive
from ..base_families import language_model_class
from ..checkpoints.loading import on_meta
from ..checkpoints.source import Source
from ..fusing.plan import plan_fusion
from ..fusing.recipe import read_recipe
from ..fusing.selfcheck import self_check
from ..utils.console import size
from ..utils.models import context_length, host_of, seams_of
from .memory import Fit, fit, read_gpus


@dataclass(frozen=True)
class Inspection:
    """Printing one draws the model. Sizes are in bytes, and `cache_bytes` is for one row of `context` tokens."""

    stack: str
    parameters: int
    parameters_by_part: dict[str, int]
    dtype: str
    weight_bytes: int
    context: int
    cache_bytes: int | None
    fit: Fit | None = None

    def __str__(self) -> str:
        cache = "unknown" if self.cache_bytes is None else size(self.cache_bytes)
        rows = [("Parameters", f"{self.parameters:,}")]
        rows += [(f"  {part}", f"{count:,}") for part, count in self.parameters_by_part.items()]
        rows += [(f"Weights ({self.dtype})", size(self.weight_bytes)), (f"Cache ({self.context:,} tokens)", cache)]
        width = max(len(label) + len(value) for label, value in rows) + 3
        table = "\n".join(label + value.rjust(width - len(label)) for label, value in rows)
        return "\n\n".join(map(str, filter(None, [self.stack, table, self.fit])))


class Stage(NamedTuple):
    """A run of the host's layers, a seam, a vote, or one of the two ends."""

    kind: str
    title: str
    detail: str
    seam: Any = None


def inspect(model_or_recipe: Any, *, context: int | None = None, gpus: str | None = None) -> Inspection:
    """Describe a model (a folder or Hub id) or a recipe, without loading weights.

    Args:
        model_or_recipe: A file or a dict is read as a recipe, and gets the same self-check as in `fuse`.
        context: The number of tokens for the cache figure: by default 8,192, or the model's limit if that is lower.
        gpus: Such as "4x80GB". Adds the placement, and whether a row of `context` tokens can be run and trained on.
    """
    require_positive(context=context)
    if gpus is not None:
        read_gpus(gpus)
    if _is_recipe(model_or_recipe):
        plan = plan_fusion(read_recipe(model_or_recipe))
        self_check(plan)
        config = plan.config
    else:
        config = Source(model_or_recipe).config
    with blaming(model_or_recipe):
        model = on_meta(
            language_model_class(config), config, attn_implementation="eager", experts_implementation="batched_mm"
        )
    context = context or min(8192, context_length(config) or 8192)

    parts, cache_bytes = {}, _cache_bytes(model, context)
    if seams := getattr(model, "seams", None):
        parts["host"] = _count(model.host)
        for name, seam in seams.items():
            donor = _count(nn.ModuleList([seam.block, *([seam.vote.head] if seam.vote else [])]))
            parts |= {
                f"{name}: block": donor,
                f"{name}: {'stitches' if seam.output_stitch else 'vote'}": _count(seam) - donor,
            }
    return Inspection(
        stack=_draw(config),
        parameters=_count(model),
        parameters_by_part=parts,
        dtype=str(model.dtype).removeprefix("torch."),
        weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        context=context,
        cache_bytes=cache_bytes,
        fit=None if gpus is None else fit(model, gpus, context, cache_bytes or 0),
    )


def _is_recipe(given: Any) -> bool:
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, dict)
    path = Path(given).expanduser()
    return path.is_file() or (path.suffix in (".yaml", ".yml") and not path.is_dir())


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _cache_bytes(model: nn.Module, context: int) -> int | None:
    """Run one token on the meta device, and scale what each layer of the cache then holds."""
    try:
        with torch.no_grad():
            cache = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device="meta"), use_cache=True).cache
    except Exception:  # some families branch on values, which the meta device does not have
        return None
    total = 0
    for layer in cache.layers:
        if isinstance(getattr(layer, "keys", None), Tensor):
            tokens = min(context, layer.sliding_window - 1) if layer.is_sliding else context
            total += tokens * (layer.keys.nbytes + layer.values.nbytes)
        states = itertools.chain(*(getattr(layer, kind, {}).values() for kind in ("conv_states", "recurrent_states")))
        total += sum(state.nbytes for state in states if state is not None)
    return total


def _describe(config: PreTrainedConfig, layers: range) -> str:
    types = get_layer_types_and_kwargs(config)[0]
    counts = Counter(types[index].removesuffix("_attention") for index in layers)
    span = f"layers {layers[0]}-{layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"
    return f"{span}: {', '.join(f'{count} {kind}' for kind, count in counts.items())}"


def _entrance(config: PreTrainedConfig) -> tuple[str, str]:
    """The model's name with its width, and what feeds its first layer."""
    text, host = config.get_text_config(decoder=True), host_of(config)
    towers = [key.removesuffix("_config") for key in host.sub_configs if getattr(host, key) not in (None, text)]
    title = f"host: {config.host or host.model_type}" if host is not config else config.model_type
    return f"{title}, width {text.hidden_size}", " + ".join(["embeddings", *(f"{x} tower" for x in towers)])


def stages(config: PreTrainedConfig) -> list[Stage]:
    """What a token passes through, in order."""
    text, seams = config.get_text_config(decoder=True), seams_of(config)
    found, start = [Stage("end", *_entrance(config))], 0
    for last in sorted({seam.after_layer for seam in seams} - {None} | {text.num_hidden_layers - 1}):
        if last >= 0:
            found.append(Stage("host", *_describe(text, range(start, last + 1)).split(": ")))
        found += [_stage("seam", seam) for seam in seams if seam.after_layer == last]
        start = last + 1
    found.append(Stage("end", "final norm, head", f"{text.vocab_size:,} tokens"))
    return found + [_stage("vote", seam) for seam in seams if seam.votes]


def _stage(kind: str, seam: Any) -> Stage:
    whose = "random" if seam.control else "donor"
    layers = f"{whose} {_describe(seam.donor_config, seam.layers)}" if seam.layers else "no layers"
    return Stage(kind, f"{kind} {seam.name}: {seam.donor or seam.donor_config.model_type}", layers, seam)


def _draw_seam(stage: Stage, host_width: int) -> list[str]:
    seam, width = stage.seam, stage.seam.donor_config.hidden_size
    bypass, hidden = f" + {host_width} (bypass)" * seam.bypass, f" → {seam.stitch_width}" * bool(seam.stitch_width)
    return [
        f"├─╮ {stage.title}",
        "│ ▽ the tokens, through its own embeddings" if seam.is_whole else f"│ ▽ input stitch {host_width} → {width}",
        f"│ █ {stage.detail}",
        "│ △ its own head" if stage.kind == "vote" else f"│ △ output stitch {width}{bypass}{hidden} → {host_width}",
        f"⊕─╯ gate {seam.gate:g}",
    ]


def _draw(config: PreTrainedConfig) -> str:
    first, *rest = stages(config)
    lines = [first.title, f"▼ {first.detail}"]
    for stage in rest:
        plain = f"█ {stage.title}: {stage.detail}" if stage.kind == "host" else f"▼ {stage.title} ({stage.detail})"
        lines += _draw_seam(stage, config.hidden_size) if stage.seam else [plain]
    return "\n".join(lines)
