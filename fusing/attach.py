"""`oblivion attach`: give a text model towers, the encoders that turn pictures, video or sound into embeddings.

The towers are either pretrained encoders (`attach_encoders.py`) or those of Muse Spark's architecture
(`attach_towers.py`). This file does what both kinds need. It adds the placeholder tokens that mark media in a prompt,
extends the chat template to write them, wraps the text model in a multimodal one, and writes the checkpoint.

The text model may be a fusion: a host model with other models fused into it. The towers then go to its host.
"""

import copy
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..base_chat import PLAIN_TEMPLATE
from ..base_errors import InputError, as_input_error
from ..base_families import language_model_class
from ..checkpoints.loading import build_on_meta
from ..checkpoints.parents import remember_parent
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source, processor_class
from ..checkpoints.writer import ShardWriter, copy_calibration, layout_of, save_config
from ..configuration_oblivion import OblivionConfig, SeamKind
from ..utils.console import note, progress
from ..utils.files import PathLike, new_folder, require_new, require_space
from ..utils.models import host_of, seams_of
from .attach_encoders import Encoders, vision_layers_of
from .attach_towers import MuseTowers, TowerOption
from .copies import head_path
from .miniature import assign_weight, initialise_rest
from .selfcheck import check_text_model

SAMPLE_ROWS = 4096  # of an embedding table, enough for its statistics
NEW_ROW_NOISE = 0.1  # relative to the standard deviation of the table's other rows

# This goes before the text model's own chat template. It turns a message that has parts into one string, with a
# placeholder token for each picture, video or sound.
FLATTEN_PARTS_TEMPLATE = """\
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
    vision_encoder: PathLike | None = None,
    audio_encoder: PathLike | None = None,
    image_tokens: int | None = None,
) -> Path:
    """Write `model` with towers, placeholder tokens, a chat template and a processor to the new folder `out`.

    Args:
        model: A text model or a fusion: a folder or Hub id. A fusion's towers go to its host.
        out: The folder to create. It appears only once it is complete.
        towers: A checkpoint with Muse Spark's towers, to copy them from. Without it or an encoder, they start random.
            Layers that project to another width start random either way.
        vision: False for no such tower, or fields of `MuseSparkVisionConfig` and `projector_hidden_size`.
        audio: False for no such tower, or fields of `MuseSparkAudioConfig`.
        vision_encoder: In place of those towers: DINOv2, ViT, CLIP or SigLIP, or a model that holds such an encoder.
        audio_encoder: In place of those towers: Whisper or wav2vec2.
        image_tokens: How many tokens stand for a picture from `vision_encoder`: a square number, by default 64.
    """
    out = require_new(out)
    source = Source(model)
    if image_tokens is not None and vision_encoder is None:
        raise InputError("--image-tokens is for --vision-encoder, and there is none.")

    if vision_encoder is not None or audio_encoder is not None:
        if towers is not None or _conflicts(vision, vision_encoder) or _conflicts(audio, audio_encoder):
            raise InputError("An encoder takes the place of Muse Spark's towers, so leave out the options for those.")
        names = {"vision": vision_encoder, "audio": audio_encoder}
        encoders = {modality: Source(name) for modality, name in names.items() if name is not None}
        vision_layers = vision_layers_of(encoders["vision"]) if "vision" in encoders else None
        attachment = Attachment(source, Encoders(encoders, image_tokens, vision_layers))
    else:
        with as_input_error("The towers"):
            tower_source = None if towers is None else Source(towers)
            attachment = Attachment(source, MuseTowers(tower_source, vision, audio))
        if towers is None:
            note(
                f"Adding random towers of {attachment.added_modules.num_parameters():,} parameters to "
                f"{attachment.reader.model.num_parameters():,}. "
                "They must learn from nothing: --vision-encoder and --audio-encoder take pretrained ones."
            )
    return attachment.write(out, attachment.tensors())


def _conflicts(option: TowerOption, encoder: PathLike | None) -> bool:
    """Whether the option sizes a Muse Spark tower, or turns off a modality for which an encoder is named."""
    return isinstance(option, dict) or (encoder is not None and not option)


class Attachment:
    """The model that results from giving `towers` to the text model in `source`, before it is written.

    Attributes:
        reader: Reads the text model's tensors.
        processor: The result's processor.
        added_modules: The multimodal wrapper with the text model taken out, so only the towers and their projectors.
        model: The whole result, on the meta device.
        layout: Its tensors, with the shapes and dtypes in which they are stored.
    """

    def __init__(self, source: Source, towers: Encoders | MuseTowers) -> None:
        _require_text_model(source)
        source = source.widened()
        self.source = source
        self.towers = towers
        self.is_fusion = host_of(source.config) is not source.config
        tokenizer = source.tokenizer()
        placeholder_ids = _extend_tokenizer(tokenizer, towers.config_class.model_type)
        self.reader = Reader(source)

        with as_input_error("The towers"):
            wrapper_config = self._wrapper_config(len(tokenizer), placeholder_ids)
            self.processor = towers.processor(tokenizer, wrapper_config)
            self.added_modules = _without_text_model(wrapper_config)
        config = self._checkpoint_config(wrapper_config)
        self.model = build_on_meta(language_model_class(config), config)
        self.layout = layout_of(self.model)

    def _wrapper_config(self, token_count: int, placeholder_ids: dict[str, int]) -> PreTrainedConfig:
        """The config of the multimodal model that holds the text model and the towers."""
        text_config = host_of(self.source.config)
        grown_config = copy.deepcopy(text_config)
        grown_config.vocab_size = max(text_config.vocab_size, token_count)
        return self.towers.config_class(
            text_config=grown_config,
            **self.towers.config_fields,
            **placeholder_ids,
            head=check_text_model(self.source.name, text_config),
            media_scale=_embedding_rms(self.reader),
            dtype=self.source.config.dtype or "float32",
        )

    def _checkpoint_config(self, wrapper_config: PreTrainedConfig) -> PreTrainedConfig:
        """The config to save, with a record of the checkpoints that the result was made from."""
        source = self.source
        if self.is_fusion:
            config = OblivionConfig.from_dict({**source.config.to_dict(), "host_config": wrapper_config})
            text_parents = {}  # a fusion's config names its host and donors elsewhere
        else:
            config = wrapper_config
            text_parents = {source.credit: source.revision}
            if isinstance(self.towers, Encoders):  # `extract` finds the parts again through `origins`
                parts = {"text": source, **self.towers.sources}
                config.origins = {role: _origin(part) for role, part in parts.items()}

        # The model card credits `parents`. The text model may have a list of its own already.
        parents = dict(getattr(source.config, "parents", text_parents))
        for tower_source in self.towers.sources.values():
            parents[tower_source.credit] = tower_source.revision
        config.parents = parents
        return config

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor of the result, as it is stored. Random ones are seeded, so that `fuse` can make them again."""
        for name, tensor in self.towers.pretrained_weights(self.added_modules, self.processor).items():
            assign_weight(self.added_modules, name, tensor)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            added_tensors = initialise_rest(self.added_modules).state_dict()

        prefix = "host." if self.is_fusion else ""
        new_names = self._new_names(prefix)
        self.reader.shards(new_names)  # raises if a tensor is missing
        with progress("Reading weights", len(new_names)) as advance:
            for name, tensor in self.reader.read(new_names):
                stored = self.layout[new_names[name]]
                yield new_names[name], _with_new_token_rows(tensor, stored.shape).to(stored.dtype)
                advance(1)
        for name, tensor in added_tensors.items():
            yield prefix + name, tensor.to(self.layout[prefix + name].dtype)

    def _new_names(self, prefix: str) -> dict[str, str]:
        """The name in the result for each tensor of the source. The text stack and its head move into the wrapper."""
        text_model = self.reader.model.host if self.is_fusion else self.reader.model
        old_stack = f"{prefix}{text_model.base_model_prefix}."
        old_head = f"{prefix}{head_path(text_model)}."
        new_names = {}
        for name in self.reader.stored():
            if name.startswith(old_stack):
                new_names[name] = f"{prefix}model.language_model.{name.removeprefix(old_stack)}"
            elif name.startswith(old_head):
                new_names[name] = f"{prefix}lm_head.{name.removeprefix(old_head)}"
            else:
                new_names[name] = name
        return new_names

    def write(self, out: Path, tensors: Iterable[tuple[str, Tensor]]) -> Path:
        """Write the new folder `out`, with these tensors as its weights."""
        require_space(out, sum(tensor.nbytes for tensor in self.layout.values()))
        with new_folder(out) as folder:
            writer = ShardWriter(folder)
            for name, tensor in tensors:
                writer.add(name, tensor)
            writer.finish()
            self.source.save_companions(folder)
            self.processor.save_pretrained(folder)  # this replaces the source's tokenizer with the extended one
            copy_calibration(self.source, folder)
            save_config(self.model, folder)
        return out


def _require_text_model(source: Source) -> None:
    config = host_of(source.config)
    if config.get_text_config() is not config:
        raise InputError(f"{source.name} has towers already.")
    if any(seam.kind == SeamKind.WRITER for seam in seams_of(source.config)):
        raise InputError(
            "A whole donor that writes needs a stitch for media. Attach towers to the host, and fuse that."
        )


def _extend_tokenizer(tokenizer: PreTrainedTokenizerBase, model_type: str) -> dict[str, int]:
    """Make the tokenizer ready for media. Returns the ids of the placeholder tokens, as fields of a config."""
    processor_type = processor_class(model_type)
    placeholders = {
        "image_token_id": processor_type.image_token,
        "video_token_id": processor_type.video_token,
        "audio_token_id": processor_type.audio_token,
    }
    tokenizer.add_tokens([*placeholders.values(), *processor_type.other_tokens], special_tokens=True)
    text_template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
    tokenizer.chat_template = FLATTEN_PARTS_TEMPLATE + text_template
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return {field: tokenizer.convert_tokens_to_ids(token) for field, token in placeholders.items()}


def _without_text_model(wrapper_config: PreTrainedConfig) -> PreTrainedModel:
    """The multimodal model on the meta device, with only the modules that the text model lacks."""
    wrapper = build_on_meta(language_model_class(wrapper_config), wrapper_config)
    wrapper.model.language_model = nn.Identity()
    wrapper.lm_head = nn.Identity()
    wrapper.all_tied_weights_keys = {}
    return wrapper


def _origin(source: Source) -> dict[str, str | None]:
    return {"name": source.credit, "revision": source.revision, "fingerprint": remember_parent(source)}


@torch.no_grad()
def _embedding_rms(reader: Reader) -> float:
    """The RMS of the text embeddings as the stack receives them. The towers' outputs are scaled to match it.

    Some families scale or normalise inside the embedding module, so that module is run, on a sample of its rows.
    """
    model = build_on_meta(type(reader.model), reader.model.config)
    embeddings = model.get_input_embeddings()
    local_name_of = {parameter: name for name, parameter in embeddings.named_parameters()}
    local_names = {name: local_name_of[weight] for name, weight in model.named_parameters() if weight in local_name_of}
    reader.shards(local_names)  # raises if a tensor is missing
    for name, tensor in reader.read(local_names):
        if tensor.ndim > 1:
            stride = 1 + len(tensor) // SAMPLE_ROWS
            tensor = tensor[::stride].float()
        assign_weight(embeddings, local_names[name], tensor)

    # A buffer, such as Gemma's scale, is not in the checkpoint. The family's initialisation computes it.
    stack = getattr(model, "host", model).base_model
    for name, buffer in embeddings.named_buffers():
        setattr(embeddings, name, torch.zeros_like(buffer, device="cpu"))
        stack._init_weights(embeddings)

    rms = embeddings(torch.arange(len(embeddings.weight))).square().mean().sqrt()
    return float(f"{rms:.4g}")


def _with_new_token_rows(tensor: Tensor, shape: torch.Size) -> Tensor:
    """The tensor, grown to `shape` if it has a row for each token.

    A new token's row is the mean of the others, with a little noise so that the new tokens differ.
    """
    if tensor.shape == shape:
        return tensor
    new_tokens = shape[0] - len(tensor)
    noise = torch.randn(new_tokens, *tensor.shape[1:], generator=torch.Generator().manual_seed(0))
    new_rows = tensor.mean(0) + NEW_ROW_NOISE * tensor[:SAMPLE_ROWS].float().std(0) * noise
    return torch.cat([tensor, new_rows.to(tensor.dtype)])
