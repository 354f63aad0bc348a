"""The thinker of Qwen3-Omni (Alibaba): towers, deepstack features and three-axis positions. The talker is skipped."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, Qwen3OmniMoeThinkerTextModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter, WeightTransform
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import load_balancing_loss_func
from transformers.utils import ModelOutput

from .base_attention import document_starts
from .base_loss import LossPlan
from .configuration_qwen3_omni import Qwen3OmniConfig
from .omni_model import Encoded, OmniForCausalLM, OmniModel, Rows, name_media
from .qwen3_omni_towers import QwenAudioTower, QwenVisionTower

VISUAL = ("image", "video")
STOCK = "Qwen3OmniMoeThinkerForConditionalGeneration"


class Qwen3OmniModel(OmniModel):
    """The towers and the text stack, under Transformers' names for them."""

    config: Qwen3OmniConfig

    def __init__(self, config: Qwen3OmniConfig) -> None:
        super().__init__(config)
        dtype = torch.get_default_dtype()
        self.audio_tower = QwenAudioTower._from_config(config.audio_config, dtype=dtype)
        self.visual = QwenVisionTower._from_config(config.vision_config, dtype=dtype)
        self.language_model = Qwen3OmniMoeThinkerTextModel._from_config(config.text_config, dtype=dtype)
        self.post_init()

    def encode(
        self,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        video_second_per_grid: Any = None,
        input_features: Tensor | None = None,
        feature_attention_mask: Tensor | None = None,
        use_audio_in_video: bool | None = None,
    ) -> Encoded:
        """Takes what the processor makes. `use_audio_in_video` is not needed: each prompt shows that for itself."""
        vision, encoded = self.config.vision_config, {}
        width, merge = 3 * vision.temporal_patch_size * vision.patch_size**2, vision.spatial_merge_size
        given: dict[str, Any] = {
            "image": (pixel_values, image_grid_thw),
            "video": (pixel_values_videos, video_grid_thw),
        }
        given = {modality: inputs for modality, inputs in given.items() if inputs[0] is not None}
        for modality, (patches, grid) in given.items():
            if grid is None or patches.shape != (grid.prod(1).sum(), width):
                raise ValueError(f"{modality}_grid_thw does not describe patches of the shape {list(patches.shape)}.")
        if not given and self.keeps_pace(self.visual):
            given["blank image"] = torch.zeros(merge**2, width, device=self.device), torch.tensor([[1, merge, merge]])
        if given:  # in one pass, so that all ranks make equally many
            patches, grid = (torch.cat(parts) for parts in zip(*given.values(), strict=True))
            output, sizes = self.visual(patches, grid), (grid.prod(1) // merge**2).tolist()
            levels = [iter(level.split(sizes)) for level in (output.pooler_output, *output.deepstack_features)]
            for modality, (_, grid) in given.items():
                main, *deeper = ([next(level) for _ in grid] for level in levels)
                encoded[modality] = Rows(pooler_output=main, deepstack_features=deeper or None)
        if input_features is not None:
            full = [input_features.shape[2]] * len(input_features)
            frames = full if feature_attention_mask is None else feature_attention_mask.sum(1).tolist()
            clips = [clip[:, :length] for clip, length in zip(input_features, frames, strict=True)]
            encoded["audio"] = Rows(pooler_output=list(self.audio_tower(clips)))
        elif self.keeps_pace(self.audio_tower):
            blank = torch.zeros(self.config.audio_config.num_mel_bins, 1, device=self.device)
            encoded["blank audio"] = Rows(pooler_output=list(self.audio_tower([blank])))
        return encoded

    def _more_inputs(self, input_ids: Tensor, encoded: Encoded) -> dict[str, Any]:
        seen = {kind: encoded[kind] for kind in VISUAL if kind in encoded and encoded[kind].get("deepstack_features")}
        if not seen:
            return {}
        markers = [self.markers(input_ids, modality) for modality in seen]
        order = torch.cat([x.flatten().nonzero()[:, 0] for x in markers]).argsort()
        levels = zip(*(rows.deepstack_features for rows in seen.values()), strict=True)
        joined = [torch.cat([item for items in level for item in items]) for level in levels]
        deeper = [level[order.to(level.device)] for level in joined]
        return {"visual_pos_masks": torch.stack(markers).any(0), "deepstack_visual_embeds": deeper}

    def place(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
        media: dict,
    ) -> Tensor:
        """[4, rows, tokens]: the text position, then time, row and column.

        Visual tokens share positions, so later text lags behind its text position. A cache remembers by how much.
        """
        rows, tokens = input_ids.shape
        if position_ids is None:
            position_ids = torch.arange(tokens, device=input_ids.device) + (cache.get_seq_length() if cache else 0)
        layer = cache.layers[0] if cache is not None and cache.layers else None
        if position_ids.ndim < 3:
            position_ids = position_ids.expand(rows, -1)
            lag = getattr(layer, "text_lag", None)
            if not media and lag is None:
                return position_ids
            past = 0 if layer is None else int(layer.get_seq_length())
            lag = torch.zeros(rows, 1) if lag is None or not past else lag.cpu()
            position_ids = self._three_axes(input_ids.cpu(), position_ids.cpu(), attention_mask, past, lag, media).to(
                input_ids.device
            )
        if layer is not None and len(position_ids) == 4 and tokens > 1 and not torch.compiler.is_compiling():
            layer.text_lag = position_ids[0, :, -1:] - position_ids[1, :, -1:]
        return position_ids

    def _visual_offsets(self, modality: str, media: dict) -> list[Tensor]:
        """For each item, [3, tokens] counted from its start."""
        grids = media.get(f"{modality}_grid_thw", torch.empty(0)).tolist()
        merge = self.config.vision_config.spatial_merge_size
        seconds = media.get("video_second_per_grid", []) if modality == "video" else [1] * len(grids)
        if len(seconds) != len(grids):
            raise ValueError(f"video_second_per_grid needs a number for each of the {len(grids)} videos.")
        offsets = []
        for (pairs, rows, columns), step in zip(grids, seconds, strict=True):
            times = torch.arange(pairs) * float(step) * self.config.position_id_per_seconds
            offsets.append(torch.cartesian_prod(times, torch.arange(rows / merge), torch.arange(columns / merge)).T)
        return offsets

    def _three_axes(
        self, ids: Tensor, text: Tensor, mask: Tensor | None, past: int, lag: Tensor, media: dict
    ) -> Tensor:
        ids = F.pad(ids, (text.shape[1] - ids.shape[1], 0), value=-1)  # generate may hold more positions than ids
        offsets = {modality: self._visual_offsets(modality, media) for modality in VISUAL}
        markers = {modality: self.markers(ids, modality) for modality in (*VISUAL, "audio")}
        if past and text.shape[1] > past and any(markers[kind][:, :past].any() for kind in VISUAL):
            if all(markers[kind].sum() == sum(x.shape[1] for x in offsets[kind]) for kind in VISUAL):
                lag = torch.zeros_like(lag)  # the whole conversation is here, with all its media
            else:
                for kind in VISUAL:
                    markers[kind][:, :past] = False
        axes, starts = (text - lag).expand(3, -1, -1).clone(), F.pad(document_starts(text, mask), (0, 1), value=True)
        edges = F.pad(torch.stack(list(markers.values())).any(0).int(), (1, 1)).diff().nonzero().tolist()
        for (row, start), (_, end) in zip(edges[::2], edges[1::2], strict=True):  # each unbroken run of markers
            for modality in VISUAL:
                if not (here := markers[modality][row, start:end]).any():
                    continue
                if not offsets[modality] or offsets[modality][0].shape[1] != here.sum():
                    raise ValueError(f"A run of {int(here.sum())} {modality} markers does not match its {modality}.")
                own, origin, run = offsets[modality].pop(0), axes[0, row, start].item(), axes[:, row, start:end]
                run[:, here], run[:, ~here] = origin + own, origin + torch.arange(float((~here).sum()))
                # Text resumes one past whichever ends the run: the pictures or their sound.
                advance = own.max() + 1 if here[-1] else (~here).sum()
                axes[:, row, end : end + int(starts[row, end:].int().argmax())] += advance - (end - start)
        return torch.cat([text[None].float(), axes])


class Qwen3OmniForCausalLM(OmniForCausalLM):
    """Qwen3-Omni's thinker, which reads pictures, video and sound, and answers in text."""

    config: Qwen3OmniConfig
    input_modalities = ("image", "video", "audio", "text")
    _tied_weights_keys = {"lm_head.weight": "model.language_model.embed_tokens.weight"}
    _keys_to_ignore_on_load_unexpected = [r"^talker\.", r"^code2wav\."]

    def __init__(self, config: Qwen3OmniConfig) -> None:
        super().__init__(config)
        self.model = Qwen3OmniModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _conversions(self) -> list[WeightTransform]:
        experts = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
        stock = get_checkpoint_conversion_mapping(STOCK)
        return [*stock, *(WeightConverter(name, name, [_Upright(1, 2, check_dims=True)]) for name in experts)]

    def _published_conversions(self) -> list[WeightTransform]:
        """Under `thinker.`, and experts one by one."""
        names, experts = map(get_checkpoint_conversion_mapping, (STOCK, self.config.text_config.model_type))
        return [*names, *experts]

    def _losses(self, loss: Tensor | None, stack: ModelOutput, plan: LossPlan, **inputs: Any) -> dict[str, Any]:
        if not stack.get("router_logits"):
            return {"loss": loss}
        text = self.config.text_config
        aux = load_balancing_loss_func(
            stack.router_logits, text.num_experts, text.num_experts_per_tok, inputs["attention_mask"]
        )
        return {
            "loss": None if loss is None else loss + text.router_aux_loss_coef * plan.share(aux).to(loss.device),
            "aux_loss": aux,
        }


class _Upright(Transpose):
    """Transposes fused experts that were saved the other way round, which only their shapes can tell."""

    def convert(self, input_dict: dict, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        text, (stored,) = kwargs["model"].config.get_text_config(), input_dict.values()
        stored, name = stored[0] if isinstance(stored, list) else stored, kwargs["full_layer_name"]
        turned = stored.shape[1:] != kwargs["model"].get_parameter(name).shape[1:]  # a rank may get only some experts
        if turned and text.hidden_size in (text.moe_intermediate_size, 2 * text.moe_intermediate_size):
            raise ValueError("These experts are transposed, and one of their matrices is square, so it cannot be told.")
        return {kwargs["target_patterns"][0]: stored.mT.contiguous() if turned else stored}


name_media(Qwen3OmniForCausalLM, Qwen3OmniModel.encode)
Qwen3OmniForCausalLM.register_for_auto_class("AutoModelForCausalLM")
