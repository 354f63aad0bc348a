"""The peak learning rate that `train` gives each tensor when the user names none.

The new parts of a fusion are its stitches (small linear maps between a host model and a donor) and its votes (learnt
weights that mix a donor's prediction into the host's). Output stitches get their rates from whitening.py instead.
"""

FULL_MODEL_RATE = 2e-5
# Divided by the host's width, since Adam moves an output by about the rate times the fan-in.
NEW_PARTS_RATE = 0.5
# A seam's learnt gate is this much faster: it must close on other text before the seam has learnt much.
GATE_RATE_FACTOR = 3
# For tensors whose names contain these.
RATES_BY_NAME = {".lora_": 5e-4, ".vote.share": 0.1, ".vote.weigh.bias": 0.03}


def default_rate(name: str, hidden_size: int, trains_everything: bool) -> float:
    """The rate for the tensor called `name`, in a model of this width."""
    for name_part, rate in RATES_BY_NAME.items():
        if name_part in name:
            return rate
    if trains_everything:
        return FULL_MODEL_RATE
    rate = NEW_PARTS_RATE / hidden_size
    if "gate_stitch" in name:
        return rate * GATE_RATE_FACTOR
    return rate
