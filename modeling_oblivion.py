"""A fusion: a host model, the seams that splice donors into it, and the votes that donors cast."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, initialization
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import SAFE_WEIGHTS_NAME, ModelOutput, cached_file, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .base_families import build_language_model
from .base_loss import LossPlan, cap_logits
from .base_model import StrictPreTrainedModel
from .base_parts import find
from .base_private import FusionGenerationMixin
from .configuration_oblivion import OblivionConfig
from .oblivion_body import Gate, OblivionModel, add_hooks, sometimes_idle
from .oblivion_cache import add_blocks
from .oblivion_seam import Seam

HEAD_MAPS = "calibration/readouts.safetensors"  # in a folder of its own, where no loader takes it for weights


class OblivionForCausalLM(StrictPreTrainedModel, FusionGenerationMixin):
    """A host language model with donor layers spliced into it. A fresh one computes exactly what its host does."""

    config: OblivionConfig
    seams: Any
    _supports_flex_attn = True
    _tied_weights_keys: dict[str, str] = {}  # PEFT then looks for those of the parts

    def __init__(self, config: OblivionConfig) -> None:
        # Read before the base class fills in defaults: unless the user chose, each family picks its own backend.
        backends = config._attn_implementation, config._experts_implementation
        super().__init__(config)
        for seam in config.seams:
            seam.donor_config._attn_implementation, seam.donor_config._experts_implementation = backends
        self.host = build_language_model(config.host_config)
        self.seams = nn.ModuleDict({seam.name: Seam(seam, config) for seam in config.seams})
        self.input_modalities = self.host.input_modalities
        self.is_recurrent = self.base_model.is_recurrent

        add_hooks(self.host, config)

        # `post_init` gathers these from direct children only.
        for rule in ("_no_split_modules", "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            setattr(self, rule, {name for seam in self.seams.values() for name in getattr(seam.block, rule)})
        for voter in (x for x in self.seams.values() if x.config.votes and (x.config.head or {}).get("tied")):
            table = next(name for name, x in voter.named_modules() if x is voter.block.get_input_embeddings())
            voter._tied_weights_keys = {"vote.head.weight": f"{table}.weight"}
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        votes = name == "forward" and any(seam.votes for seam in self.config.seams)
        super().__setattr__(name, find("through_the_vote")(self, value) if votes else value)

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        """Also those of the voting donors, whether or not the host ties its own."""
        tied = super().get_expanded_tied_weights_keys(all_submodels)
        for name, seam in self.seams.items():
            tied |= {
                f"seams.{name}.{x}": f"seams.{name}.{y}" for x, y in getattr(seam, "_tied_weights_keys", {}).items()
            }
        return tied

    @property
    def base_model(self) -> OblivionModel:
        """The body. It is not a child, so that tensors keep their names: `host.*` and `seams.*`."""
        body = self.__dict__.get("body")
        if body is None or body.host is not self.host:  # as in a replica that `DataParallel` has made
            body = self.__dict__["body"] = OblivionModel(self.config, self.host, self.seams)
        return body

    def get_decoder(self) -> OblivionModel:
        """The body."""
        return self.base_model

    def complete_cache(self, cache: Cache, static_length: int | None = None) -> Cache:
        """Give an unused cache that was built for the host the layers of the blocks too."""
        return add_blocks(cache, self.config, static_length)

    def _sometimes_idle(self) -> list[nn.Module]:
        return sometimes_idle(self.host)

    def _init_weights(self, module: nn.Module) -> None:
        for seam in self.seams.values():
            head, weigh = (getattr(seam.vote, name, None) for name in ("head", "weigh"))
            if module in (seam.tokens, seam.vote):
                module.reset_parameters()  # type: ignore[operator]
            elif module in (seam.input_stitch, seam.hidden_stitch, head, seam.output_stitch, seam.gate_stitch, weigh):
                reads = module in (seam.input_stitch, seam.hidden_stitch, head)
                initialization.normal_(module.weight, std=module.in_features**-0.5 * reads)  # type: ignore[operator]
                if module.bias is not None:
                    initialization.zeros_(module.bias)
        # Called on its own, this must do for a parent's module what the parent would.
        stacks = (
            [x for x in self.modules() if isinstance(x, PreTrainedModel) and x is not self] if module._buffers else []
        )
        if owners := [stack for stack in stacks if module in stack.modules()]:
            owners[-1]._init_weights(module)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path | None, *args: Any, **kwargs: Any) -> Any:
        """Load a folder that `oblivion fuse` or `save_pretrained` wrote."""
        try:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        except OSError as error:
            if "file named" not in str(error) or SAFE_WEIGHTS_NAME not in str(error):
                raise
            raise OSError(
                f"{pretrained_model_name_or_path} describes a fusion but holds no weights. Make them from the parents "
                "with `oblivion fuse RECIPE OUT` (the flagship's recipe is recipes/oblivion.yaml), then load OUT."
            ) from None

    def save_pretrained(
        self, save_directory: str | Path, *args: Any, save_original_format: bool = False, **kwargs: Any
    ) -> None:
        """Also keep what `oblivion fuse --calibrate` left beside the weights for `oblivion train`."""
        super().save_pretrained(save_directory, *args, save_original_format=save_original_format, **kwargs)
        calibrated = self.name_or_path and any(seam.calibrated for seam in self.config.seams)
        if calibrated and self.should_save_on_this_rank(kwargs.get("is_main_process", True)):
            with suppress(OSError):  # there is none, or it is there already
                found = cached_file(self.name_or_path, HEAD_MAPS, revision=getattr(self.config, "_commit_hash", None))
                (Path(save_directory) / HEAD_MAPS).parent.mkdir(exist_ok=True)
                shutil.copyfile(found, Path(save_directory) / HEAD_MAPS)

    def get_input_embeddings(self) -> nn.Module:
        """The host's token embeddings."""
        return self.host.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        """Replace the host's token embeddings."""
        self.host.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        """The host's output projection."""
        return self.host.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        """Replace the host's output projection."""
        self.host.set_output_embeddings(new_embeddings)

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = None,
        gates: Gate | dict[str, Gate] | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Run the host with its seams. Takes the host's arguments, media included, and returns the host's output.

        Args:
            attention_mask: [rows, tokens]. An expanded mask cannot serve several stacks, and is refused.
            logits_to_keep: As in Transformers, but the loss always covers every label. By default all logits are
                returned, unless a backward pass would have to keep more than `base_loss.PIECE` of them.
            gates: One gate for all seams, or a dict of gates by seam name. A gate is a number, a tensor with a
                value per row, or a [rows, tokens] tensor. Seams that are not named keep the config's gate.
        """
        votes = any(seam.votes for seam in self.config.seams)  # which hold some 8 tensors as large as the logits
        plan = LossPlan(labels, logits_to_keep, self.config.vocab_size * (8 if votes else 1), kwargs)
        if plan.targets is not None and self.config.head is None:
            plan.logits_to_keep = 0  # only the host can make its logits
        keep, kwargs["return_dict"] = plan.logits_to_keep, True
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, gates
        body = self.base_model(*inputs, logits_to_keep=1 if keep is None else keep, **kwargs)
        output = body.host_output
        states, logits = body.last_hidden_state, None if keep is None else output.logits
        if logits is not None and body.voters:
            logits = self._voted(logits, slice_logits_to_keep(states, keep), body.voters)
        loss = plan.loss(logits, partial(self.apply_head, voters=body.voters), states)
        if loss is not None and output.get("aux_loss") is not None:
            loss = loss + self.config.get_text_config().router_aux_loss_coef * plan.share(output.aux_loss).to(
                loss.device
            )
        fields = {**output, "loss": loss, "logits": logits, "cache": body.cache}
        return type(output)(**fields)

    def apply_head(self, states: Tensor, voters: Sequence[str] = ()) -> Tensor:
        """The logits for some of the body's `last_hidden_state`, given its `voters`."""
        hosts = states[..., : self.config.hidden_size] if voters else states
        logits = cap_logits(self.get_output_embeddings()(hosts), **self.config.head or {})
        return self._voted(logits, states, voters) if voters else logits

    def _voted(self, logits: Tensor, states: Tensor, voters: Sequence[str]) -> Tensor:
        votes = [self.seams[name].vote for name in voters]
        return votes[0].mix(votes, logits, states)


OblivionForCausalLM.register_for_auto_class("AutoModelForCausalLM")
