"""The config of Step-3.5 (StepFun).

Its fields are spelt as StepFun publishes them, and Transformers' spelling of the same settings is read too. Reading a
file expands each per-layer setting into a list with an entry for every layer, and refuses what is not implemented.

Draft layers are the extra layers for multi-token prediction (MTP). They are numbered after the main layers.
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from .base_config import require
from .base_decoder import DEFAULT_ROPE_THETA, DecoderConfig, RotarySpec, normalize_rope_parameters

FULL = "full_attention"
SLIDING = "sliding_attention"
LAYER_TYPES = (FULL, SLIDING)
HEAD_FIELDS = ("num_attention_heads", "num_attention_groups", "head_dim")
# A file may state these, but the architecture exists with one value only.
FIXED_FIELDS = {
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
# Transformers has a class for this model type, `Step3p7TextModel`, which knows none of the experts' tensors. It would
# load a folder with random experts, and only log that. It divides by the root of this field, which we have no use for,
# so saving a 0 makes it fail as it is built. Its config class still reads the file, which tokenizers and vLLM rely on.
STOCK_CLASS_GUARD = {"query_pre_attn_scalar": 0}
# An unknown field is refused if it is set and its name suggests that it changes what the layers compute.
ARCHITECTURAL_NAME = re.compile(
    "attn|attention|head|qk|rope|rotary|norm|moe|expert|router|swa|window|sink|mlp|gate|glu|logit|scale|scaling|softcap"
    "|bias|act(_|$|iv)|embed|mtp|layer|residual|clamp|clip"
)
# Fields with these names never do, whatever words they contain.
HARMLESS_NAME = re.compile("_.*|output_.*|.*_implementation|.*_token_ids?|.*_loss_(coef|weight)")

MOE_LAYER_FIELDS = ("moe_layers_enum", "mlp_layer_types", "moe_layer_freq")  # three ways to say which have experts
MOE_TENSOR_NAME = re.compile(r"layers\.(\d+)\.moe\.")
DEFAULT_FIRST_MOE_LAYER = 3
# StepFun's FP8 checkpoint lists the layers that it spares under the names of vLLM's fused layers.
FUSED_LAYERS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only")


class LayerHeads(NamedTuple):
    """The numbers of query heads and of key and value heads in one layer, and their size."""

    heads: int
    kv_heads: int
    head_dim: int


def _read_tensor_names(name_or_path: str | Path, hub_options: dict[str, Any]) -> Iterable[str]:
    """The names of a checkpoint's tensors, from its index or its single file. Empty if it has no weights."""
    with suppress(OSError):
        index_file = cached_file(name_or_path, SAFE_WEIGHTS_INDEX_NAME, **hub_options)
        return json.loads(Path(index_file).read_bytes())["weight_map"]
    with suppress(OSError):
        weights_file = cached_file(name_or_path, SAFE_WEIGHTS_NAME, **hub_options)
        return safe_open(weights_file, "pt").keys()
    return []


def _refuse_unknown_architecture(unknown_fields: dict[str, Any]) -> None:
    for name, value in unknown_fields.items():
        if value and ARCHITECTURAL_NAME.search(name) and not HARMLESS_NAME.fullmatch(name):
            raise ValueError(f"{name} is not a setting that we know. If it has no effect on the model, remove it.")


def _unfuse_spared_layers(quantization: dict[str, Any]) -> dict[str, Any]:
    """A `quantization_config` in which each fused layer that is spared gives way to the layers that it stands for."""
    paths = []
    for path in quantization["modules_to_not_convert"]:
        parent, dot, name = path.rpartition(".")
        paths += [parent + dot + part for part in FUSED_LAYERS.get(name, [name])]
    return {**quantization, "modules_to_not_convert": list(dict.fromkeys(paths))}


class Step3p5Config(DecoderConfig):
    """Sizes default to those of Step-3.5-Flash. A per-layer list may cover the draft layers too, or stop before them.

    Args:
        num_nextn_predict_layers: The number of draft layers.
        mtp_loss_weight: The weight of the draft layers' mean loss in `loss`. At 0, training does not run them.
        num_attention_groups: The number of key and value heads.
        attention_other_setting: Other head counts or another head size, for the layers of its `attention_type`.
        rope_theta: One number, or one for each layer.
        partial_rotary_factors: For each layer, the fraction of a head's dimensions that is rotated.
        yarn_only_types: The layer types to which `rope_scaling` applies, be it YaRN or not. By default, full ones.
        use_rope_layers: Whether each layer has rotary positions at all. Empty means that all do.
        moe_layers_enum: The layers with experts, as a list or comma-separated. If a checkpoint does not state them,
            they are found from its tensors. By default, those from 3 on.
        swiglu_limits: For each layer, the clamp on the activations of its routed experts. 0 means none.
        swiglu_limits_shared: Likewise for the shared expert or the dense MLP.
    """

    model_type = "step3p5"
    title = "Step-3.5"
    hidden_act = FIXED_FIELDS["hidden_act"]  # Transformers' FP8 experts read it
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
    rope_theta: Any = DEFAULT_ROPE_THETA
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
        """`kwargs` are the file's other fields. Each one that is understood is removed from them."""
        for alias in self.attribute_map:
            if alias in kwargs:
                setattr(self, alias, kwargs.pop(alias))

        for name, guard_value in STOCK_CLASS_GUARD.items():
            if kwargs.get(name) == guard_value:
                del kwargs[name]
        fixed_fields: dict[str, object] = {**FIXED_FIELDS, "query_pre_attn_scalar": self.head_dim}
        for name, value in fixed_fields.items():
            given = kwargs.pop(name, None)
            require(given in (None, value), f"{name} must be {value!r}, not {given!r}: Step-3.5 has no other form.")

        self._read_layer_types(kwargs.pop("mtp_layer_types", None))
        sliding_heads = kwargs.pop("num_sliding_attention_heads", None)
        swa_heads = kwargs.pop("swa_num_attention_heads", None)
        self._read_heads(sliding_heads or swa_heads, kwargs.pop("per_layer_config", None))
        self._read_rotary(kwargs.pop("rope_parameters", None))
        self._read_moe_layers(kwargs.pop("mlp_layer_types", None), kwargs.pop("moe_layer_freq", None))
        self._check_router()
        self.swiglu_limits = self._read_limits("swiglu_limits")
        self.swiglu_limits_shared = self._read_limits("swiglu_limits_shared")

        draft_mlp_types = kwargs.pop("mtp_mlp_layer_types", None) or []
        require("sparse" not in draft_mlp_types, "mtp_mlp_layer_types must be dense.")
        quantization = kwargs.get("quantization_config")
        if isinstance(quantization, dict) and quantization.get("modules_to_not_convert"):
            kwargs["quantization_config"] = _unfuse_spared_layers(quantization)
        _refuse_unknown_architecture(kwargs)
        super().__post_init__(**kwargs)

    # What the model asks of its config

    @property
    def depth(self) -> int:
        """The number of layers, draft layers included."""
        return self.num_hidden_layers + self.num_nextn_predict_layers

    @property
    def draft_layers(self) -> range:
        """The indices of the draft layers."""
        return range(self.num_hidden_layers, self.depth)

    @property
    def moe_layers(self) -> list[int]:
        """The indices of the layers that have experts."""
        return [int(index) for index in self.moe_layers_enum.split(",") if index.strip()]

    def attention_type(self, index: int) -> str:
        """The type of attention in a main or draft layer."""
        return (self.layer_types + self.mtp_layer_types)[index]

    def layer_heads(self, index: int) -> LayerHeads:
        """A layer's head counts and head size."""
        overrides = self.attention_other_setting or {}
        if overrides.get("attention_type") != self.attention_type(index):
            overrides = {}
        return LayerHeads(
            heads=overrides.get("num_attention_heads", self.num_attention_heads),
            kv_heads=overrides.get("num_attention_groups", self.num_attention_groups),
            head_dim=overrides.get("head_dim", self.head_dim),
        )

    def layer_rotary(self, index: int) -> RotarySpec | None:
        """A layer's rotary settings, or None if it has no rotary positions."""
        if not self.use_rope_layers[index]:
            return None
        return RotarySpec(self._layer_rope_parameters(index), self.layer_heads(index).head_dim)

    def _layer_rope_parameters(self, index: int) -> dict[str, Any]:
        is_scaled = self.attention_type(index) in self.yarn_only_types
        parameters = normalize_rope_parameters(self.rope_scaling if is_scaled else None)
        parameters["rope_theta"] = self.rope_theta[index]
        parameters["partial_rotary_factor"] = self.partial_rotary_factors[index]
        return parameters

    # Writing

    def to_dict(self) -> dict[str, Any]:
        """All fields, with `layer_types` running on through the draft layers, as it does in the published file.

        In memory it stops before them, because Transformers' caches make a layer for each entry.
        """
        fields = super().to_dict()
        fields.update(FIXED_FIELDS)
        fields["num_key_value_heads"] = self.num_attention_groups  # PEFT looks for it under this name
        fields["layer_types"] = self.layer_types + fields.pop("mtp_layer_types")
        return fields

    def optional_parts(self) -> list[str]:
        """Also the kernels of the routed experts."""
        return [*super().optional_parts(), "fast_experts", "fast_routing"]

    def published_fields(self) -> dict[str, Any]:
        """The config as StepFun publishes it."""
        fields = super().to_diff_dict()
        fields.pop("num_key_value_heads", None)
        if self.pad_token_id is None:  # Transformers' own config class refuses a null
            fields.pop("pad_token_id", None)
        return fields

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved. `Trainer` resumes only from Transformers' spelling of layer types and of rotary scaling."""
        rope_by_layer_type: dict[str, Any] = {}  # the first layer of each type stands for it
        for index in range(self.depth):
            rope_by_layer_type.setdefault(self.attention_type(index), self._layer_rope_parameters(index))

        fields = self.published_fields()
        fields.pop("rope_scaling", None)
        fields["rope_parameters"] = rope_by_layer_type
        fields["layer_types"] = self.layer_types
        fields["mtp_layer_types"] = self.mtp_layer_types
        fields.update(STOCK_CLASS_GUARD)
        return fields

    # Reading

    @classmethod
    def get_config_dict(
        cls, pretrained_model_name_or_path: str | Path, **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Read config.json, and look at the tensors beside it if it does not say which layers have experts."""
        hub_options = {name: kwargs[name] for name in HUB_OPTIONS if kwargs.get(name) is not None}
        read_tensor_names = partial(_read_tensor_names, pretrained_model_name_or_path, hub_options)
        fields, unused_kwargs = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        return cls.fill_in_moe_layers(fields, read_tensor_names), unused_kwargs

    @classmethod
    def fill_in_moe_layers(
        cls, fields: dict[str, Any], read_tensor_names: Callable[[], Iterable[str]]
    ) -> dict[str, Any]:
        """If the fields of a config.json do not say which layers have experts, find that from the tensors' names."""
        if any(fields.get(name) is not None for name in MOE_LAYER_FIELDS):
            return fields
        tensor_names = read_tensor_names()
        if not tensor_names:
            return fields
        matches = [MOE_TENSOR_NAME.search(name) for name in tensor_names]
        moe_layers = {int(match[1]) for match in matches if match}
        return {**fields, "moe_layers_enum": sorted(moe_layers)}

    def _expand_per_layer(self, name: str, default: Any, *, drafts_inherit: bool) -> list:
        """The field `name` as a list with an entry for every layer. It may be empty, a single value, or a list.

        If a list stops before the draft layers, they get `default`. With `drafts_inherit`, each gets the value of the
        last main layer of its type instead.
        """
        values = getattr(self, name)
        if values in (None, [], ()):
            return [default] * self.depth
        if not isinstance(values, list | tuple):
            return [values] * self.depth

        lengths = sorted({self.num_hidden_layers, self.depth})
        require(len(values) in lengths, f"{name} has {len(values)} entries, not {' or '.join(map(str, lengths))}.")
        last_of_type = dict(zip(self.layer_types, values, strict=False)) if drafts_inherit else {}
        expanded = list(values)
        for index in range(len(values), self.depth):
            expanded.append(last_of_type.get(self.attention_type(index), default))
        return expanded

    def _read_layer_types(self, draft_types: list[str] | None) -> None:
        """Leave the main layers' types in `layer_types`, and the draft layers' in `mtp_layer_types`."""
        num_main = self.num_hidden_layers
        num_drafts = self.num_nextn_predict_layers
        require(
            isinstance(num_drafts, int) and num_drafts >= 0,
            f"num_nextn_predict_layers must be 0 or more, not {num_drafts}.",
        )

        layer_types = list(self.layer_types or [FULL] * num_main)
        if len(layer_types) == num_main:
            default_draft_type = SLIDING if SLIDING in layer_types else FULL
            layer_types += draft_types or [default_draft_type] * num_drafts
        self._check_layer_types(LAYER_TYPES, layer_types, self.depth)
        self.layer_types = layer_types[:num_main]
        self.mtp_layer_types = layer_types[num_main:]

        if SLIDING in layer_types:
            window = self.sliding_window
            require(isinstance(window, int) and window >= 2, f"sliding_window must be at least 2, not {window}.")
        require(self.mtp_loss_weight >= 0, f"mtp_loss_weight must be 0 or more, not {self.mtp_loss_weight}.")
        if self.mtp_loss_weight:
            require(num_drafts > 0, "mtp_loss_weight needs num_nextn_predict_layers above 0.")

    def _read_heads(self, sliding_heads: int | None, per_layer_config: dict | None) -> None:
        """Bring the other spellings of the sliding layers' number of heads into `attention_other_setting`."""
        layer_overrides = {int(index): overrides for index, overrides in (per_layer_config or {}).items()}
        if layer_overrides and not sliding_heads:
            first_overrides = next(iter(layer_overrides.values()))
            sliding_heads = first_overrides.get("num_attention_heads")
        if sliding_heads and not self.attention_other_setting:
            self.attention_other_setting = {"attention_type": SLIDING, "num_attention_heads": sliding_heads}
        if self.attention_other_setting:
            self._complete_other_setting(sliding_heads)

        for index in range(self.depth):
            heads, kv_heads, _ = self.layer_heads(index)
            require(
                heads % kv_heads == 0, f"num_attention_groups, {kv_heads}, does not divide {heads} attention heads."
            )
            if layer_overrides and index < self.num_hidden_layers:
                stated = {"num_attention_heads": self.num_attention_heads, **layer_overrides.get(index, {})}
                require(
                    stated == {"num_attention_heads": heads},
                    "per_layer_config can only give all sliding layers one num_attention_heads.",
                )

    def _complete_other_setting(self, sliding_heads: int | None) -> None:
        """Fill in what `attention_other_setting` leaves out, and check it against `sliding_heads`."""
        setting = dict(self.attention_other_setting)
        for name in HEAD_FIELDS:
            setting.setdefault(name, getattr(self, name))
        self.attention_other_setting = setting

        layer_type = setting.get("attention_type")
        require(layer_type in LAYER_TYPES, f"attention_other_setting needs an attention_type in {LAYER_TYPES}.")
        unknown = setting.keys() - {"attention_type", "true_head_dim", *HEAD_FIELDS}
        require(not unknown, f"attention_other_setting has {sorted(unknown)}, which we do not know.")
        require(setting.get("true_head_dim") in (None, setting["head_dim"]), "true_head_dim must equal head_dim.")
        if layer_type == SLIDING and sliding_heads is not None:
            require(
                setting["num_attention_heads"] == sliding_heads,
                f"attention_other_setting does not give the sliding layers {sliding_heads} heads.",
            )

    def _read_rotary(self, rope_parameters: dict[str, Any] | None) -> None:
        if rope_parameters:
            self._read_rope_parameters(rope_parameters)
        if self.yarn_only_types is None:
            self.yarn_only_types = [FULL]
        if self.rope_scaling and not self.yarn_only_types:
            raise ValueError(
                "yarn_only_types is empty, which some readers take as all layers and some as none. "
                "List the layer types."
            )
        require(set(self.yarn_only_types) <= set(LAYER_TYPES), f"yarn_only_types may hold only {LAYER_TYPES}.")

        self.rope_theta = self._expand_per_layer("rope_theta", DEFAULT_ROPE_THETA, drafts_inherit=True)
        self.partial_rotary_factors = self._expand_per_layer("partial_rotary_factors", 1.0, drafts_inherit=True)
        self.use_rope_layers = self._expand_per_layer("use_rope_layers", True, drafts_inherit=False)
        for index, factor in enumerate(self.partial_rotary_factors):
            self._layer_rope_parameters(index)  # refuses an unknown type of scaling
            rotary_dim = int(factor * self.layer_heads(index).head_dim)
            require(
                0 < factor <= 1 and rotary_dim > 0 and rotary_dim % 2 == 0,
                f"partial_rotary_factors[{index}] is {factor}, which must leave an even number of a head's dimensions.",
            )

    def _read_rope_parameters(self, rope_parameters: dict[str, Any]) -> None:
        """Translate Transformers' `rope_parameters`, for all layers or by layer type, into StepFun's fields."""
        layer_types = self.layer_types + self.mtp_layer_types
        is_by_layer_type = any(layer_type in rope_parameters for layer_type in layer_types)
        if not is_by_layer_type:
            rope_parameters = dict.fromkeys(layer_types, rope_parameters)
        require(
            rope_parameters.keys() >= set(layer_types),
            f"rope_parameters needs settings for each of {sorted(set(layer_types))}.",
        )

        thetas = []
        factors = []
        scaling_by_type = {}
        for layer_type in layer_types:
            parameters = normalize_rope_parameters(rope_parameters[layer_type])
            thetas.append(parameters.pop("rope_theta"))
            factors.append(parameters.pop("partial_rotary_factor", 1.0))
            if parameters["rope_type"] != "default":
                scaling_by_type[layer_type] = parameters

        # If the file has StepFun's lists too, they win, because they can differ within a layer type.
        if not isinstance(self.rope_theta, list):
            self.rope_theta = thetas
        if not self.partial_rotary_factors:
            self.partial_rotary_factors = factors

        self.rope_scaling = None
        if scaling_by_type:
            scaling, *others = scaling_by_type.values()
            require(all(other == scaling for other in others), "rope_parameters can have one scaling only.")
            self.rope_scaling = scaling
            self.yarn_only_types = list(scaling_by_type)

    def _read_moe_layers(self, mlp_layer_types: list[str] | None, moe_layer_freq: list[int] | None) -> None:
        """Leave `moe_layers_enum` as a comma-separated string, from any of its three spellings."""
        if self.moe_layers_enum is None:
            if mlp_layer_types:
                self.moe_layers_enum = [index for index, kind in enumerate(mlp_layer_types) if kind == "sparse"]
            elif moe_layer_freq:
                self.moe_layers_enum = [index for index, has_experts in enumerate(moe_layer_freq) if has_experts]
            else:
                self.moe_layers_enum = range(DEFAULT_FIRST_MOE_LAYER, self.num_hidden_layers)
        if not isinstance(self.moe_layers_enum, str):
            self.moe_layers_enum = ",".join(map(str, self.moe_layers_enum))

        listed = {entry.strip() for entry in self.moe_layers_enum.split(",") if entry.strip()}
        main_layers = {str(index) for index in range(self.num_hidden_layers)}
        require(
            listed <= main_layers,
            f"moe_layers_enum must list layers from 0 to {self.num_hidden_layers - 1}, not {self.moe_layers_enum!r}.",
        )

    def _check_router(self) -> None:
        require(0 < self.moe_top_k <= self.moe_num_experts, f"moe_top_k must be from 1 to {self.moe_num_experts}.")
        activation = self.moe_router_activation
        require(activation in ("sigmoid", "softmax"), f"moe_router_activation is sigmoid or softmax, not {activation}.")

    def _read_limits(self, name: str) -> list[float]:
        """One of the two lists of clamps, with 0 in place of null."""
        limits = [limit or 0 for limit in self._expand_per_layer(name, 0, drafts_inherit=False)]
        require(min(limits) >= 0, f"{name} must not be negative.")
        return limits


Step3p5Config.register_for_auto_class()
