"""`oblivion attach`: give a text model Muse Spark's vision and audio towers."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..base_chat import PLAIN_TEMPLATE
from ..base_errors import InputError, blaming
from ..base_families import language_model_class
from ..checkpoints.loading import on_meta
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source, processor_class
from ..checkpoints.writer import ShardWriter, copy_calibration, layout_of, save_config
from ..configuration_muse_spark import MuseSparkOmniConfig
from ..configuration_oblivion import OblivionConfig
from ..modeling_muse_spark import MuseSparkForCausalLM
from ..utils.console import progress
from ..utils.files import PathLike, new_folder, require_new, require_space
from ..utils.models import seams_of
from .miniature import adopt_weight, initialise_rest
from .selfcheck import check_text_model

# Put before the text model's own template, which then sees each part of a message as text.
WITH_MARKERS = """\
{%- set flat = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- if message.content is string or not message.content -%}
        {%- set flat.messages = flat.messages + [message] -%}
    {%- else -%}
        {%- set text -%}
            {%- for part in message.content -%}
                {{- {"image": "<|patch|>", "video": "<|video|>", "audio": "<|audio|>"}.get(part.type) or part.text -}}
            {%- endfor -%}
        {%- endset -%}
        {%- set flat.messages = flat.messages + [dict(message, content=text)] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = flat.messages -%}
"""


def attach(
    model: PathLike,
    out: PathLike,
    *,
    towers: PathLike | None = None,
    vision: dict[str, Any] | bool = True,
    audio: dict[str, Any] | bool = True,
) -> Path:
    """Write `model` with towers, marker tokens, a chat template and a processor to the new folder `out`.

    Args:
        model: A text model or a fusion: a folder or Hub id. A fusion's towers go to its host.
        out: The folder to create. It appears only once it is complete.
        towers: A checkpoint with Muse Spark's towers, to copy them from. Without it they start random. Layers that
            project to another width start random either way.
        vision: False for no vision tower, or fields of `MuseSparkVisionConfig` and `projector_hidden_size`.
        audio: False for no audio tower, or fields of `MuseSparkAudioConfig`.
    """
    out, source, donor = require_new(out), Source(model), None if towers is None else Source(towers)
    is_fusion = isinstance(source.config, OblivionConfig)
    text = source.config.host_config if is_fusion else source.config
    if text.get_text_config() is not text or source.fields.get("quantization_config"):
        raise InputError(f"{model} {'is quantised' if text.get_text_config() is text else 'has towers already'}.")
    tokenizer, processor_type = source.tokenizer(), processor_class(MuseSparkOmniConfig.model_type)
    markers = {kind: getattr(processor_type, f"{kind}_token") for kind in ("image", "video", "audio")}
    tokenizer.add_tokens([*markers.values(), *processor_type.other_tokens], special_tokens=True)
    tokenizer.chat_template = WITH_MARKERS + (
        tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    reader, grown = Reader(source), copy.deepcopy(text)
    grown.vocab_size = max(text.vocab_size, len(tokenizer))
    with blaming("The towers"):
        config: Any = MuseSparkOmniConfig(
            text_config=grown,
            **_tower_fields(donor, vision, audio),
            **{f"{kind}_token_id": tokenizer.convert_tokens_to_ids(marker) for kind, marker in markers.items()},
            head=check_text_model(source.name, text),
            media_scale=_embedding_rms(reader),
            dtype=source.config.dtype or "float32",
        )
        processor = _processor(processor_type, tokenizer, config, donor)
        omni = on_meta(MuseSparkForCausalLM, config)
    if is_fusion:
        config = OblivionConfig.from_dict(source.config.to_dict() | {"host_config": config})
    ours = getattr(source.config, "parents", {} if is_fusion else {source.credit: source.revision})
    config.parents = ours | ({donor.credit: donor.revision} if donor else {})
    new = on_meta(language_model_class(config), config)
    layout, host = layout_of(new), "host." * is_fusion
    require_space(out, sum(x.nbytes for x in layout.values()))

    if any(seam.is_whole and seam.after_layer is not None for seam in seams_of(config)):
        raise InputError(
            "A whole donor that writes needs a stitch for media. Attach towers to the host, and fuse that."
        )
    names = {name: _new_name(reader.model.host if is_fusion else reader.model, name, host) for name in reader.stored()}
    reader.shards(names)
    with new_folder(out) as folder, progress("Writing weights", len(names)) as advance:
        writer = ShardWriter(folder)
        for name, tensor in reader.read(names):
            writer.add(names[name], _grown(tensor, layout[names[name]]))
            advance(1)
        for name, tensor in _tower_weights(omni, donor).items():
            writer.add(host + name, tensor.to(layout[host + name].dtype))
        writer.finish()
        source.save_companions(folder)
        processor.save_pretrained(folder)
        copy_calibration(source, folder)
        save_config(new, folder)
    return out


def _tower_fields(donor: Source | None, vision: Any, audio: Any) -> dict[str, Any]:
    given = {"vision_config": vision, "audio_config": audio}
    if donor is not None:
        if not isinstance(donor.config, MuseSparkOmniConfig):
            raise InputError(f"{donor.name} is a {donor.config.model_type!r}, and has no Muse Spark towers.")
        if any(isinstance(fields, dict) for fields in given.values()):
            raise InputError("Copied towers keep their sizes. Leave out either `towers` or the sizes.")
        fields = {name: copy.deepcopy(getattr(donor.config, name)) for name, wanted in given.items() if wanted}
        fields |= {name: getattr(donor.config, name) for name in ("projector_hidden_size", "projector_hidden_act")}
    else:
        fields = {name: {} if sizes is True else dict(sizes) for name, sizes in given.items() if sizes is not False}
        width = fields.get("vision_config", {}).pop("projector_hidden_size", None)
        for name, sizes in fields.items():
            if unknown := sizes.keys() - MuseSparkOmniConfig.sub_configs[name].__dataclass_fields__.keys():
                raise InputError(f"{name} has no field {min(unknown)!r}.")
        fields |= {"projector_hidden_size": width} if width else {}
    if all(fields.get(name) is None for name in given):
        raise InputError("There is no tower to attach.")
    return fields


def _processor(
    processor_type: type[ProcessorMixin],
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    donor: Source | None,
) -> Any:
    theirs = donor.processor() if donor else None
    parts = {name: getattr(theirs, name, None) for name in ("image_processor", "video_processor", "feature_extractor")}
    processor = processor_type(tokenizer=tokenizer, **parts)
    if vision := config.vision_config:
        for part in (processor.image_processor, processor.video_processor):
            part.patch_size = vision.patch_size
            part.merge_size = vision.merge_size
            part.temporal_patch_size = vision.patch_temporal
    if config.audio_config:
        processor.feature_extractor.samples_per_token = config.audio_config.samples_per_token
    return processor


@torch.no_grad()
def _embedding_rms(reader: Reader) -> float:
    """The RMS of the text embeddings as the stack receives them, after any scale or norm."""
    model = on_meta(type(reader.model), reader.model.config)
    embeddings = model.get_input_embeddings()
    names = {name: key for name, x in model.named_parameters() for key, y in embeddings.named_parameters() if x is y}
    reader.shards(names)
    for name, tensor in reader.read(names):
        adopt_weight(embeddings, names[name], tensor[:: 1 + len(tensor) // 4096].float() if tensor.ndim > 1 else tensor)
    for name, buffer in embeddings.named_buffers():
        setattr(embeddings, name, torch.zeros_like(buffer, device="cpu"))
        getattr(model, "host", model).base_model._init_weights(embeddings)
    return float(f"{embeddings(torch.arange(len(embeddings.weight))).square().mean().sqrt():.4g}")


def _new_name(text: PreTrainedModel, name: str, host: str) -> str:
    head = next(path for path, module in text.named_modules() if module is text.get_output_embeddings())
    for old, new in ((text.base_model_prefix, "model.language_model"), (head, "lm_head")):
        if name.startswith(f"{host}{old}."):
            return host + new + name.removeprefix(host + old)
    return name


def _grown(tensor: Tensor, wanted: Tensor) -> Tensor:
    """With a row for each new token: the mean of the others, and a little noise so that they differ."""
    if tensor.shape != wanted.shape:
        noise = torch.randn(len(wanted) - len(tensor), *tensor.shape[1:], generator=torch.Generator().manual_seed(0))
        tensor = torch.cat([tensor, (tensor.mean(0) + 0.1 * tensor[:4096].float().std(0) * noise).to(tensor.dtype)])
    return tensor.to(wanted.dtype)


def _tower_weights(omni: Any, donor: Source | None) -> dict[str, Tensor]:
    omni.model.language_model = omni.lm_head = nn.Identity()
    omni.all_tied_weights_keys, expected = {}, omni.state_dict()
    if donor is not None:
        reader = Reader(donor)
        reader.shards(names := [name for name, x in expected.items() if reader.expected[name].shape == x.shape])
        for name, tensor in reader.read(names):
            adopt_weight(omni, name, tensor)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # so that the same call always gives the same checkpoint
        return initialise_rest(omni).state_dict()
