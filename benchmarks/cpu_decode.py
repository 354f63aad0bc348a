"""A token on the CPU with real weights: each kind of fusion, beside the sum of its parts. Prints JSON Lines."""

import statistics
import tempfile
from pathlib import Path

from harness import report
from transformers import AutoModelForCausalLM

import oblivion
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source
from oblivion.evaluating.timing import ms_per_token

RECIPES = Path(__file__).resolve().parents[1] / "recipes"
SMOL = {"name": "smol", "donor": "HuggingFaceTB/SmolLM2-135M-Instruct"}

for name, recipe in {
    "cut": RECIPES / "cut.yaml",
    "vote": RECIPES / "vote.yaml",
    "vote, two tokenizers": {"host": "distilbert/distilgpt2", "seams": [SMOL]},
}.items():
    with tempfile.TemporaryDirectory() as folder:
        fusion = load_model(Source(oblivion.fuse(recipe, Path(folder) / "fused")))
        (seam,), host = fusion.config.seams, load_model(Source(fusion.config.host))
        donor = AutoModelForCausalLM.from_pretrained(seam.donor, num_hidden_layers=len(seam.layers), dtype=fusion.dtype)
        if not seam.votes:  # a block has no head
            donor.resize_token_embeddings(8)
        rounds = [[ms_per_token(model) for model in (fusion, host, donor)] for _ in range(15)]
        ms, host_ms, donor_ms = (round(statistics.median(times), 1) for times in zip(*rounds, strict=True))
        ratios = [whole / sum(parts) for whole, *parts in rounds]  # within a round, as the machine's pace drifts
        report(name, ms=ms, host_ms=host_ms, donor_ms=donor_ms, ratio_quartiles=statistics.quantiles(ratios))
