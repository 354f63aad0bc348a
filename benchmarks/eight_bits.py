"""What `--quantize 8bit` costs a fusion and its parents in loss and time, and saves in memory. Prints JSON Lines.

    python benchmarks/eight_bits.py FUSION --data DIR

The loss is on replies of each kind in public_sets.py, which describes DIR. The size is that of the saved weights.
"""

import argparse
import tempfile
from pathlib import Path

from harness import report
from public_sets import PublicSets

import oblivion
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source

ROWS = 6  # of each kind


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fusion")
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()

    rows = [row for replies in PublicSets(options.data).replies().values() for row in replies[:ROWS]]
    for quantize in (None, "8bit"):
        for model in oblivion.eval(options.fusion, rows, quantize=quantize)["models"]:
            figures = {name: model[name] for name in ("bits_per_byte", "ms_per_token")}
            report(model["role"], quantize=quantize, **figures)

    with tempfile.TemporaryDirectory() as small:
        load_model(Source(options.fusion, quantize="8bit")).save_pretrained(small)
        report("bytes", whole=Source(options.fusion).weight_bytes(), eight_bits=Source(small).weight_bytes())


if __name__ == "__main__":
    main()
