"""`generate` as replays of CUDA graphs, which spare the kernel launches that otherwise bound it. Nothing is compiled.

Transformers' own decoding loops still run. Our models hand them a `GraphDecoder` in place of themselves. It lets the
model read the prompt, then moves the cache into slots, which are tensors that stay in place, and replays each step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, LogitsProcessorList, PreTrainedModel
from transformers.cache_utils import DummyLayer, LinearAttentionLayer
from transformers.generation.candidate_generator import (
    AssistedCandidateGenerator,
    CandidateGenerator,
    PromptLookupCandidateGenerator,
)
from transformers.utils import ModelOutput

from .graph_cache import ATTENTION_LAYERS, GRAPH_TOKENS, Slots
from .graph_capture import OUR_PACKAGE, Inputs, StepGraphs, can_capture, text_votes_of
from .graph_lookup import decode_with_lookup
from .sampling import with_shortlist
from .switch import fast_paths_on

MIN_NEW_TOKENS = 8  # fewer do not repay a capture
# The most that a model keeps for its next call.
MAX_KEPT_BYTES = 2**30
MAX_KEPT_GRAPHS = 8


class StepOutput(NamedTuple):
    """A step's output without the cache, which a graph must not keep alive."""

    output_class: type[ModelOutput]
    tensors: dict[str, Tensor]  # the logits, and the last hidden states if draft layers read them


class Fingerprint(NamedTuple):
    """All that a graph takes for granted about a model. While this stays the same, a later call can replay it."""

    module_ids: list[int]
    tensor_addresses: list[int]
    config: dict[str, Any]
    uses_autocast: bool


@dataclass
class Workspace:
    """Slots for a cache, and the graphs that read and write them."""

    slots: Slots
    graphs: StepGraphs[Any]
    fingerprint: Fingerprint | None  # None if no later call may use these graphs

    def is_worth_keeping(self) -> bool:
        """Whether a later call could use it, and it is small enough to keep until then."""
        is_reusable = self.fingerprint is not None and self.slots.origin == 0 and not self.graphs.has_failed
        return is_reusable and self.slots.nbytes <= MAX_KEPT_BYTES and len(self.graphs) <= MAX_KEPT_GRAPHS


kept_workspaces: WeakKeyDictionary[nn.Module, Workspace] = WeakKeyDictionary()


def _fingerprint(model: PreTrainedModel, cache: Cache) -> Fingerprint | None:
    if not isinstance(model, PreTrainedModel):  # a draft layer's wrapper, which lasts for one call
        return None
    if any(type(layer) is LinearAttentionLayer for layer in cache.layers):  # the graph holds this cache's own states
        return None
    modules = list(model.modules())
    known_packages = f"{OUR_PACKAGE}.", "transformers.", "torch."
    if not all(type(module).__module__.startswith(known_packages) for module in modules):
        return None  # modules of other libraries, such as adapters, have switches that we cannot see
    tensors = [tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values())]
    return Fingerprint(
        module_ids=[id(module) for module in modules],
        tensor_addresses=[getattr(tensor, "qdata", tensor).data_ptr() for tensor in tensors if tensor is not None],
        config=model.config.to_dict(),
        uses_autocast=torch.is_autocast_enabled("cuda"),
    )


class GraphDecoder:
    """Stands in for the model in one call of `generate`. Whatever it does not define, it takes from the model.

    Use it as a context manager: on leaving, the cache is an ordinary one again.
    """

    def __init__(self, model: PreTrainedModel, cache: Cache, new_tokens: int) -> None:
        self.model = model
        self.cache = cache
        self.steps_left = new_tokens
        self.max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
        self.fingerprint = _fingerprint(model, cache)
        self.workspace: Workspace | None = None
        self.has_read_prompt = False
        self.text_votes = text_votes_of(model)

        # For decoding with drafts.
        self.round_tokens = 0  # the tokens of a full round: its drafts and one more. It stays 0 without drafts
        self.cached_tokens = 0  # set by prompt lookup, whenever one of its loops takes over from the other
        self.stays_eager = False
        self.assistant: GraphDecoder | None = None

    @staticmethod
    def applies(
        model: PreTrainedModel,
        config: GenerationConfig,
        input_ids: Tensor,
        kwargs: dict[str, Any],
        drafts: bool = False,
    ) -> bool:
        """Whether the steps of this call are all alike, and run no Python that the user counts on."""
        if config.disable_compile or config.output_attentions or config.output_hidden_states or not fast_paths_on():
            return False
        if kwargs.get("synced_gpus") or kwargs.get("position_ids") is None:
            return False
        if drafts and getattr(model.config, "reads_text", False):  # the slots would still hold rejected tokens
            return False
        if config.is_assistant:
            if not drafts:  # it drafts for a model that decodes without graphs
                return False
        elif config.max_length - input_ids.shape[1] < MIN_NEW_TOKENS:
            return False
        return _cache_suits_graphs(kwargs.get("cache"), drafts) and can_capture(model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __enter__(self) -> None:
        """Nothing is prepared here: graphs are captured as the steps come."""

    def __exit__(self, *error: object) -> None:
        if self.assistant is not None:
            self.assistant.__exit__()
        if self.workspace is not None:
            self.workspace.slots.move_out()
            if self.workspace.is_worth_keeping():
                kept_workspaces[self.model] = self.workspace

    def decode(self, input_ids: Tensor, logits_processor: LogitsProcessorList, *args: Any, **kwargs: Any) -> Any:
        """In place of `_sample`."""
        return GenerationMixin._sample(self, input_ids, with_shortlist(logits_processor), *args, **kwargs)

    # What Transformers' loops call.

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        """Make the loop ask `get_compiled_call` for its step."""
        return True

    def get_compiled_call(self, *args: Any) -> Callable[..., ModelOutput]:
        """The function for each step."""
        return self

    def _prefill(self, *args: Any, **kwargs: Any) -> ModelOutput:
        """The model itself reads the prompt. A later loop, such as an assistant's next round, begins with a step."""
        if self.has_read_prompt:
            return GenerationMixin._prefill(self, *args, **kwargs)
        self.has_read_prompt = True
        return self.model._prefill(*args, **kwargs)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> Inputs:
        """The model's own inputs for the next step."""
        if self.stays_eager or not self.has_read_prompt:
            return self.model.prepare_inputs_for_generation(input_ids, **kwargs)
        if kwargs.get("is_first_iteration"):  # of a loop that takes over from another, so there is no prompt to read
            kwargs["is_first_iteration"] = False
            kwargs["next_sequence_length"] = input_ids.shape[1] - self.cached_tokens
        kwargs["cache"] = None  # if it saw static layers, a stock model would expand the mask in every step
        inputs = self.model.prepare_inputs_for_generation(input_ids, **kwargs)
        inputs["cache"] = self.cache
        return inputs

    def __call__(self, **inputs: Any) -> ModelOutput:
        if self.stays_eager or not self.has_read_prompt:
            self.has_read_prompt = True
            return self.model(**inputs)
        return self._step(inputs)

    # One step.

    def _step(self, inputs: Inputs) -> ModelOutput:
        del inputs["cache"]
        attention_mask = inputs.pop("attention_mask", None)  # the slots have a mask of their own
        tokens = inputs["input_ids"].shape[1]
        padded_tokens = tokens
        if 1 < tokens < self.round_tokens:  # a round with fewer drafts is padded, so that one graph serves all rounds
            positions_left = self.max_positions - self.cache.get_seq_length()
            padded_tokens = max(tokens, min(self.round_tokens, positions_left))
            _pad_inputs(inputs, padded_tokens)

        if self.workspace is None or self.workspace.slots.filled + padded_tokens > self.workspace.slots.capacity:
            self._leave_workspace()
            self.workspace = self._enter_workspace(inputs["input_ids"], attention_mask)
        output_class, tensors = self._replay(self.workspace, inputs)
        self.workspace.slots.filled += padded_tokens
        self.workspace.slots.drop_last(padded_tokens - tokens)
        self.steps_left -= 1

        # The next replay overwrites these tensors. Only the plain loop copies the logits by itself.
        loop_copies_them = tokens == 1 and self.round_tokens == 0 and len(tensors) == 1
        if not loop_copies_them:
            tensors = {name: tensor[:, :tokens].clone() for name, tensor in tensors.items()}
        return output_class(**tensors, cache=self.cache)

    def _replay(self, workspace: Workspace, inputs: Inputs) -> StepOutput:
        slots = workspace.slots
        if self.text_votes is None or not self.text_votes.applies(slots.cache):
            return workspace.graphs.run(partial(_forward, partial(_run_model, self.model), slots), inputs)
        replay_host = partial(workspace.graphs.run, partial(_forward, self.text_votes.run_host, slots), inputs)
        step = self.text_votes.step(replay_host, {**inputs, "attention_mask": slots.mask}, slots.cache)
        return StepOutput(step.output_class, {"logits": step.logits})

    def _leave_workspace(self) -> None:
        if self.workspace is not None:
            self.workspace.slots.move_out()
            self.workspace = None  # which frees the graphs' memory before more is allocated

    def _enter_workspace(self, input_ids: Tensor, attention_mask: Tensor | None) -> Workspace:
        """Move the cache into slots with room for this step and more: those of an earlier call, if they fit."""
        rows, tokens = input_ids.shape
        past = int(self.cache.get_seq_length())
        slots = Slots(self.cache, new_tokens=max(tokens, min(self.steps_left, GRAPH_TOKENS)))
        workspace = kept_workspaces.pop(self.model, None)
        if workspace is None or workspace.fingerprint != self.fingerprint or workspace.slots.layout != slots.layout:
            workspace = Workspace(slots, StepGraphs(), self.fingerprint)
        past_mask = input_ids.new_ones(rows, past) if attention_mask is None else attention_mask[:, :past]
        workspace.slots.move_in(self.cache, past_mask)
        return workspace

    # Decoding with drafts.

    def decode_with_drafts(self, input_ids: Tensor, **kwargs: Any) -> ModelOutput | Tensor:
        """In place of `_assisted_decoding`."""
        if kwargs["generation_config"].prompt_lookup_num_tokens is not None:
            return decode_with_lookup(self, input_ids, **kwargs)
        return GenerationMixin._assisted_decoding(self, input_ids, **kwargs)

    def _get_candidate_generator(self, **kwargs: Any) -> CandidateGenerator:
        """The model's own drafter, changed so that whatever drafts does so in graphs too."""
        drafter = self.model._get_candidate_generator(**kwargs)
        self.round_tokens = getattr(drafter, "num_drafting_tokens", 0) + 1
        self.stays_eager = _needs_outputs_that_graphs_lack(drafter)
        if hasattr(drafter, "depths"):  # Step-3.5's draft layers
            drafter.depths = [GraphDecoder(depth, depth.cache, self.steps_left) for depth in drafter.depths]
        if type(drafter) is AssistedCandidateGenerator:
            generate_candidates = drafter._generate_candidates

            def generate_in_graphs(arguments: dict[str, Any]) -> object:
                return generate_candidates({**arguments, "custom_generate": self._run_assistant})

            drafter._generate_candidates = generate_in_graphs
        if type(drafter) is PromptLookupCandidateGenerator:
            # It would wait for the GPU at each draft. The processors are applied anyway when the drafts are checked.
            drafter.logits_processor = None
        return drafter

    def _run_assistant(self, model: PreTrainedModel, input_ids: Tensor, **kwargs: Any) -> ModelOutput | Tensor:
        """One round of an assistant model, which gets a decoder of its own in its first round."""
        is_first_round = self.assistant is None and not kwargs["cache"].get_seq_length()
        if is_first_round and self.applies(model, kwargs["generation_config"], input_ids, kwargs, drafts=True):
            self.assistant = GraphDecoder(model, kwargs["cache"], self.steps_left)
        return GenerationMixin._sample(self.assistant or model, input_ids, **kwargs)


def _forward(run: Callable[..., Any], slots: Slots, inputs: Inputs) -> Any:
    """What a graph captures."""
    slots.is_in_step = True
    try:
        output = run(**inputs, attention_mask=slots.mask, cache=slots.cache)
    finally:
        slots.is_in_step = False
    slots.filled_on_device += inputs["input_ids"].shape[1]
    return output


def _run_model(model: PreTrainedModel, **inputs: Any) -> StepOutput:
    output = model(**inputs)
    return StepOutput(type(output), {name: output[name] for name in ("logits", "final_stream") if name in output})


def _cache_suits_graphs(cache: Cache | None, drafts: bool) -> bool:
    if cache is None or type(cache) is not DynamicCache or cache.offloading:
        return False
    layer_classes = {type(layer) for layer in cache.layers if not isinstance(layer, DummyLayer)}
    if layer_classes == {LinearAttentionLayer}:  # such a cache cannot tell its length
        return False
    if drafts:  # a graph cannot roll a recurrent layer back when a draft is rejected
        return layer_classes <= set(ATTENTION_LAYERS)
    if any(getattr(layer, "record_past", False) for layer in cache.layers):  # someone means to roll it back
        return False
    return layer_classes <= {*ATTENTION_LAYERS, LinearAttentionLayer}


def _needs_outputs_that_graphs_lack(drafter: CandidateGenerator) -> bool:
    if not getattr(drafter, "requires_model_outputs", False):
        return False
    return any(option != "output_final_stream" for option in drafter.model_kwargs_overrides)


def _pad_inputs(inputs: Inputs, tokens: int) -> None:
    """Lengthen a step to so many tokens, in place. The last token is repeated, and the positions count on."""
    input_ids = inputs["input_ids"]
    position_ids = inputs["position_ids"]
    extra = tokens - input_ids.shape[1]
    later_positions = position_ids[..., -1:] + torch.arange(1, extra + 1, device=position_ids.device)
    inputs["input_ids"] = torch.cat([input_ids, input_ids[:, -1:].expand(-1, extra)], dim=-1)
    inputs["position_ids"] = torch.cat([position_ids, later_positions], dim=-1)
    if "logits_to_keep" in inputs:
        inputs["logits_to_keep"] = tokens
