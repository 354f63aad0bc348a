"""A published checkpoint, in a folder or on the Hub, whose files are fetched only when asked for."""

import hashlib
import json
import math
import os
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..base_errors import InputError, blaming, brief
from ..base_families import build_config
from ..base_parts import find
from ..utils.files import read_json
from ..utils.models import host_of, seams_of

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
DTYPES = ("float32", "bfloat16", "float16")
VIDEO_FILE = "video_preprocessor_config.json"


def _mend_rnj1(generation: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """The published files carry Gemma's special ids, which are ordinary tokens here, and a cache that is no more."""
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        stated = getattr(generation, name)
        if not set(stated if isinstance(stated, list) else [stated]) <= special:
            setattr(generation, name, getattr(tokenizer, name))
    if generation.cache_implementation == "hybrid":
        generation.cache_implementation = None
    generation._from_model_config = False  # or loading would take the config's ids again


def processor_class(model_type: str) -> Any:
    """Our processor for a model type, or None. It is imported only now, because it needs the `media` extra."""
    try:
        if model_type in ("oblivion_muse_spark", "muse_glimmer"):
            from ..processing_muse_spark import MuseSparkProcessor

            return MuseSparkProcessor
        if model_type == "oblivion_qwen3_omni":
            from ..processing_qwen3_omni import Qwen3OmniProcessor

            return Qwen3OmniProcessor
        if model_type == "oblivion_attached":
            from ..processing_attached import AttachedProcessor

            return AttachedProcessor
    except ImportError as error:
        raise InputError(f"Media needs the `media` extra: {brief(error, 200)}") from None
    return None


def tensor_places(file: BinaryIO) -> tuple[int, dict[str, list[int]]]:
    """Where the tensors of a safetensors file begin, and from there where each begins and ends."""
    length = int.from_bytes(file.read(8), "little")
    return 8 + length, {key: x["data_offsets"] for key, x in json.loads(file.read(length)).items() if key[:2] != "__"}


class Source:
    """`name` is a folder, a Hub id or a loaded model. A Hub repository is pinned to the commit of its config.

    `device` and `dtype` say how it is to be loaded.
    """

    def __init__(
        self, name: Any, revision: str | None = None, *, device: str | None = None, dtype: str | None = None
    ) -> None:
        self.device, self.dtype, self.loaded = device, dtype, None
        if dtype not in (None, *DTYPES):
            raise InputError(f"dtype should be one of {', '.join(DTYPES)}, not {dtype!r}.")
        try:
            torch.empty(0, device=device or "cpu")
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"The device {device!r} cannot be used: {brief(error, 120)}") from None
        if not isinstance(name, str | os.PathLike):
            name = self._set_down(*(name if isinstance(name, tuple) and len(name) == 2 else (name, None)))
        folder = Path(name).expanduser()
        self.folder = folder if folder.is_dir() else None
        self.name, self.revision = (str(folder), None) if self.folder else (str(name), revision)
        if folder.is_file():
            raise InputError(f"{name} is a file. A model is a folder or a Hub id.")
        config_file = self.require(CONFIG_NAME)
        self.fields = PreTrainedConfig._decode_special_floats(read_json(config_file))
        if not self.folder:
            self.revision = config_file.parent.name

    def _set_down(self, model: PreTrainedModel, tokenizer: Any) -> Path:
        """A temporary folder for a loaded model. Its weights follow only if something asks for them."""
        if not isinstance(model, PreTrainedModel) or not isinstance(
            tokenizer, PreTrainedTokenizerBase | ProcessorMixin | None
        ):
            raise InputError(
                "A model is a folder, a Hub id, a Transformers model, or a pair of that and its tokenizer or "
                f"processor, not a {type(model).__name__}."
            )
        self.loaded, self.scratch = model, tempfile.TemporaryDirectory(prefix="oblivion-")
        folder = Path(self.scratch.name, Path(model.name_or_path).name or model.config.model_type)
        model.config.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        elif model.name_or_path:
            Source(model.name_or_path).save_companions(folder)
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
        return folder

    @property
    def on_gpu(self) -> bool:
        """Whether it is to run on a CUDA card."""
        return torch.device(self.device).type == "cuda" if self.device else torch.cuda.is_available()

    def with_gates(self, gates: float | dict[str, float] | None) -> Self:
        """Set one gate for all seams, or gates by name, in place of the config's."""
        seams = {seam.name: seam for seam in seams_of(self.config)}
        given = {} if gates is None else gates if isinstance(gates, dict) else dict.fromkeys(seams or ["any"], gates)
        for name, gate in given.items():
            if name not in seams or not isinstance(gate, int | float) or not math.isfinite(gate):
                raise InputError(f"A gate is a number, for one of this model's seams: {list(seams)}. Not {gates}.")
            seams[name].gate = float(gate)
        if given and self.loaded is not None:  # the caller's model is not ours to change, so a copy is loaded
            self.fetch_weights()
            self.loaded = None
        return self

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the ends of every tensor, which any training changes. It reads little, however large the model."""
        digest = hashlib.sha256()
        for shard in self.fetch_weights():
            with self.require(shard).open("rb") as file:
                start, tensors = tensor_places(file)
                for name, (first, end) in sorted(tensors.items()):
                    for at in (first, max(first, end - 256)):
                        file.seek(start + at)
                        digest.update(name.encode() + file.read(min(256, end - first)))
        return digest.hexdigest()[:32]

    @property
    def credit(self) -> str:
        """The name under which to publish it: a folder's is without the path to it."""
        return self.folder.resolve().name if self.folder else self.name

    @property
    def location(self) -> str:
        """The name under which to find it again on this machine."""
        return str(self.folder.resolve()) if self.folder else self.name

    def find(self, filename: str, *, needed: bool = False) -> Path | None:
        """The file, downloaded if need be, or None if the checkpoint has no such file.

        Offline, a repository has what its cache has, unless the file is `needed`: then that is an error.
        """
        if self.folder:
            return self.folder / filename if (self.folder / filename).is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except GatedRepoError:
            problem = "is gated. Accept its terms on the Hub, then run `hf auth login`"
        except RevisionNotFoundError:
            problem = f"has no revision {self.revision!r}"
        except (RepositoryNotFoundError, HFValidationError):
            problem = "is neither a folder nor a model on the Hub. If it is private, run `hf auth login`"
        except LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, HfHubHTTPError):  # a Hub that fails has not said that the file is missing
                if error.__cause__.response.status_code == 404:  # as a mirror says it
                    return None
                raise InputError(f"The Hub failed on {self.name}. Try again: {brief(error.__cause__, 160)}") from None
            if not needed:
                return None
            problem = f"is not a folder, and its {filename} is neither cached nor within reach on the Hub"
            problem += f" ({brief(error.__cause__, 120)})" if error.__cause__ else ""
        except EntryNotFoundError:
            return None
        except HfHubHTTPError as error:
            problem = f"is not a folder, and the Hub refused it: {brief(error, 200)}"
        raise InputError(f"{self.name} {problem}.")

    def require(self, filename: str) -> Path:
        """The file, downloaded if need be."""
        if (path := self.find(filename, needed=True)) is None:
            raise InputError(f"{self.name} has no {filename}.")
        return path

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config, read by the installed classes and never by the checkpoint's own code."""
        fields = self.fields
        if fields.get("model_type") == "step3p5":
            with suppress(InputError):  # it has no weights
                fields = find("Step3p5Config").completed(fields, lambda: self.shard_of)
        with blaming(self.name):
            return build_config(fields)

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """The file that holds each tensor. For a sharded checkpoint this fetches the index alone."""
        if self.loaded is not None:
            self.loaded.save_pretrained(self.folder)
        if index := self.find(SAFE_WEIGHTS_INDEX_NAME):
            shard_of = read_json(index).get("weight_map")
            if not isinstance(shard_of, dict) or any(Path(str(name)).name != name for name in shard_of.values()):
                raise InputError(f"{index} needs a weight_map that names files in its own folder.")
            return shard_of
        if not self.find(SAFE_WEIGHTS_NAME, needed=True):
            hint = "Pickled weights (.bin) are never loaded."
            if self.folder and any(self.folder.glob("shard-*.safetensors")):
                hint = "It has only the parts that ranks saved. Load it with `from_pretrained`, and save it again."
            elif self.fields.get("model_type") == "oblivion":
                hint = "Make them with `oblivion fuse RECIPE OUT`."
            raise InputError(f"{self.name} has no safetensors weights. {hint}")
        with self.open(SAFE_WEIGHTS_NAME) as shard:
            return dict.fromkeys(shard.keys(), SAFE_WEIGHTS_NAME)

    def open(self, shard: str) -> Any:
        """One safetensors file, opened for reading."""
        path = self.require(shard)
        try:
            return safe_open(path, "pt")
        except SafetensorError as error:
            raise InputError(f"{path} is cut off or damaged ({brief(error)}). Fetch it again.") from None

    def fetch_weights(self) -> list[str]:
        """Fetch every shard and check that it is whole. Returns their names."""
        shards = sorted(set(self.shard_of.values()))
        for shard in shards:
            self.open(shard)
        return shards

    def weight_bytes(self) -> int:
        """The size of the shards."""
        return sum(self.require(shard).stat().st_size for shard in set(self.shard_of.values()))

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer, which must exist: Transformers would make up an empty one."""
        if not any(map(self.find, TOKENIZER_FILES)):
            raise InputError(f"{self.name} has no tokenizer files.")
        tokenizer = self._load(AutoTokenizer)
        if not tokenizer.chat_template and (path := self.find("chat_template.json")):  # as older processors keep it
            tokenizer.chat_template = read_json(path).get("chat_template")
        return tokenizer

    def processor(self) -> ProcessorMixin | None:
        """Our processor for this model, with the checkpoint's settings, or None if we have none for it."""
        own = processor_class(host_of(self.config).model_type)
        if own is None or not any(map(self.find, TOKENIZER_FILES)):
            return None
        if host_of(self.config).model_type == "oblivion_attached":  # its parts may be of any class
            return self._load(own)
        # Older checkpoints keep the settings in files of their own, and the template in JSON.
        found = {
            name: read_json(path)
            for name in (*PROCESSOR_FILES, VIDEO_FILE, "chat_template.json")
            if (path := self.find(name))
        }
        settings, shared = found.get(PROCESSOR_FILES[0], {}), found.get(PROCESSOR_FILES[1], {})
        processor = own(
            tokenizer=self.tokenizer(), chat_template=found.get("chat_template.json", {}).get("chat_template")
        )
        for name in ("image_processor", "video_processor", "feature_extractor"):
            fields = settings.get(name) or (found.get(VIDEO_FILE) if name == "video_processor" else None) or shared
            if name in settings or f"{name}_type" in fields:
                fields = {key: value for key, value in fields.items() if key not in ("auto_map", "processor_class")}
                with blaming(self.name):
                    setattr(processor, name, type(getattr(processor, name)).from_dict(fields))
        return processor

    def stock_processor(self) -> ProcessorMixin:
        """The processor of one of Transformers' own models."""
        if not any(map(self.find, PROCESSOR_FILES)):
            raise InputError(f"{self.name} has no processor files, so it cannot read media.")
        processor_class("oblivion_muse_spark")  # which says so if the `media` extra is missing
        return self._load(AutoProcessor)

    def preprocessor(self, auto_class: Any) -> Any:
        """An encoder's image processor or feature extractor."""
        if not any(map(self.find, PROCESSOR_FILES)):
            raise InputError(f"{self.name} has no {PROCESSOR_FILES[1]}, which says how to prepare its input.")
        with blaming(self.name):
            return auto_class.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)

    def save_companions(self, folder: Path) -> None:
        """Write the generation settings, and the tokenizer or processor, into `folder`, as far as there are any.

        They are saved afresh, not copied, so that they name their own classes and need no model type to load.
        """
        if host_of(self.config).model_type in ("oblivion_muse_spark", "oblivion_qwen3_omni", "oblivion_attached"):
            if processor := self.processor():
                processor.save_pretrained(folder)
        elif any(map(self.find, PROCESSOR_FILES)):
            self._load(AutoProcessor).save_pretrained(folder)
        elif any(map(self.find, TOKENIZER_FILES)):
            self.tokenizer().save_pretrained(folder)
        # `save_pretrained` rejects some published settings.
        self.generation_config().to_json_file(folder / GENERATION_CONFIG_NAME)

    def generation_config(self) -> GenerationConfig:
        """The settings for `generate`."""
        if path := self.find(GENERATION_CONFIG_NAME):
            generation = GenerationConfig.from_dict(read_json(path))
        else:
            generation = GenerationConfig.from_model_config(self.config)
        if self.config.model_type == "rnj1" and any(map(self.find, TOKENIZER_FILES)):
            _mend_rnj1(generation, self.tokenizer())
        if generation.eos_token_id is None and any(map(self.find, TOKENIZER_FILES)):  # as Qwen3-Omni is published
            generation.eos_token_id, generation._from_model_config = self.tokenizer().eos_token_id, False
        return generation

    def _load(self, auto_class: Any) -> Any:
        # A stock processor would read the config again for its tokenizer, and warn that it does not know a fusion.
        parts = (
            {"tokenizer": self._load(AutoTokenizer)} if auto_class is AutoProcessor and seams_of(self.config) else {}
        )
        with blaming(self.name):
            try:
                return auto_class.from_pretrained(
                    self.name, revision=self.revision, trust_remote_code=False, config=self.config, **parts
                )
            except ImportError as error:
                raise InputError(f"The processor of {self.name} needs the `media` extra: {brief(error, 200)}") from None
