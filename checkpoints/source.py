"""A checkpoint to read from: a folder, a Hub repository or a loaded model. Every command opens its models with this.

Files are fetched only when they are asked for, and the code that a checkpoint carries is never run. A fusion is a host,
a whole model whose tokenizer and processor it keeps, joined by named seams to layers of other models. A gate is the
number that scales what one seam does.
"""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias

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
    BaseImageProcessor,
    FeatureExtractionMixin,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..base_errors import InputError, as_input_error, summarize_error
from ..base_families import build_config
from ..configuration_step3p5 import Step3p5Config
from ..utils.files import PathLike, read_json
from ..utils.models import host_of, seams_of

# A folder, a Hub id, a loaded model, or a loaded model with its tokenizer or processor.
ModelLike: TypeAlias = PathLike | PreTrainedModel | tuple[PreTrainedModel, PreTrainedTokenizerBase | ProcessorMixin]

DTYPES = ("float32", "bfloat16", "float16")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
PROCESSOR_FILE = "processor_config.json"
# Older versions of Transformers saved a processor's settings and chat template in these.
PREPROCESSOR_FILE = "preprocessor_config.json"
VIDEO_PREPROCESSOR_FILE = "video_preprocessor_config.json"
JSON_TEMPLATE_FILE = "chat_template.json"
PROCESSOR_FILES = (PROCESSOR_FILE, PREPROCESSOR_FILE)
OUR_MEDIA_MODEL_TYPES = ("oblivion_muse_spark", "oblivion_qwen3_omni", "oblivion_attached")
FINGERPRINT_BYTES = 256  # read from each end of each tensor
HEADER_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header


class Source:
    """One checkpoint. A Hub repository is pinned to the commit from which its config came.

    Args:
        revision: A Hub branch, tag or commit.
        device: Where `load_model` is to put the model.
        dtype: The dtype in which `load_model` is to load it, by name.

    Attributes:
        name: The folder's path or the Hub id.
        folder: The local folder, or None for a Hub repository.
        loaded: The model itself, if one was given. `folder` is then a temporary one.
        fields: The contents of config.json.
    """

    def __init__(
        self, name: ModelLike, revision: str | None = None, *, device: str | None = None, dtype: str | None = None
    ) -> None:
        if dtype is not None and dtype not in DTYPES:
            raise InputError(f"dtype should be one of {', '.join(DTYPES)}, not {dtype!r}.")
        _require_usable(device)
        self.device = device
        self.dtype = dtype
        self.loaded: PreTrainedModel | None = None
        if not isinstance(name, str | os.PathLike):
            name = self._stage_loaded_model(name)

        path = Path(name).expanduser()
        if path.is_file():
            raise InputError(f"{name} is a file. A model is a folder or a Hub id.")
        self.folder = path if path.is_dir() else None
        self.name = str(self.folder or name)
        self.revision = None if self.folder else revision
        config_file = self.require(CONFIG_NAME)
        # Transformers saves infinities as {"__float__": "Infinity"}, which this turns back into floats.
        self.fields: dict[str, Any] = PreTrainedConfig._decode_special_floats(read_json(config_file))
        if not self.folder:
            self.revision = config_file.parent.name  # the Hub's cache names each snapshot after its commit

    def _stage_loaded_model(self, given: object) -> Path:
        """Save all but the weights of a loaded model to a temporary folder. `shard_of` adds those when needed."""
        model, tokenizer = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        is_tokenizer = isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin | None)
        if not isinstance(model, PreTrainedModel) or not is_tokenizer:
            raise InputError(
                "A model is a folder, a Hub id, a Transformers model, or a pair of that and its tokenizer or "
                f"processor, not a {type(model).__name__}."
            )
        self.loaded = model
        self._scratch = tempfile.TemporaryDirectory(prefix="oblivion-")  # deleted when this object is
        folder = Path(self._scratch.name, Path(model.name_or_path).name or model.config.model_type)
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
        if self.device:
            return torch.device(self.device).type == "cuda"
        return torch.cuda.is_available()

    @property
    def credit(self) -> str:
        """The name under which to publish it: the Hub id, or the folder's name without the path to it."""
        return self.folder.resolve().name if self.folder else self.name

    @property
    def location(self) -> str:
        """The name under which to find it again on this machine."""
        return str(self.folder.resolve()) if self.folder else self.name

    # Files

    def find(self, filename: str, *, needed: bool = False) -> Path | None:
        """The file, downloaded if need be, or None if the checkpoint has no such file.

        Offline, a file that is not in the cache counts as absent. If it is `needed`, that is an error instead.
        """
        if self.folder:
            path = self.folder / filename
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except GatedRepoError:
            problem = "is gated. Accept its terms on the Hub, then run `hf auth login`"
        except RevisionNotFoundError:
            problem = f"has no revision {self.revision!r}"
        except (RepositoryNotFoundError, HFValidationError):
            problem = "is neither a folder nor a model on the Hub. If it is private, run `hf auth login`"
        except LocalEntryNotFoundError as error:  # the file is not cached, and asking the Hub failed
            cause = error.__cause__
            if isinstance(cause, HfHubHTTPError):
                if cause.response.status_code == 404:  # this is how a mirror of the Hub reports a missing file
                    return None
                raise InputError(f"The Hub failed on {self.name}. Try again: {summarize_error(cause, 160)}") from None
            if not needed:
                return None
            problem = f"is not a folder, and its {filename} is neither cached nor within reach on the Hub"
            if cause:
                problem += f" ({summarize_error(cause, 120)})"
        except EntryNotFoundError:
            return None
        except HfHubHTTPError as error:
            problem = f"is not a folder, and the Hub refused it: {summarize_error(error, 200)}"
        raise InputError(f"{self.name} {problem}.")

    def require(self, filename: str) -> Path:
        """The file, downloaded if need be."""
        path = self.find(filename, needed=True)
        if path is None:
            raise InputError(f"{self.name} has no {filename}.")
        return path

    def _has_any(self, filenames: Iterable[str]) -> bool:
        return any(self.find(filename) for filename in filenames)

    def _read_optional_json(self, filename: str) -> dict[str, Any]:
        path = self.find(filename)
        return read_json(path) if path else {}

    # The config

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config, read by the installed classes and never by the checkpoint's own code."""
        fields = self.fields
        if fields.get("model_type") == "step3p5":  # a config may not say which layers have experts. The tensors do
            with suppress(InputError):  # a config without weights stays as it is
                fields = Step3p5Config.fill_in_moe_layers(fields, lambda: self.shard_of)
        with as_input_error(self.name):
            return build_config(fields)

    def with_gates(self, gates: float | dict[str, float] | None) -> Self:
        """Set one gate for all seams, or gates by the seams' names, in place of those in the config."""
        seams = {seam.name: seam for seam in seams_of(self.config)}
        if gates is None:
            return self
        problem = f"A gate is a number, for one of this model's seams: {list(seams)}. Not {gates}."
        if not isinstance(gates, dict):
            if not seams:
                raise InputError(problem)
            gates = dict.fromkeys(seams, gates)
        for name, gate in gates.items():
            if name not in seams or not isinstance(gate, int | float) or not math.isfinite(gate):
                raise InputError(problem)
            seams[name].gate = float(gate)
        if gates and self.loaded is not None:
            # The caller's model is not ours to change. Its weights are saved now, so that a copy is loaded later.
            self.fetch_weights()
            self.loaded = None
        return self

    # The weights

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """The name of the file that holds each tensor. For a sharded checkpoint this fetches only the index."""
        if self.loaded is not None:
            self.loaded.save_pretrained(self.folder)
        index = self.find(SAFE_WEIGHTS_INDEX_NAME)
        if index:
            return _read_weight_map(index)
        if not self.find(SAFE_WEIGHTS_NAME, needed=True):
            raise InputError(f"{self.name} has no safetensors weights. {self._missing_weights_hint()}")
        with self.open(SAFE_WEIGHTS_NAME) as shard:
            return dict.fromkeys(shard.keys(), SAFE_WEIGHTS_NAME)

    def _missing_weights_hint(self) -> str:
        if self.folder and any(self.folder.glob("shard-*.safetensors")):
            return "It has only the parts that ranks saved. Load it with `from_pretrained`, and save it again."
        if self.fields.get("model_type") == "oblivion":
            return "Make them with `oblivion fuse RECIPE OUT`."
        return "Pickled weights (.bin) are never loaded."

    def open(self, shard: str) -> safe_open:
        """One safetensors file, opened for reading."""
        path = self.require(shard)
        try:
            return safe_open(path, "pt")
        except SafetensorError as error:
            raise InputError(f"{path} is cut off or damaged ({summarize_error(error)}). Fetch it again.") from None

    def fetch_weights(self) -> list[str]:
        """Fetch every shard and check that it is whole. Returns their names."""
        shards = sorted(set(self.shard_of.values()))
        for shard in shards:
            self.open(shard)
        return shards

    def weight_bytes(self) -> int:
        """The total size of the shards."""
        return sum(self.require(shard).stat().st_size for shard in set(self.shard_of.values()))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of both ends of every tensor. Any training changes it, and it reads little of even a large model.

        Saved fusions know their local parents by this, so it must stay the same from release to release.
        """
        digest = hashlib.sha256()
        for shard in self.fetch_weights():
            with self.require(shard).open("rb") as file:
                for name, byte_range in sorted(tensor_byte_ranges(file).items()):
                    for end in (byte_range[:FINGERPRINT_BYTES], byte_range[-FINGERPRINT_BYTES:]):
                        file.seek(end.start)
                        digest.update(name.encode() + file.read(len(end)))
        return digest.hexdigest()[:32]

    # The companions of the weights: the tokenizer or processor, and the generation settings

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer. Its files must exist, since Transformers would make up an empty one."""
        if not self._has_any(TOKENIZER_FILES):
            raise InputError(f"{self.name} has no tokenizer files.")
        tokenizer = self._from_pretrained(AutoTokenizer)
        if not tokenizer.chat_template and self.find(JSON_TEMPLATE_FILE):
            tokenizer.chat_template = self._read_optional_json(JSON_TEMPLATE_FILE).get("chat_template")
        return tokenizer

    def processor(self) -> ProcessorMixin | None:
        """Our processor, with the checkpoint's settings. None if we have none for the model, or it has no tokenizer."""
        model_type = host_of(self.config).model_type
        our_class = processor_class(model_type)
        if our_class is None or not self._has_any(TOKENIZER_FILES):
            return None
        if model_type == "oblivion_attached":  # its parts may be of any class, which only the saved files name
            return self._from_pretrained(our_class)

        chat_template = self._read_optional_json(JSON_TEMPLATE_FILE).get("chat_template")
        processor = our_class(tokenizer=self.tokenizer(), chat_template=chat_template)
        for attribute, settings in self._preprocessor_settings().items():
            with as_input_error(self.name):
                part_class = type(getattr(processor, attribute))
                setattr(processor, attribute, part_class.from_dict(settings))
        return processor

    def _preprocessor_settings(self) -> dict[str, dict[str, Any]]:
        """The saved settings of each part of the processor, by its attribute. A part that has none is left out."""
        sections = self._read_optional_json(PROCESSOR_FILE)
        shared = self._read_optional_json(PREPROCESSOR_FILE)
        older_settings = {
            "image_processor": shared,
            "video_processor": self._read_optional_json(VIDEO_PREPROCESSOR_FILE) or shared,
            "feature_extractor": shared,
        }
        settings_by_attribute = {}
        for attribute, older in older_settings.items():
            settings = dict(sections.get(attribute) or older)
            if attribute in sections or f"{attribute}_type" in settings:
                settings.pop("auto_map", None)  # these two name the publisher's classes
                settings.pop("processor_class", None)
                settings_by_attribute[attribute] = settings
        return settings_by_attribute

    def stock_processor(self) -> ProcessorMixin:
        """The processor of one of Transformers' own models."""
        if not self._has_any(PROCESSOR_FILES):
            raise InputError(f"{self.name} has no processor files, so it cannot read media.")
        processor_class("oblivion_muse_spark")  # only for its clear error if the `media` extra is missing
        return self._from_pretrained(AutoProcessor)

    def preprocessor(self, auto_class: Any) -> BaseImageProcessor | FeatureExtractionMixin:
        """An encoder's preprocessor. `auto_class` is `AutoImageProcessor` or `AutoFeatureExtractor`."""
        if not self._has_any(PROCESSOR_FILES):
            raise InputError(f"{self.name} has no {PREPROCESSOR_FILE}, which says how to prepare its input.")
        with as_input_error(self.name):
            return auto_class.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)

    def generation_config(self) -> GenerationConfig:
        """The settings for `generate`, with the known faults of published checkpoints mended."""
        path = self.find(GENERATION_CONFIG_NAME)
        if path:
            generation = GenerationConfig.from_dict(read_json(path))
        else:
            generation = GenerationConfig.from_model_config(self.config)
        if self.config.model_type == "rnj1" and self._has_any(TOKENIZER_FILES):
            _mend_rnj1(generation, self.tokenizer())
        if generation.eos_token_id is None and self._has_any(TOKENIZER_FILES):  # Qwen3-Omni is published so
            generation.eos_token_id = self.tokenizer().eos_token_id
            generation._from_model_config = False  # or loading would take the config's ids again
        return generation

    def save_companions(self, folder: Path) -> None:
        """Write the generation settings, and the tokenizer or processor if there is one, into `folder`.

        They are saved afresh, not copied, so that they name their own classes and need no model type to load.
        """
        if host_of(self.config).model_type in OUR_MEDIA_MODEL_TYPES:
            processor = self.processor()
            if processor is not None:
                processor.save_pretrained(folder)
        elif self._has_any(PROCESSOR_FILES):
            self._from_pretrained(AutoProcessor).save_pretrained(folder)
        elif self._has_any(TOKENIZER_FILES):
            self.tokenizer().save_pretrained(folder)
        # Not `save_pretrained`, which rejects some published settings.
        self.generation_config().to_json_file(folder / GENERATION_CONFIG_NAME)

    def _from_pretrained(self, loader_class: Any) -> Any:
        """Load a tokenizer or processor with a class that has `from_pretrained`."""
        options = {}
        if loader_class is AutoProcessor and seams_of(self.config):
            # A stock processor would read the config again for its tokenizer, and warn that it does not know a fusion.
            options["tokenizer"] = self._from_pretrained(AutoTokenizer)
        with as_input_error(self.name):
            try:
                return loader_class.from_pretrained(
                    self.name, revision=self.revision, trust_remote_code=False, config=self.config, **options
                )
            except ImportError as error:
                raise InputError(
                    f"The processor of {self.name} needs the `media` extra: {summarize_error(error, 200)}"
                ) from None


def processor_class(model_type: str) -> Any:
    """The class of our processor for a model type, or None. It is imported only now, as it needs the `media` extra."""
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
        raise InputError(f"Media needs the `media` extra: {summarize_error(error, 200)}") from None
    return None


def tensor_byte_ranges(file: BinaryIO) -> dict[str, range]:
    """Where each tensor lies in a safetensors file that has just been opened, in bytes from the start of the file."""
    header_length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
    header = json.loads(file.read(header_length))
    data_start = HEADER_LENGTH_BYTES + header_length
    byte_ranges = {}
    for name, entry in header.items():
        if not name.startswith("__"):  # "__metadata__" is no tensor
            start, end = entry["data_offsets"]
            byte_ranges[name] = range(data_start + start, data_start + end)
    return byte_ranges


def _require_usable(device: str | None) -> None:
    try:
        torch.empty(0, device=device or "cpu")
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {device!r} cannot be used: {summarize_error(error, 120)}") from None


def _read_weight_map(index: Path) -> dict[str, str]:
    """A shard's name must be a bare file name, or an index could make us read or write outside the checkpoint."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(shard)).name != shard for shard in weight_map.values()):
        raise InputError(f"{index} needs a weight_map that names files in its own folder.")
    return weight_map


def _mend_rnj1(generation: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """RNJ-1's published settings name Gemma's special ids, which are ordinary tokens for it, and a removed cache."""
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        stated = getattr(generation, name)
        stated_ids = stated if isinstance(stated, list) else [stated]
        if not special_ids.issuperset(stated_ids):
            setattr(generation, name, getattr(tokenizer, name))
    if generation.cache_implementation == "hybrid":
        generation.cache_implementation = None
    generation._from_model_config = False  # or loading would take the config's ids again
