"""The configs with which Transformers quantises a model as it loads it. See docs/quantizing.md.

Running in 8 bits uses torchao, which also takes routed experts. Training uses bitsandbytes, because torchao would keep
a widened copy of each weight for the backward pass. Running in 4 bits uses bitsandbytes too.
"""

import re
from importlib.util import find_spec

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TorchAoConfig
from transformers.quantizers.base import get_keys_to_not_convert

from ..base_errors import InputError
from ..base_sharding import unquantized_linears

# The choices of `--quantize`, and the package that runs each.
PACKAGE_FOR_RUNNING = {"4bit": "bitsandbytes", "8bit": "torchao"}


def check_quantize(quantize: str | None) -> None:
    """Refuse a value of `--quantize` that is none of the choices."""
    if quantize is not None and quantize not in PACKAGE_FOR_RUNNING:
        raise InputError(f"quantize must be 4bit or 8bit, not {quantize!r}.")


def bitsandbytes_config(quantize: str, spared: tuple[str, ...] = ()) -> BitsAndBytesConfig:
    """Quantise the linear layers, except for the head and the `spared` modules."""
    check_quantize(quantize)
    if not find_spec("bitsandbytes"):
        raise InputError("Quantising needs the `quantize` extra, or `pip install bitsandbytes`.")
    skipped_modules = None  # Transformers then spares the head by itself
    if spared:
        skipped_modules = [f".*{name}" for name in ("lm_head", *spared)]
    return BitsAndBytesConfig(
        load_in_4bit=quantize == "4bit",
        load_in_8bit=quantize == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        llm_int8_skip_modules=skipped_modules,
    )


def torchao_config(model: PreTrainedModel) -> TorchAoConfig:
    """Store the linear layers and the routed experts as int8, with a scale for each row. `model` needs no weights."""
    if not find_spec("torchao"):
        raise InputError("Running in 8 bits needs the `torchao` extra, or `pip install torchao`.")
    from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig

    names = _linear_weights(model) + _expert_weights(model)
    if not names:
        raise InputError(f"This {model.config.model_type} model has no linear layers that could be put in 8 bits.")
    int8 = Int8WeightOnlyConfig(set_inductor_config=False)  # which would change settings for the whole process
    # torchao's "_default" entry would also take biases, so the weights are named.
    return TorchAoConfig(FqnToConfig({_pattern(name): int8 for name in names}))


def _linear_weights(model: PreTrainedModel) -> list[str]:
    spared = unquantized_linears(model).union(get_keys_to_not_convert(model))
    paths = [path for path, module in model.named_modules() if type(module) is nn.Linear]
    return [f"{path}.weight" for path in paths if path not in spared]


def _expert_weights(model: PreTrainedModel) -> list[str]:
    """The stacks of shape [experts, outputs, inputs]. torchao cannot multiply by one that is stored transposed."""
    names = []
    for path, module in model.named_modules():
        if getattr(module, "is_transposed", True):  # Transformers sets this on every module of experts
            continue
        names += [f"{path}.{name}" for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    return names


def _pattern(name: str) -> str:
    """A regular expression for this weight in any layer, which keeps a saved config short."""
    parts = [r"\d+" if part.isdigit() else re.escape(part) for part in name.split(".")]
    return "re:" + r"\.".join(parts)
