"""Turns the other forms in which people keep a model into a plain Transformers model with full-precision weights.

Those are a PEFT adapter, a GGUF file and a quantised checkpoint. PEFT and Transformers do the work. source.py saves the
result in a temporary folder, so that every command reads it as it reads any checkpoint.
"""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GgufConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..base_errors import InputError, as_input_error, summarize_error, summarize_names
from ..base_families import language_model_class
from ..base_quantized import refuse_unused_scales
from ..utils.models import input_device

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Transformers widens these as it loads them, if their config says `dequantize`. It widens bitsandbytes afterwards.
WIDENED_WHILE_LOADING = ("fp8", "mxfp4", "compressed-tensors")
PROBE_TOKENS = 8
MERGE_TOLERANCE = 0.1  # how far merging may move the logits, relative to their spread. Rounding to bf16 stays below it


def load_whole(name: str, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """The model on the CPU, with every tensor read from its files. `options` go to `from_pretrained`."""
    with as_input_error(name):
        try:
            model, report = language_model_class(config).from_pretrained(
                name, config=config, device_map="cpu", use_kernels=False, output_loading_info=True, **options
            )
        except ImportError as error:  # the message names the package that the format needs
            raise InputError(f"{name} cannot be read here: {summarize_error(error, 200)}") from None
    check_loading_report(name, config, report)
    return model


def check_loading_report(name: str, config: PreTrainedConfig, report: dict[str, Any]) -> None:
    """Refuse a model whose weights are not those of its files. `report` is what `output_loading_info` returns."""
    if report["missing_keys"]:
        raise InputError(f"{name} lacks tensors that its config calls for: {summarize_names(report['missing_keys'])}.")
    refuse_unused_scales(name, config, report["unexpected_keys"])


def read_gguf(path: Path) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and the tokenizer in a GGUF file."""
    if not find_spec("gguf"):
        raise InputError(f"{path} is a GGUF file. Reading it needs `pip install gguf`.")
    try:
        config = AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        options = {"gguf_file": path.name, "quantization_config": GgufConfig(dequantize=True)}
        return _without_quantization(load_whole(str(path.parent), config, **options)), tokenizer
    except Exception as error:  # a damaged file or an unknown architecture may raise anything
        raise InputError(
            f"{path} is a GGUF file that Transformers cannot read: {summarize_error(error, 200)} "
            "Use the checkpoint that it was converted from."
        ) from None


def widen(name: str, revision: str | None, config: PreTrainedConfig) -> PreTrainedModel:
    """A quantised checkpoint's model, with its weights in the dtype of its config."""
    config = copy.deepcopy(config)
    method = config.quantization_config.get("quant_method")
    if method in WIDENED_WHILE_LOADING:
        config.quantization_config["dequantize"] = True
    elif method != "bitsandbytes":
        raise InputError(
            f"{name} is quantised with {method or 'an unnamed method'}, which Transformers cannot widen. "
            "Use its full-precision checkpoint."
        )
    model = load_whole(name, config, revision=revision, use_safetensors=True)
    if method == "bitsandbytes":
        model = model.dequantize()
    return _without_quantization(model)


def _without_quantization(model: PreTrainedModel) -> PreTrainedModel:
    """Make a widened model forget its quantiser, so that it is saved as any other."""
    if hasattr(model.config, "quantization_config"):
        del model.config.quantization_config
    model.hf_quantizer = None
    model._weight_conversions = None  # saving would undo the conversions that loading made
    return model


def is_peft_model(model: object) -> bool:
    """Whether `model` is a `PeftModel`. This does not import PEFT, which is optional."""
    return isinstance(model, nn.Module) and any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)


def apply_adapter(base: PreTrainedModel, adapter_folder: Path, name: str) -> nn.Module:
    """A `PeftModel` of `base` with the adapter in this folder. `name` is what messages call the adapter."""
    try:
        from peft import PeftConfig, PeftModel
    except ImportError:
        raise InputError(f"{name} is a PEFT adapter, which needs the `lora` extra, or `pip install peft`.") from None
    try:
        # `PeftModel.from_pretrained` would only warn about tensors that do not match.
        model = PeftModel(base, PeftConfig.from_pretrained(str(adapter_folder)))
        report = model.load_adapter(str(adapter_folder), model.active_adapter, torch_device="cpu")
    except Exception as error:  # PEFT raises errors of many kinds
        raise InputError(f"The adapter {name} does not fit its base model: {summarize_error(error, 200)}") from None
    unmatched = [*report.missing_keys, *report.unexpected_keys]
    if unmatched:
        raise InputError(f"The adapter {name} and its base model do not share {summarize_names(unmatched)}.")
    return model


def merge_adapter(model: Any, name: str) -> PreTrainedModel:
    """The base of the `PeftModel`, with the adapter merged into its weights. This changes `model`."""
    if not hasattr(model.base_model, "merge_and_unload"):
        raise InputError(f"The adapter {name} is of a kind that cannot be merged into weights, as prompt tuning is.")
    model.eval()
    adapted = _probe_logits(model.get_base_model())
    with as_input_error(name):
        merged = model.merge_and_unload()
    spread = (adapted - adapted.mean(-1, keepdim=True)).norm()
    difference = (_probe_logits(merged) - adapted).norm() / spread
    if difference.isnan() or difference > MERGE_TOLERANCE:
        raise InputError(
            f"Merging the adapter {name} moves its logits by {difference:.0%}. That happens if it adapts the head or "
            "the embeddings of a model that ties the two."
        )
    return merged


@torch.no_grad()
def _probe_logits(model: PreTrainedModel) -> Tensor:
    middle = model.config.get_text_config().vocab_size // 2  # special tokens lie at the ends of a vocabulary
    ids = torch.arange(middle, middle + PROBE_TOKENS, device=input_device(model))
    return model(ids[None], use_cache=False).logits.float()
