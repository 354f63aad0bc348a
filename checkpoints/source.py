"""A checkpoint to read from: a folder, a Hub repository or a loaded model. Every command opens its models with this.

A PEFT adapter or a GGUF file is first turned into a plain checkpoint in a temporary folder, by converting.py.

Files are fetched only when they are asked for, and the code that a checkpoint carries is never run. A fusion is a host,
a whole model whose tokenizer and processor it keeps, joined by named seams to layers of other models. A gate is the
number that scales what one seam does.
"""

import copy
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

from ..base_chat import stop_token_ids
from ..base_errors import InputError, as_input_error, summarize_error
from ..base_families import build_config
from ..configuration_step3p5 import Step3p5Config
from ..utils.console import note
from ..utils.files import PathLike, read_json, require_space
from ..utils.models import host_of, seams_of
from .converting import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    apply_adapter,
    is_peft_model,
    load_whole,
    merge_adapter,
    read_gguf,
    widen,
)
from .quantizing import check_quantize

# A folder, a Hub id, a GGUF file, a loaded model, or a loaded model with its tokenizer or processor. A folder or a Hub
# repository may hold a PEFT adapter, and a loaded model may be a `PeftModel`.
ModelLike: TypeAlias = PathLike | PreTrainedModel | tuple[PreTrainedModel, PreTrainedTokenizerBase | ProcessorMixin]

DTYPES = ("float32", "bfloat16", "float16")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
GGUF_SUFFIX = ".gguf"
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
        quantize: "8bit" or "4bit", if `load_model` is to quantise it for running.

    Attributes:
        name: The folder's path or the Hub id from which its files are read.
        folder: The local folder, or None for a Hub repository. For a converted model it is a temporary one.
        revision: The commit, if it came from the Hub.
        credit: The name under which to publish it: the Hub id, or the folder's name without the path to it.
        location: The name under which to find it again on this machine.
        loaded: The model itself, if one was given. `folder` is then a temporary one.
        fields: The contents of config.json.
    """

    def __init__(
        self,
        name: ModelLike,
        revision: str | None = None,
        *,
        device: str | None = None,
        dtype: str | None = None,
        quantize: str | None = None,
    ) -> None:
        if dtype is not None and dtype not in DTYPES:
            raise InputError(f"dtype should be one of {', '.join(DTYPES)}, not {dtype!r}.")
        _require_usable(device)
        check_quantize(quantize)
        self.device = device
        self.dtype = dtype
        self.quantize = quantize
        self.loaded: PreTrainedModel | None = None
        self._scratch_folders: list[tempfile.TemporaryDirectory[str]] = []
        if not isinstance(name, str | os.PathLike):
            name = self._stage_loaded_model(name)

        path = Path(name).expanduser()
        is_gguf = path.is_file() and path.suffix.lower() == GGUF_SUFFIX
        if path.is_file() and not is_gguf:
            raise InputError(f"{name} is a file. A model is a folder, a Hub id or a GGUF file.")
        is_local = is_gguf or path.is_dir()
        self.folder = path if path.is_dir() else None
        self.name = str(path if is_local else name)
        self.revision = None if is_local else revision
        self.credit = path.resolve().name if is_local else self.name
        self.location = str(path.resolve()) if is_local else self.name
        if is_gguf:
            self._stage_gguf(path)
        config_file = self.find(CONFIG_NAME)
        if config_file is None:
            self._stage_adapter()
            config_file = self.require(CONFIG_NAME)
        # Transformers saves infinities as {"__float__": "Infinity"}, which this turns back into floats.
        self.fields: dict[str, Any] = PreTrainedConfig._decode_special_floats(read_json(config_file))
        if not self.folder:
            self.revision = config_file.parent.name  # the Hub's cache names each snapshot after its commit
        if quantize and self.fields.get("quantization_config"):
            raise InputError(f"{self.credit} is quantised already. Leave out --quantize.")

    def open_other(self, name: ModelLike, revision: str | None = None) -> "Source":
        """Another checkpoint, which is to be loaded on the same device and in the same precision as this one."""
        other = Source(name, revision, device=self.device, dtype=self.dtype)
        other.quantize = self.quantize  # set afterwards, since a quantised parent is welcome: it gets widened
        return other

    # Models in other forms

    def widened(self) -> "Source":
        """This checkpoint or, if it is quantised, a full-precision copy of it with the same credit and location."""
        if not self.fields.get("quantization_config"):
            return self
        model = widen(self.name, self.revision, self.config)
        note(f"{self.credit} is quantised. Its weights were widened, and keep the errors of their rounding.")
        folder = self._save_converted(model)
        self.save_companions(folder)
        wide = self.open_other(folder)
        wide._scratch_folders = self._scratch_folders
        wide.credit = self.credit
        wide.location = self.location
        wide.revision = self.revision
        return wide

    def _stage_gguf(self, path: Path) -> None:
        model, tokenizer = read_gguf(path)
        note(f"{self.credit} is a GGUF file. Its weights were widened, and keep the errors of any rounding.")
        self.folder = self._save_converted(model)
        self.name = str(self.folder)
        tokenizer.save_pretrained(self.folder)

    def _stage_adapter(self) -> None:
        """If this is a PEFT adapter, merge it into its base model. Its own tokenizer, if it has one, is kept."""
        adapter_config = self.find(ADAPTER_CONFIG)
        if adapter_config is None:
            self._refuse_folder_of_gguf()
            return
        if not self.folder:
            self.revision = adapter_config.parent.name
        if not self.find(ADAPTER_WEIGHTS, needed=True):
            raise InputError(f"The adapter {self.name} has no {ADAPTER_WEIGHTS}. Pickled weights are never loaded.")
        base = self._adapter_base(read_json(adapter_config))
        base_model = load_whole(base.name, base.config, revision=base.revision, use_safetensors=True)
        merged = merge_adapter(apply_adapter(base_model, adapter_config.parent, self.name), self.name)
        note(f"{self.credit} is an adapter, and was merged into {base.credit}.")

        folder = self._save_converted(merged)
        base.save_companions(folder)
        if self._has_any(TOKENIZER_FILES):
            with as_input_error(self.name):
                tokenizer = AutoTokenizer.from_pretrained(
                    self.name, revision=self.revision, trust_remote_code=False, config=base.config
                )
            tokenizer.save_pretrained(folder)
        self.folder = folder
        self.name = str(folder)

    def _adapter_base(self, adapter_fields: dict[str, Any]) -> "Source":
        base_name = adapter_fields.get("base_model_name_or_path")
        if not base_name or not isinstance(base_name, str):
            raise InputError(f"The adapter {self.name} names no base_model_name_or_path in its {ADAPTER_CONFIG}.")
        if base_name == self.name or str(Path(base_name).expanduser().resolve()) == self.location:
            raise InputError(f"The adapter {self.name} names itself as its base model, in its {ADAPTER_CONFIG}.")
        try:
            return Source(base_name, adapter_fields.get("revision")).widened()
        except InputError as error:
            raise InputError(f"The adapter {self.name} needs its base model. {error}") from None

    def _refuse_folder_of_gguf(self) -> None:
        gguf_files = sorted(self.folder.glob(f"*{GGUF_SUFFIX}")) if self.folder else []
        if gguf_files:
            raise InputError(f"{self.name} holds GGUF files and no {CONFIG_NAME}. Name one, such as {gguf_files[0]}.")

    def _save_converted(self, model: PreTrainedModel) -> Path:
        folder = self._temporary_folder(Path(self.credit).name)
        require_space(folder, model.get_memory_footprint())
        model.save_pretrained(folder)
        return folder

    def _temporary_folder(self, name: str) -> Path:
        """The path for a new folder, which is deleted when this object is."""
        scratch = tempfile.TemporaryDirectory(prefix="oblivion-")
        self._scratch_folders.append(scratch)
        return Path(scratch.name, name)

    def _stage_loaded_model(self, given: object) -> Path:
        """Save all but the weights of a loaded model to a temporary folder. `shard_of` adds those when needed."""
        model, tokenizer = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        suffix = ""
        if is_peft_model(model):
            model = merge_adapter(copy.deepcopy(model), "that was given")  # the caller's model is not ours to change
            suffix = "-adapted"  # it must not be credited as its base
        is_tokenizer = isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin | None)
        if not isinstance(model, PreTrainedModel) or not is_tokenizer:
            raise InputError(
                "A model is a folder, a Hub id, a Transformers model, or a pair of that and its tokenizer or "
                f"processor, not a {type(model).__name__}."
            )
        self.loaded = model
        model_name = Path(model.name_or_path).name or model.config.model_type
        folder = self._temporary_folder(model_name + suffix)
        model.config.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        elif model.name_or_path:
            Source(model.name_or_path).save_companions(folder)
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
        return folder

    # Where it runs

    @property
    def on_gpu(self) -> bool:
        """Whether it is to run on a CUDA card."""
        if self.device:
            return torch.device(self.device).type == "cuda"
        return torch.cuda.is_available()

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

    @cached_property
    def shared_tokenizer(self) -> PreTrainedTokenizerBase:
        """The same, loaded once, for callers that do not change it and use it in one thread."""
        return self.tokenizer()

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
        if self._has_any(TOKENIZER_FILES):
            tokenizer = self.shared_tokenizer
            if self.config.model_type == "rnj1":
                _mend_rnj1(generation, tokenizer)
            _complete_stop_tokens(generation, tokenizer)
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


def _complete_stop_tokens(generation: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Many checkpoints leave out the token with which their chat template ends a turn, and Qwen3-Omni names none."""
    stop_ids = stop_token_ids(tokenizer, generation)
    if not stop_ids or generation.eos_token_id == stop_ids:
        return
    generation.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids
    generation._from_model_config = False  # or loading would take the config's ids again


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
