"""The config of Step-3.5, in the spelling that StepFun publishes. Transformers' own spelling is read too."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from .base_config import require
from .base_decoder import DecoderConfig, rope_settings

LAYER_TYPES = ("full_attention", "sliding_attention")
HEAD_FIELDS = ("num_attention_heads", "num_attention_groups", "head_dim")
# A file may state these, but the architecture exists with one value only.
FIXED = {
    "use_qk_norm": True,
    "zero_centered": True,
    "use_moe": True,
    "need_fp32_gate": True,
    "sink": False,
    "att_impl_type": "GQA",
    "moe_every_n_layer": 1,
    "moe_layer_offset": 0,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "output_router_logits": False,
}
# A key that we do not know is refused if it is set, and if its name speaks of the layers.
MATHEMATICAL = re.compile(
    "attn|attention|head|qk|rope|rotary|norm|moe|expert|router|swa|window|sink|mlp|gate|glu|logit|scale|scaling|softcap"
    "|bias|act(_|$|iv)|embed|mtp|layer|residual|clamp|clip"
)
HARMLESS = re.compile("_.*|output_.*|.*_implementation|.*_token_ids?|.*_loss_(coef|weight)")
HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only")
EXPERTS_AT = re.compile(r"layers\.(\d+)\.moe\.")


class Step3p5Config(DecoderConfig):
    """Sizes default to those of Step-3.5-Flash. A per-layer list may cover the draft layers too, or stop before them.

    Args:
        num_nextn_predict_layers: Draft layers for multi-token prediction (MTP), numbered after the others.
        mtp_loss_weight: The weight of the draft layers' mean loss in `loss`. At 0 training does not run them.
        num_attention_groups: Key and value heads.
        attention_other_setting: The head counts and size for the layers of its `attention_type`.
        rope_theta: One number, or one for each layer.
        yarn_only_types: The layer types to which `rope_scaling` applies, whatever its kind. By default, full ones.
        use_rope_layers: Whether each layer rotates at all. Empty means that all do.
        moe_layers_enum: The layers with experts, as a list or comma-separated. Loading takes it from the tensors if
            need be. By default, those from 3 on.
        swiglu_limits: For each layer, the clamp in its routed experts. 0 means none.
        swiglu_limits_shared: Likewise for the shared expert or the dense MLP.
    """

    model_type = "step3p5"
    title = "Step-3.5"
    attribute_map = {
        "num_key_value_heads": "num_attention_groups",
        "num_local_experts": "moe_num_experts",
        "n_routed_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_top_k",
        "num_mtp_layers": "num_nextn_predict_layers",
        "share_expert_dims": "share_expert_dim",
    }

    vocab_size: int = 128_896
    hidden_size: int = 4096
    intermediate_size: int = 11_264
    num_hidden_layers: int = 45
    num_nextn_predict_layers: int = 0
    mtp_loss_weight: float = 0.0
    num_attention_heads: int = 64
    num_attention_groups: int = 8
    head_dim: int = 128
    attention_other_setting: Any = None
    layer_types: Any = None
    sliding_window: int | None = 512
    use_head_wise_attn_gate: bool = True
    attention_dropout: float = 0.0
    rope_theta: Any = 10_000.0
    partial_rotary_factors: Any = None
    rope_scaling: Any = None
    yarn_only_types: Any = None
    use_rope_layers: Any = None
    max_position_embeddings: int = 262_144
    moe_layers_enum: Any = None
    moe_num_experts: int = 288
    moe_top_k: int = 8
    moe_intermediate_size: int = 1280
    share_expert_dim: int = 1280
    moe_router_activation: str = "sigmoid"
    moe_router_scaling_factor: float = 3.0
    norm_expert_weight: bool = True
    use_moe_router_bias: bool = True
    swiglu_limits: Any = None
    swiglu_limits_shared: Any = None
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    bos_token_id: int | None = 0
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    initializer_range: float = 0.02
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        for alias in self.attribute_map.keys() & kwargs.keys():
            setattr(self, alias, kwargs.pop(alias))
        for name, value in (FIXED | {"query_pre_attn_scalar": self.head_dim}).items():
            given = kwargs.pop(name, None)
            require(given in (None, value), f"{name} must be {value!r}, not {given!r}: Step-3.5 has no other form.")
        self._read_layer_types(kwargs.pop("mtp_layer_types", None))
        sliding = [kwargs.pop(name, None) for name in ("num_sliding_attention_heads", "swa_num_attention_heads")]
        self._read_heads(sliding[0] or sliding[1], kwargs.pop("per_layer_config", None))
        self._read_rotary(kwargs.pop("rope_parameters", None))
        self._read_experts(kwargs.pop("mlp_layer_types", None), kwargs.pop("moe_layer_freq", None))
        require("sparse" not in (kwargs.pop("mtp_mlp_layer_types", None) or []), "mtp_mlp_layer_types must be dense.")
        for name in (name for name, value in kwargs.items() if value and not HARMLESS.fullmatch(name)):
            require(not MATHEMATICAL.search(name), f"{name} is not a setting that we know. If it is inert, remove it.")
        super().__post_init__(**kwargs)

    @classmethod
    def completed(cls, fields: dict[str, Any], tensor_names: Callable[[], Iterable[str]]) -> dict[str, Any]:
        """A file that does not say which layers have experts leaves that to its tensors."""
        if any(fields.get(name) is not None for name in ("moe_layers_enum", "mlp_layer_types", "moe_layer_freq")):
            return fields
        names = tensor_names()
        found = sorted({int(x[1]) for x in map(EXPERTS_AT.search, names) if x})
        return fields | {"moe_layers_enum": found} if names else fields

    @classmethod
    def get_config_dict(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> tuple[dict, dict]:
        """The file's fields, `completed`."""
        where = {key: kwargs[key] for key in HUB_OPTIONS if kwargs.get(key) is not None}

        def tensor_names() -> Iterable[str]:
            with suppress(OSError):
                return json.loads(
                    Path(cached_file(pretrained_model_name_or_path, SAFE_WEIGHTS_INDEX_NAME, **where)).read_bytes()
                )["weight_map"]
            with suppress(OSError):
                return safe_open(cached_file(pretrained_model_name_or_path, SAFE_WEIGHTS_NAME, **where), "pt").keys()
            return []

        fields, rest = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        return cls.completed(fields, tensor_names), rest

    @property
    def depth(self) -> int:
        """The number of layers, draft layers included."""
        return self.num_hidden_layers + self.num_nextn_predict_layers

    @property
    def moe_layers(self) -> list[int]:
        """The layers that have experts."""
        return [int(index) for index in self.moe_layers_enum.split(",") if index.strip()]

    def attention_type(self, index: int) -> str:
        """The kind of attention in a layer."""
        return (self.layer_types + self.mtp_layer_types)[index]

    def layer_heads(self, index: int) -> tuple[int, ...]:
        """A layer's query heads, key and value heads, and head size."""
        other = self.attention_other_setting or {}
        other = other if other.get("attention_type") == self.attention_type(index) else {}
        return tuple(other.get(name, getattr(self, name)) for name in HEAD_FIELDS)

    def layer_rotary(self, index: int) -> tuple[dict[str, Any], int] | None:
        """A layer's rotary settings and head size, or None if it rotates nothing."""
        return (self._rope(index), self.layer_heads(index)[2]) if self.use_rope_layers[index] else None

    def to_dict(self) -> dict[str, Any]:
        """As published, where `layer_types` runs on through the draft layers. In memory, caches need it to stop."""
        fields = super().to_dict() | FIXED | {"num_key_value_heads": self.num_attention_groups}  # as PEFT seeks it
        return fields | {"layer_types": self.layer_types + fields.pop("mtp_layer_types")}

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved. `Trainer` resumes only from Transformers' spelling of layer types and of rotary scaling."""
        fields = {name: value for name, value in self.published_fields().items() if name != "rope_scaling"}
        fields |= {"layer_types": self.layer_types, "mtp_layer_types": self.mtp_layer_types}
        return fields | {
            "rope_parameters": {self.attention_type(n): self._rope(n) for n in reversed(range(self.depth))}
        }

    def published_fields(self) -> dict[str, Any]:
        """As StepFun publishes it. Transformers' own config class refuses a null `pad_token_id`."""
        fields = {name: x for name, x in super().to_diff_dict().items() if (name, x) != ("pad_token_id", None)}
        return {name: x for name, x in fields.items() if name != "num_key_value_heads"}

    def _rope(self, index: int) -> dict[str, Any]:
        scaling = self.rope_scaling if self.attention_type(index) in self.yarn_only_types else None
        own = {"rope_theta": self.rope_theta[index], "partial_rotary_factor": self.partial_rotary_factors[index]}
        return rope_settings(scaling, 0) | own

    def _per_layer(self, name: str, default: Any, *, by_type: bool = True) -> list:
        """A setting for every layer. Where the list stops, a draft layer follows the last layer of its type."""
        values = getattr(self, name)
        if not isinstance(values, list | tuple) or not values:
            return [default if values in (None, [], ()) else values] * self.depth
        lengths = dict.fromkeys([self.num_hidden_layers, self.depth])
        require(len(values) in lengths, f"{name} has {len(values)} entries, not {' or '.join(map(str, lengths))}.")
        like = dict(zip(self.layer_types, values, strict=False)) if by_type else {}
        return [*values, *(like.get(self.attention_type(n), default) for n in range(len(values), self.depth))]

    def _read_layer_types(self, draft_types: list[str] | None) -> None:
        main, drafts = self.num_hidden_layers, self.num_nextn_predict_layers
        require(isinstance(drafts, int) and drafts >= 0, f"num_nextn_predict_layers must be 0 or more, not {drafts}.")
        types = list(self.layer_types or ["full_attention"] * main)
        if len(types) == main:
            types += draft_types or ["sliding_attention" if "sliding_attention" in types else "full_attention"] * drafts
        self._check_layer_types(LAYER_TYPES, types, self.depth)
        self.layer_types, self.mtp_layer_types = types[:main], types[main:]
        if "sliding_attention" in types:
            window = self.sliding_window
            require(isinstance(window, int) and window >= 2, f"sliding_window must be at least 2, not {window}.")
        require(self.mtp_loss_weight >= 0, f"mtp_loss_weight must be 0 or more, not {self.mtp_loss_weight}.")
        require(drafts or not self.mtp_loss_weight, "mtp_loss_weight needs num_nextn_predict_layers above 0.")

    def _read_heads(self, sliding_heads: int | None, per_layer: dict | None) -> None:
        per_layer = {int(index): overrides for index, overrides in (per_layer or {}).items()}
        sliding_heads = sliding_heads or next((x.get("num_attention_heads") for x in per_layer.values()), None)
        if sliding_heads and not self.attention_other_setting:
            self.attention_other_setting = {"attention_type": "sliding_attention", "num_attention_heads": sliding_heads}
        if other := self.attention_other_setting:
            kind = other.get("attention_type")
            require(kind in LAYER_TYPES, f"attention_other_setting needs an attention_type in {LAYER_TYPES}.")
            other = self.attention_other_setting = {name: getattr(self, name) for name in HEAD_FIELDS} | other
            unknown = other.keys() - {"attention_type", "true_head_dim", *HEAD_FIELDS}
            require(not unknown, f"attention_other_setting has {sorted(unknown)}, which we do not know.")
            require(other.get("true_head_dim") in (None, other["head_dim"]), "true_head_dim must equal head_dim.")
            agrees = kind != "sliding_attention" or sliding_heads in (None, other["num_attention_heads"])
            require(agrees, f"attention_other_setting does not give the sliding layers {sliding_heads} heads.")
        for index in range(self.depth):
            heads, groups, _ = self.layer_heads(index)
            require(heads % groups == 0, f"num_attention_groups, {groups}, does not divide {heads} attention heads.")
            if per_layer and index < self.num_hidden_layers:
                stated = {"num_attention_heads": self.num_attention_heads} | per_layer.get(index, {})
                require(
                    stated == {"num_attention_heads": heads},
                    "per_layer_config can only give all sliding layers one num_attention_heads.",
                )

    def _read_rotary(self, by_type: dict[str, Any] | None) -> None:
        if by_type:
            types = self.layer_types + self.mtp_layer_types
            by_type = by_type if any(kind in by_type for kind in types) else dict.fromkeys(types, by_type)
            require(by_type.keys() >= set(types), f"rope_parameters needs settings for each of {sorted(set(types))}.")
            settings = [rope_settings(by_type[kind], 10_000.0) for kind in types]
            thetas, factors = zip(
                *((x.pop("rope_theta"), x.pop("partial_rotary_factor", 1.0)) for x in settings), strict=True
            )
            # Lists say more, since they can differ within a type.
            self.rope_theta = self.rope_theta if isinstance(self.rope_theta, list) else thetas
            self.partial_rotary_factors = self.partial_rotary_factors or factors
            scaled = {kind: x for kind, x in zip(types, settings, strict=True) if x["rope_type"] != "default"}
            self.rope_scaling = next(iter(scaled.values()), None)
            self.yarn_only_types = list(scaled) or self.yarn_only_types
            require(all(x == self.rope_scaling for x in scaled.values()), "rope_parameters can have one scaling only.")
        if self.yarn_only_types is None:
            self.yarn_only_types = ["full_attention"]
        require(
            self.yarn_only_types or not self.rope_scaling,
            "yarn_only_types is empty, which some readers take as all layers and some as none. List the layer types.",
        )
        require(set(self.yarn_only_types) <= set(LAYER_TYPES), f"yarn_only_types may hold only {LAYER_TYPES}.")
        self.rope_theta = self._per_layer("rope_theta", 10_000.0)
        self.partial_rotary_factors = self._per_layer("partial_rotary_factors", 1.0)
        self.use_rope_layers = self._per_layer("use_rope_layers", True, by_type=False)
        for index, factor in enumerate(self.partial_rotary_factors):
            self._rope(index)  # refuses an unknown scaling
            rotated = int(factor * self.layer_heads(index)[2])
            require(
                0 < factor <= 1 and rotated > 0 and rotated % 2 == 0,
                f"partial_rotary_factors[{index}] is {factor}, which must leave an even number of a head's dimensions.",
            )

    def _read_experts(self, mlp_types: list[str] | None, frequency: list[int] | None) -> None:
        sparse = [kind == "sparse" for kind in mlp_types] if mlp_types else frequency
        if self.moe_layers_enum is None:
            listed = [index for index, flag in enumerate(sparse or []) if flag]
            self.moe_layers_enum = listed if sparse else range(3, self.num_hidden_layers)
        if not isinstance(self.moe_layers_enum, str):
            self.moe_layers_enum = ",".join(map(str, self.moe_layers_enum))
        numbers = {"", *map(str, range(self.num_hidden_layers))}
        require(
            {index.strip() for index in self.moe_layers_enum.split(",")} <= numbers,
            f"moe_layers_enum must list layers from 0 to {self.num_hidden_layers - 1}, not {self.moe_layers_enum!r}.",
        )
        require(0 < self.moe_top_k <= self.moe_num_experts, f"moe_top_k must be from 1 to {self.moe_num_experts}.")
        activation = self.moe_router_activation
        require(activation in ("sigmoid", "softmax"), f"moe_router_activation is sigmoid or softmax, not {activation}.")
        for name in ("swiglu_limits", "swiglu_limits_shared"):
            limits = [limit or 0 for limit in self._per_layer(name, 0, by_type=False)]
            require(min(limits) >= 0, f"{name} must not be negative.")
            setattr(self, name, limits)


Step3p5Config.register_for_auto_class()
