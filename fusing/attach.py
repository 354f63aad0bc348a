"""`oblivion attach`: give a text model pretrained encoders, or Muse Spark's towers."""

import copy
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_chat import PLAIN_TEMPLATE
from ..base_errors import InputError, blaming
from ..base_families import language_model_class
from ..checkpoints.loading import on_meta
from ..checkpoints.parents import remember
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source, processor_class
from ..checkpoints.writer import ShardWriter, copy_calibration, layout_of, save_config
from ..configuration_oblivion import OblivionConfig
from ..utils.console import note, progress
from ..utils.files import PathLike, new_folder, require_new, require_space
from ..utils.models import host_of, seams_of
from .attach_encoders import Encoders
from .attach_towers import MuseTowers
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
    vision_encoder: PathLike | None = None,
    audio_encoder: PathLike | None = None,
    image_tokens: int | None = None,
) -> Path:
    """Write `model` with towers, marker tokens, a chat template and a processor to the new folder `out`.

    Args:
        model: A text model or a fusion: a folder or Hub id. A fusion's towers go to its host.
        out: The folder to create. It appears only once it is complete.
        towers: A checkpoint with Muse Spark's towers, to copy them from. Without it or an encoder, they start random.
            Layers that project to another width start random either way.
        vision: False for no such tower, or fields of `MuseSparkVisionConfig` and `projector_hidden_size`.
        audio: False for no such tower, or fields of `MuseSparkAudioConfig`.
        vision_encoder: In place of those towers: DINOv2, ViT, CLIP or SigLIP, or a model that holds such an encoder.
        audio_encoder: Likewise, Whisper or wav2vec2.
        image_tokens: How many tokens stand for a picture from `vision_encoder`: a square number, by default 64.
    """
    out, source = require_new(out), Source(model)
    named = {sense: x for sense, x in (("vision", vision_encoder), ("audio", audio_encoder)) if x is not None}
    wishes = {"vision": vision, "audio": audio}
    if image_tokens is not None and vision_encoder is None:
        raise InputError("--image-tokens is for --vision-encoder, and there is none.")
    if named and (
        towers is not None or any(isinstance(x, dict) or (key in named and not x) for key, x in wishes.items())
    ):
        raise InputError("An encoder takes the place of Muse Spark's towers, so leave out the options for those.")
    if named:
        attachment = Attachment(source, Encoders({sense: Source(x) for sense, x in named.items()}, image_tokens))
    else:
        with blaming("The towers"):
            attachment = Attachment(source, MuseTowers(None if towers is None else Source(towers), vision, audio))
    if not named and towers is None:
        note(
            f"Adding random towers of {attachment.added:,} parameters to {attachment.reader.model.num_parameters():,}. "
            "They must learn from nothing: --vision-encoder and --audio-encoder take pretrained ones."
        )
    return attachment.write(out, attachment.tensors())


class Attachment:
    """The model that `towers` make of `source`: its config, its processor and its tensors."""

    def __init__(self, source: Source, towers: Encoders | MuseTowers) -> None:
        self.source, self.towers, text = source, towers, host_of(source.config)
        if text.get_text_config() is not text or source.fields.get("quantization_config"):
            problem = "is quantised" if text.get_text_config() is text else "has towers already"
            raise InputError(f"{source.name} {problem}.")
        if any(seam.is_whole and seam.after_layer is not None for seam in seams_of(source.config)):
            raise InputError(
                "A whole donor that writes needs a stitch for media. Attach towers to the host, and fuse that."
            )
        tokenizer, processor_type = source.tokenizer(), processor_class(towers.config_class.model_type)
        markers = {kind: getattr(processor_type, f"{kind}_token") for kind in ("image", "video", "audio")}
        tokenizer.add_tokens([*markers.values(), *processor_type.other_tokens], special_tokens=True)
        template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        tokenizer.chat_template, tokenizer.pad_token = (
            WITH_MARKERS + template,
            tokenizer.pad_token or tokenizer.eos_token,
        )

        self.reader, grown = Reader(source), copy.deepcopy(text)
        grown.vocab_size = max(text.vocab_size, len(tokenizer))
        with blaming("The towers"):
            config: Any = towers.config_class(
                text_config=grown,
                **towers.fields,
                **{f"{kind}_token_id": tokenizer.convert_tokens_to_ids(marker) for kind, marker in markers.items()},
                head=check_text_model(source.name, text),
                media_scale=_embedding_rms(self.reader),
                dtype=source.config.dtype or "float32",
            )
            self.processor = towers.processor(tokenizer, config)
            self.omni = on_meta(language_model_class(config), config)  # of which only the towers are kept
        self.omni.model.language_model = self.omni.lm_head = nn.Identity()
        self.omni.all_tied_weights_keys, self.added = {}, self.omni.num_parameters()
        if text is not source.config:
            config = OblivionConfig.from_dict(source.config.to_dict() | {"host_config": config})
        elif isinstance(towers, Encoders):
            config.origins = {
                role: {"name": x.credit, "revision": x.revision, "fingerprint": remember(x)}
                for role, x in ({"text": source} | towers.sources).items()
            }
        ours = getattr(source.config, "parents", {source.credit: source.revision} if text is source.config else {})
        config.parents = ours | {x.credit: x.revision for x in towers.sources.values()}
        self.model = on_meta(language_model_class(config), config)
        self.layout = layout_of(self.model)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each one, as it is stored. The same call always gives the same."""
        for name, tensor in self.towers.weights(self.omni, self.processor).items():
            adopt_weight(self.omni, name, tensor)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            added = initialise_rest(self.omni).state_dict()
        text, host = getattr(self.reader.model, "host", self.reader.model), "host." * hasattr(self.model, "host")
        names = {name: _new_name(text, name, host) for name in self.reader.stored()}
        self.reader.shards(names)
        with progress("Reading weights", len(names)) as advance:
            for name, tensor in self.reader.read(names):
                yield names[name], _grown(tensor, self.layout[names[name]])
                advance(1)
        yield from ((host + name, x.to(self.layout[host + name].dtype)) for name, x in added.items())

    def write(self, out: Path, tensors: Iterable[tuple[str, Tensor]]) -> Path:
        """The new folder."""
        require_space(out, sum(x.nbytes for x in self.layout.values()))
        with new_folder(out) as folder:
            writer = ShardWriter(folder)
            for name, tensor in tensors:
                writer.add(name, tensor)
            writer.finish()
            self.source.save_companions(folder)
            self.processor.save_pretrained(folder)
            copy_calibration(self.source, folder)
            save_config(self.model, folder)
        return out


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
