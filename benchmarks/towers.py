"""The Muse vision tower and the Qwen audio tower on a GPU, beside Transformers' own with the same random weights."""

import torch
import transformers as tf
from harness import card, milliseconds, relative_error, report
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeAudioEncoder

from oblivion.fast.install import install_fast_paths
from oblivion.modeling_muse_spark import MuseVisionTower
from oblivion.modeling_qwen3_omni import QwenAudioTower

# Rows and columns of patches: 1080p, 640 x 480, 512 x 512, 1024 x 768 and 224 x 224 pictures. 57,780 in all.
GRIDS = [(78, 138)] * 3 + [(34, 46)] * 4 + [(38, 38)] * 3 + [(54, 74)] * 3 + [(16, 16)] * 2 + [(40, 60)]
SECONDS = [5, 12, 30, 60, 8, 45, 120, 20, 33, 90, 15, 27, 75, 10, 54, 40]


def pair(ours, theirs, config):
    with torch.device("cuda"):
        ours, theirs = (tower._from_config(config, dtype=torch.bfloat16).eval() for tower in (ours, theirs))
    ours.load_state_dict(theirs.state_dict())
    install_fast_paths(ours)  # as the whole model does
    return ours, theirs


def compare(name, works):
    error, times = relative_error(*(work() for work in works.values())), milliseconds(works, rounds=3, calls=1)
    report(name, ms=times, speedup=round(times["stock"] / times["oblivion"], 2), error=error)


def vision():
    towers = pair(MuseVisionTower, tf.MuseSparkVisionModel, tf.MuseSparkVisionConfig())
    grid = torch.tensor([(1, *size) for size in GRIDS], device="cuda")
    patches = torch.randn(int(grid.prod(1).sum()), 1176, device="cuda")
    works = [lambda tower=tower: tower(patches, grid).last_hidden_state for tower in towers]
    return f"vision, {len(GRIDS)} pictures, {len(patches)} patches", dict(
        zip(("oblivion", "stock"), works, strict=True)
    )


def audio():
    ours, stock = pair(QwenAudioTower, Qwen3OmniMoeAudioEncoder, tf.Qwen3OmniMoeAudioEncoderConfig(output_dim=2048))
    clips = [torch.randn(128, 100 * seconds, device="cuda") for seconds in SECONDS]
    joined, frames = torch.cat(clips, dim=1), 100 * torch.tensor(SECONDS, device="cuda")
    works = {"oblivion": lambda: torch.cat(ours(clips)), "stock": lambda: stock(joined, frames).last_hidden_state}
    return f"audio, {len(clips)} clips, {sum(SECONDS)} s", works


if __name__ == "__main__":
    report("card", **card())
    with torch.no_grad():
        compare(*vision())
        compare(*audio())
