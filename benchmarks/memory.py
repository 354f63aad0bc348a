"""Peak memory on one GPU beside the estimates of `oblivion inspect --gpus`, with random weights. Prints JSON Lines.

Name parts to run only those: python benchmarks/memory.py quantized
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import shapes
import torch
from harness import peak_gib, release, report, timed
from transformers import BitsAndBytesConfig
from transformers.integrations import replace_with_bnb_linear

import oblivion
from oblivion.training.trainable import add_lora, unfreeze_seams

FLAGSHIP = oblivion.OblivionConfig.from_pretrained(Path(__file__).resolve().parents[1])


def build(model_class, config):
    with torch.device("cuda"):
        return model_class._from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def compare(name, model, work, tokens, call):
    release()
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        estimate = oblivion.inspect(folder, context=tokens, gpus="1x1000GB").fit.needs[work] / 2**30
    peak, seconds = timed(lambda: peak_gib(partial(call, torch.randint(100_000, (1, tokens), device="cuda"))))
    figures = {"peak_gib": peak, "estimate_gib": round(estimate, 2), "error": round(estimate / peak - 1, 3)}
    report(f"{name}, {work}, {tokens}", **figures, first_call_s=round(seconds, 1))


def two_steps(model, ids):
    """As `oblivion train --activation-checkpointing` takes them. The second has the optimizer's state."""
    model.train().activation_checkpointing_enable()
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=1e-6, fused=True)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        assert loss.isfinite()
        optimizer.step()
        optimizer.zero_grad()


def quantized():
    """The flagship, with PyTorch held to what a 48 GB card offers once its layers are in 4 bits."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    model = build(oblivion.OblivionForCausalLM, FLAGSHIP)
    compare("flagship", model, "inference", 16_384, partial(model.generate, max_new_tokens=2))
    weights = {name: module.state_dict() for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    replace_with_bnb_linear(model, ["lm_head", *model._keep_in_fp32_modules], config)
    for name, module in model.named_modules():
        if (own := weights.pop(name, None)) and isinstance(module, Linear4bit):
            module.weight = Params4bit(own["weight"], False, quant_type="nf4", module=module).cuda()
            module.bias = torch.nn.Parameter(own["bias"], False) if "bias" in own else None
    release()
    torch.cuda.set_per_process_memory_fraction(44 * 2**30 / torch.cuda.mem_get_info()[1])
    unfreeze_seams(model, calibrated_too=True)
    compare("flagship", model, "training stitches over 4 bits", 4096, partial(two_steps, model))
    torch.cuda.set_per_process_memory_fraction(1.0)


def lora():
    model = build(oblivion.Rnj1ForCausalLM, shapes.rnj1_5())
    compare("RNJ-1", model, "inference", 32_768, partial(model.generate, max_new_tokens=2))
    add_lora(model, rank=16, seed=0)
    compare("RNJ-1", model, "training LoRA", 16_384, partial(two_steps, model))


def experts():
    model = build(oblivion.Step3p5ForCausalLM, shapes.step3p5(layers=8))
    compare("Step-3.5, 8 layers", model, "inference", 32_768, partial(model.generate, max_new_tokens=2))
    add_lora(model, rank=16, seed=0)
    compare("Step-3.5, 8 layers", model, "training LoRA", 16_384, partial(two_steps, model))


PARTS = {part.__name__: part for part in (quantized, lora, experts)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
