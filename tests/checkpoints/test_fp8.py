"""Checkpoints in block-wise FP8. Transformers keeps them so on a GPU, and widens them anywhere else."""

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import oblivion
from oblivion import InputError
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source

BLOCK = 4
MODELS = ["step3p5", "rnj1", "muse_spark", "qwen3_omni"]
# As StepFun lists what it spares: all but the routed experts, with fused layers' names.
STEP_SPARED = ["qkv_proj", "o_proj", "g_proj", "mlp.gate_up_proj", "mlp.down_proj", "eh_proj", "shared_head.output"]
STEP_SPARED += ["share_expert.gate_up_proj", "share_expert.down_proj", "lm_head"]


def unscaled(weight, scales):
    return weight.float() * scales.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)


def replace_weights(folder, tensors):
    """Through a new file, since loaded tensors are mapped from the old one."""
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def publish(model, folder, is_fp8, spared):
    """Write `folder` in FP8, and return the model that holds the numbers for which its weights stand."""
    model.save_pretrained(folder, save_original_format=True)
    wide = load_file(folder / "model.safetensors")
    small = dict(wide)
    for name in filter(is_fp8, wide):
        *stack, rows, columns = wide[name].shape
        scales = 2.0 ** torch.randint(-5, -1, (*stack, rows // BLOCK, columns // BLOCK))
        small[name] = unscaled(wide[name], 1 / scales).to(torch.float8_e4m3fn)
        small[f"{name}_scale_inv"] = scales
        wide[name] = unscaled(small[name], scales)
    assert len(small) > len(wide)
    replace_weights(folder, wide)
    rounded = type(model).from_pretrained(folder)

    replace_weights(folder, small)
    quantization = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": spared}
    tiny.edit_json(folder / "config.json", quantization_config=quantization)
    return rounded


def publish_mlps(name, folder):
    model = tiny.MODELS[name]()
    if name == "step3p5":
        return publish(model, folder, lambda key: ".moe." in key and "_proj" in key, STEP_SPARED)
    ends = ("gate_proj", "up_proj", "down_proj")
    linears = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    spared = [path for path in linears if not path.endswith(ends)]
    if name == "muse_spark":
        spared.append("experts")
    return publish(model, folder, lambda key: key.endswith(tuple(f"{end}.weight" for end in ends)), spared)


@torch.no_grad()
def logits(model):
    return model(tiny.ids(1, 14)).logits


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Transformers' FP8 modules, with plain PyTorch in place of their one kernel."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(
        finegrained_fp8, "fp8_linear", lambda x, weight, scales, *args, **kwargs: F.linear(x, unscaled(weight, scales))
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("error:This quantiser cannot take")
def test_widening_applies_every_scale(name, tmp_path):
    rounded = publish_mlps(name, tmp_path)
    tiny.close(logits(load_model(Source(tmp_path).widened())), logits(rounded))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:This quantiser cannot take")  # Muse Spark's experts
def test_an_adopted_checkpoint_stays_in_fp8_and_computes_the_same(name, tmp_path, as_on_a_gpu):
    rounded = publish_mlps(name, tmp_path / "published")
    folder = oblivion.adopt(tmp_path / "published", tmp_path / "adopted")
    model = tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, experts_implementation="eager")
    stored = load_file(folder / "model.safetensors").values()
    in_fp8 = [sum(x.numel() for x in tensors if x.element_size() == 1) for tensors in (model.parameters(), stored)]
    assert in_fp8[0] == in_fp8[1] > 0
    tiny.close(logits(model), logits(rounded))

    model.save_pretrained(tmp_path / "saved")
    tiny.close(logits(load_model(Source(tmp_path / "saved"), experts_implementation="eager")), logits(rounded))


def test_stacked_experts_whose_scales_transformers_cannot_apply_are_refused(tmp_path):
    publish(tiny.muse_spark(), tmp_path, lambda key: key.endswith("_proj"), [])
    with pytest.raises(InputError, match=r"could not use .*experts.down_proj_scale_inv"):
        tiny.muse_spark().from_pretrained(tmp_path)


@pytest.mark.parametrize("load", [load_model, Source.widened])
def test_a_stock_models_scale_that_finds_no_weight_is_refused(load, tmp_path):
    publish(tiny.stock(tiny.llama()), tmp_path, lambda key: "up_proj" in key, [])
    tensors = load_file(tmp_path / "model.safetensors")
    replace_weights(tmp_path, {name.replace("up_proj.weight_", "up.weight_"): x for name, x in tensors.items()})
    with pytest.raises(InputError, match=r"could not use .*mlp.up.weight"):
        load(Source(tmp_path))
