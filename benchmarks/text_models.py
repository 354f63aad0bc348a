"""Decoding and training on a GPU with random weights: RNJ-1 8B, and the Step-3.5 layers that fit on an H200.

RNJ-1's peer is itself with the fast paths off. Step-3.5's is Transformers' own model, with the same weights.
"""

import shapes
import torch
import transformers as tf
from harness import card, milliseconds, release, report, share_of_copy_rate, stock_paths, token_ms

from oblivion import Rnj1ForCausalLM, Step3p5ForCausalLM

STOCK_NAMES = {"model.": "model.language_model.", "moe.router_bias": "mlp.gate.e_score_correction_bias"}
STOCK_NAMES |= {"moe.": "mlp.", "share_expert.": "mlp.shared_experts."}


def build(model_class, config):
    with torch.device("cuda"):
        return model_class._from_config(config, dtype=torch.bfloat16).eval()


def tokens(count):
    return torch.randint(3, 128_000, (1, count), device="cuda")


def rnj1():
    model, ids = build(Rnj1ForCausalLM, shapes.rnj1_5()), tokens(1024)
    read = sum(weight.nbytes for weight in model.parameters()) + 32 * 1024 * 4096
    ours, plain = token_ms(model, ids, 4, 132)[0], stock_paths(token_ms)(model, ids, 2, 12)[0]
    report("RNJ-1 decode", ms=ours, plain_ms=plain, share_of_copy_rate=share_of_copy_rate(read, ours))


def step3p5(layers):
    ours = build(Step3p5ForCausalLM, shapes.step3p5(layers))
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = tf.Step3p7Config(text_config=ours.config.published_fields(), vision_config=vision, image_token_id=128_001)
    with torch.device("meta"):
        stock = tf.Step3p7ForConditionalGeneration._from_config(config, dtype=torch.bfloat16).eval()
    weights = ours.state_dict()
    for old, new in STOCK_NAMES.items():
        weights = {name.replace(old, new): x for name, x in weights.items()}
    stock.load_state_dict(weights, strict=False, assign=True)
    stock.model.vision_model = stock.model.multi_modal_projector = None
    text = stock.model.language_model
    text.rotary_emb = type(text.rotary_emb)(text.config).cuda()
    return {"oblivion": ours, "stock": stock}


def step3p5_decode(layers=16):
    models, ids = step3p5(layers), tokens(1024)
    times = {
        "oblivion": token_ms(models["oblivion"], ids, 4, 132),
        "stock": stock_paths(token_ms)(models["stock"], ids, 2, 18),
    }
    report(f"Step-3.5 decode, {layers} layers", tokens_s={name: round(1000 / ms) for name, (ms, _) in times.items()})


def step3p5_training(layers=8, count=4096):
    ids = tokens(count)

    def step(model):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    times = milliseconds({name: lambda x=x: step(x.train()) for name, x in step3p5(layers).items()}, rounds=3, calls=1)
    report(
        f"Step-3.5 forward and backward, {layers} layers",
        tokens_s={x: round(count / ms * 1000) for x, ms in times.items()},
    )


if __name__ == "__main__":
    report("card", **card())
    for part in (rnj1, step3p5_decode, step3p5_training):
        part()
        release()
