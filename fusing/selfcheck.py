"""Checks numerically that a model family can play its part in a fusion, before any weights are downloaded.

A fusion is a host model with seams. Each seam holds a block of a donor model: either some of its layers, which read
and add to the host's residual stream, or all of it, which can also vote on the next token. No family has code of its
own for this, and some would give wrong numbers with no error. So `fuse`, `scan`, `inspect` and `attach` first run a
miniature of each model, with its real code and small random weights, both by itself and as the fusion would.

Each model is fused with a small Llama, and not with its real partner, so that a failure has only one suspect. The
checks also measure what a config does not say, such as the scale that a model applies to its logits.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, LlamaConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput, logging

from ..base_config import require
from ..base_errors import InputError, summarize_error
from ..base_loss import cap_logits
from ..base_private import RECURRENT_ROLLBACK, allow_rollback
from ..checkpoints.loading import build_on_meta
from ..configuration_muse_spark import MuseSparkOmniConfig
from ..configuration_oblivion import OblivionConfig, SeamConfig
from ..modeling_muse_spark import MuseSparkForCausalLM
from ..modeling_oblivion import OblivionForCausalLM
from ..oblivion_block import build_block, run_block, run_stack, stream_of
from ..oblivion_tree import ROOT, TreeCache, cached_final_states, final_states_by_path
from ..utils.console import progress
from .copies import block_prefix
from .miniature import FIRST_PLAIN_TOKEN, VOCAB_SIZE, WINDOW, assign_weight, build_miniature, initialise_rest, randomise
from .plan import Plan
from .streams import decoder_layers, layer_input

TOLERANCE = 2e-3  # of the largest value. Rounding in a deep random stack gives about 1e-4, and a fault about 1e-1
LENGTH = 2 * WINDOW + 2  # of the test input, which so spans several windows of a sliding layer
PROMPT_LENGTH = LENGTH - 3  # the rest is decoded
PADDING = 2
DRAFT_LENGTH = 2  # tokens that are added to a cache and taken back
# Logits that are planted to measure a head. No soft cap bends the first, and any soft cap flattens the second.
TINY_LOGIT = 2.0**-20
HUGE_LOGIT = 2.0**40
MAX_SOFTCAP = 2.0**20  # if the huge logit is still above this, the head has no cap
HEAD_IS_NOT_PLAIN = "its logits are more than a scaled, capped projection of its last states"

HeadSettings = dict[str, Any]  # as config.json stores them: `scale` and `softcap`, and for a donor `bias` and `tied`


def self_check(plan: Plan) -> None:
    """Check the host and every donor, and record in the plan's config what the checks measured."""
    config = plan.config
    with progress("Checking the parents", 1 + len(config.seams)) as advance:
        with checking_as("a host", plan.host.name, plan.host.config):
            after_layers = sorted({seam.after_layer for seam in config.seams if seam.writes})
            config.head = _check_host(plan.host.config, after_layers)
            if config.head is None and any(seam.votes for seam in config.seams):
                raise ValueError("its logits are more than a scaled, capped projection, so no donor can vote beside it")
        advance(1)
        for seam in config.seams:
            donor = plan.donors[seam.name]
            with checking_as("a donor", donor.name, donor.config):
                if seam.is_whole:
                    seam.head = _check_whole_donor(donor.config, seam)
                else:
                    seam.layer_outputs = _check_cut_donor(donor.config, seam)
            advance(1)


def check_reads_text(name: str, config: PreTrainedConfig, seam: SeamConfig) -> None:
    """Check that a donor computes the same for a tree of tokens that grows in a cache as for each path alone."""
    with checking_as("a donor that reads text, though `reads: tokens` may work", name, config):
        donor = build_miniature(config)
        block = _whole_block(donor, _plain_seam(seam, donor))
        trunk = _random_ids(config)[0].tolist() * 2
        cache = TreeCache()
        for branch_point in (len(trunk) - 1, len(trunk) - 3):
            leaves = [cache.tree.extend(ROOT, path) for path in (trunk, trunk[:branch_point] + trunk[2:5])]
            states = cached_final_states(block, cache, [leaves])
            expected = final_states_by_path(block, cache.tree, leaves)
            require(is_close(states, expected), "it cannot go back to an earlier token and continue from there")


def check_text_model(name: str, config: PreTrainedConfig) -> HeadSettings:
    """Check that a text model computes the same once it is wrapped to take media. Returns the settings of its head."""
    with checking_as("a text stack under towers", name, config):
        model = build_miniature(config)
        ids = _random_ids(config)
        head = _measure_head(model, ids)
        if head is None:
            raise ValueError(HEAD_IS_NOT_PLAIN)
        wrapper = build_on_meta(MuseSparkForCausalLM, MuseSparkOmniConfig(text_config=model.config, head=head))
        wrapper.model.language_model = model.base_model
        wrapper.lm_head = model.get_output_embeddings()
        expected = _logits(model, ids)
        require(is_close(wrapper(ids).logits, expected), "it computes something else from embeddings than from tokens")
    return head


@contextmanager
def checking_as(role: str, name: str, config: PreTrainedConfig) -> Iterator[None]:
    """Run a check, and report any error in it as the reason why the model cannot be `role`, such as "a host".

    The check runs without gradients, and with seeded random numbers that leave the caller's as they were.
    """
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # advice about missing kernels is beside the point for a miniature
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except Exception as error:  # a family that does not fit can fail with any exception
        reason = summarize_error(error).rstrip(".")
        if type(error) is not ValueError:
            reason = f"{type(error).__name__}: {reason}"
        raise InputError(f"{name} ({config.model_type}) cannot be {role}: {reason}.") from error
    finally:
        logging.set_verbosity(verbosity)


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether two tensors differ by rounding alone."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= TOLERANCE * expected.abs().max())


def _check_host(config: PreTrainedConfig, after_layers: list[int]) -> HeadSettings | None:
    """Check that seams can follow these layers. Returns the settings of the host's head, if it is a plain one."""
    host = build_miniature(config)
    ids = _random_ids(config)
    for after_layer in after_layers:
        layer = max(after_layer, 0)  # -1 stands for the input of layer 0
        _trace_layers(host, ids, layer, layer)
    seams = [
        SeamConfig(name=f"s{layer}", donor_config=_small_llama(), first_layer=0, last_layer=1, after_layer=layer)
        for layer in after_layers or [0]
    ]
    _check_fusion(host.config, seams)
    return _measure_head(host, ids)


def _check_cut_donor(config: PreTrainedConfig, seam: SeamConfig) -> int:
    """Check that the seam's layers compute by themselves what they do inside the donor.

    Returns the length of the tuple that a layer returns, or 0 for a bare tensor.
    """
    donor = build_miniature(config)
    trace = _trace_layers(donor, _random_ids(config), seam.first_layer, seam.last_layer)
    small_seam = _plain_seam(seam, donor, layer_outputs=trace.layer_outputs, after_layer=0)

    block = build_block(small_seam, torch.device("meta"))
    block_layers = decoder_layers(block)
    donor_weights = decoder_layers(donor).state_dict()
    for name in block_layers.state_dict():
        assign_weight(block_layers, name, donor_weights[name])
    initialise_rest(block)
    block_output = run_block(block, trace.input_stream)
    require(is_close(block_output, trace.output_stream), "its layers compute something else outside their model")

    _check_fusion(_small_llama(), [small_seam])
    return trace.layer_outputs


def _check_whole_donor(config: PreTrainedConfig, seam: SeamConfig) -> HeadSettings:
    """Check that the donor's stack and head, run apart as a seam runs them, give the donor's own logits.

    Returns the settings of its head.
    """
    donor = build_miniature(config)
    ids = _random_ids(config)
    head = _measure_head(donor, ids)
    if head is None:
        raise ValueError(HEAD_IS_NOT_PLAIN)
    # With `known_tokens` at 0, the seam's token tables are sized for the small host.
    small_seam = _plain_seam(seam, donor, after_layer=None, reads="tokens", votes=True, known_tokens=0)

    block = _whole_block(donor, small_seam)
    projection = donor.get_output_embeddings()
    states = run_stack(block, block.get_input_embeddings()(ids))
    has_same_logits = is_close(cap_logits(projection(states), **head), _logits(donor, ids))
    has_same_width = projection.in_features == block.config.hidden_size
    require(has_same_logits and has_same_width, "it cannot run from its embeddings alone")

    _check_fusion(_small_llama(), [small_seam])
    head["bias"] = projection.bias is not None
    head["tied"] = projection.weight is donor.get_input_embeddings().weight
    return head


def _whole_block(miniature: PreTrainedModel, seam: SeamConfig) -> PreTrainedModel:
    """The block of a seam that holds all of `miniature`, with its weights."""
    block = build_block(seam, torch.device("meta"))
    prefix = block_prefix(miniature, block)
    weights = miniature.state_dict()
    for name in block.state_dict():
        assign_weight(block, name, weights[prefix + name])
    initialise_rest(block)
    return block


def _plain_seam(seam: SeamConfig, miniature: PreTrainedModel, **changes: Any) -> SeamConfig:
    """The seam for a miniature of its donor, without the options that say nothing about the donor's family."""
    return dataclasses.replace(
        seam,
        donor_config=miniature.config,
        gate=1.0,
        weight=None,
        max_relative_rms=1.0,
        bypass=False,
        stitch_width=0,
        learned_gate=False,
        **changes,
    )


def _check_fusion(host_config: PreTrainedConfig, seams: list[SeamConfig]) -> None:
    """Check that the seams of a random fusion take effect, and that it gives the same logits with a cache."""
    model = _random_fusion(host_config, seams)
    ids = _random_ids(model.config)
    expected = model(ids, use_cache=False).logits
    host_logits = model(ids, use_cache=False, gates=0.0).logits
    require(not is_close(expected, host_logits), "it ignores what a seam adds")
    require(is_close(_decode_with_padding(model, ids), expected), "padded, cached decoding differs from a plain pass")

    # Without support for this in Transformers, `generate` refuses to draft for a recurrent model.
    if RECURRENT_ROLLBACK or not model.is_recurrent:
        logits = _continue_after_rollback(model, ids)
        require(is_close(logits, expected[:, PROMPT_LENGTH:]), "its cache does not roll back")


def _random_fusion(host_config: PreTrainedConfig, seams: list[SeamConfig]) -> OblivionForCausalLM:
    """A fusion in which every seam has a large effect, so that a fault in one shows in the logits."""
    config = OblivionConfig(host_config=host_config, seams=seams)
    model = randomise(build_on_meta(OblivionForCausalLM, config, dtype=torch.float32))
    for seam in model.seams.values():
        if seam.config.votes:
            seam.vote.share.fill_(1)
        else:
            # A seam's output is capped at the size of the host's stream. This reaches the cap, whatever that size is.
            # It is not done in place, because the random weights share their memory.
            seam.output_stitch.weight.data = seam.output_stitch.weight * 1e6
    return model


def _decode_with_padding(model: OblivionForCausalLM, ids: Tensor) -> Tensor:
    """The logits for `ids`, from a prompt that is padded on the left, and then from one token at a time."""
    padded_ids = torch.cat([ids[:, :PADDING], ids], dim=1)
    mask = (torch.arange(PADDING + LENGTH) >= PADDING).long()[None]
    positions = (mask.cumsum(-1) - 1).clamp_min(0)
    cache = DynamicCache()
    boundaries = [0, *range(PADDING + PROMPT_LENGTH, PADDING + LENGTH + 1)]
    logits = []
    for start, end in itertools.pairwise(boundaries):
        output = model(
            padded_ids[:, start:end], attention_mask=mask[:, :end], position_ids=positions[:, start:end], cache=cache
        )
        logits.append(output.logits)
    return torch.cat(logits, dim=1)[:, PADDING:]


def _continue_after_rollback(model: OblivionForCausalLM, ids: Tensor) -> Tensor:
    """The logits after the prompt, once a wrong draft has been cropped from the cache, as in speculative decoding."""
    prompt = ids[:, :PROMPT_LENGTH]
    cache = model(prompt[:, :-1]).cache
    allow_rollback(cache, DRAFT_LENGTH)
    wrong_draft = ids[:, :DRAFT_LENGTH]
    model(torch.cat([prompt[:, -1:], wrong_draft], dim=1), cache=cache)
    cache.crop(-DRAFT_LENGTH)
    return model(ids[:, PROMPT_LENGTH:], cache=cache).logits


class _Trace(NamedTuple):
    """The residual stream before and after a range of layers."""

    input_stream: Tensor
    output_stream: Tensor
    layer_outputs: int  # the length of the tuple that the last layer returned, or 0 for a bare tensor


def _trace_layers(model: PreTrainedModel, ids: Tensor, first_layer: int, last_layer: int) -> _Trace:
    """Watch a range of layers in the model's own forward pass, and check that it has one ordinary residual stream."""
    input_streams = []
    output_streams = []
    tuple_lengths = []

    # The streams are cloned, because a later layer may change them in place.
    def record_input(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        input_streams.append(layer_input(args, kwargs).clone())

    def record_output(layer: nn.Module, args: tuple, output: Tensor | tuple | list) -> None:
        output_streams.append(stream_of(output).clone())
        tuple_lengths.append(len(output) if isinstance(output, tuple | list) else 0)

    layers = decoder_layers(model)
    with (
        layers[first_layer].register_forward_pre_hook(record_input, with_kwargs=True),
        layers[last_layer].register_forward_hook(record_output),
    ):
        _logits(model, ids)
    require(len(input_streams) == len(output_streams) == 1, "it does not run each layer once")
    trace = _Trace(input_streams[0], output_streams[0], tuple_lengths[0])
    ordinary_shape = (*ids.shape, model.config.get_text_config().hidden_size)
    is_ordinary = trace.input_stream.shape == trace.output_stream.shape == ordinary_shape
    require(is_ordinary, "it has a widened residual stream, or several")
    return trace


def _measure_head(model: PreTrainedModel, ids: Tensor) -> HeadSettings | None:
    """The `scale` and `softcap` that the model applies to its output projection, or None if it does more than that.

    Families name these in different ways, or hard-code them. So they are read off the logits, with known values
    planted in place of the projection's output.
    """
    projection = model.get_output_embeddings()
    if projection is None:
        return None
    final_states = []

    def record_states(decoder: nn.Module, args: tuple, output: ModelOutput) -> None:
        final_states.append(output[0])

    def plant_logits(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        planted = torch.zeros_like(output, dtype=torch.float64)
        planted[..., 0] = TINY_LOGIT
        planted[..., 1] = HUGE_LOGIT
        return planted

    with model.get_decoder().register_forward_hook(record_states):
        expected = _logits(model, ids)
    with projection.register_forward_hook(plant_logits):
        tiny, huge = _logits(model, ids)[0, 0, :2].tolist()
    head: HeadSettings = {
        "scale": float(f"{tiny / TINY_LOGIT:.10g}"),  # rounded, so that a scale of 1 is exactly 1
        "softcap": huge if huge < MAX_SOFTCAP else None,
    }

    if len(final_states) != 1 or final_states[0].shape[-1] != projection.weight.shape[-1]:
        return None
    return head if is_close(cap_logits(projection(final_states[0]), **head), expected) else None


def _logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(input_ids=ids, use_cache=False).logits


def _small_llama() -> PreTrainedConfig:
    return LlamaConfig(
        vocab_size=VOCAB_SIZE, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )


def _random_ids(config: PreTrainedConfig) -> Tensor:
    """[1, LENGTH], from the lower half of a miniature's vocabulary, since special tokens tend to lie at the ends."""
    vocab_size = min(VOCAB_SIZE, config.get_text_config().vocab_size)
    return torch.randint(FIRST_PLAIN_TOKEN, vocab_size // 2, (1, LENGTH))
