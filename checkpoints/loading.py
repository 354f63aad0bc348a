"""Loads a checkpoint with the installed classes, and chooses its device and precision. Every command loads with this.

The code that a checkpoint carries is never run.
"""

import copy
import tempfile
import weakref
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import psutil
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
    initialization,
)
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..base_errors import InputError, as_input_error
from ..base_families import language_model_class, own_model_class
from ..base_parts import find_model
from ..base_quantized import prepare_quantized_experts
from ..fast.install import without_replacements
from ..fast.switch import fast_paths_on
from .converting import check_loading_report
from .quantizing import bitsandbytes_config, torchao_config
from .source import ModelLike, Source

if TYPE_CHECKING:
    from ..utils.stock_media import StockProcessor

REGISTERED_MODELS = (
    "OblivionForCausalLM",
    "Rnj1ForCausalLM",
    "MuseSparkForCausalLM",
    "Qwen3OmniForCausalLM",
    "AttachedForCausalLM",
)
# Loading in fp32 needs twice the weights' size in free memory, and this many times their size for work.
WORK_PER_WEIGHT_BYTE = 4
MAX_WORK_BYTES = 8 * 10**9  # for a model that only runs. Training keeps the activations of every layer
MIN_WIDTH_FOR_CPU_BFLOAT16 = 512  # narrower models stay in fp32


def register() -> None:
    """Make the Auto classes load our models with the installed code, in place of each checkpoint's copy.

    Step-3.5's model type is Transformers' own, and stays so. Load that one through `Step3p5ForCausalLM`.
    """
    for name in REGISTERED_MODELS:
        model_class = find_model(name)
        config_class = model_class.config_class
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)
        if config_class.model_type != "rnj1":  # all the others can take pictures
            AutoModelForImageTextToText.register(config_class, model_class, exist_ok=True)


def build_on_meta(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, *, for_gpu: bool = False, **options: object
) -> PreTrainedModel:
    """A model with shapes and dtypes but no weights. `config` is copied, since building a model changes it.

    Only `for_gpu` does it get the modules that run our kernels, which takes a second or more.
    """
    modules = nullcontext() if for_gpu else without_replacements()
    with torch.device("meta"), initialization.meta_device_safe_creation_ops(), modules:
        return model_class._from_config(copy.deepcopy(config), **options)


def temporary_offload_folder() -> tempfile.TemporaryDirectory[str]:
    """A folder for weights that fit nowhere but the disk."""
    return tempfile.TemporaryDirectory(prefix="oblivion-offload-")


def load_model(source: Source, *, offload: bool = True, widen: bool = False, **options: Any) -> PreTrainedModel:
    """The model, on the GPUs if there are any.

    Args:
        offload: Whether what does not fit may go to the CPU and the disk. Training passes False, and then always gets
            a model of its own, even if `source` was made from a loaded one.
        widen: Whether to load in fp32 on a CPU that only emulates bf16, if memory allows. Such a CPU multiplies fp32
            matrices some eight times as fast, which pays for long inputs.
        options: Passed to `from_pretrained`.
    """
    if source.loaded is not None and offload:
        needs_changes = source.device or source.dtype or source.quantize or source.loaded.training
        if not needs_changes:
            return source.loaded
    source.fetch_weights()

    if source.quantize:
        options["quantization_config"] = _quantization_for_running(source)
    if source.dtype:
        options["dtype"] = source.dtype
    elif widen and is_faster_in_float32(source, is_training=not offload):
        options.setdefault("dtype", torch.float32)
    if "distributed_config" not in options:  # a sharded model places itself
        if source.device:
            options.setdefault("device_map", source.device)
        elif offload or torch.cuda.is_available():
            options.setdefault("device_map", "auto")

    offload_folder = temporary_offload_folder()
    with as_input_error(source.name):
        model, report = language_model_class(source.config).from_pretrained(
            source.name,
            revision=source.revision,
            config=source.config,
            generation_config=source.generation_config(),
            use_safetensors=True,
            use_kernels=False,
            offload_folder=offload_folder.name,
            output_loading_info=True,
            **options,
        )
    check_loading_report(source.name, source.config, report)
    if not offload and any(weight.is_meta for weight in model.parameters()):
        raise InputError(f"{source.name} does not fit in GPU memory, and offloaded weights cannot be trained.")
    if getattr(model, "is_quantized", False) and not own_model_class(source.config):  # ours do this as they load
        prepare_quantized_experts(model)
    weakref.finalize(model, offload_folder.cleanup)
    return model


def is_faster_in_float32(source: Source, is_training: bool = False) -> bool:
    """Whether it runs on a CPU that only emulates bf16, and has room for fp32."""
    if source.on_gpu or _cpu_has_bfloat16():
        return False
    work_bytes = WORK_PER_WEIGHT_BYTE * source.weight_bytes()
    if not is_training:
        work_bytes = min(work_bytes, MAX_WORK_BYTES)
    return 2 * source.weight_bytes() + work_bytes < psutil.virtual_memory().available


def quantization_config(model: ModelLike, quantize: str = "8bit") -> QuantizationConfigMixin:
    """What `--quantize` passes to `from_pretrained` to run this model in "8bit" or "4bit". It reads no weights."""
    return _quantization_for_running(Source(model, quantize=quantize))


def _quantization_for_running(source: Source) -> QuantizationConfigMixin:
    if source.quantize == "4bit":
        return bitsandbytes_config(source.quantize)
    return torchao_config(build_on_meta(language_model_class(source.config), source.config))


def uses_bfloat16(source: Source) -> bool:
    """Whether training multiplies in bf16: if `dtype` says so, for a bf16 model on a GPU, or if a CPU gains by it."""
    if source.dtype:
        return source.dtype == "bfloat16"
    if source.on_gpu:
        return source.config.dtype == torch.bfloat16
    return _cpu_gains_by_bfloat16(source.config)


def fast_precision(model: PreTrainedModel) -> torch.autocast:
    """A context in which a model on a CPU multiplies in bf16, if it gains by that. Otherwise it changes nothing."""
    enabled = model.device.type == "cpu" and _cpu_gains_by_bfloat16(model.config)
    return torch.autocast("cpu", torch.bfloat16, enabled)


def _cpu_gains_by_bfloat16(config: PreTrainedConfig) -> bool:
    is_wide = config.get_text_config().hidden_size >= MIN_WIDTH_FOR_CPU_BFLOAT16
    return is_wide and fast_paths_on() and _cpu_has_bfloat16()


def _cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def media_processor(source: Source) -> "ProcessorMixin | StockProcessor":
    """Our processor for this model, or else Transformers' own, wrapped so that it works like ours."""
    processor = source.processor()
    if processor is not None:
        return processor
    stock_processor = source.stock_processor()  # first, for its clear error if the import below would fail
    from ..utils.stock_media import StockProcessor

    return StockProcessor(stock_processor)
