"""What `generate` needs from all our models, beyond Transformers' own mixin."""

from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from .generation_replay import Replay, replay_applies


class BaseGenerationMixin(GenerationMixin):
    """Replays decoding steps on a GPU, keeps masks in 2D, and lets assisted decoding continue from a cache."""

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """Leave the mask in 2D for a static cache too. Each stack builds its own."""
        return attention_mask

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, already_cached: int = 0, **kwargs: Any
    ) -> dict[str, Any]:
        """The inputs for one step."""
        if already_cached and kwargs["is_first_iteration"]:
            kwargs["next_sequence_length"] = (input_ids if inputs_embeds is None else inputs_embeds).shape[
                1
            ] - already_cached
        return self._inputs_for_step(input_ids, inputs_embeds=inputs_embeds, **kwargs)

    def _inputs_for_step(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def _sample(self, input_ids: Tensor, *args: Any, generation_config: Any, **kwargs: Any) -> Any:
        if kwargs.get("synced_gpus") or not replay_applies(self, generation_config, input_ids, kwargs):
            return super()._sample(input_ids, *args, generation_config=generation_config, **kwargs)
        replay = Replay(self, kwargs["cache"], generation_config.max_length - input_ids.shape[1])
        return replay.sample(input_ids, *args, generation_config=generation_config, **kwargs)

    def _assisted_decoding(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Stock would feed a second turn's whole conversation to a cache that holds the first.
        cache = kwargs.get("cache")
        past = 0 if cache is None else int(cache.get_seq_length())
        return super()._assisted_decoding(input_ids, *args, **kwargs, **({"already_cached": past} if past else {}))

    def _get_candidate_generator(self, *, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:
        theirs = {key: value for key, value in model_kwargs.items() if key not in ("already_cached", "gates")}
        if kwargs["generation_config"].use_mtp and (drafter := self._mtp_drafter(model_kwargs=theirs, **kwargs)):
            return drafter
        return super()._get_candidate_generator(model_kwargs=theirs, **kwargs)

    def _mtp_drafter(self, **kwargs: Any) -> Any:
        """What drafts for `use_mtp`, if not Transformers' own class."""

    def _get_static_cache_init_shape(self) -> None:
        """Layers size their caches on first use, since one config may not tell all their shapes."""
