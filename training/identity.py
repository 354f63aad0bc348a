"""A training run's identity: the model, data and settings that a command must repeat in order to resume it.

It is stored as JSON. Its keys are phrases, because the message that refuses a command quotes those that differ.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from ..base_errors import InputError
from ..data.documents import Documents
from ..data.rows import RowMaker
from .ranks import world_size
from .settings import Settings, TrainedParts

Identity = dict[str, Any]


def run_identity(maker: RowMaker, documents: Documents, settings: Settings, parts: TrainedParts) -> Identity:
    """The identity of a run. The model and the data are known by their contents, so either may move."""
    source = maker.source
    tokenizer = maker.tokenizer
    lora_rank = settings.lora_rank if parts.lora else False
    default_batch_size = "to suit a GPU" if source.on_gpu else "to suit a CPU"
    return {
        "model": hash_values([source.fingerprint, source.fields, tokenizer.get_vocab(), tokenizer.chat_template]),
        "data": documents.digest,
        "tokens": settings.tokens,
        "epochs": settings.epochs or 1.0,
        "seq_len": settings.seq_len,
        "packing": settings.packing,
        "use of eval_data": settings.eval_data is not None,
        "choice of what trains": [parts.everything, lora_rank, settings.input_stitches, settings.control],
        "number of ranks, or shard": [world_size(), settings.shard],
        "dtype": source.dtype,
        "batch_size": settings.batch_size or default_batch_size,
        "learning_rate": settings.learning_rate,
        "quantize": settings.quantize,
        "seed": settings.seed,
        "anchor": settings.anchor,
    }


def require_same_identity(run: Path, saved: Identity, expected: Identity) -> None:
    """Refuse to resume the run in the folder `run` if it was `saved` with anything other than what is `expected`."""
    changed = [key for key in expected if saved.get(key) != expected[key]]
    if changed:
        raise InputError(
            f"{run} holds an unfinished run with a different {'; '.join(changed)}. Repeat its command to resume it, "
            "or remove that folder."
        )


def hash_values(values: list[Any]) -> str:
    """A hash that stays the same from release to release."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()
