"""Peak memory of `oblivion fuse` on synthetic parents: python benchmarks/fuse_memory.py 1 10

Each argument is the size of the parent in GB. It serves as host and as donor. From 8 GB on it has the flagship's
embedding matrices, which are the largest tensors that fusing the flagship meets.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

from oblivion.checkpoints.loading import build_on_meta
from oblivion.checkpoints.writer import ShardWriter


def write_parent(folder: Path, gigabytes: float) -> int:
    width, inner, vocab = (6656, 19968, 202_048) if gigabytes >= 8 else (1024, 4096, 32_000)
    depth = round((gigabytes * 1e9 / 2 - 2 * vocab * width) / (3 * width * inner + 4 * width**2))
    config = LlamaConfig(hidden_size=width, intermediate_size=inner, vocab_size=vocab, num_hidden_layers=depth)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    writer = ShardWriter(folder)
    for name, empty in build_on_meta(LlamaForCausalLM, config).state_dict().items():
        writer.add(name, torch.full_like(empty, 0.01, device="cpu"))
    writer.finish()
    return depth


def gigabytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e9


def measure(gigabytes: float, root: Path) -> None:
    # In a process of its own: a child's peak starts from the memory of the process that forked it.
    depth = int(subprocess.check_output([sys.executable, __file__, "--write", root / "parent", str(gigabytes)]))
    seam = {"name": "a", "donor": "parent", "first_layer": 1, "last_layer": depth // 2, "after_layer": 0}
    (root / "recipe.yaml").write_text(yaml.safe_dump({"host": "parent", "seams": [seam]}))
    started = time.monotonic()
    fuse = subprocess.Popen([Path(sys.executable).with_name("oblivion"), "fuse", root / "recipe.yaml", root / "out"])
    _, status, usage = os.wait4(fuse.pid, 0)
    if status:
        sys.exit("fuse failed")
    print(
        f"parent {gigabytes_in(root / 'parent'):.1f} GB, fusion {gigabytes_in(root / 'out'):.1f} GB: "
        f"peak resident memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.monotonic() - started:.0f} s"
    )


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        print(write_parent(Path(sys.argv[2]), float(sys.argv[3])))
    else:
        for argument in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as root:
                measure(float(argument), Path(root))
