"""Runs the full-size flagship with random weights on one GPU of 100 GB or more: prefill, decode, one image."""

import json
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, MuseGlimmerImageProcessor

ROOT = Path(__file__).resolve().parents[1]


def timed(work):
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - started


def relative_error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def build():
    config = AutoConfig.from_pretrained(ROOT, trust_remote_code=True)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=True).eval()


def decode(model, ids, new, **media):
    options = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, max_new_tokens=new, **options, **media)


def cache_error(model, output, **media):
    """How far the logits of cached decoding lie from those of one pass over the same tokens."""
    whole = model(output.sequences[:, :-1], use_cache=False, logits_to_keep=len(output.logits), **media).logits
    return relative_error(torch.stack(output.logits, dim=1), whole)


@torch.no_grad()
def main():
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length of the cache
    model, seconds = timed(build)
    report = {"device": torch.cuda.get_device_name(), "parameters": model.num_parameters(), "build_s": seconds}
    ids = torch.randint(0, 200_000, (1, 8192), device="cuda")

    short = ids[:, :1024]
    host = model.host(short, logits_to_keep=16).logits
    report["fresh_equals_host"] = torch.equal(model(short, logits_to_keep=16).logits, host)
    report["host_cache_error"] = cache_error(model.host, decode(model.host, ids[:, :2100], 8))
    for seam in model.seams.values():
        seam.output_stitch.weight.normal_(std=0.05)
    report["seams_change_logits_by"] = relative_error(model(short, logits_to_keep=16).logits, host)

    report["prefill_8192_s"] = min(timed(lambda: model(ids, logits_to_keep=1).logits)[1] for _ in range(3))
    report["cache_error"] = cache_error(model, decode(model, ids[:, :2100], 8))  # past every window
    one, many = (timed(lambda new=new: decode(model, short, new))[1] for new in (1, 33))
    report["decode_ms_per_token"] = (many - one) / 32 * 1000

    picture = torch.randint(0, 256, (3, 480, 640), dtype=torch.uint8)
    media = MuseGlimmerImageProcessor()(picture, return_tensors="pt").to("cuda")
    markers = torch.full((1, int(media.image_grid_thw.prod()) // 4), model.config.image_token_id, device="cuda")
    output = decode(model, torch.cat([ids[:, :8], markers, ids[:, 8:16]], dim=1), 8, **media)
    report |= {"image_tokens": markers.shape[1], "image_cache_error": cache_error(model, output, **media)}
    report["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
