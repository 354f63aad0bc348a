"""Loads a checkpoint with the installed classes. The code that a checkpoint carries is never run."""

import copy
import tempfile
import weakref
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    initialization,
)

from ..base_errors import InputError, blaming
from ..base_families import language_model_class
from ..base_parts import find
from ..base_private import name_some
from ..fast.switch import fast_paths_on
from .source import Source


def register() -> None:
    """Make the Auto classes load our models with the installed code, in place of each checkpoint's copy.

    Step-3.5's model type is Transformers' own, and stays so. Load that one through `Step3p5ForCausalLM`.
    """
    for model in map(
        find,
        (
            "OblivionForCausalLM",
            "Rnj1ForCausalLM",
            "MuseSparkForCausalLM",
            "Qwen3OmniForCausalLM",
            "AttachedForCausalLM",
        ),
    ):
        AutoConfig.register(model.config_class.model_type, model.config_class, exist_ok=True)
        AutoModelForCausalLM.register(model.config_class, model, exist_ok=True)
        if model.config_class.model_type != "rnj1":
            AutoModelForImageTextToText.register(model.config_class, model, exist_ok=True)


def on_meta(model_class: type[PreTrainedModel], config: PreTrainedConfig, **options: object) -> PreTrainedModel:
    """A model with shapes and dtypes but no weights."""
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        return model_class._from_config(copy.deepcopy(config), **options)


def spilling() -> tempfile.TemporaryDirectory:
    """A folder for weights that fit nowhere but the disk."""
    return tempfile.TemporaryDirectory(prefix="oblivion-offload-")


def load_model(source: Source, *, offload: bool = True, widen: bool = False, **options: Any) -> PreTrainedModel:
    """The model, on the GPUs if there are any.

    With `offload`, what does not fit goes to the CPU and the disk. `widen` is for long inputs: a CPU that only emulates
    bf16 multiplies fp32 matrices some eight times as fast, so it loads in fp32 if memory allows.
    """
    if source.loaded is not None and offload and not (source.device or source.dtype or source.loaded.training):
        return source.loaded  # it will only be read
    source.fetch_weights()
    options |= {"dtype": source.dtype} if source.dtype else {}
    if source.device and "distributed_config" not in options:
        options.setdefault("device_map", source.device)
    emulated = not source.on_gpu and not torch.cpu._is_avx512_bf16_supported()
    if widen and emulated and 6 * source.weight_bytes() < psutil.virtual_memory().available:
        options.setdefault("dtype", torch.float32)
    if (offload or torch.cuda.is_available()) and "distributed_config" not in options:
        options.setdefault("device_map", "auto")
    spill = spilling()
    with blaming(source.name):
        model, report = language_model_class(source.config).from_pretrained(
            source.name,
            revision=source.revision,
            config=source.config,
            use_safetensors=True,
            use_kernels=False,
            offload_folder=spill.name,
            output_loading_info=True,
            **options,
        )
    if report["missing_keys"]:
        raise InputError(f"{source.name} lacks tensors that its config calls for: {name_some(report['missing_keys'])}.")
    if not offload and any(weight.is_meta for weight in model.parameters()):
        raise InputError(f"{source.name} does not fit in GPU memory, and offloaded weights cannot be trained.")
    weakref.finalize(model, spill.cleanup)
    return model


def quantized(quantize: str | None, spared: tuple[str, ...] = ()) -> dict[str, Any]:
    """The options for `load_model` that quantise with bitsandbytes, except for the head and `spared` modules."""
    if quantize is None:
        return {}
    if quantize not in ("4bit", "8bit"):
        raise InputError(f"quantize must be 4bit or 8bit, not {quantize!r}.")
    if not find_spec("bitsandbytes"):
        raise InputError("Quantising needs the `quantize` extra, or `pip install bitsandbytes`.")
    config = BitsAndBytesConfig(
        **{f"load_in_{quantize}": True},
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        llm_int8_skip_modules=[f".*{name}" for name in ("lm_head", *spared)] if spared else None,
    )
    return {"quantization_config": config}


def uses_bfloat16(source: Source) -> bool:
    """Whether fitting multiplies in bf16: for a bf16 model on a GPU, or a wide one on a CPU that has bf16."""
    if source.dtype or source.on_gpu:
        return source.dtype == "bfloat16" if source.dtype else source.config.dtype == torch.bfloat16
    wide = source.config.get_text_config().hidden_size >= 512
    return fast_paths_on() and wide and torch.cpu._is_avx512_bf16_supported()


def fast_precision(model: PreTrainedModel) -> torch.autocast:
    """bf16 products for a wide model on a CPU that has them, as a context."""
    wide = model.device.type == "cpu" and model.config.get_text_config().hidden_size >= 512
    return torch.autocast("cpu", torch.bfloat16, wide and fast_paths_on() and torch.cpu._is_avx512_bf16_supported())


def media_processor(source: Source) -> Any:
    """Our processor for this model, or else its own made to work like ours."""
    if (processor := source.processor()) is None:
        processor = source.stock_processor()
        from ..utils.stock_media import StockProcessor  # it needs the `media` extra, as that has just shown

        return StockProcessor(processor)
    return processor
