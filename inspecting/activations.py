"""Estimates the memory that a model's activations take at their peak, from its shapes alone, for `inspect --gpus`.

A fusion is a host model with seams, each of which runs a block of a donor model's layers after one of the host's.
The factors here are counts of the tensors that are alive at the peak, checked against runs on an H200.
"""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..base_families import find_layers
from ..base_loss import LOGITS_PER_CHUNK

# In inference: copies of a layer's widest input, of its residual stream, and of the host's stream within a seam.
WIDEST_INPUT_COPIES = 3
STREAM_COPIES = 4
SEAM_COPIES_IN_INFERENCE = 6
# In training: copies of all that enters and leaves the products of the layer being recomputed, and as above.
RECOMPUTED_COPIES = 2
SEAM_COPIES_IN_TRAINING = 8
BYTES_PER_LOGIT = 14  # in the loss, which takes `LOGITS_PER_CHUNK` logits at a time


class ActivationBytes(NamedTuple):
    """Peak bytes. Training is taken to use activation checkpointing."""

    inference: int
    training_all_layers: int
    training_seams_only: int  # no gradient then reaches the host's layers below the first seam


class _Product(NamedTuple):
    """How many numbers enter and leave a matrix product, for one token."""

    inputs: int
    outputs: int


def estimate_activations(model: PreTrainedModel, tokens: int) -> ActivationBytes:
    """The peaks for one row of `tokens` tokens."""
    seams = list(getattr(model, "seams", {}).values())
    host = getattr(model, "host", model)
    host_config = host.config.get_text_config()

    # All of these count numbers for one token.
    largest_layer_running = 0
    largest_layer_recomputed = 0
    saved_layer_inputs = 0
    for stack in (host, *(seam.block for seam in seams)):
        config = stack.config.get_text_config()
        _, layers = find_layers(stack)
        for layer in layers[: config.num_hidden_layers]:
            products = _products(layer, config)
            if not products:  # a stand-in for a donor's layer that is outside the block
                continue
            widest_input = max(product.inputs for product in products)
            running = WIDEST_INPUT_COPIES * widest_input + STREAM_COPIES * config.hidden_size
            recomputed = RECOMPUTED_COPIES * sum(product.inputs + product.outputs for product in products)
            largest_layer_running = max(largest_layer_running, running)
            largest_layer_recomputed = max(largest_layer_recomputed, recomputed)
            saved_layer_inputs += config.hidden_size

    inference = largest_layer_running
    if seams:
        inference += SEAM_COPIES_IN_INFERENCE * host_config.hidden_size
    in_seams = SEAM_COPIES_IN_TRAINING * host_config.hidden_size * len(seams)
    training = largest_layer_recomputed + saved_layer_inputs + in_seams

    last_layer = host_config.num_hidden_layers - 1
    seam_layers = [seam.config.after_layer if seam.config.writes else last_layer for seam in seams]
    layers_below_seams = min(seam_layers, default=-1) + 1
    saved_below_seams = host_config.hidden_size * layers_below_seams

    row_bytes = tokens * model.dtype.itemsize
    loss_bytes = BYTES_PER_LOGIT * min(LOGITS_PER_CHUNK, tokens * model.config.get_text_config().vocab_size)
    return ActivationBytes(
        inference=row_bytes * inference,
        training_all_layers=row_bytes * training + loss_bytes,
        training_seams_only=row_bytes * (training - saved_below_seams) + loss_bytes,
    )


def _products(layer: nn.Module, config: PreTrainedConfig) -> list[_Product]:
    experts_per_token = getattr(config, "moe_top_k", None) or getattr(config, "num_experts_per_tok", 1)
    products = []
    for name, weight in layer.named_parameters():
        if weight.ndim == 2:
            outputs, inputs = weight.shape
            products.append(_Product(inputs, outputs))
        elif weight.ndim == 3 and "experts" in name:
            _, outputs, inputs = weight.shape
            products.append(_Product(experts_per_token * inputs, experts_per_token * outputs))
    return products
