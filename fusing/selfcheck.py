"""Numeric proof that a family works as host or donor, on miniatures, before any weights are downloaded.

Each parent is tried beside a small Llama, so that a failure has one suspect.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, LlamaConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from ..base_config import require
from ..base_errors import InputError, brief
from ..base_families import find_layers
from ..base_loss import cap_logits
from ..base_private import RECURRENT_ROLLBACK, allow_rollback
from ..checkpoints.loading import on_meta
from ..configuration_muse_spark import MuseSparkOmniConfig
from ..configuration_oblivion import OblivionConfig, SeamConfig
from ..modeling_muse_spark import MuseSparkForCausalLM
from ..modeling_oblivion import OblivionForCausalLM
from ..oblivion_block import build_block, run_block, run_stack, stream_of
from ..utils.console import progress
from .miniature import VOCAB, WINDOW, adopt_weight, initialise_rest, miniature, randomise
from .plan import Plan, stack_prefix

LENGTH = 2 * WINDOW + 2
PLAIN: dict[str, Any] = {
    "gate": 1.0,
    "max_relative_rms": 1.0,
    "bypass": False,
    "stitch_width": 0,
    "learned_gate": False,
}
TOLERANCE = 2e-3  # of the largest value: deep random stacks round to about 1e-4, and faults show as 1e-1


def _llama() -> PreTrainedConfig:
    return LlamaConfig(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )


def _ids(config: PreTrainedConfig) -> Tensor:
    return torch.randint(3, min(VOCAB, config.get_text_config().vocab_size) // 2, (1, LENGTH))


def agree(got: Tensor, want: Tensor) -> bool:
    """Whether they differ by rounding alone."""
    return got.shape == want.shape and bool((got - want).abs().max() <= TOLERANCE * want.abs().max())


@contextmanager
def refusing(name: str, config: PreTrainedConfig, role: str) -> Iterator[None]:
    """Turn any failure within into the reason why this model cannot have that role."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # advice about missing kernels is beside the point for a miniature
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except Exception as error:  # a family that does not fit fails in any way it likes
        reason = brief(error) if type(error) is ValueError else f"{type(error).__name__}: {brief(error)}"
        raise InputError(
            f"{name} ({config.model_type}) cannot be a{'n' * (role[0] == 'a')} {role}: {reason.rstrip('.')}."
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def _watch(model: PreTrainedModel, ids: Tensor, first: int, last: int) -> tuple[Tensor, Any]:
    """What goes into layer `first` and comes out of layer `last`, in the model's own forward pass."""
    layers, entering, leaving = find_layers(model)[1], [], []
    with (
        layers[first].register_forward_pre_hook(
            lambda _, args, kwargs: entering.append((args[0] if args else kwargs["hidden_states"]).clone()),
            with_kwargs=True,
        ),
        layers[last].register_forward_hook(lambda _, args, output: leaving.append((output, stream_of(output).clone()))),
    ):
        model(input_ids=ids, use_cache=False)
    require(len(entering) == len(leaving) == 1, "it does not run each layer once")
    plain = (*ids.shape, model.config.get_text_config().hidden_size)
    require(entering[0].shape == leaving[0][1].shape == plain, "it has a widened residual stream, or several")
    return entering[0], leaving[0]


def _check_decoding(model: OblivionForCausalLM) -> None:
    ids, prefill, pad = _ids(model.config), LENGTH - 3, 2
    whole = model(ids, use_cache=False).logits
    require(not agree(whole, model(ids, use_cache=False, gates=0.0).logits), "it ignores what a seam adds")

    padded = torch.cat([ids[:, :pad], ids], dim=1)
    mask = (torch.arange(pad + LENGTH) >= pad).long()[None]
    positions, cache, steps = (mask.cumsum(-1) - 1).clamp_min(0), DynamicCache(), []
    for start, end in ((0, pad + prefill), *((n, n + 1) for n in range(pad + prefill, pad + LENGTH))):
        steps.append(model(padded[:, start:end], mask[:, :end], positions[:, start:end], cache).logits)
    require(agree(torch.cat(steps, dim=1)[:, pad:], whole), "padded, cached decoding differs from a plain pass")

    cache = model(ids[:, : prefill - 1]).cache
    if model.is_recurrent and not RECURRENT_ROLLBACK:
        return  # `generate` then refuses to draft
    allow_rollback(cache, 2)
    model(torch.cat([ids[:, prefill - 1 : prefill], ids[:, :2]], dim=1), cache=cache)
    cache.crop(-2)
    require(agree(model(ids[:, prefill:], cache=cache).logits, whole[:, prefill:]), "its cache does not roll back")


def _fusion(host: PreTrainedConfig, seams: list[SeamConfig]) -> OblivionForCausalLM:
    config = OblivionConfig(host_config=host, seams=seams)
    model = randomise(on_meta(OblivionForCausalLM, config, dtype=torch.float32))
    for seam in model.seams.values():
        if seam.config.votes:
            seam.vote.share.fill_(1)
        else:  # so large that the cap binds: a seam then adds as much as the stream holds, however much that is
            seam.output_stitch.weight.data = seam.output_stitch.weight * 1e6
    return model


def _measure_head(model: PreTrainedModel, ids: Tensor) -> dict[str, Any] | None:
    """Read the host's scale and soft cap off its logits, by putting known values in place of its projection."""
    projection = model.get_output_embeddings()
    if projection is None:
        return None

    def probe(_: Any, args: tuple, output: Tensor) -> Tensor:
        known = torch.zeros_like(output, dtype=torch.float64)
        known[..., 0], known[..., 1] = 2.0**-20, 2.0**40
        return known

    states: list[Tensor] = []
    with model.get_decoder().register_forward_hook(lambda _, args, output: states.append(output[0])):
        logits = model(input_ids=ids, use_cache=False).logits
    with projection.register_forward_hook(probe):
        small, large = model(input_ids=ids, use_cache=False).logits[0, 0, :2].tolist()
    head: dict[str, Any] = {"scale": float(f"{small * 2**20:.10g}"), "softcap": large if large < 2**20 else None}
    same_width = len(states) == 1 and states[0].shape[-1] == projection.weight.shape[-1]
    return head if same_width and agree(cap_logits(projection(states[0]), **head), logits) else None


def check_host(config: PreTrainedConfig, after_layers: list[int]) -> dict[str, Any] | None:
    """Prove that seams can follow these layers. Returns the `head` for the fusion's config."""
    host, ids = miniature(config), _ids(config)
    for layer in after_layers:
        _watch(host, ids, max(layer, 0), max(layer, 0))
    seams = [
        SeamConfig(name=f"s{layer}", donor_config=_llama(), first_layer=0, last_layer=1, after_layer=layer)
        for layer in after_layers or [0]
    ]
    _check_decoding(_fusion(host.config, seams))
    return _measure_head(host, ids)


def check_donor(config: PreTrainedConfig, seam: SeamConfig) -> int:
    """Prove that the block alone computes what it does inside the donor. Returns the seam's `layer_outputs`."""
    donor = miniature(config)
    entering, (output, leaving) = _watch(donor, _ids(config), seam.first_layer, seam.last_layer)
    outputs = len(output) if isinstance(output, tuple | list) else 0
    small = dataclasses.replace(seam, donor_config=donor.config, layer_outputs=outputs, after_layer=0, **PLAIN)

    block = build_block(small, torch.device("meta"))
    kept, original = find_layers(block)[1], find_layers(donor)[1].state_dict()
    for name in kept.state_dict():
        adopt_weight(kept, name, original[name])
    initialise_rest(block)
    require(agree(run_block(block, entering), leaving), "its layers compute something else outside their model")
    _check_decoding(_fusion(_llama(), [small]))
    return outputs


def check_whole_donor(config: PreTrainedConfig, seam: SeamConfig) -> dict[str, Any]:
    """Prove that the donor's stack and head, joined by us, give its own logits. Returns the seam's `head`."""
    donor, ids = miniature(config), _ids(config)
    head: Any = _measure_head(donor, ids)
    require(head is not None, "its logits are more than a scaled, capped projection of its last states")
    small = dataclasses.replace(seam, donor_config=donor.config, after_layer=None, votes=True, known_tokens=0, **PLAIN)
    block, projection = build_block(small, torch.device("meta")), donor.get_output_embeddings()
    prefix, original = stack_prefix(donor, block), donor.state_dict()
    for name in block.state_dict():
        adopt_weight(block, name, original[prefix + name])
    states = run_stack(initialise_rest(block), block.get_input_embeddings()(ids))
    alike = agree(cap_logits(projection(states), **head), donor(input_ids=ids, use_cache=False).logits)
    require(alike and projection.in_features == block.config.hidden_size, "it cannot run from its embeddings alone")
    _check_decoding(_fusion(_llama(), [small]))
    return head | {
        "bias": projection.bias is not None,
        "tied": projection.weight is donor.get_input_embeddings().weight,
    }


def check_text_model(name: str, config: PreTrainedConfig) -> dict[str, Any]:
    """Prove that a text model computes the same under towers. Returns the `head` for their config."""
    with refusing(name, config, "text stack under towers"):
        text, ids = miniature(config), _ids(config)
        head: Any = _measure_head(text, ids)
        require(head is not None, "its logits are more than a scaled, capped projection of its last states")
        omni = on_meta(MuseSparkForCausalLM, MuseSparkOmniConfig(text_config=text.config, head=head))
        omni.model.language_model, omni.lm_head = text.base_model, text.get_output_embeddings()
        want = text(input_ids=ids, use_cache=False).logits
        require(agree(omni(ids).logits, want), "it computes something else from embeddings than from tokens")
    return head


def self_check(plan: Plan) -> None:
    """Check every parent, and record in the plan's config what the checks measured."""
    config = plan.config
    with progress("Checking the parents", 1 + len(config.seams)) as advance:
        with refusing(plan.host.name, plan.host.config, "host"):
            config.head = check_host(plan.host.config, sorted({x.after_layer for x in config.seams} - {None}))
            plain = config.head is not None or not any(seam.votes for seam in config.seams)
            require(plain, "its logits are more than a scaled, capped projection, so no donor can vote beside it")
        advance(1)
        for seam in config.seams:
            donor = plan.donors[seam.name]
            with refusing(donor.name, donor.config, "donor"):
                if seam.is_whole:
                    seam.head = check_whole_donor(donor.config, seam)
                else:
                    seam.layer_outputs = check_donor(donor.config, seam)
            advance(1)
