"""Trains a whole model over two ranks, once unbroken and once stopped between two of a checkpoint's files."""

import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

import oblivion
from oblivion.training import trainer


def stop_at_the_sixth(*args):
    if writes.call_count == 6:
        torch.distributed.barrier()  # or the first rank may remove the draft while the other still writes to it
        raise KeyboardInterrupt
    return mock.DEFAULT


model, data, folder = map(Path, sys.argv[1:])
options = {"tokens": 500, "seq_len": 64, "batch_size": 1, "shard": True, "save_minutes": 1e-9, "learning_rate": 0.01}
oblivion.train(model, data, folder / "unbroken", **options)
writes = mock.Mock(wraps=trainer.save_file, side_effect=stop_at_the_sixth)
with mock.patch.object(trainer, "save_file", writes), suppress(KeyboardInterrupt):
    oblivion.train(model, data, folder / "resumed", **options)
assert len(list(folder.glob("resumed.run/checkpoint-2/*.safetensors"))) == 4
oblivion.train(model, data, folder / "resumed", **options)
torch.distributed.destroy_process_group()
