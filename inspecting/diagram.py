"""Lists what a token passes through in a model, and draws that as text. `inspect` and the model card both use it.

A fusion is a host model joined to donor models by seams. A seam runs some of a donor's layers, and either writes the
result into the host's residual stream through linear maps (stitches), or votes: it mixes the donor's prediction into
the host's. Its gate scales its effect. A tower is an encoder for pictures, video or sound.
"""

from collections import Counter
from typing import Literal, NamedTuple

from transformers import PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs

from ..configuration_oblivion import SeamConfig
from ..utils.models import host_of, seams_of


class Stage(NamedTuple):
    """One of the model's two ends, a run of the host's layers, a seam that writes, or a vote."""

    kind: Literal["end", "host", "seam", "vote"]
    title: str
    detail: str
    seam: SeamConfig | None = None


def stages(config: PreTrainedConfig) -> list[Stage]:
    """What a token passes through, in order."""
    text_config = config.get_text_config(decoder=True)
    seams = seams_of(config)
    # The host's layers are shown in runs, each of which ends at a seam or at the last layer.
    run_ends = {seam.after_layer for seam in seams if seam.writes}
    run_ends.add(text_config.num_hidden_layers - 1)

    path = [_input_stage(config)]
    run_start = 0
    for run_end in sorted(run_ends):
        layers = range(run_start, run_end + 1)
        if layers:  # a seam may come before the first layer
            path.append(Stage("host", _name_layers(layers), _count_layer_types(text_config, layers)))
        path += [_seam_stage("seam", seam) for seam in seams if seam.after_layer == run_end]
        run_start = run_end + 1
    path.append(Stage("end", "final norm, head", f"{text_config.vocab_size:,} tokens"))
    path += [_seam_stage("vote", seam) for seam in seams if seam.votes]
    return path


def _input_stage(config: PreTrainedConfig) -> Stage:
    """The model's name and width, and what feeds its first layer."""
    text_config = config.get_text_config(decoder=True)
    host = host_of(config)
    name = config.model_type
    if host is not config:
        name = f"host: {config.host or host.model_type}"

    inputs = ["embeddings"]
    for key in host.sub_configs:
        if getattr(host, key) not in (None, text_config):
            inputs.append(f"{key.removesuffix('_config')} tower")
    return Stage("end", f"{name}, width {text_config.hidden_size}", " + ".join(inputs))


def _seam_stage(kind: Literal["seam", "vote"], seam: SeamConfig) -> Stage:
    title = f"{kind} {seam.name}: {seam.donor or seam.donor_config.model_type}"
    if not seam.layers:
        return Stage(kind, title, "no layers", seam)
    origin = "random" if seam.control else "donor"
    detail = f"{origin} {_name_layers(seam.layers)}: {_count_layer_types(seam.donor_config, seam.layers)}"
    return Stage(kind, title, detail, seam)


def _name_layers(layers: range) -> str:
    if len(layers) == 1:
        return f"layer {layers[0]}"
    return f"layers {layers[0]}-{layers[-1]}"


def _count_layer_types(config: PreTrainedConfig, layers: range) -> str:
    """Such as "3 sliding, 1 full"."""
    layer_types = get_layer_types_and_kwargs(config)[0]
    counts = Counter(layer_types[index].removesuffix("_attention") for index in layers)
    return ", ".join(f"{count} {layer_type}" for layer_type, count in counts.items())


def draw_stack(config: PreTrainedConfig) -> str:
    """The model's stages from top to bottom, with each seam as a branch."""
    first, *rest = stages(config)
    lines = [first.title, f"▼ {first.detail}"]
    for stage in rest:
        if stage.seam is not None:
            lines += _draw_branch(stage, stage.seam, config.hidden_size)
        elif stage.kind == "host":
            lines.append(f"█ {stage.title}: {stage.detail}")
        else:
            lines.append(f"▼ {stage.title} ({stage.detail})")
    return "\n".join(lines)


def _draw_branch(stage: Stage, seam: SeamConfig, host_width: int) -> list[str]:
    donor_width = seam.donor_config.hidden_size
    way_in = f"input stitch {host_width} → {donor_width}"
    if seam.reads_text:
        way_in = "the text, in its own tokens and chat template"
    elif seam.is_whole:
        way_in = "the tokens, through its own embeddings"

    if stage.kind == "vote":
        way_out = "its own head"
    else:
        way_out = f"output stitch {donor_width}"
        if seam.bypass:
            way_out += f" + {host_width} (bypass)"
        if seam.stitch_width:
            way_out += f" → {seam.stitch_width}"
        way_out += f" → {host_width}"

    return [f"├─╮ {stage.title}", f"│ ▽ {way_in}", f"│ █ {stage.detail}", f"│ △ {way_out}", f"⊕─╯ gate {seam.gate:g}"]
